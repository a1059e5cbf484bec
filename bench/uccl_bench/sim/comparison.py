"""Runs seeds of the family of scenarios beside NCCL, and sums up the ratios of their times."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import geometric_mean
from typing import Any

from uccl_bench import output, units
from uccl_bench.results.model import Run
from uccl_bench.scenario import family
from uccl_bench.sim import bound, memory, session
from uccl_bench.sim._cluster import Cluster
from uccl_bench.sim.run import simulate
from uccl_bench.sim.tuning import Tuning

# NCCL's own messages, with its default of one QP, and with other settings.
ONE_QP = ("nccl-1qp-2ch", "nccl-1qp-4ch")
_MORE_QPS = ("nccl-4qp-4ch", "nccl-16qp-split-4ch")
# NCCL's transport under our plan, which compares the transports alone. Real NCCL cannot do that, so
# this counts among its own settings only where the scenario names no plan.
SAME_PLAN = "nccl-1qp"
BASELINES = (*ONE_QP, *_MORE_QPS, SAME_PLAN)
_AGAINST = {
    "one_qp": "NCCL with 1 QP",
    "best": "the best of NCCL's settings",
    "same_plan": "1 QP on our plan",
}
# The most that our time may be over that of NCCL with 1 QP, and the most where that is short.
_LIMIT, _SHORT_LIMIT, _SHORT_SECONDS = 1.10, 1.25, 100e-6


@dataclass
class Outcome:
    """One seed's runs, summed up. A ratio is our time over NCCL's, so above 1 is a loss."""

    seed: int
    seconds: dict[str, float]  # by transport, of those that finished correctly
    failures: dict[str, str]  # by transport, for the others
    ratios: dict[str, float]  # for each of _AGAINST, unless a failure leaves nothing to compare
    bound_seconds: float  # which no transport can beat
    bound_ratios: dict[str, float]  # that time over NCCL's, so the least that `ratios` could be

    @property
    def is_beyond_limit(self) -> bool:
        theirs = self.bound_seconds / self.bound_ratios["one_qp"]
        return self.ratios["one_qp"] > (_SHORT_LIMIT if theirs < _SHORT_SECONDS else _LIMIT)


@cache
def _bound_seconds(seed: int) -> float:
    return bound.least_seconds(family.scenario(seed), seed)


@dataclass
class Comparison:
    transport: str
    tuning: Tuning = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    @property
    def names(self) -> tuple[str, ...]:
        return self.transport, *BASELINES

    def run(self, seeds: Sequence[int], jobs: int | None) -> None:
        count = len(seeds) * len(self.names)
        jobs = min(memory.runs_at_once(family.scenario(s), self.names, jobs, count) for s in seeds)
        session.run_each(self._simulate, self.names, seeds, jobs, self.runs, keep_going=True)

    def _simulate(self, name: str, seed: int, on_sample: Callable[[Cluster, float], None]) -> Run:
        run = simulate(family.scenario(seed), name, seed, on_sample=on_sample, tuning=self.tuning)
        return Run(name, seed, run.seconds, wrong=run.wrong, error=run.error)

    def outcomes(self) -> list[Outcome]:
        """The seeds that every transport has run, which after a Ctrl-C may not be all."""
        by_seed: dict[int, list[Run]] = {}
        for run in self.runs:
            by_seed.setdefault(run.seed, []).append(run)
        return [self._outcome(runs) for runs in by_seed.values() if len(runs) == len(self.names)]

    def _outcome(self, runs: list[Run]) -> Outcome:
        seed, seconds, failures, ratios, bound_ratios = runs[0].seed, {}, {}, {}, {}
        for run in runs:
            if run.seconds is None or run.wrong:
                why = run.error or f"{run.wrong} bytes too many or too few arrived"
                failures[run.transport] = why
            else:
                seconds[run.transport] = run.seconds
        one_qp = ONE_QP if family.scenario(seed).workload.is_planned else (*ONE_QP, SAME_PLAN)
        for against, names in zip(_AGAINST, (one_qp, one_qp + _MORE_QPS, [SAME_PLAN]), strict=True):
            theirs = [seconds[name] for name in names if name in seconds]
            if theirs and self.transport in seconds:
                ratios[against] = seconds[self.transport] / min(theirs)
                bound_ratios[against] = _bound_seconds(seed) / min(theirs)
        return Outcome(seed, seconds, failures, ratios, _bound_seconds(seed), bound_ratios)

    def summary(self) -> dict[str, dict[str, float]]:
        summary: dict[str, dict[str, float]] = {}
        for against in _AGAINST:
            if compared := [each for each in self.outcomes() if against in each.ratios]:
                ratios = [each.ratios[against] for each in compared]
                bounds = [each.bound_ratios[against] for each in compared]
                summary[against] = {
                    "geometric_mean": geometric_mean(ratios),
                    "bound_geometric_mean": geometric_mean(bounds),
                    "worst": max(ratios),
                    "slower": sum(ratio > 1 for ratio in ratios),
                    "seeds": len(ratios),
                }
                if against == "one_qp":
                    summary[against]["beyond_limit"] = sum(o.is_beyond_limit for o in compared)
        return summary

    def to_json(self) -> dict[str, Any]:
        tuned = {name: str(value) for name, value in self.tuning.items()}
        return {
            "settings": output.provenance()["settings"] | tuned,
            "transport": self.transport,
            "summary": self.summary(),
            "seeds": [
                vars(each) | {"scenario": family.scenario(each.seed).model_dump(mode="json")}
                for each in self.outcomes()
            ],
        }

    def describe(self, worst: int) -> str:
        """The `worst` seeds against one QP, and then the means and every failure."""
        outcomes = self.outcomes()
        compared = [each for each in outcomes if "one_qp" in each.ratios]
        compared.sort(key=lambda each: -each.ratios["one_qp"])
        lines = [
            f"# {self.transport} beside {', '.join(BASELINES)} (simulated)",
            "# A ratio is its time over NCCL's, so above 1 it is slower. The worst come first.",
            "# The bound is the least ratio to 1 QP that any transport could reach.",
            f"# {'seed':>6} {'to-1qp':>7} {'to-best':>7} {'to-plan':>7} {'bound':>7} {'time':>9}"
            "  scenario",
        ]
        for each in compared[:worst]:
            time = units.format_seconds(each.seconds[self.transport])
            ratios = " ".join(f"{each.ratios.get(name, math.nan):7.2f}" for name in _AGAINST)
            ratios += f" {each.bound_ratios['one_qp']:7.2f}"
            lines.append(f"{each.seed:8} {ratios} {time:>9}  {family.describe(each.seed)}")
        for against, figures in self.summary().items():
            lines.append(
                "# Against {0}: geometric mean {geometric_mean:.3f} (no transport could go below "
                "{bound_geometric_mean:.3f}), worst {worst:.2f}, "
                "slower on {slower} of {seeds} seeds".format(_AGAINST[against], **figures)
            )
        if compared:
            beyond = ", ".join(str(each.seed) for each in compared if each.is_beyond_limit)
            lines.append(
                f"# Seeds beyond {_LIMIT:.2f} of 1 QP, or {_SHORT_LIMIT:.2f} where that takes "
                f"under {units.format_seconds(_SHORT_SECONDS)}: {beyond or 'none'}"
            )
        failures = [
            f"# FAILED, and left out of the means: {name}, seed {each.seed}: {why}"
            for each in outcomes
            for name, why in each.failures.items()
        ]
        return "\n".join(lines + (failures or ["# No run failed."]))
