"""The fields of a scenario file. Sizes are bytes, rates bits per second, and times seconds."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, combinations
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from uccl_bench import units
from uccl_parsing.schema import (
    HOSTS_MAX,
    Bytes,
    Count,
    Index,
    Name,
    Rate,
    Seconds,
    Share,
    not_boolean,
)
from uccl_parsing.schema import Section as _Section
from uccl_parsing.schema import normalize as _word
from uccl_scheduler import ALGORITHMS

VERSION = 1
NICS_MAX = 8  # of a host, which is as many as an engine can have
_RATE_MIN = 100_000
_COLLECTIVES = {"allreduce": "all_reduce", "alltoall": "all_to_all", "broadcast": "broadcast"}
_SIMULATED_TOPOLOGY = (
    "pods delay ecn pfc wire control_class timestamps host_delay host_jitter host_pause"
)
_SIMULATED_WORKLOAD = "victim shuffle groups placement warm_ups start_together hosts"
# The marking that each vendor's manual gives for RoCE.
ECN_PROFILES = {
    "nvidia": {"min": "150 kB", "max": "1500 kB", "probability": "100%"},
    "cisco": {"min": "150 kB", "max": "3000 kB", "probability": "7%"},
    "sonic": {"min": "1 MiB", "max": "2 MiB", "probability": "5%"},
}


def _spine(value: object) -> object:
    return None if _word(value) == "all" else not_boolean(value)


def _all(value: object) -> object:
    return "all" if _word(value) == "all" else not_boolean(value)


def _nics(value: object) -> int | tuple[int, ...]:
    """Reads a count, or a rate for each NIC: in a list, or with commas as a flag gives them."""
    given = not_boolean(value)
    if isinstance(given, str):
        given = int(given) if given.strip().isdecimal() else given.split(",")
    if isinstance(given, list | tuple) and 1 <= len(given) <= NICS_MAX:
        rates = tuple(map(units.parse_rate, given))
        if min(rates) < _RATE_MIN:
            raise ValueError(f"each rate must be at least {units.format_rate(_RATE_MIN)}")
        return rates
    if isinstance(given, int) and 1 <= given <= NICS_MAX:
        return given
    raise ValueError(f"expected 1 to {NICS_MAX} NICs, as a count or as rates, like [200M, 100M]")


def _ecn_profile(value: object) -> object:
    if value is None or isinstance(value, dict | Ecn):
        return value
    if (name := str(_word(value))) not in ECN_PROFILES:
        raise ValueError(f"expected {', '.join(ECN_PROFILES)} or {{min, max, probability}}")
    return ECN_PROFILES[name]


class Ecn(_Section):
    """Marks rise from none at a queue of `min` to `probability` at `max`; beyond it, all."""

    min: Bytes
    max: Annotated[Bytes, Field(ge=1)]
    probability: Annotated[Share, Field(gt=0, le=1)] = 1.0

    @model_validator(mode="after")
    def _check(self) -> "Ecn":
        if self.min > self.max:
            raise ValueError("min must not be above max")
        return self


_Interval = Annotated[Seconds, Field(ge=1e-7, le=1)]
_Fraction = Annotated[Share, Field(ge=1e-6, le=1)]


class Dcqcn(_Section):
    """The NICs' constants, by default the HPCC simulator's. Rates are shares of the link's."""

    gain: _Fraction = 1 / 256
    alpha_timer: _Interval = 1e-6
    decrease_timer: _Interval = 4e-6
    increase_timer: _Interval = 300e-6
    additive_step: _Fraction = 0.0002
    hyper_step: _Fraction = 0.002
    min_rate: _Fraction = 0.001


class HostPause(_Section):
    """The workload's processes on these hosts stop `at` this time into each round, for `length`."""

    hosts: Annotated[tuple[Index, ...], Field(min_length=1)] = (0,)
    length: Annotated[Seconds, Field(ge=1e-7, le=10)]
    at: Annotated[Seconds, Field(le=3600)] = 0.0
    every: Annotated[Seconds, Field(le=3600)] | None = None

    @model_validator(mode="after")
    def _check(self) -> "HostPause":
        if self.every is not None and self.every < 1.01 * self.length:
            raise ValueError("every must be over 1% longer than length, or the process never runs")
        return self

    def describe(self) -> str:
        every = f" in every {units.format_seconds(self.every)}" if self.every else ""
        hosts = " and ".join(map(str, self.hosts))
        return f"host {hosts} paused for {units.format_seconds(self.length)}{every}"


