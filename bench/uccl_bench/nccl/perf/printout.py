"""Reading what nccl-tests prints, with NCCL's log mixed in and a launcher's prefixes in front."""

import codecs
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from uccl_bench.errors import UsageError

BYTES_MAX = 512 << 20
LINE_CHARACTERS_MAX = 4096  # the rest of a line is ignored
ROWS_MAX = 100_000
# The runner appends this, with the reason, to the output of a run that went wrong.
FAULT_MARK = "# uccl-bench: this run "

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LOG = re.compile(r"(?<!\S)(\S+):\d+:\d+ \[-?\d+\] .*?NCCL (INFO|WARN|TRACE) ?(.*)")
_ROW = re.compile(
    r"(?<!\S)(\d+)\s+\d+\s+(?:u?int\d*|char|half|b?float\d*|double|fp?8\w*)(?!\S)(.*)", re.I
)
_HEADER = re.compile(r"#\s*size\s+count\s+type\s+(.*)", re.I)
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)", re.I)
_START = re.compile(r"#\s*(nccl-tests version|Collective test starting|nThread)", re.I)
_FOOTER = re.compile(r"#\s*Out of bounds values\s*:\s*(\d+)", re.I)
_FAILURE = re.compile(r"Test (?:(?:NCCL|CUDA) failure|timeout).*")
# Such as `3:`, `[1,0]<stdout>:`, `[default0]:`, `node7:` and `[2025-01-31 12:00:00]`.
_PREFIX = re.compile(r"\[[^\]]*\](?:<std(?:out|err)>)?:?|(?<!\S)\S+:(?!\S)")
_PROGRAM = re.compile(r"(?<![a-z])([a-z]+(?:_[a-z]+)?)_perf", re.I)


@dataclass
class Printout:
    """One run."""

    source: str
    program: str | None = None  # such as all_reduce
    times_us: dict[int, list[float]] = field(default_factory=dict)  # by size: in place and not
    wrong: Counter[int] = field(default_factory=Counter)  # by size
    checked: bool = False
    finished: bool = False
    failure: str | None = None
    grouped: int = 1  # operations in an iteration
    hosts: dict[int, str] = field(default_factory=dict)  # by rank, for the group that is timed
    log: dict[str, None] = field(default_factory=dict)  # NCCL's distinct messages, in order
    warning: str | None = None  # NCCL's first

    def time_us(self, size: int) -> float:
        return statistics.geometric_mean(self.times_us[size])

    def logged(self, pattern: str) -> list[str]:
        """The distinct texts of the first group of `pattern`, in messages that start with it."""
        found = map(re.compile(pattern).match, self.log)
        return list(dict.fromkeys(match[1] for match in found if match))

    @property
    def shape(self) -> tuple[int, int] | None:
        """Ranks and nodes. NCCL's count is the better one, as containers may share a name."""
        shapes = self.logged(r"comm \S+ rank \d+ nRanks (\d+ nNodes \d+)")
        if len(shapes) == 1:
            ranks, _, nodes = shapes[0].split()
            return int(ranks), int(nodes)
        return (len(self.hosts), len(set(self.hosts.values()))) if self.hosts else None

    @property
    def fault(self) -> str | None:
        """Why its times cannot be trusted. It completes "this run ..."."""
        if self.wrong:
            return f"gave {self.wrong.total()} wrong values, first at {min(self.wrong)} bytes"
        problem = self.failure
        if problem is None and not self.finished:
            problem = "did not finish: the line `# Out of bounds values` is missing"
        if problem is None and not self.times_us:
            problem = "printed no results"
        return f"{problem}; NCCL said: {self.warning}" if problem and self.warning else problem


def program_in(text: str) -> str | None:
    """The last name such as all_reduce_perf in this text, without its suffix."""
    found = _PROGRAM.findall(text)
    return found[-1].lower() if found else None


