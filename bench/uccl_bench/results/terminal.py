"""The progress bar and the table. Output that is no terminal gets the table without a bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from uccl_bench.results import table
from uccl_bench.results.model import Results


class Bar:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._task = progress.add_task("starting", total=total)

    def begin(self, label: str) -> None:
        self._progress.update(self._task, description=label, refresh=True)

    def refresh(self) -> None:
        self._progress.refresh()

    def finish(self) -> None:
        self._progress.advance(self._task)


@contextmanager
def progress_bar(total: int) -> Iterator[Bar]:
    """Shows a bar that has no thread, so that the caller may fork. Call `refresh` now and then."""
    console = Console(stderr=True)
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.description}",
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as progress:
        yield Bar(progress, total)


def print_table(results: Results) -> None:
    _print(table.heading(results), table.header(results), table.rows(results), table.notes(results))


def print_tiers(results: Results) -> None:
    heading = f"The links of each tier ({results.evidence}), as means over the seeds"
    _print([heading], table.TIER_HEADER, table.tier_rows(results), [])


def _print(heading: list[str], titles: list[str], rows: list[table.Row], notes: list[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    rows = [table.Row([f"# {titles[0]}", *titles[1:]], True), *rows]
    widths = [max(len(row.cells[index]) for row in rows) for index in range(len(titles))]
    for line in heading:
        console.print(f"# {line}")
    for (name, *figures), is_summary in rows:
        cells = map(str.rjust, figures, widths[1:])
        line = "  ".join([name.ljust(widths[0]), *cells])
        console.print(line, style="bold" if is_summary else None)
    for line in notes:
        console.print(f"# {line}")
