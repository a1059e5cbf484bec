"""Scenarios, one for each seed, so that a transport is judged on more than a chosen few.

Each choice is a hash of the seed and the choice's name. It is therefore the same in every Python,
and a new kind of choice leaves the others as they were. Options are equally likely, so one that is
listed twice is twice as likely.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import yaml

from uccl_bench import names, units
from uccl_bench.scenario.model import VERSION, Scenario

_T = TypeVar("_T")

_PATTERNS = ("allreduce", "alltoall", "broadcast", "permutation", "incast")
_HOSTS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SIZES = tuple(2**power for power in range(16, 29))  # 64 KiB to 256 MiB
_GIGABITS = (10, 25, 50, 100, 200, 400, 800)
_HOSTS_PER_LEAF = (4, 8, 16, 32)
_OVERSUBSCRIPTIONS = (1, 1, 2, 4)  # a leaf's hosts for each of its uplinks
_PODS = (2, 4, 8)
_ECN = ("nvidia", "cisco", "sonic", None)  # None leaves PFC alone
_KILOBYTES_PER_PORT = (500, 1000, 2000, 4000)  # of a switch's shared buffer
_HOST_DELAYS_US = (1, 2, 5, 10)
_HOST_JITTERS_US = (0, 0, 0, 0, 0, 5, 20, 100, 200, 1000)
_TIMESTAMPS = (True, True, True, False)  # mlx5 has them, and some other drivers do not
_PLACEMENTS = ("random", "racks", "rails")
_NICS_PER_NODE = (4, 8)
_WARM_UPS = (1, 2, 3)

# A run's cost grows with the bytes that its hosts send, warm-ups included. Hosts and size are drawn
# together from the pairs that stay within this many, so large fabrics get only the smaller sizes.
SENT_BYTES_MAX = 16 * 2**30
# The messages of a ring or an all-to-all grow as the square of the hosts, however small the size.
# Beyond this many hosts they get only one warm-up, and the widest still takes a minute to simulate.
_WIDE_HOSTS = 64


def scenario(seed: int) -> Scenario:
    return Scenario.model_validate(_fields(seed))


def as_file(seed: int) -> str:
    return yaml.safe_dump({"version": VERSION, **_fields(seed)}, sort_keys=False)


def describe(seed: int) -> str:
    """What was drawn, on one line."""
    fields = _fields(seed)
    topology, workload = fields["topology"], fields["workload"]
    parts = (
        f"{names.shown(workload['pattern'])} of {workload['size']}",
        workload.get("placement"),
        "{hosts} hosts at {rate}".format(**topology),
        f"{3 if 'pods' in topology else 2} tiers",
        f"{topology['hosts'] // topology['leaves'] // topology['spines']}:1",
        f"ECN {topology['ecn'] or 'off'}",
        f"jitter {topology['host_jitter']}",
        None if topology["timestamps"] else "no timestamps",
    )
    return ", ".join(filter(None, parts))


def _pick(seed: int, name: str, options: Sequence[_T]) -> _T:
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return options[int.from_bytes(digest, "big") % len(options)]


def _fields(seed: int) -> dict[str, Any]:
    pattern, warm_ups = _pick(seed, "pattern", _PATTERNS), _pick(seed, "warm-ups", _WARM_UPS)
    # In each round a host sends at most the size, or twice that in an AllReduce.
    copies = (1 + warm_ups) * (2 if pattern == "allreduce" else 1)
    affordable = [(h, s) for h in _HOSTS for s in _SIZES if h * s * copies <= SENT_BYTES_MAX]
    hosts, size = _pick(seed, "hosts and size", affordable)
    if pattern in ("allreduce", "alltoall") and hosts > _WIDE_HOSTS:
        warm_ups = 1
    workload = {
        "pattern": pattern,
        "size": units.format_bytes(size),
        "warm_ups": warm_ups,
        "start_together": True,
    }
    if pattern in ("allreduce", "broadcast"):
        workload["algorithm"] = "ring"  # as NCCL's messages do, so that only the transports differ
    if pattern != "incast":  # in which every host sends, so that their order means nothing
        workload["placement"] = _pick(seed, "placement", _PLACEMENTS)
    if workload.get("placement") == "rails":
        workload["groups"] = _pick(seed, "rails", [n for n in _NICS_PER_NODE if n < hosts])
    return {"name": f"family-{seed}", "topology": _topology(seed, hosts), "workload": workload}


def _topology(seed: int, hosts: int) -> dict[str, Any]:
    """A lossless RoCE fabric with no control class, as an operator would have it for NCCL."""
    per_leaf = _pick(seed, "leaf", [n for n in _HOSTS_PER_LEAF if n < hosts and hosts % n == 0])
    leaves = hosts // per_leaf
    spines = per_leaf // _pick(seed, "oversubscription", _OVERSUBSCRIPTIONS)
    shape = {"hosts": hosts, "leaves": leaves, "spines": spines}
    ports = max(per_leaf + spines, leaves)  # of the largest switch
    if _pick(seed, "tiers", (2, 3)) == 3:
        pods = _pick(seed, "pods", [n for n in _PODS if n < leaves and leaves % n == 0] or [leaves])
        shape |= {"pods": pods, "cores": spines * leaves // pods}
        ports = max(per_leaf + spines, 2 * leaves // pods, pods)
    return {
        **shape,
        "rate": f"{_pick(seed, 'rate', _GIGABITS)} Gbit/s",
        "mtu": 4200,
        "wire": "direct",
        "ecn": _pick(seed, "ecn", _ECN),
        "pfc": {"buffer": f"{ports * _pick(seed, 'buffer', _KILOBYTES_PER_PORT)} kB"},
        "host_delay": f"{_pick(seed, 'host delay', _HOST_DELAYS_US)} us",
        "host_jitter": f"{_pick(seed, 'host jitter', _HOST_JITTERS_US)} us",
        "timestamps": _pick(seed, "timestamps", _TIMESTAMPS),
    }
