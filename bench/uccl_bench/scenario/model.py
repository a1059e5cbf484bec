"""The fields of a scenario file. Sizes are bytes, rates bits per second, and times seconds."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from uccl_bench import units
from uccl_scheduler._fields import (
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
from uccl_scheduler._fields import Section as _Section
from uccl_scheduler._fields import word as _word

VERSION = 1


def _spine(value: object) -> object:
    return None if _word(value) == "all" else not_boolean(value)


class Topology(_Section):
    """Every leaf has one link to every spine, and host h hangs from leaf h % leaves."""

    hosts: Annotated[Count, Field(ge=2, le=HOSTS_MAX)] = 8
    leaves: Annotated[Count, Field(ge=2)] = 2
    spines: Count = 4
    rate: Annotated[Rate, Field(ge=100_000)] = 200_000_000
    mtu: Annotated[Bytes, Field(ge=1280, le=65_000)] = 9000
    buffer: Bytes = 128 * 1024
    collide: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Topology":
        if self.buffer < self.frame_bytes:
            raise ValueError(
                f"a buffer of {self.buffer} bytes cannot hold one frame of {self.frame_bytes}; "
                "raise buffer or lower mtu"
            )
        if self.leaves > self.hosts:
            raise ValueError(f"{self.leaves} leaves need at least as many hosts, not {self.hosts}")
        return self

    @property
    def frame_bytes(self) -> int:
        return self.mtu + 14

    @property
    def payload_bytes(self) -> int:
        """What a full frame holds after the Ethernet, IP and UDP headers."""
        return self.mtu - 28

    @property
    def payload_rate(self) -> float:
        """Of one link, in bytes per second."""
        return self.rate / 8 * self.payload_bytes / self.frame_bytes

    def leaf_of(self, host: int) -> int:
        return host % self.leaves

    def describe(self) -> str:
        return (
            f"{self.hosts} hosts, {self.leaves} leaves, {self.spines} spines, "
            f"{units.format_rate(self.rate)}, MTU {self.mtu}, "
            f"{units.format_bytes(self.buffer)} per port"
        )


class Workload(_Section):
    pattern: Annotated[
        Literal["allreduce", "alltoall", "permutation", "incast", "pairs"], BeforeValidator(_word)
    ]
    size: Annotated[Bytes, Field(ge=1)]
    receivers: Count = 1
    pairs: tuple[tuple[Index, Index], ...] = ()

    @model_validator(mode="after")
    def _check(self) -> "Workload":
        if self.receivers > 1 and self.pattern != "incast":
            raise ValueError("receivers applies only to the pattern incast")
        if bool(self.pairs) != (self.pattern == "pairs"):
            raise ValueError("the pattern pairs, and no other, takes pairs: [[sender, receiver]]")
        if len(set(self.pairs)) < len(self.pairs) or any(a == b for a, b in self.pairs):
            raise ValueError("each of the pairs must appear once, and name two different hosts")
        if self.pattern == "allreduce" and self.size % 4:
            raise ValueError("an allreduce sums float32 values, so size must be a multiple of 4")
        return self

    def describe(self) -> str:
        into = f" into {self.receivers} processes" if self.receivers > 1 else ""
        return f"{self.pattern} of {units.format_bytes(self.size)}{into}"


class Fault(_Section):
    """Something wrong with one spine, or with all, from `at` until `until`."""

    kind: Annotated[Literal["slow", "blackhole", "loss"], BeforeValidator(_word)]
    spine: Annotated[Index | None, BeforeValidator(_spine)] = None
    at: Seconds = 0.0
    until: Seconds | None = None
    speed: Share | None = None
    share: Share | None = None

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
        if self.kind == "blackhole" and self.spine is None and self.until is None:
            raise ValueError("a black hole on all spines needs an until; or name one spine")
        return self

    def affects(self, spine: int, time: float) -> bool:
        ended = self.until is not None and time >= self.until
        return self.spine in (None, spine) and self.at <= time and not ended

    def describe(self) -> str:
        where = "every spine" if self.spine is None else f"spine {self.spine}"
        what = {
            "slow": f"at {100 * (self.speed or 0):g}% speed",
            "blackhole": "black-holed",
            "loss": f"losing {100 * (self.share or 0):g}%",
        }[self.kind]
        start = f" from {units.format_seconds(self.at)}" if self.at else ""
        end = f" until {units.format_seconds(self.until)}" if self.until else ""
        return f"{where} {what}{start}{end}"


class Scenario(_Section):
    name: Name
    description: str = ""
    topology: Topology = Topology()
    workload: Workload
    faults: tuple[Fault, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> "Scenario":
        hosts, spines = self.topology.hosts, self.topology.spines
        for index, fault in enumerate(self.faults):
            if fault.spine is not None and fault.spine >= spines:
                raise ValueError(f"faults[{index}].spine: the spines are 0 to {spines - 1}")
        if any(max(pair) >= hosts for pair in self.workload.pairs):
            raise ValueError(f"workload.pairs: the hosts are 0 to {hosts - 1}")
        last = self.changes[-1]
        if not any(math.prod(self.spine_state(spine, last)) for spine in range(spines)):
            raise ValueError("faults: no spine is left working, so nothing could finish")
        if self.workload.size < 4 * hosts * self.workload.receivers:
            raise ValueError(f"workload.size: too small to share among {hosts} hosts")
        return self

    @property
    def changes(self) -> list[float]:
        """The start, and each later time at which the fabric changes."""
        times = (time for fault in self.faults for time in (fault.at, fault.until or 0.0))
        return sorted({0.0, *times})

    def spine_state(self, spine: int, time: float) -> tuple[float, float]:
        """The spine's share of its normal speed, and the share of packets that it lets through."""
        speed = passed = 1.0
        for fault in self.faults:
            if fault.affects(spine, time):
                speed = min(speed, fault.speed or 1.0)
                passed *= 0.0 if fault.kind == "blackhole" else 1 - (fault.share or 0.0)
        return speed, passed

    def describe(self) -> str:
        parts = [self.workload.describe(), self.topology.describe()]
        return "; ".join(parts + [fault.describe() for fault in self.faults])
