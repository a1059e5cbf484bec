"""The job that is asked about, and the scenarios that stand for it."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from uccl_bench import flags, names, units
from uccl_bench.errors import UsageError
from uccl_bench.scenario import racks
from uccl_bench.scenario.model import ECN_PROFILES, Ecn, Pfc, Scenario, Topology
from uccl_bench.sim import fabric
from uccl_bench.sweep.conventions import read_bytes
from uccl_parsing import hostlists, schema, yaml_file
from uccl_scheduler import read_topology

if TYPE_CHECKING:
    from uccl_scheduler._topology import Topology as TopologyFile

COLLECTIVES = ("all_reduce", "alltoall")
PLACEMENTS = ("random", "racks")
RATE = 400 * 10**9
HOSTS = 128  # of a job whose size is not given
# What no topology file tells is as in the built-in scenarios at 400G.
_LOSSLESS = {"mtu": 4200, "wire": "direct", "delay": "1 us", "host_delay": "5 us"}
_BUFFER_PER_PORT = 500_000  # as 32 MB is for 64 ports
_FIRST_SIZE, _LAST_SIZE, _SIZE_MAX = 64 << 10, 256 << 20, 16 << 30
# A run costs time for each byte. Unless told to, none has buffers of more than this in all.
_AFFORDABLE_BYTES = 4 << 30
_FEW_NICS = 32  # Among so few, much depends on the hashes, and more seeds cost little.


class Case(NamedTuple):
    placement: str
    collective: str
    size: int  # of each GPU's buffer, as in nccl-tests


@dataclass(frozen=True)
class Job:
    path: Path
    file: "TopologyFile"  # with the rates and NICs that flags gave
    hosts: int
    named: Sequence[int] | None  # how many of its hosts each rack has, if they were named
    ecn: Ecn | None
    rail_optimized: bool

    @classmethod
    def read(
        cls,
        path: Path,
        hosts: str | None,
        ecn: str,
        rate: str | None,
        uplink: str | None,
        nics: int | None,
        rail_optimized: bool,
    ) -> "Job":
        file = read_topology(path)
        given: dict[str, Any] = {"nics": nics or file.nics}
        if rate is not None:
            given["rate"] = _rate("--rate", rate)
        if uplink is not None:
            given["uplink"] = _rate("--uplink", uplink)
            given["racks"] = tuple(rack.model_copy(update={"uplink": None}) for rack in file.racks)
        file = file.model_copy(update=given)
        total = sum(len(rack.hosts) for rack in file.racks)
        if hosts is None or hosts.strip().isdecimal():
            count, named = min(total, HOSTS) if hosts is None else int(hosts), None
        else:
            named = _by_rack(file, flags.read("--hosts", hostlists.expand, hosts), path)
            count = sum(named)
        if not 2 <= count <= total:
            raise UsageError(
                f"a job on the network has 2 hosts or more, and {path} has {total}; "
                f"so it cannot have {count}"
            )
        return cls(path, file, count, named, _ecn(ecn), rail_optimized)

    @property
    def rate(self) -> int:
        return self.file.rate or RATE

    @property
    def nics(self) -> int:
        return self.file.nics or 1

    @property
    def rails(self) -> int:
        """The NICs of a host that are simulated. Rails that share no switch all behave alike."""
        return 1 if self.rail_optimized else self.nics

    @property
    def spines(self) -> int:
        links = racks.uplinks(self.file, self.rate, self.nics)
        return max(1, round(links * self.rails / self.nics))

    @property
    def default_seeds(self) -> int:
        return 3 if self.hosts * self.rails <= _FEW_NICS else 1

    def share(self, case: Case) -> int:
        """The size for one NIC. An AllReduce is divided among a host's."""
        return case.size // self.nics // 4 * 4 if case.collective == "all_reduce" else case.size

    def is_affordable(self, case: Case) -> bool:
        nics = self.hosts * self.rails
        return nics * self.share(case) * self.default_seeds <= _AFFORDABLE_BYTES

    def cases(
        self, placement: str, collective: str, first: str | None, last: str | None, factor: int
    ) -> list[Case]:
        placements = _choose("--placement", placement, PLACEMENTS)
        if len(placements) > 1 and self.is_under_one_switch("random"):
            placements = ("racks",)  # Every order is the same.
        least = None if first is None else read_bytes("-b", first)
        most = max(least or 0, _LAST_SIZE) if last is None else read_bytes("-e", last)
        smallest = 4 * self.hosts * self.nics * self.rails
        sizes = [max(smallest, min(_FIRST_SIZE, most)) if least is None else least]
        if not smallest <= sizes[0] <= most <= _SIZE_MAX:
            raise UsageError(
                f"-b and -e must lie between {smallest} and 16G, the smaller one first"
            )
        while sizes[-1] * factor <= most:
            sizes.append(sizes[-1] * factor)
        collectives = _choose("--collective", collective, COLLECTIVES)
        return [
            case
            for case in map(Case._make, product(placements, collectives, sizes))
            if last is not None
            or case.size == sizes[0]
            or case.collective == "all_reduce"
            or self.is_affordable(case)
        ]

    def stand_in(self, case: Case, cases: Sequence[Case]) -> Case:
        """The case to simulate. An all-to-all among the same hosts joins the same pairs."""
        first = case._replace(placement=cases[0].placement)
        whole = self.hosts == sum(len(rack.hosts) for rack in self.file.racks)
        return first if case.collective == "alltoall" and (whole or self.named) else case

    def is_under_one_switch(self, placement: str) -> bool:
        possible = self.in_racks(placement, 0) if placement == "racks" else self.named
        return sum(map(bool, possible or self.file.racks)) == 1

    def in_racks(self, placement: str, seed: int) -> Sequence[int]:
        """How many of its hosts each rack has: scattered, or else in the fewest racks and pods."""
        if self.named is not None:
            return self.named
        sizes = [len(rack.hosts) for rack in self.file.racks]
        pods = sorted(self.file.racks_by_pod(), key=lambda pod: -sum(sizes[rack] for rack in pod))
        order = (rack for pod in pods for rack in sorted(pod, key=lambda rack: -sizes[rack]))
        places = [rack for rack in order for _ in range(sizes[rack])]
        if placement == "random":
            places = _shuffled(places, seed)
        taken = Counter(places[: self.hosts])
        return [taken[rack] for rack in range(len(sizes))]

    def scenario(self, case: Case, seed: int) -> Scenario:
        """Each NIC is a simulated host, and the NICs of one number form a group."""
        nics = [hosts * self.rails for hosts in self.in_racks(case.placement, seed)]
        fields = racks.shape(self.file, nics, self.spines) | _LOSSLESS
        fields |= {"rate": f"{self.rate} bit/s", "ecn": self.ecn}
        topology = _validated(Topology, fields, str(self.path))
        # A port also needs room for what arrives after a pause, which grows with the rate.
        ports = fabric.switch_ports(topology) * max(1, self.rate / RATE)
        buffer = min(max(Pfc().buffer, round(ports * _BUFFER_PER_PORT)), 2**31)
        topology = topology.model_copy(update={"pfc": Pfc(buffer=buffer)})
        by_rack = iter(
            sorted(range(topology.hosts), key=lambda h: (topology.pod_of(h), topology.leaf_of(h)))
        )
        nodes = [list(islice(by_rack, self.rails)) for _ in range(self.hosts)]
        if case.placement == "random":
            nodes = _shuffled(nodes, seed)
        workload = {
            "pattern": case.collective,
            "size": self.share(case),
            "groups": self.rails,
            "hosts": [node[rail] for rail in range(self.rails) for node in nodes],
        }
        whole = {"name": "advise", "topology": topology, "workload": workload}
        return _validated(Scenario, whole, str(self.path))


