"""The pictures of a report. Each function draws into the figure or subfigure that it is given."""

from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from uccl_bench import units
from uccl_bench.payload import Array
from uccl_bench.results.model import Results, Run, Timeline
from uccl_bench.transports import OURS

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "svg.hashsalt": "report",  # so that the same results give the same file
    "text.parse_math": False,
}
PANELS_PER_ROW = 4

BLUE, _PALE, GREY, _RED, INK = "#0b66c3", "#8db9e6", "#aab0b8", "#c4362c", "#22262b"
_SPINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b5b95", "#8c8c3c")
_POINTS = 60  # at most, along the time axis of a panel


def completion(figure: FigureBase, results: Results) -> None:
    """Draws each transport's completion time, and beside it its drops."""
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2))
    groups, limits = results.by_transport(), results.limits()
    divisor, unit = units.time_unit(max(run.seconds or 0 for run in results.runs) or 1)
    for row, (name, runs) in enumerate(groups.items()):
        colour = BLUE if name == OURS else _PALE if name.startswith(OURS) else GREY
        times = [run.seconds / divisor for run in runs if run.seconds is not None]
        failed = len(runs) - len(times)
        label = f"{fmean(run.fraction_of_ideal for run in runs):.2f} of ideal" if times else ""
        if failed:
            label = ", ".join(filter(None, [label, f"{failed} of {len(runs)} runs failed"]))
        _bar(left, row, times, colour, label, _RED if failed else INK)
        drops = [100 * run.drop_fraction for run in runs if run.drop_fraction is not None]
        _bar(right, row, drops, colour, f"{fmean(drops):.2f}%" if drops else "", INK)

    ideal = limits["ideal_seconds"] / divisor
    left.axvline(ideal, color=INK, linestyle="--", linewidth=0.9, label="ideal")
    if limits["capacity"] < 0.995:
        best = ideal / limits["capacity"]
        left.axvline(best, color=INK, linestyle=":", linewidth=0.9, label="the fabric's limit")
    left.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
    left.set_yticks(range(len(groups)), list(groups))
    left.set_ylim(len(groups) - 0.45, -0.55)
    left.set_title("Completion time (bar: mean; dots: each seed)", fontweight="bold")
    left.set_xlabel(f"{unit}, shorter is better")
    left.set_xlim(0, 1.22 * left.get_xlim()[1])
    right.set_title("Dropped by switches", fontweight="bold")
    right.set_xlabel("% of data packets")
    right.set_xlim(0, max(1.0, 1.3 * right.get_xlim()[1]))
    for axes in (left, right):
        axes.tick_params(axis="y", length=0)


def spine_load(figure: FigureBase, results: Results, runs: list[Run]) -> None:
    """Draws a panel for each run, all to one scale: the spines' stacked loads, and the drops."""
    scenario = results.scenario
    timelines = [run.timeline for run in runs if run.timeline]
    longest = max((run.seconds or 0 for run in runs), default=0)
    longest = longest or max((timeline.seconds[-1] for timeline in timelines), default=1)
    time_divisor, time_name = units.time_unit(longest)
    rate_divisor, rate_name = units.rate_unit(scenario.topology.rate)

    columns = min(len(runs), PANELS_PER_ROW)
    rows = -(-len(runs) // columns)
    grid = figure.subplots(
        2 * rows, columns, sharex=True, squeeze=False, height_ratios=[4, 1] * rows
    )
    loads, drops = grid[0::2].ravel(), grid[1::2].ravel()
    for run, load, drop in zip(runs, loads, drops, strict=False):
        outcome = "failed" if run.seconds is None else units.format_seconds(run.seconds)
        load.set_title(f"{run.transport}: {outcome}", color=_RED if run.error else INK)
        if run.timeline is not None:
            edges, rates, dropped = _intervals(run.timeline, longest)
            steps = np.repeat(edges / time_divisor, 2)[1:-1]
            layers = np.repeat(8 * rates / rate_divisor, 2, axis=1)
            labels = [f"spine {spine}" for spine in range(len(layers))]
            load.stackplot(steps, layers, colors=_SPINES, labels=labels, linewidth=0)
            drop.fill_between(steps, np.repeat(dropped, 2), color=_RED, linewidth=0)
        for time in scenario.changes[1:]:
            load.axvline(time / time_divisor, color=INK, linestyle="--", linewidth=0.9)
        drop.set_xlim(0, 1.02 * longest / time_divisor)
        drop.tick_params(labelbottom=True)
        drop.set_xlabel(time_name, labelpad=0)
    for panels, label in ((loads, rate_name), (drops, "drops/s")):
        top = max(1.0, *(axes.get_ylim()[1] for axes in panels[: len(runs)]))
        for index, axes in enumerate(panels):
            axes.set_visible(index < len(runs))
            axes.set_ylim(0, top)
            axes.tick_params(labelleft=index % columns == 0)
            axes.set_ylabel("" if index % columns else label)
    handles = max((axes.get_legend_handles_labels()[0] for axes in loads), key=len)
    if 0 < len(handles) <= len(_SPINES):
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    title = f"Load on each spine, stacked, and drops (seed {runs[0].seed})"
    figure.suptitle(title, fontsize=9.5, fontweight="bold")


def _bar(axes: Axes, row: int, values: list[float], colour: str, label: str, ink: str) -> None:
    if values:
        axes.barh(row, fmean(values), 0.68, color=colour)
        axes.plot(values, [row] * len(values), "o", color=INK, markersize=2.6, clip_on=False)
    axes.annotate(
        label,
        (max(values, default=0), row),
        xytext=(7, 0),
        textcoords="offset points",
        va="center",
        color=ink,
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
    )


def _intervals(timeline: Timeline, longest: float) -> tuple[Array, Array, Array]:
    """The edges of intervals wide enough to see, and bytes and drops per second in each."""
    times = timeline.seconds
    width = max(longest / _POINTS, times[-1] / len(times))
    end = min(times[-1], 1.02 * longest)
    edges = np.linspace(0, end, max(1, round(end / width)) + 1)
    totals = [np.interp(edges, times, total) for total in (*timeline.spine_bytes, timeline.drops)]
    rates = np.diff(totals) / np.diff(edges)
    return edges, rates[:-1], rates[-1]
