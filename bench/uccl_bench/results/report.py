"""The report: one self-contained page, or its main picture alone."""

from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from uccl_bench.results import charts, pages, table
from uccl_bench.results.model import Results, Run
from uccl_bench.results.pages import WIDTH, each, inline


def write(results: Results, path: Path) -> None:
    pages.write(path, lambda: _picture(results), lambda: _page(results))


def _by_seed(results: Results) -> list[list[Run]]:
    seeds = dict.fromkeys(run.seed for run in results.runs)
    return [[run for run in results.runs if run.seed == seed] for seed in seeds]


def _completion_height(results: Results) -> float:
    return 0.9 + 0.3 * len(results.by_transport())


def _load_height(runs: list[Run]) -> float:
    return 0.5 + 2.2 * -(-len(runs) // charts.PANELS_PER_ROW)


def _picture(results: Results) -> Figure:
    first = _by_seed(results)[0]
    heights = _completion_height(results), _load_height(first)
    figure = Figure((WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(table.heading(results)[0], fontsize=10, wrap=True)
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    charts.completion(figure.add_subfigure(grid[0]), results)
    charts.spine_load(figure.add_subfigure(grid[1]), results, first)
    return figure


def _page(results: Results) -> str:
    times = Figure((WIDTH, _completion_height(results)), layout="constrained")
    charts.completion(times, results)
    loads: list[str] = []
    for runs in _by_seed(results):
        figure = Figure((WIDTH, _load_height(runs)), layout="constrained")
        charts.spine_load(figure, results, runs)
        summary = f"<summary>Seed {runs[0].seed}</summary>"
        loads.append(f"<details{'' if loads else ' open'}>{summary}{inline(figure)}</details>")

    scenario = results.scenario
    introduction = scenario.description, f"{scenario.describe()}.", f"{table.heading(results)[1]}."
    rows = (
        f"<tr{' class=summary' * row.is_summary}>{each('td', row.cells)}</tr>"
        for row in table.rows(results)
    )
    meanings = "; ".join(f"{column.title}: {column.meaning}" for column in table.columns(results))
    body = [
        each("p", introduction),
        "<h2>Completion time and drops</h2>",
        inline(times),
        f"<ul>{each('li', table.notes(results))}</ul>",
        "<h2>The spines over time</h2>",
        *loads,
        "<h2>Every run</h2>",
        pages.table(table.header(results), rows),
        f'<p class="small">{escape(meanings)}. '
        "A mean row has the longest stall and the total of wrong bytes.</p>",
    ]
    return pages.page(scenario.name, results.evidence, body)
