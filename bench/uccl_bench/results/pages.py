"""What all reports share: the frame of a page, and the writing of a page or a picture."""

import io
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from string import Template

import matplotlib
from matplotlib.figure import Figure

from uccl_bench import output
from uccl_bench.results import charts

WIDTH = 10.0  # inches, like the heights of figures
_PAGE = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def write(path: Path, picture: Callable[[], Figure], html: Callable[[], str]) -> None:
    """Makes whichever the name of the file asks for."""
    with matplotlib.rc_context(charts.STYLE):
        if path.suffix.lower() in (".svg", ".png"):
            picture().savefig(path, dpi=130, metadata={"Date": None})
        else:
            path.write_text(html(), encoding="utf-8", errors="backslashreplace")


def inline(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=nothing)
    return "<svg" + text.getvalue().partition("<svg")[2]


def each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def table(header: Iterable[str], rows: Iterable[str]) -> str:
    """`header` is text, and `rows` are HTML."""
    head = f'<div class="scroll"><table>\n<thead><tr>{each("th", header)}</tr></thead>\n<tbody>'
    return "\n".join([head, *rows, "</tbody>\n</table></div>"])


def page(name: str, evidence: str, body: Iterable[str]) -> str:
    """`body` is HTML. The page ends with what repeats the run."""
    origin = output.provenance()
    settings = "".join(f"{name}={value} " for name, value in origin["settings"].items())
    return _PAGE.substitute(
        name=escape(name),
        evidence=escape(evidence),
        body="\n".join(body),
        command=escape(settings + origin["command"]),
        machine=escape("uccl-py {version}, Linux {kernel}, {cores} cores".format_map(origin)),
    )
