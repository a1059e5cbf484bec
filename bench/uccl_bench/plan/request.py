"""Reads the command's options into a call and a cluster."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from uccl_bench import flags, names, output, units
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.sweep.options import check_algorithm, collective_of
from uccl_scheduler import ALGORITHMS, Call, Cluster, read_topology

# The defaults: ranks, bits a second, seconds, and the bytes of a float32.
_RANKS = 8
_RATE = 100 * 10**9
_LATENCY = 5e-6
_ITEMSIZE = 4
# A plan for a larger array could have too many steps to make quickly.
_BYTES_MAX = 1 << 35


def cluster(
    ranks: int | None,
    per_host: int,
    rate: str | None,
    latency: str | None,
    path: Path | None,
    link_rate: str | None,
) -> Cluster:
    """Ranks fill the hosts in the order of the file, whose rate overrides `link_rate`."""
    topology = read_topology(path) if path else None
    listed = [host for rack in topology.racks for host in rack.hosts] if topology else []
    size = ranks or len(listed) * per_host or _RANKS
    hosts = [rank // per_host for rank in range(size)]
    given = units.parse_rate(link_rate) if link_rate and link_rate != "0" else 0
    found = Cluster(hosts, [0] * size, given or _RATE, latency=_LATENCY)
    if topology is not None:
        if hosts[-1] >= len(listed):
            raise UsageError(
                f"{path} has {len(listed)} hosts, too few for {size} ranks; raise --per-host"
            )
        found = topology.place([[listed[host]] for host in hosts], found)
    if rate is not None:
        found = replace(found, rate=flags.read("--rate", units.parse_rate, rate))
    if latency is not None:
        found = replace(found, latency=flags.read("--latency", units.parse_seconds, latency))
    if found.rate < 1:
        raise UsageError("--rate must be above 0")
    return found


def call(test: str, size: str, algorithm: str, root: int, ranks: int) -> Call:
    known = [*map(names.shown, ALGORITHMS)]
    if (name := names.find(test.lower().removesuffix("_perf"), [*known, "alltoallv"])) is None:
        raise UsageError(f"there is no collective {test}; try {', '.join(known)}")
    collective = collective_of(name)
    check_algorithm(name, algorithm.lower())
    if root >= ranks:
        raise UsageError(f"--root {root}: the ranks are 0 to {ranks - 1}")
    total = 0 if collective == "barrier" else flags.read("--size", units.parse_bytes, size)
    if total > _BYTES_MAX:
        raise UsageError(f"--size may be {units.format_bytes(_BYTES_MAX)} at most")
    blocks = 1 if collective in ("all_reduce", "reduce", "broadcast") else ranks
    return Call(collective, total // _ITEMSIZE // blocks, _ITEMSIZE, root, algorithm.lower())


def check_picture(path: Path | None) -> None:
    output.check_writable(path)
    if path and path.suffix.lower() not in (".svg", ".png"):
        raise UsageError(f"--timeline {path}: the name must end in .svg or .png")
    if path and find_spec("matplotlib") is None:
        raise BenchError("--timeline draws with Matplotlib; run `pip install matplotlib`")
