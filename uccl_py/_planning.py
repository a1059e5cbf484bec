"""What ranks tell each other so that all plan alike, and the making of one rank's plans."""

import hashlib
import os
import socket
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import uccl_scheduler
from uccl_py import _native
from uccl_py._bootstrap.placement import host_id, machine_id
from uccl_py._errors import MismatchError, SettingError, UsageError
from uccl_scheduler import Call, Cluster, Plan

# The seconds that a small message is assumed to take from one program to another. It is not
# measured, because every rank must plan alike.
_UDP_LATENCY = 30e-6
_RDMA_LATENCY = 5e-6
# On a GPU, a hop also takes a flush, a launch and a wait for the stream.
_GPU_LATENCY = 30e-6
# The bits a second of a device that does not report its rate.
_RATE = 10_000_000_000
# The same two through shared memory, where one core does the copying.
_LOCAL_LATENCY = 1.5e-6
_LOCAL_RATE = 64_000_000_000


class Planner:
    """Makes one rank's plans, once `agree` has described the cluster.

    It reads the topology at once, so that a bad file is refused before waiting for anybody.
    """

    cluster: Cluster

    def __init__(self, rank: int, settings: Mapping[str, Any]) -> None:
        self._rank = rank
        self.stagger: bool = settings["stagger"]
        self._path = settings["topology"]
        try:
            self._topology = uccl_scheduler.read_topology(self._path) if self._path else None
        except ValueError as error:
            raise SettingError(f"UCCL_PY_TOPOLOGY: {error}") from None

    def rank_info(
        self, devices: Sequence[Mapping[str, Any]], shares_memory: bool
    ) -> dict[str, Any]:
        """What this rank tells the others, as JSON."""
        digest = hashlib.sha256(repr(self._topology).encode()).hexdigest()[:12]
        return {
            "host": host_id(),
            "machine": machine_id(),
            "cores": sum(1 << core for core in os.sched_getaffinity(0)),
            "names": [socket.gethostname(), *(each["address"] for each in devices)],
            "nic": ",".join(sorted(each["name"] for each in devices)),
            "rate": sum(each["speed_mbps"] for each in devices) * 1_000_000,
            "wire": devices[0]["wire"],
            "shares_memory": shares_memory,
            "gpu": _native.has_gpu(),
            "STAGGER": "on" if self.stagger else "off",
            "TOPOLOGY": f"a topology with digest {digest}" if self._topology else "none",
        }

    def agree(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        """Checks every rank's info, and describes the cluster from it."""
        for rank, info in enumerate(ranks):
            for name in ("STAGGER", "TOPOLOGY"):
                if info[name] != ranks[0][name]:
                    raise MismatchError(
                        f"rank {rank} has {info[name]} for UCCL_PY_{name}, but rank 0 has "
                        f"{ranks[0][name]}; they would plan differently, so set it alike everywhere"
                    )
        nics: dict[str, set[str]] = {}
        for info in ranks:
            nics.setdefault(info["host"], set()).add(info["nic"])
        cores = reduce(or_, (info["cores"] for info in ranks)).bit_count()
        gpus = any(info["gpu"] for info in ranks)
        rdma_latency = _GPU_LATENCY if gpus else _RDMA_LATENCY
        shared = not gpus and all(info["shares_memory"] for info in ranks)
        self.cluster = Cluster(
            [info["host"] for info in ranks],
            [0] * len(ranks),
            rate=min(info["rate"] if info["rate"] > 0 else _RATE for info in ranks),
            nics=min(map(len, nics.values())),
            latency=_UDP_LATENCY if ranks[0]["wire"] == "udp" else rdma_latency,
            cores=cores if len({info["machine"] for info in ranks}) == 1 else None,
            gpus=gpus,
            local_rate=_LOCAL_RATE if shared else None,
            local_latency=_LOCAL_LATENCY if shared else None,
        )
        if self._topology:
            names = [info["names"] for info in ranks]
            try:
                self.cluster = self._topology.place(names, self.cluster)
            except ValueError as error:
                raise SettingError(f"UCCL_PY_TOPOLOGY: {self._path}: {error}") from None

    def __call__(self, *call: Any) -> Plan:
        try:
            return uccl_scheduler.plan(Call(*call), self._rank, self.cluster, self.stagger)
        except ValueError as error:
            raise UsageError(str(error)) from None
