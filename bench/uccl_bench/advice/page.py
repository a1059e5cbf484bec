"""The advice as one self-contained page, or its picture alone."""

import math
from html import escape
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uccl_bench import units
from uccl_bench.advice import words
from uccl_bench.advice.verdict import MARGIN, Advice, Row, Verdict
from uccl_bench.results import charts, pages
from uccl_bench.results.pages import each

_BEHIND_LABELS = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def write(advice: Advice, path: Path) -> None:
    pages.write(path, lambda: _picture(advice, titled=True), lambda: _page(advice))


def _picture(advice: Advice, titled: bool) -> Figure:
    names = [*dict.fromkeys(row.case.collective for row in advice.rows)]
    figure = Figure((pages.WIDTH, 0.6 + 2.5 * len(advice.verdicts)), layout="constrained")
    grid = figure.subplots(len(advice.verdicts), len(names), sharey=True, squeeze=False)
    for verdict, panels in zip(advice.verdicts, grid, strict=True):
        where = words.placement_title(advice.job, verdict.placement).lower()
        for name, axes in zip(names, panels, strict=True):
            _bars(axes, [row for row in verdict.rows if row.case.collective == name])
            axes.set_title(f"{name}, {where}", fontweight="bold")
        panels[0].set_ylabel("speed over stock NCCL")
    handles = grid[0][0].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    if titled:
        figure.suptitle(f"Simulated: {words.title(advice.job)}", fontsize=10, wrap=True)
    return figure


def _bars(axes: Axes, rows: list[Row]) -> None:
    axes.axhspan(1 / MARGIN, MARGIN, color="#eef3f9", label="too close to call", zorder=0)
    axes.axhline(1, color=charts.INK, linestyle="--", linewidth=0.9, label="stock NCCL")
    for shift, label, colour, times in (
        (-0.2, "the plugin", charts.BLUE, [row.plugin for row in rows]),
        (0.2, "tuned NCCL", charts.GREY, [row.best for row in rows]),
    ):
        speeds = [
            row.stock.seconds / time.seconds if row.is_whole else math.nan
            for row, time in zip(rows, times, strict=True)
        ]
        places = [index + shift for index in range(len(rows))]
        bars = axes.bar(places, speeds, 0.38, color=colour, label=label)
        if len(rows) <= 8:
            axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=4, bbox=_BEHIND_LABELS)
    labels = [units.format_bytes(row.case.size) for row in rows]
    axes.set_xticks(range(len(rows)), labels, rotation=45 * (len(rows) > 6))
    axes.margins(y=0.12)


def _verdict(advice: Advice, verdict: Verdict) -> str:
    kind = "yes" if verdict.recommendation.startswith("plugin") else "no"
    return (
        f"<section class={kind}>"
        f"{each('h3', [words.placement_title(advice.job, verdict.placement)])}"
        f"<p><b>{escape(words.headline(verdict))}</b></p>"
        f"<ul>{each('li', words.reasons(verdict))}</ul></section>"
    )


def _table(advice: Advice, verdict: Verdict) -> str:
    def details(row: Row) -> list[str]:
        tuned = filter(None, [row.best.setting.describe(), row.best.algorithm])
        return [row.stock.algorithm or "", ", ".join(tuned)]

    rows = (f"<tr>{each('td', words.cells(row) + details(row))}</tr>" for row in verdict.rows)
    heading = each("h3", [words.placement_title(advice.job, verdict.placement)])
    return heading + pages.table([*words.HEADER, "algorithm", "tuned with"], rows)


def _page(advice: Advice) -> str:
    body = [
        each("p", [f"{words.title(advice.job)}."]),
        *(_verdict(advice, verdict) for verdict in advice.verdicts),
        "<h2>Speed at each size</h2>",
        pages.inline(_picture(advice, titled=False)),
        "<h2>What was assumed</h2>",
        f"<ul>{each('li', words.assumptions(advice))}</ul>",
        "<h2>Times</h2>",
        *(_table(advice, verdict) for verdict in advice.verdicts),
        f'<p class="small">{escape(words.LEGEND)}</p>',
    ]
    return pages.page("Would the plugin help?", "simulated", body)