def _validated(model: type[schema.Model], fields: dict[str, Any], label: str) -> schema.Model:
    return schema.validate(model, yaml_file.Document(label, fields))


def _shuffled(items: list[Any], seed: int) -> list[Any]:
    rng = random.Random(seed)
    return sorted(items, key=lambda _: rng.random())  # unlike shuffle, the same in every Python


def _choose(flag: str, typed: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    if (name := names.find(typed, (*choices, "both"))) is None:
        raise UsageError(f"{flag} {typed!r} is unknown; choose {', '.join(choices)} or both")
    return choices if name == "both" else (name,)


def _rate(flag: str, text: str) -> int:
    if not 10**8 <= (rate := flags.read(flag, units.parse_rate, text)) <= 10**15:
        raise UsageError(f"{flag} {text} is not a cluster's rate; write it like 400G")
    return rate


def _ecn(text: str) -> Ecn | None:
    name = names.find(text, (*ECN_PROFILES, "none", "off"))
    if name in ("none", "off"):
        return None
    if name is None and len(parts := text.split(",")) != 3:
        raise UsageError(
            f"--ecn {text!r} is unknown; choose {', '.join(ECN_PROFILES)} or none, "
            "or give MIN,MAX,SHARE like 150kB,1500kB,100%"
        )
    fields = ECN_PROFILES[name] if name else dict(zip(Ecn.model_fields, parts, strict=True))
    return _validated(Ecn, fields, "--ecn")


def _by_rack(file: "TopologyFile", hosts: list[str], path: Path) -> list[int]:
    distinct = dict.fromkeys(host.lower() for host in hosts)
    found = {host: file.find([host]) for host in distinct}
    if missing := [host for host, listed in found.items() if listed is None]:
        raise UsageError(f"--hosts: {missing[0]} is in no rack of {path}")
    listed = set(found.values())
    return [len(listed.intersection(rack.hosts)) for rack in file.racks]
