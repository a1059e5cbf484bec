"""Fits sentences and tables into a terminal's width, without losing a column."""

import textwrap
from collections.abc import Iterator, Sequence

_GAP = "  "
_ELLIPSIS = ".."


def wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=_GAP, break_on_hyphens=False)


def shortened(text: str, width: int) -> str:
    """Leaves out the middle, since names differ most at their ends."""
    if len(text) <= width:
        return text
    start = (width - len(_ELLIPSIS)) // 3
    return text[:start] + _ELLIPSIS + text[len(text) - width + start + len(_ELLIPSIS) :]


def table(
    titles: Sequence[str], rows: Sequence[Sequence[str]], keys: int, width: int
) -> Iterator[str]:
    """A blank line and a table. The first `keys` columns say what each row is about.

    Columns that do not fit go into further tables, each of which repeats those. Empty columns are
    left out.
    """
    columns = [
        [title.upper(), *(shortened(cell, width // 4) for cell in cells)]
        for title, *cells in zip(titles, *rows, strict=True)
        if any(cells)
    ]
    shown = columns[:keys]
    for column in columns[keys:]:
        if len(shown) > keys and _width([*shown, column]) > width:
            yield from _lines(shown)
            shown = columns[:keys]
        shown.append(column)
    if rows:
        yield from _lines(shown)


def _width(columns: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) for column in columns) + len(_GAP) * (len(columns) - 1)


def _lines(columns: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in columns]
    yield ""
    for cells in zip(*columns, strict=True):
        yield _GAP.join(map(str.ljust, cells, widths)).rstrip()
