"""The table of results, as text cells that the terminal and the report both show."""

import os
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from uccl_bench import units
from uccl_bench.results.model import Results, Run
from uccl_bench.scenario import traffic
from uccl_bench.transports import OURS

_SATURATED = 0.95  # the share of all cores at which the CPU may have limited a run
_ONE_NIC_SHARE = 0.999  # a spare carries only greetings
_OWN_BOUND_FACTOR = 1.005  # an algorithm's bound is worth a note if it is this far above the ideal


class Column(NamedTuple):
    title: str
    field: str
    meaning: str
    pattern: str
    scale: float = 1
    summarise: Callable[[list[float]], float] = fmean

    def cell(self, runs: list[Run]) -> str:
        values = [value for run in runs if (value := getattr(run, self.field)) is not None]
        if self.field == "seconds" and len(values) < len(runs):
            return "failed" if len(runs) == 1 else f"{len(runs) - len(values)}-failed"
        return format(self.summarise(values) * self.scale, self.pattern) if values else "-"


_COLUMNS = (
    Column("seconds", "seconds", "until the slowest rank was done", "#.4g"),
    Column("of-ideal", "fraction_of_ideal", "ideal time over that; 0 if it failed", ".3f"),
    Column("first", "first_seconds", "seconds of the first round", "#.4g"),
    Column("cold", "cold_seconds", "seconds of connecting and the first round", "#.4g"),
    Column("others", "others_seconds", "seconds until the other jobs were done", "#.4g"),
    Column("share", "share", "of-ideal while every job was running", ".3f"),
    Column("others-share", "others_share", "the same, summed over the other jobs", ".3f"),
    Column("slowdown", "slowdown", "time over the best possible on a healthy fabric", ".3f"),
    Column("victim", "victim_slowdown", "the same, for the flow beside the incast", ".3f"),
    Column("urgent", "urgent_slowdown", "the urgent collective's time over its time alone", ".3f"),
    Column("faulted", "fraction_after_fault", "of-ideal, from the moment of the fault", ".3f"),
    Column("drops", "switch_drops", "packets that full switch ports dropped", ".0f"),
    Column("drop%", "drop_fraction", "those, as a share of the data packets", ".2f", 100),
    Column("queue-kB", "queue_bytes", "the deepest queue in a switch", ".0f", 1e-3),
    Column("pause-us", "pause_seconds", "PFC pauses of the link paused longest", ".0f", 1e6),
    Column("jain", "jain_fairness", "fairness among transfers; 1 is equal shares", ".3f"),
    Column("stall-ms", "longest_stall_seconds", "longest pause of a transfer", ".1f", 1e3, max),
    Column("back-ms", "recovery_seconds", "from a NIC's return to the old rate", ".0f", 1e3, max),
    Column("nic0%", "first_nic_share", "bytes that hosts sent by their first NIC", ".1f", 100),
    Column("wrong", "wrong", "bytes that differ from what was sent", ".0f", 1, sum),
    Column("cores", "cpu_cores", "CPU that the ranks used", ".2f"),
    Column("busy", "machine_cores", "CPU that the whole machine used", ".2f"),
    Column("resent%", "resent_fraction", "chunks that the engine sent again", ".2f", 100),
    Column("dup%", "duplicate_fraction", "chunks that arrived twice", ".2f", 100),
    Column("rc-resent%", "nic_resent_fraction", "packets that NICs sent again", ".2f", 100),
    Column("fenced", "pipes_fenced", "queue pairs that the engine rebuilt", ".0f", 1, sum),
)
# For each title: the field of `Tier`, its scale, and the digits after the point.
_TIER_COLUMNS = {
    "queue-kB": ("queue_bytes", 1e-3, 0),
    "mean-kB": ("mean_queue_bytes", 1e-3, 1),
    "drops": ("drops", 1, 0),
    "lost": ("losses", 1, 0),
    "marks": ("marks", 1, 0),
    "pauses": ("pauses", 1, 0),
    "all-paused-us": ("pause_seconds", 1e6, 0),
}
TIER_HEADER = ["transport", "tier", *_TIER_COLUMNS]


