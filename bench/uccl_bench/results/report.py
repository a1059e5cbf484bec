"""The report: one self-contained page, or its main picture alone."""

import io
from html import escape
from pathlib import Path
from string import Template

import matplotlib
from matplotlib.figure import Figure

from uccl_bench import output
from uccl_bench.results import charts, table
from uccl_bench.results.model import Results, Run

_WIDTH = 10.0  # inches, like the heights
_PAGE = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def write(results: Results, path: Path) -> None:
    with matplotlib.rc_context(charts.STYLE):
        if path.suffix.lower() in (".svg", ".png"):
            _picture(results).savefig(path, dpi=130, metadata={"Date": None})
        else:
            path.write_text(_page(results), encoding="utf-8")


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
    figure = Figure((_WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(table.heading(results)[0], fontsize=10, wrap=True)
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    charts.completion(figure.add_subfigure(grid[0]), results)
    charts.spine_load(figure.add_subfigure(grid[1]), results, first)
    return figure


def _inline(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=nothing)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _page(results: Results) -> str:
    times = Figure((_WIDTH, _completion_height(results)), layout="constrained")
    charts.completion(times, results)
    loads: list[str] = []
    for runs in _by_seed(results):
        figure = Figure((_WIDTH, _load_height(runs)), layout="constrained")
        charts.spine_load(figure, results, runs)
        summary = f"<summary>Seed {runs[0].seed}</summary>"
        loads.append(f"<details{'' if loads else ' open'}>{summary}{_inline(figure)}</details>")

    def each(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    scenario, origin = results.scenario, output.provenance()
    settings = "".join(f"{name}={value} " for name, value in origin["settings"].items())
    meanings = "; ".join(f"{column.title}: {column.meaning}" for column in table.columns(results))
    return _PAGE.substitute(
        name=escape(scenario.name),
        evidence=escape(results.evidence),
        introduction=each(
            "p", [scenario.description, f"{scenario.describe()}.", f"{table.heading(results)[1]}."]
        ),
        completion=_inline(times),
        notes=each("li", table.notes(results)),
        loads="\n".join(loads),
        header=each("th", table.header(results)),
        rows="\n".join(
            f"<tr{' class=summary' * row.is_summary}>{each('td', row.cells)}</tr>"
            for row in table.rows(results)
        ),
        meanings=escape(meanings),
        command=escape(settings + origin["command"]),
        machine=escape("uccl-py {version}, Linux {kernel}, {cores} cores".format_map(origin)),
    )
