"""The results of a scenario, and their JSON form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from uccl_bench import output
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario

_OPTIONAL = (
    *("first_seconds", "cold_seconds", "round_seconds", "job_seconds", "job_shares"),
    *("nic_bytes", "recovery_seconds"),
)


@dataclass
class Timeline:
    """Running totals, sampled at each of `seconds`."""

    seconds: list[float]
    spine_bytes: list[list[int]]  # by spine
    drops: list[int]


@dataclass
class Tier:
    """The links of one tier in one direction, in a simulated run."""

    queue_bytes: int  # the deepest queue
    mean_queue_bytes: float  # the mean queue that a departing packet left behind
    drops: int  # packets that a full queue dropped
    losses: int  # packets lost to faults
    marks: int  # ECN marks
    pauses: int  # PFC pauses
    pause_seconds: float  # summed over the links


@dataclass
class Run:
    """One transport with one seed. What was not measured, or does not apply, is None."""

    transport: str
    seed: int
    seconds: float | None = None  # until the slowest rank was done
    fraction_of_ideal: float = 0.0
    wrong: int | None = None  # bytes
    error: str | None = None  # why the run did not finish
    fraction_after_fault: float | None = None
    switch_drops: int | None = None
    drop_fraction: float | None = None
    jain_fairness: float | None = None
    longest_stall_seconds: float | None = None
    cpu_cores: float | None = None  # used by the ranks
    machine_cores: float | None = None  # busy with anything, the switches included
    slowdown: float | None = None  # `seconds` over a healthy fabric's best, a round trip included
    victim_slowdown: float | None = None  # the slowdown of the flow beside an incast
    urgent_slowdown: float | None = None  # the urgent collective's time over its time alone
    pause_seconds: float | None = None  # of the link that PFC paused for longest
    queue_bytes: int | None = None  # the deepest queue in any switch
    collective_seconds: list[float] = field(default_factory=list)  # until each was done
    tiers: dict[str, Tier] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    rank_seconds: list[float] = field(default_factory=list)
    timeline: Timeline | None = None
    # The JSON has these only where the scenario asks for them.
    first_seconds: float | None = None  # of the first round
    cold_seconds: float | None = None  # of connecting and the first round
    round_seconds: list[float] | None = None  # of each round, the warm-ups included
    job_seconds: list[float] | None = None  # until each other job was done
    # The fraction of its ideal rate that each job had until one was done, the workload's first.
    job_shares: list[float] | None = None
    nic_bytes: list[list[int]] | None = None  # that each NIC sent, by host
    recovery_seconds: float | None = None  # from a cut NIC's return until the old rate was back

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v is not None or k not in _OPTIONAL}

    @property
    def first_nic_share(self) -> float | None:
        total = sum(map(sum, self.nic_bytes or ()))
        return sum(host[0] for host in self.nic_bytes or ()) / total if total else None

    @property
    def others_seconds(self) -> float | None:
        return max(self.job_seconds) if self.job_seconds else None

    @property
    def share(self) -> float | None:
        return self.job_shares[0] if self.job_shares else None

    @property
    def others_share(self) -> float | None:
        return sum(self.job_shares[1:]) if self.job_shares else None

    @property
    def resent_fraction(self) -> float | None:
        return self._per_chunk("chunks_resent")

    @property
    def duplicate_fraction(self) -> float | None:
        return self._per_chunk("duplicates")

    @property
    def nic_resent_fraction(self) -> float | None:
        sent = self.counters.get("segments")
        return self.counters["segments_resent"] / sent if sent else None

    @property
    def pipes_fenced(self) -> int | None:
        return self.counters.get("pipes_fenced") if self.counters.get("segments") else None

    def _per_chunk(self, counter: str) -> float | None:
        sent = self.counters.get("chunks_sent")
        return self.counters.get(counter, 0) / sent if sent else None


@dataclass
class Results:
    evidence: str  # "lab" or "simulated"
    scenario: Scenario
    runs: list[Run] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what to install, by transport
    tuning: Mapping[str, float] = field(default_factory=dict)  # the constants that --tune changed

    def by_transport(self) -> dict[str, list[Run]]:
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            groups.setdefault(run.transport, []).append(run)
        return groups

    def limits(self) -> dict[str, float]:
        """The ideal time, and the fraction of the ideal that the fabric can carry."""
        transfers = traffic.transfers(self.scenario, self.runs[0].seed if self.runs else 1)
        limits = {
            "ideal_seconds": traffic.ideal_seconds(self.scenario),
            "capacity": traffic.capacity(self.scenario, 0.0, transfers),
        }
        if (fault := traffic.first_late_fault(self.scenario)) is not None:
            limits["capacity_after_fault"] = traffic.capacity(self.scenario, fault, transfers)
        return limits

    def to_json(self) -> dict[str, Any]:
        tuned = {name: str(value) for name, value in self.tuning.items()}
        return {
            "settings": output.provenance()["settings"] | tuned,
            "scenario": self.scenario.model_dump(mode="json"),
            **self.limits(),
            "skipped": self.skipped,
            "runs": [run.to_json() for run in self.runs],
        }