class Row(NamedTuple):
    cells: list[str]
    is_summary: bool


def columns(results: Results) -> list[Column]:
    """The columns in which some run has a figure."""
    return [column for column in _COLUMNS if column.cell(results.runs) != "-"]


def header(results: Results) -> list[str]:
    return ["transport", "seed", *(column.title for column in columns(results))]


def rows(results: Results) -> list[Row]:
    """Every run, and a summary after each transport that has several."""
    shown, table = columns(results), []
    for transport, runs in results.by_transport().items():
        groups = [(str(run.seed), [run]) for run in runs]
        for label, group in groups + ([("mean", runs)] if len(runs) > 1 else []):
            cells = [transport, label, *(column.cell(group) for column in shown)]
            table.append(Row(cells, label == "mean"))
    return table


def tier_rows(results: Results) -> list[Row]:
    table = []
    for transport, runs in results.by_transport().items():
        for name in runs[0].tiers:
            cells = [
                f"{fmean(getattr(run.tiers[name], field) for run in runs) * scale:.{digits}f}"
                for field, scale, digits in _TIER_COLUMNS.values()
            ]
            table.append(Row([transport, name.replace(" ", "-"), *cells], False))
    return table


def heading(results: Results) -> list[str]:
    limits = results.limits()
    after = limits.get("capacity_after_fault")
    return [
        f"{results.scenario.name} ({results.evidence}): {results.scenario.describe()}",
        f"Ideal is {units.format_seconds(limits['ideal_seconds'])}; the fabric's capacity is "
        f"{limits['capacity']:.3f} of ideal"
        + (f", and {after:.3f} from the moment of the fault" if after else ""),
    ]


def notes(results: Results) -> list[str]:
    means = {
        transport: fmean(run.fraction_of_ideal for run in runs)
        for transport, runs in results.by_transport().items()
    }
    ours = means.pop(OURS, 0.0)
    ratios = [f"{ours / mean:.2f}x {name}" for name, mean in means.items() if ours and mean]
    lines = [f"{OURS} ran at {', '.join(ratios)}"] if ratios else []
    ideal = traffic.ideal_seconds(results.scenario)
    bounds = {r.transport: r.fraction_of_ideal * r.seconds for r in results.runs if r.seconds}
    lines += [
        f"For {name}, of-ideal is against its algorithm's own bound of "
        f"{units.format_seconds(bound)}: the busiest link at line rate, with no latency"
        for name, bound in bounds.items()
        if bound > _OWN_BOUND_FACTOR * ideal
    ]
    failures: dict[tuple[str, str], list[str]] = {}
    for run in results.runs:
        if run.error:
            failures.setdefault((run.transport, run.error), []).append(str(run.seed))
    lines += [f"{name} failed (seed {', '.join(s)}): {why}" for (name, why), s in failures.items()]
    saturated = _SATURATED * (os.cpu_count() or 1)
    if busy := dict.fromkeys(
        r.transport for r in results.runs if (r.machine_cores or 0) > saturated
    ):
        lines.append(
            f"Every core was busy during {', '.join(busy)}, so CPU may have been the limit"
        )
    fault = traffic.first_late_fault(results.scenario) or 0.0
    if any(run.seconds is not None and run.seconds <= fault for run in results.runs):
        lines.append("Some runs ended before the fault began; raise --size")
    lines += _nic_notes(results)
    return lines + [f"{name} was skipped: {fix}" for name, fix in results.skipped.items()]


def _nic_notes(results: Results) -> Iterator[str]:
    def names(runs: Iterable[Run]) -> str:
        return ", ".join(dict.fromkeys(run.transport for run in runs))

    narrow = names(run for run in results.runs if (run.first_nic_share or 0) > _ONE_NIC_SHARE)
    if narrow and results.scenario.topology.striped_nics > 1:
        yield f"Only the first NIC was used by {narrow}, but the ideal counts them all"
    late = names(run for run in results.runs if run.seconds and run.recovery_seconds is None)
    if late and traffic.outage(results.scenario):
        yield f"Some runs of {late} ended before the old rate was back; raise --size"
