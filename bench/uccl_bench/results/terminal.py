"""The progress bar and the table. A pipe gets no bar, and the same plain columns."""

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
    """It has no thread of its own, so the caller may fork; call `refresh` now and then."""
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
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    titles = table.header(results)
    titles[0] = f"# {titles[0]}"
    rows = [table.Row(titles, True), *table.rows(results)]
    widths = [max(len(row.cells[index]) for row in rows) for index in range(len(titles))]
    for line in table.heading(results):
        console.print(f"# {line}")
    for (name, *figures), is_summary in rows:
        cells = map(str.rjust, figures, widths[1:])
        line = "  ".join([name.ljust(widths[0]), *cells])
        console.print(line, style="bold" if is_summary else None)
    for line in table.notes(results):
        console.print(f"# {line}")