class _Reader:
    def __init__(self, source: str) -> None:
        self.runs = [Printout(source)]
        self.number = 0
        self.rows = 0
        self.columns: list[str] = []  # those after `type`
        self.size: int | None = None  # of a row that NCCL's log has interrupted
        self.cells: list[str] = []
        self.log_hosts: set[str] = set()

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.runs[0].source}: line {self.number}: {problem}")

    def read(self, line: str) -> None:
        self.number += 1
        line = _COLOUR.sub("", line)
        logged = _LOG.search(line) if " NCCL " in line else None
        if logged:
            line = line[: logged.start()] + self.before_host(logged[1])
        if "#" in line:
            self.comment(line)
        elif failure := _FAILURE.search(line):
            self.runs[-1].failure = self.runs[-1].failure or f"failed: {_plain(failure[0])}"
        else:
            self.row(line)
        if logged:
            self.begin_if(self.runs[-1].finished and logged[3].startswith(("Bootstrap", "cudaDr")))
            run, message = self.runs[-1], _plain(logged[3])
            run.log[message] = None
            if logged[2] == "WARN" and run.warning is None:
                run.warning = message

    def before_host(self, word: str) -> str:
        """NCCL starts its message wherever the row has got to, even against the last cell."""
        if self.size is None and word[0] not in "-0123456789N":
            self.log_hosts.add(word)
            return ""
        known = self.log_hosts.union(self.runs[-1].hosts.values())
        host = max((name for name in known if word.endswith(name)), key=len, default=None)
        if host is not None:
            return word.removesuffix(host)
        cell = re.match(r"N/A|-?\d+(\.\d+)?(e[-+]\d\d)?", word)
        return cell[0] if cell else ""

    def begin_if(self, new: bool) -> None:
        if new:
            self.runs.append(Printout(self.runs[0].source))
            self.columns, self.size = [], None

    def comment(self, line: str) -> None:
        if _START.search(line):
            self.begin_if(bool(self.columns))
        run = self.runs[-1]
        if FAULT_MARK in line:
            run.failure = _plain(line.partition(FAULT_MARK)[2])
        elif found := re.search(r"Collective test starting:(.*)", line, re.I):
            run.program = program_in(found[1])
        elif found := re.search(r"agg iters:\s*(\d+)", line, re.I):
            run.grouped = int(found[1])
        elif found := _RANK.search(line):
            if int(found[2] or 0) == 0:
                run.hosts[int(found[1])] = found[3]
        elif found := _HEADER.search(line):
            self.begin_if(run.finished)
            self.columns = [name for name in found[1].lower().split() if name != "timestamp"]
            if "time" not in self.columns:
                raise self.error("there is no column `time`; run nccl-tests without -C")
        elif found := _FOOTER.search(line):
            if self.size is not None:
                raise self.error(f"the row for {self.size} bytes has too few columns")
            run.finished = True
            if int(found[1]) and not run.wrong:
                run.failure = run.failure or "gave values out of bounds"

    def row(self, line: str) -> None:
        if found := _ROW.search(line):
            if not self.columns:
                raise self.error("a result comes before the header `# size count type ...`")
            if self.size is not None:
                raise self.error(f"the row for {self.size} bytes has too few columns")
            self.size, self.cells = int(found[1]), _PREFIX.sub(" ", found[2]).split()
        elif self.size is not None:
            cells = _PREFIX.sub(" ", line).split()
            if all(_is_cell(cell) for cell in cells[: len(self.columns) - len(self.cells)]):
                self.cells += cells
        elif self.columns and not self.runs[-1].finished and _is_damaged_row(line):
            raise self.error("this looks like a result, but lacks a plain size, count and type")
        if self.size is not None and len(self.cells) >= len(self.columns):
            self.keep(self.size, zip(self.columns, self.cells, strict=False))
            self.size = None

    def keep(self, size: int, cells: Iterable[tuple[str, str]]) -> None:
        run = self.runs[-1]
        self.rows += 1
        if self.rows > ROWS_MAX:
            raise self.error(f"there are more than {ROWS_MAX:,} results")
        for column, cell in cells:
            if column not in ("time", "#wrong") or (column == "#wrong" and cell.upper() == "N/A"):
                continue
            value = _number(cell)
            if value is None or value < 0:
                raise self.error(f"{column} is {cell!r}, but must be a number such as 1234.5")
            if column == "#wrong":
                run.checked = True
                if value:
                    run.wrong[size] += math.ceil(value)
            elif size and value:  # some collectives round small sizes down to nothing
                run.times_us.setdefault(size, []).append(value)


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _is_cell(cell: str) -> bool:
    return cell.upper() == "N/A" or _number(cell) is not None


def _is_damaged_row(line: str) -> bool:
    cells = _PREFIX.sub(" ", line).split()
    return len(cells) >= 11 and cells[0][0].isdigit() and sum(map(_is_cell, cells)) >= 7


def _plain(text: str) -> str:
    """Safe for a terminal, and for a comment in a policy."""
    return "".join(c if c.isprintable() else "?" for c in text.strip()[:400])


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="replace")
        size, total, whole = path.stat().st_size, 0, True
        while line := text.readline(LINE_CHARACTERS_MAX):
            total += len(line)
            if max(size, total) > BYTES_MAX:
                raise UsageError(f"{path} is larger than {BYTES_MAX >> 20} MiB")
            if whole:
                yield line.rstrip()
            whole = line.endswith("\n")


def read(path: Path) -> list[Printout]:
    """The runs in a file: one, unless outputs were appended to one another."""
    reader = _Reader(str(path))
    try:
        for line in _lines(path):
            reader.read(line)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return reader.runs