class Pfc(_Section):
    """A link is paused once its packets fill `share` of what is free in a switch's `buffer`."""

    buffer: Annotated[Bytes, Field(le=2**31)] = 32_000_000
    share: Annotated[Share, Field(gt=0, le=8)] = 1 / 8


class Topology(_Section):
    """Every NIC of host h is attached to leaf h % leaves, and leaf l is in pod l % pods.

    A leaf has one link to each of its pod's spines, and core c to spine c % spines of each pod.
    """

    hosts: Annotated[Count, Field(ge=2, le=HOSTS_MAX)] = 8
    leaves: Annotated[Count, Field(ge=2)] = 2
    spines: Count = 4
    rate: Annotated[Rate, Field(ge=_RATE_MIN)] = 200_000_000
    mtu: Annotated[Bytes, Field(ge=1280, le=65_000)] = 9000
    buffer: Bytes = 128 * 1024
    collide: bool = False
    nics: Annotated[int | tuple[int, ...], BeforeValidator(_nics)] = 1  # a count, or their rates
    stripe: bool = True  # otherwise the first NIC carries everything, and the others are spares
    rails: Annotated[Literal["routed", "isolated"], BeforeValidator(_word)] = "routed"
    # Only the simulator takes these.
    pods: Count = 1
    cores: Index = 0
    delay: Annotated[Seconds, Field(le=0.1)] = 1e-6
    ecn: Annotated[Ecn | None, BeforeValidator(_ecn_profile)] = None
    dcqcn: Dcqcn | None = None
    pfc: Pfc | None = None
    wire: Annotated[Literal["udp", "ud", "direct"], BeforeValidator(_word)] = "udp"
    control_class: bool = False
    timestamps: bool = True  # each completion says when it was made
    host_delay: Annotated[Seconds, Field(le=1)] = 0.0
    host_jitter: Annotated[Seconds, Field(le=1)] = 0.0
    host_pause: HostPause | None = None

    @model_validator(mode="after")
    def _check(self) -> "Topology":
        if self.buffer < self.frame_bytes:
            raise ValueError(
                f"a buffer of {self.buffer} bytes cannot hold one frame of {self.frame_bytes}; "
                "raise buffer or lower mtu"
            )
        if self.leaves > self.hosts:
            raise ValueError(f"{self.leaves} leaves need at least as many hosts, not {self.hosts}")
        if self.leaves % self.pods:
            raise ValueError(f"{self.leaves} leaves cannot be shared equally by {self.pods} pods")
        if (self.cores > 0) != (self.pods > 1) or self.cores % self.spines:
            raise ValueError(
                f"several pods need cores, a multiple of the {self.spines} spines in each; "
                "one pod takes none"
            )
        if max(self.leaves * self.spines, self.pods * self.cores) > 4 * HOSTS_MAX:
            raise ValueError(f"a tier may have {4 * HOSTS_MAX} links; use fewer spines or cores")
        if self.dcqcn and not self.ecn:
            raise ValueError("dcqcn acts only on marks, so it needs ecn")
        if self.host_pause and max(self.host_pause.hosts) >= self.hosts:
            raise ValueError(f"host_pause.hosts: the hosts are 0 to {self.hosts - 1}")
        if self.nic_count == 1 and (not self.stripe or self.rails != "routed"):
            raise ValueError("stripe and rails apply only to several NICs; set nics to 2 or more")
        return self

    @property
    def nic_rates(self) -> tuple[int, ...]:
        return (self.rate,) * self.nics if isinstance(self.nics, int) else self.nics

    @property
    def nic_count(self) -> int:
        return len(self.nic_rates)

    @property
    def striped_nics(self) -> int:
        """How many NICs of a host, from the first, carry traffic while none is cut."""
        return self.nic_count if self.stripe else 1

    @property
    def host_rate(self) -> int:
        return sum(self.nic_rates[: self.striped_nics])

    @property
    def frame_bytes(self) -> int:
        return self.mtu + 14

    @property
    def payload_bytes(self) -> int:
        """What a full frame holds after the Ethernet, IP and UDP headers."""
        return self.mtu - 28

    @property
    def payload_rate(self) -> float:
        """The payload that one host can send, in bytes per second."""
        return self.payload_at(self.host_rate)

    def payload_at(self, rate: float) -> float:
        """The bytes of payload in a second, at this many bits per second."""
        return rate / 8 * self.payload_bytes / self.frame_bytes

    @property
    def burst_bytes(self) -> int:
        """The size of the lab's token buckets, which must outlast a late timer."""
        return max(20_000, 2 * self.frame_bytes, self.rate // 50_000)

    def leaf_of(self, host: int) -> int:
        return host % self.leaves

    def pod_of(self, host: int) -> int:
        return host % self.pods

    def hops(self, a: int, b: int) -> int:
        """The links on a path between two hosts."""
        return 2 + 2 * (self.leaf_of(a) != self.leaf_of(b)) + 2 * (self.pod_of(a) != self.pod_of(b))

    def links_of_leaf(self, leaf: int, direction: str) -> list["Link"]:
        first = leaf % self.pods * self.spines
        return [Link(first + spine, "leaf", leaf, direction) for spine in range(self.spines)]

    def links_of_pod(self, pod: int, direction: str) -> list["Link"]:
        first = pod * self.spines
        return [Link(first + c % self.spines, "core", c, direction) for c in range(self.cores)]

    def describe(self) -> str:
        parts = [f"{self.hosts} hosts", f"{self.leaves} leaves", f"{self.spines} spines"]
        if self.pods > 1:
            parts[-1] += f" in each of {self.pods} pods, {self.cores} cores"
        parts += [units.format_rate(self.rate), f"MTU {self.mtu}"]
        if self.nics != 1:
            parts.append(self._describe_nics())
        if self.pfc:
            parts.append(f"PFC with {units.format_bytes(self.pfc.buffer)} per switch")
        else:
            parts.append(f"{units.format_bytes(self.buffer)} per port")
        if self.ecn:
            low, high = map(units.format_bytes, (self.ecn.min, self.ecn.max))
            parts.append(f"ECN from {low} to {high}")
        if self.wire != "udp":
            parts.append(f"wire {self.wire}")
        if self.host_delay:
            parts.append(f"{units.format_seconds(self.host_delay)} of host delay")
        if self.host_jitter:
            parts.append(f"up to {units.format_seconds(self.host_jitter)} of jitter")
        if not self.timestamps:
            parts.append("no timestamps")
        if self.host_pause:
            parts.append(self.host_pause.describe())
        return ", ".join(parts)

    def _describe_nics(self) -> str:
        text = f"{self.nic_count} NIC{'s' * (self.nic_count > 1)} a host"
        if not isinstance(self.nics, int):
            text += f" at {' and '.join(map(units.format_rate, self.nics))}"
        if self.nic_count > 1:
            use = "striped" if self.stripe else "all but one spare"
            text += f" ({use}, on {self.rails} rails)"
        return text


class Link(NamedTuple):
    """One direction of the link between a spine, counted over all pods, and a leaf or a core."""

    spine: int
    kind: str  # of the other switch
    other: int
    direction: str  # up, towards the cores, or down

    @property
    def leaves_spine(self) -> bool:
        return (self.kind == "core") == (self.direction == "up")


class Urgent(_Section):
    """A second AllReduce, of high priority, that begins `at` this time into the first."""

    size: Annotated[Bytes, Field(ge=4, multiple_of=4)]
    at: Annotated[Seconds, Field(le=3600)] = 0.0


class Workload(_Section):
    pattern: Annotated[
        Literal["allreduce", "alltoall", "broadcast", "permutation", "incast", "pairs", "weights"],
        BeforeValidator(_word),
    ]
    size: Annotated[Bytes, Field(ge=1)]
    receivers: Count = 1
    pairs: tuple[tuple[Index, Index], ...] = ()
    algorithm: str | None = None
    racks: bool = False  # the planner is told which hosts share a leaf
    urgent: Urgent | None = None
    trainers: Count | None = None  # the first hosts; by default an eighth of all
    tensors: Annotated[Count, Field(le=100_000)] = 1
    # Only the simulator takes these.
    victim: tuple[Index, Index] | None = None  # a sender and a receiver that sit out an incast
    shuffle: bool = False  # each seed puts the hosts in another order
    groups: Count = 1  # of consecutive hosts, each of which runs the pattern
    hosts: tuple[Index, ...] = ()  # those that take part, if not all
    placement: Annotated[Literal["random", "racks", "rails"] | None, BeforeValidator(_word)] = None
    warm_ups: Annotated[Index, Field(le=1000)] | None = None  # also has the first round timed
    start_together: bool = False  # receives wait for the clock, as a collective's always do

    @model_validator(mode="after")
    def _check(self) -> "Workload":
        if self.receivers > 1 and self.pattern != "incast":
            raise ValueError("receivers applies only to the pattern incast")
        if (self.trainers or self.tensors > 1) and self.pattern != "weights":
            raise ValueError("trainers and tensors apply only to the pattern weights")
        fixed = self.pattern in ("incast", "pairs", "weights")
        if (self.hosts or self.order or self.groups > 1) and fixed:
            raise ValueError(
                f"hosts, placement, shuffle and groups do not apply to the pattern {self.pattern}"
            )
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("each of the hosts must appear once")
        if self.shuffle and self.order != "random":
            raise ValueError(f"shuffle means placement: random, so remove it to have {self.order}")
        if self.order == "rails" and self.groups == 1:
            raise ValueError("placement: rails needs groups, the number of NICs in a node")
        if self.victim and (self.pattern != "incast" or len({0, *self.victim}) < 3):
            raise ValueError("victim applies only to an incast, and names two hosts other than 0")
        if bool(self.pairs) != (self.pattern == "pairs"):
            raise ValueError("the pattern pairs, and no other, takes pairs: [[sender, receiver]]")
        if len(set(self.pairs)) < len(self.pairs) or any(a == b for a, b in self.pairs):
            raise ValueError("each of the pairs must appear once, and name two different hosts")
        if self.pattern == "allreduce" and self.size % 4:
            raise ValueError("an allreduce sums float32 values, so size must be a multiple of 4")
        if (self.algorithm or self.racks) and not self.is_collective:
            raise ValueError(f"algorithm and racks apply only to {', '.join(_COLLECTIVES)}")
        if self.algorithm and self.algorithm not in (
            names := ("auto", *ALGORITHMS[self.collective])
        ):
            raise ValueError(f"the algorithms of {self.pattern} are {', '.join(names)}")
        if self.urgent and self.pattern != "allreduce":
            raise ValueError("urgent applies only to the pattern allreduce")
        return self

    @property
    def order(self) -> str | None:
        """The placement, however it was written."""
        return self.placement or ("random" if self.shuffle else None)

    @property
    def collective(self) -> str:
        """The scheduler's name for the pattern."""
        return _COLLECTIVES[self.pattern]

    @property
    def is_collective(self) -> bool:
        return self.pattern in _COLLECTIVES

    @property
    def is_planned(self) -> bool:
        """Whether the baseline follows a plan too, rather than start every transfer at once."""
        return self.pattern in ("allreduce", "broadcast") or bool(self.algorithm)

    @property
    def planned_by(self) -> str:
        return self.algorithm or ("ring" if self.pattern == "allreduce" else "auto")

    def describe(self) -> str:
        into = f" into {self.receivers} processes" if self.receivers > 1 else ""
        into += f" in {self.tensors} tensors" if self.tensors > 1 else ""
        into += f" from {self.trainers} of the hosts" if self.trainers else ""
        into += f" ({self.algorithm})" if self.algorithm else ""
        into += f" beside an urgent {units.format_bytes(self.urgent.size)}" if self.urgent else ""
        into += f" among {len(self.hosts)} hosts" if self.hosts else ""
        into += f" in each of {self.groups} groups" if self.groups > 1 else ""
        into += " beside a flow from host {} to {}".format(*self.victim) if self.victim else ""
        orders = {"random": ", in random order", "racks": ", in rack order", "rails": ", on rails"}
        into += orders[self.order] if self.order else ""
        return f"{self.pattern} of {units.format_bytes(self.size)}{into}"


class Job(_Section):
    """Another job on the fabric, in processes of its own. It starts with each round."""

    transport: Name | None = None  # by default, the one that the scenario's own workload runs on
    workload: Workload

    @model_validator(mode="after")
    def _check(self) -> "Job":
        own = self.workload
        if own.urgent or own.victim or own.start_together or own.warm_ups is not None:
            raise ValueError(
                "urgent, victim, start_together and warm_ups belong in the scenario's own workload"
            )
        return self

    def describe(self) -> str:
        on = f", on {self.transport}" if self.transport else ""
        return f"another job's {self.workload.describe()}{on}"


class Fault(_Section):
    """Something wrong with one spine, or with all, from `at` until `until`.

    `leaf` or `core`, and `direction`, narrow it to some of the spine's links. A cut is instead of
    one NIC of some hosts: the leaf drops all that it sends or is sent, but it keeps its carrier.
    """

    kind: Annotated[Literal["slow", "blackhole", "loss", "pause", "cut"], BeforeValidator(_word)]
    spine: Annotated[Index | None, BeforeValidator(_spine)] = None
    at: Seconds = 0.0
    until: Seconds | None = None
    speed: Share | None = None
    share: Share | None = None
    hosts: tuple[Index, ...] = ()
    nic: Index = 0
    every: Seconds | None = None  # from the start of one cut to the start of the next
    times: Annotated[Count, Field(le=1000)] = 1
    # Only the simulator takes these, and the kind pause.
    leaf: Annotated[Index | Literal["all"] | None, BeforeValidator(_all)] = None
    core: Annotated[Index | Literal["all"] | None, BeforeValidator(_all)] = None
    direction: Annotated[Literal["both", "up", "down"], BeforeValidator(_word)] = "both"

    @model_validator(mode="after")
    def _check(self) -> "Fault":
        for kind, field, example in (("slow", "speed", "25%"), ("loss", "share", "1%")):
            value = getattr(self, field)
            if (value is not None) != (self.kind == kind):
                raise ValueError(f"the kind {kind}, and no other, takes {field}, like {example}")
            if value is not None and not 1e-6 <= value < 1:
                raise ValueError(f"{field} must lie between 0 and 100%, like {example}")
        if self.until is not None and self.until <= self.at:
            raise ValueError("until must be later than at")
        if self.leaf is not None and self.core is not None:
            raise ValueError("give leaf or core, not both; two faults can name both")
        if self.direction != "both" and self.is_of_switch:
            raise ValueError("direction needs a leaf or a core, which may be all")
        if self.kind == "pause" and (self.until is None or not self.at):
            raise ValueError("a pause needs an at, later than 0, and an until")
        if self.kind == "blackhole" and (self.spine, self.core, self.until) == (None,) * 3:
            raise ValueError("a black hole on all spines needs an until; or name one spine")
        if self.kind == "cut":
            self._check_cut()
        elif self.hosts or self.nic or self.every is not None or self.times > 1:
            raise ValueError("only the kind cut takes hosts, nic, every and times")
        return self

    def _check_cut(self) -> None:
        if not self.hosts or self.spine is not None or not self.is_of_switch:
            raise ValueError("a cut takes hosts, like [0], and no spine, leaf or core")
        if (self.every is None) != (self.times == 1):
            raise ValueError("a cut that repeats takes both every and times, of 2 or more")
        if self.every is not None and (self.until is None or self.at + self.every <= self.until):
            raise ValueError("a cut that repeats needs an until, less than every after at")

    @property
    def spans(self) -> list[tuple[float, float]]:
        """When it begins and ends, each time."""
        shifts = (index * (self.every or 0.0) for index in range(self.times))
        return [(self.at + shift, (self.until or math.inf) + shift) for shift in shifts]

    @property
    def is_of_switch(self) -> bool:
        return self.leaf is None and self.core is None

    def touches(self, link: Link, time: float) -> bool:
        named = self.is_of_switch or getattr(self, link.kind) in ("all", link.other)
        return (
            named and self.direction in ("both", link.direction) and self.affects(link.spine, time)
        )

    def affects(self, spine: int, time: float) -> bool:
        ended = self.until is not None and time >= self.until
        return self.kind != "cut" and self.spine in (None, spine) and self.at <= time and not ended

    def describe(self) -> str:
        where = "every spine" if self.spine is None else f"spine {self.spine}"
        if not self.is_of_switch:
            kind, other = ("leaf", self.leaf) if self.core is None else ("core", self.core)
            link = "link" if self.direction == "both" else f"{self.direction}link"
            named = f"every {kind}" if other == "all" else f"{kind} {other}"
            where = f"the {link} between {where} and {named}"
        if self.kind == "cut":
            where = f"NIC {self.nic} of host {' and '.join(map(str, self.hosts))}"
        what = {
            "cut": "cut",
            "pause": "paused",
            "slow": f"at {100 * (self.speed or 0):g}% speed",
            "blackhole": "black-holed",
            "loss": f"losing {100 * (self.share or 0):g}%",
        }[self.kind]
        start = f" from {units.format_seconds(self.at)}" if self.at else ""
        end = f" until {units.format_seconds(self.until)}" if self.until else ""
        if self.every:
            end += f", {self.times} times at intervals of {units.format_seconds(self.every)}"
        return f"{where} {what}{start}{end}"


def combine(faults: Iterable[Fault]) -> tuple[float, float]:
    """The share of normal speed that these leave, and of packets that they let through."""
    speed = passed = 1.0
    for fault in faults:
        speed = min(speed, 0.0 if fault.kind == "pause" else fault.speed or 1.0)
        passed *= 0.0 if fault.kind == "blackhole" else 1 - (fault.share or 0.0)
    return speed, passed


class Scenario(_Section):
    name: Name
    description: str = ""
    topology: Topology = Topology()
    workload: Workload
    faults: tuple[Fault, ...] = ()
    jobs: Annotated[tuple[Job, ...], Field(max_length=255)] = ()

    @model_validator(mode="after")
    def _check(self) -> "Scenario":
        topology = self.topology
        spines = topology.spines * topology.pods
        for index, fault in enumerate(self.faults):
            if fault.spine is not None and fault.spine >= spines:
                raise ValueError(f"faults[{index}].spine: the spines are 0 to {spines - 1}")
            if not fault.is_of_switch and not any(fault.touches(x, fault.at) for x in self.links):
                raise ValueError(f"faults[{index}]: the topology has no such link")
            if any(host >= topology.hosts for host in fault.hosts):
                raise ValueError(f"faults[{index}].hosts: the hosts are 0 to {topology.hosts - 1}")
            if fault.nic >= topology.nic_count:
                raise ValueError(
                    f"faults[{index}].nic: the NICs are 0 to {topology.nic_count - 1}; "
                    "topology.nics gives more"
                )
        self._check_workload(self.workload, "workload")
        for index, job in enumerate(self.jobs):
            self._check_workload(job.workload, f"jobs[{index}].workload")
        last = self.changes[-1]
        for links in self._link_groups() if self.faults else ():
            if not any(math.prod(self.link_state(link, last)) for link in links):
                raise ValueError("faults: no spine is left working, so nothing could finish")
        self._check_nics_left(self.cut_nics(last))
        return self

    def _check_nics_left(self, cut: set[tuple[int, int]]) -> None:
        nics = range(self.topology.nic_count)
        left = {frozenset(nic for nic in nics if (host, nic) not in cut) for host, _ in cut}
        apart = self.topology.rails == "isolated" and not all(
            a & b for a, b in combinations(left, 2)
        )
        if apart or not all(left):
            raise ValueError(
                "faults: the cuts leave hosts that no NICs join, so nothing could finish; "
                "give a cut an until, or raise topology.nics"
            )

    def _check_workload(self, workload: Workload, where: str) -> None:
        hosts = self.topology.hosts
        used = len(workload.hosts) or hosts
        if any(host >= hosts for host in workload.hosts):
            raise ValueError(f"{where}.hosts: the hosts are 0 to {hosts - 1}")
        if used % workload.groups or used < 2 * workload.groups:
            field = "groups" if used > 1 else "hosts"
            raise ValueError(f"{where}.{field}: {used} hosts make no such groups of two or more")
        if any(max(pair) >= hosts for pair in workload.pairs):
            raise ValueError(f"{where}.pairs: the hosts are 0 to {hosts - 1}")
        if workload.victim and (max(workload.victim) >= hosts or hosts < 4):
            raise ValueError(f"{where}.victim: needs 4 hosts or more; they are 0 to {hosts - 1}")
        if (workload.trainers or 0) >= hosts:
            raise ValueError(f"{where}.trainers: that leaves no worker among the {hosts} hosts")
        if workload.size < 4 * used * workload.receivers:
            raise ValueError(f"{where}.size: too small to share among {used} hosts")

    @property
    def trainers(self) -> int:
        return self.workload.trainers or max(1, self.topology.hosts // 8)

    @property
    def group_size(self) -> int:
        return (len(self.workload.hosts) or self.topology.hosts) // self.workload.groups

    def other_jobs(self, transport: str) -> list[tuple["Scenario", str]]:
        """Each other job as a scenario of its own, and its transport in a run of this one."""
        return [
            (
                self.model_copy(update={"workload": job.workload, "jobs": ()}),
                (job.transport or transport).lower(),
            )
            for job in self.jobs
        ]

    @property
    def changes(self) -> list[float]:
        """The start, and each later time at which the fabric changes."""
        times = {time for fault in self.faults for span in fault.spans for time in span}
        return sorted({0.0, *times} - {math.inf})

    @property
    def cuts(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind == "cut"]

    @property
    def cut_hosts(self) -> set[int]:
        return {host for cut in self.cuts for host in cut.hosts}

    def cut_nics(self, time: float) -> set[tuple[int, int]]:
        """The host and the number of each NIC that is cut at this time."""
        cuts = (cut for cut in self.cuts if any(start <= time < end for start, end in cut.spans))
        return {(host, cut.nic) for cut in cuts for host in cut.hosts}

    def _link_groups(self) -> Iterator[list[Link]]:
        """The parallel links up from each leaf and each pod, and then those down to each."""
        topology = self.topology
        for direction in ("up", "down"):
            yield from (topology.links_of_leaf(leaf, direction) for leaf in range(topology.leaves))
            if topology.cores:
                yield from (topology.links_of_pod(pod, direction) for pod in range(topology.pods))

    @property
    def links(self) -> Iterator[Link]:
        return chain.from_iterable(self._link_groups())

    @property
    def simulator_only(self) -> list[str]:
        """The fields, among those given, that the lab cannot honour."""
        sections = [
            ("topology", self.topology, _SIMULATED_TOPOLOGY),
            ("workload", self.workload, _SIMULATED_WORKLOAD),
            *((f"faults[{i}]", fault, "leaf core") for i, fault in enumerate(self.faults)),
            *(
                (f"jobs[{i}].workload", job.workload, _SIMULATED_WORKLOAD)
                for i, job in enumerate(self.jobs)
            ),
        ]
        return [
            f"{where}.{name}"
            for where, section, names in sections
            for name in names.split()
            if getattr(section, name) != type(section).model_fields[name].default
        ] + [f"faults[{i}].kind" for i, fault in enumerate(self.faults) if fault.kind == "pause"]

    def spine_state(self, spine: int, time: float) -> tuple[float, float]:
        """The spine's share of its normal speed, and the share of packets that it lets through."""
        return combine(fault for fault in self.faults if fault.affects(spine, time))

    def link_state(self, link: Link, time: float) -> tuple[float, float]:
        """The link's share of its normal speed, and the share of packets that it lets through."""
        return combine(fault for fault in self.faults if fault.touches(link, time))

    def describe(self) -> str:
        parts = [self.workload.describe(), self.topology.describe()]
        return "; ".join(parts + [each.describe() for each in self.faults + self.jobs])
