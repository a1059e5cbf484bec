"""Who wins each case, and what follows from that for a placement."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, mode
from typing import Literal, NamedTuple

from uccl_bench.advice.question import Case, Job
from uccl_bench.advice.timing import OURS, STOCK, TUNED, Setting, Timed
from uccl_bench.results.model import Run

# A smaller difference counts as none, because the simulator is trusted no further.
MARGIN = 1.10

Winner = Literal["plugin", "plugin_or_tuned", "tuned", "stock", "tie", "unknown"]
Recommendation = Literal["plugin", "plugin_or_tuned", "tuned", "stock", "unknown"]


class Time(NamedTuple):
    setting: Setting
    seconds: float  # the mean over the seeds; infinite if a run failed
    algorithm: str | None  # the fastest for most seeds


@dataclass
class Row:
    case: Case
    runs: Mapping[Setting, Sequence[Run]]

    def time(self, setting: Setting) -> Time:
        runs = self.runs[setting]
        algorithm = mode(run.algorithm if isinstance(run, Timed) else None for run in runs)
        return Time(setting, fmean(run.seconds or math.inf for run in runs), algorithm)

    def _least(self, settings: Sequence[Setting]) -> Time:
        return min(map(self.time, settings), key=lambda time: time.seconds)

    @property
    def plugin(self) -> Time:
        return self.time(OURS)

    @property
    def stock(self) -> Time:
        return self._least(STOCK)

    @property
    def best(self) -> Time:
        return self._least((*STOCK, *TUNED))

    @property
    def is_whole(self) -> bool:
        """Whether every run finished. A failure of NCCL's model must not count as our gain."""
        return all(math.isfinite(self.time(setting).seconds) for setting in self.runs)

    @property
    def over_stock(self) -> float:
        """How many times as fast as stock NCCL the plugin is."""
        return self.stock.seconds / self.plugin.seconds

    @property
    def over_best(self) -> float:
        return self.best.seconds / self.plugin.seconds

    @property
    def winner(self) -> Winner:
        if not self.is_whole:
            return "unknown"
        if self.over_best >= MARGIN:
            return "plugin"
        if self.over_stock >= MARGIN and self.over_best * MARGIN > 1:
            return "plugin_or_tuned"
        if self.stock.seconds >= MARGIN * self.best.seconds:
            return "tuned"
        return "stock" if self.over_stock * MARGIN <= 1 else "tie"


@dataclass
class Verdict:
    placement: str
    rows: list[Row]

    def won_by(self, winner: Winner) -> list[Row]:
        return [row for row in self.rows if row.winner == winner]

    @property
    def losses(self) -> list[Row]:
        """Where loading the plugin makes a stock job slower."""
        return [row for row in self.rows if row.is_whole and row.over_stock * MARGIN <= 1]

    @property
    def recommendation(self) -> Recommendation:
        """Goes by the geometric mean of the rows that are not ties."""
        if self.won_by("unknown"):
            return "unknown"
        if not (rows := [row for row in self.rows if row.winner != "tie"]):
            return "stock"
        plugin, tuned = (_gain(rows, setting) for setting in (OURS, self.tuning))
        if plugin >= MARGIN and plugin * MARGIN > tuned:
            return "plugin" if plugin >= MARGIN * tuned else "plugin_or_tuned"
        return "tuned" if tuned >= MARGIN else "stock"

    @property
    def tuning(self) -> Setting:
        """The one setting that does best over all the rows, since a job can have only one."""
        rows = [row for row in self.rows if row.is_whole]
        return max((STOCK[-1], *TUNED), key=lambda each: _gain(rows, each) if rows else 0)


def _gain(rows: Sequence[Row], setting: Setting) -> float:
    return geometric_mean(row.stock.seconds / row.time(setting).seconds for row in rows)


class Advice:
    def __init__(
        self, job: Job, seeds: Sequence[int], runs: Mapping[Case, Mapping[Setting, Sequence[Run]]]
    ) -> None:
        self.job, self.seeds = job, seeds
        self.rows = [Row(case, own) for case, own in runs.items()]
        self.verdicts = [
            Verdict(placement, [row for row in self.rows if row.case.placement == placement])
            for placement in dict.fromkeys(case.placement for case in runs)
        ]
        self.runs = [run for row in self.rows for own in row.runs.values() for run in own]
        failed = (
            f"{run.transport}, seed {run.seed}: {run.error}" for run in self.runs if run.error
        )
        self.failures = [*dict.fromkeys(failed)]
