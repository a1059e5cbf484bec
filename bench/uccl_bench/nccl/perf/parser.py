"""Reading what nccl-tests prints, with NCCL's log mixed in and a launcher's prefixes in front."""

import codecs
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from uccl_bench.errors import UsageError
from uccl_bench.nccl.perf.run import Rank, Run

BYTES_MAX = 512 << 20
LINE_CHARACTERS_MAX = 4096  # the rest of a line is ignored
ROWS_MAX = 100_000
_QUOTE_CHARACTERS_MAX = 400  # of the output, in an error or a note
# The runner appends this, with the reason, to the output of a run that went wrong.
FAULT_MARK = "# uccl-bench: this run "
# The runner appends this with the program's name, which nccl-tests prints only from 2.16.7 on.
PROGRAM_MARK = "# uccl-bench: this was "

_TYPE = r"u?int\d*|char|half|b?float\d*|double|fp?8\w*"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LOG = re.compile(r"(?<!\S)(\S+):\d+:\d+ \[-?\d+\] .*?NCCL (INFO|WARN|TRACE) ?(.*)")
_ROW = re.compile(rf"(?<!\S)(\d+)\s+(\d+)\s+({_TYPE})(?!\S)(.*)", re.I)
# A cell of a row, which a message of NCCL's may follow with no space between.
_LAST_CELL = re.compile(rf"N/A|-?\d+(\.\d+)?(e[-+]\d\d)?|(mul)?sum|prod|max|min|avg|{_TYPE}")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_COMMENT = re.compile(r"#(?!\d)")
# The lines with which a run opens, before it lists its ranks, in the order in which it prints them.
_OPENINGS = [
    rf"(?i:#\s*{x})" for x in ("nccl-tests version", "Collective test starting", "nThread")
]
_BEFORE_OPENING = re.compile(f"(?={'|'.join(_OPENINGS)})")
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+(-?\d+)\s+)?Pid\s+(\d+)\s+on\s+(\S+)", re.I)
_HEADER = re.compile(r"#\s*size\s+count\s+type\s+(.*)", re.I)
_FOOTER = re.compile(r"#\s*Out of bounds values\s*:\s*(\d+)", re.I)
_FAILURE = re.compile(r"Test (?:(?:NCCL |CUDA )?failure|timeout).*")
# What a launcher puts before a line: `3:`, `[1,0]<stdout>:`, `node7:` or `[2025-01-31 12:00:00]`.
_PREFIX = re.compile(r"\[[^\]]*\](?:<std(?:out|err)>)?:?|(?<!\S)\S+:(?!\S)")
_PROGRAM = re.compile(r"(?<![a-z])([a-z]+(?:_[a-z]+)?)_perf", re.I)
_MIXED = (
    "so the outputs of several jobs are mixed here, or lines are lost; give each job its own "
    "file, and build nccl-tests with MPI=1 to run it under a launcher"
)


def program_in(text: str) -> str | None:
    """The last name such as all_reduce_perf in this text, in the form allreduce."""
    found = _PROGRAM.findall(text)
    return found[-1].lower().replace("_", "") if found else None


class _Parser:
    """Takes a file line by line, and collects its runs."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.runs: list[Run] = []
        self.line_number = 0
        self.rows = 0
        self.begin_run()

    def begin_run(self) -> None:
        self.run = Run(self.source)
        self.runs.append(self.run)
        self.opened = -1  # the index of the last of _OPENINGS that this run has printed
        self.columns: list[str] = []  # the header's columns after `type`
        self.cells_max = 0  # the words after `type` in the header, stray text included
        self.pending: tuple[int, str] | None = None  # size and type of a row that has not ended
        self.cells: list[str] = []
        self.sizes: defaultdict[tuple[str, str, str], list[int]]  # by type, operation and root
        self.sizes = defaultdict(list)

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.source}: line {self.line_number}: {problem}")

    def parse_line(self, line: str) -> None:
        self.line_number += 1
        line = _COLOUR.sub("", line)
        if found := re.search(r"NCCL version (\d+\.\d+\.\d+)", line):
            self.run.conditions.setdefault("NCCL's version", found[1])
        logged = _LOG.search(line) if " NCCL " in line else None
        if logged:
            line = self.before_message(line[: logged.start()], logged[1])
        # The line on which an output was cut short may go on with the start of the next.
        start = found.start() if (found := _COMMENT.search(line)) else len(line)
        if failure := _FAILURE.search(line[:start]):
            self.run.failure = self.run.failure or f"failed: {_plain(failure[0])}"
        else:
            self.parse_row(line[:start])
        for comment in filter(None, _BEFORE_OPENING.split(line[start:])):
            self.parse_comment(comment)
        if logged:
            self.parse_message(logged[1], logged[2], _plain(logged[3]))

    def before_message(self, text: str, word: str) -> str:
        """Returns the part of a line that precedes a message of NCCL's, given its first `word`.

        NCCL may log in the middle of a row, so that word may be a cell joined to the host's name.
        """
        if not any(map(_is_cell, _PREFIX.sub(" ", text).split())):
            return text
        known = (rank.host for rank in self.run.ranks.values() if word.endswith(rank.host))
        if host := max(known, key=len, default=None):
            return text + word.removesuffix(host)
        return text + (cell[0] if (cell := _LAST_CELL.match(word)) else "")

    def parse_message(self, host: str, level: str, text: str) -> None:
        if self.run.finished and text.startswith(("Bootstrap", "cudaDriverVersion")):
            self.begin_run()
        self.run.log[text] = None
        self.run.log_hosts.add(host)
        if level == "WARN" and self.run.warning is None:
            self.run.warning = text

    def parse_comment(self, line: str) -> None:
        for index, opening in enumerate(_OPENINGS):
            if re.match(opening, line):
                if index <= self.opened or self.run.ranks or self.columns:
                    self.begin_run()
                self.opened = index
        if FAULT_MARK in line:
            self.run.failure = _plain(line.partition(FAULT_MARK)[2])
        elif found := re.search(rf"(Collective test \w+:|{PROGRAM_MARK})(.*)", line, re.I):
            self.run.program = self.run.program or program_in(found[2])
        elif found := _RANK.search(line):
            if self.columns or int(found[1]) in self.run.ranks:
                self.begin_run()
            self.run.ranks[int(found[1])] = Rank(int(found[2] or 0), int(found[3]), found[4])
        elif found := _HEADER.search(line):
            if self.run.finished:
                self.begin_run()
            names = [name for name in found[1].lower().split() if name != "timestamp"]
            ends = [i + 1 for i, name in enumerate(names) if name in ("#wrong", "error", "i_cv%")]
            self.columns, self.cells_max = names[: max(ends, default=None)], len(names)
            if "cputime" in self.columns:
                raise self.error("there is no column `time`; run nccl-tests without -C")
        elif found := _FOOTER.search(line):
            self.finish(int(found[1]))
        else:
            self.parse_settings(line.lower())

    def parse_settings(self, line: str) -> None:
        conditions = self.run.conditions
        if found := re.search(r"nccl-library=(\d+)(\d\d)(\d\d)\b", line):
            conditions["NCCL's version"] = ".".join(str(int(part)) for part in found.groups())
        elif "nthread" in line:
            given = dict(re.findall(r"(agg iters|graph|unalign):\s*(\d+)", line))
            self.run.grouped = int(given.get("agg iters", 1))
            conditions["-z"] = "0"
            flags = {"graph": "-G", "unalign": "-u"}
            conditions |= {flag: given[name] for name, flag in flags.items() if name in given}
        elif re.search(r"uccl-bench \w+ nranks", line):
            raise self.error("this is a sweep of uccl-bench, and not what nccl-tests prints")
        elif "blocking enabled" in line:
            conditions["-z"] = "2" if "no barrier" in line else "3" if "outer" in line else "1"

    def finish(self, errors: int) -> None:
        run = self.run
        self.require_whole_row()
        if run.finished:
            raise self.error(f"this is a second footer, {_MIXED}")
        for sizes in self.sizes.values():
            # Only -N goes back to a smaller size, and then it repeats them all.
            starts = [i + 1 for i, (a, b) in enumerate(pairwise(sizes)) if b < a]
            if starts and sizes != sizes[: starts[0]] * (len(starts) + 1):
                raise self.error(f"the sizes above are out of order, {_MIXED}")
        run.finished = True
        if errors and not run.wrong:
            run.failure = run.failure or "gave values out of bounds"
        run.conditions["-d"] = ", ".join(sorted({name for name, _, _ in self.sizes}))
        run.conditions["-o"] = ", ".join(sorted({name for _, name, _ in self.sizes}))
        if run.ranks:
            groups = {rank.group for rank in run.ranks.values()}
            run.conditions["the number of groups"] = str(len(groups))

    def require_whole_row(self) -> None:
        if self.pending:
            raise self.error(f"the row for {self.pending[0]} bytes has too few columns")

    def parse_row(self, line: str) -> None:
        found = _ROW.search(line)
        cells = _TIMESTAMP.sub(" ", _PREFIX.sub(" ", found[4] if found else line)).split()
        if found:
            if not self.columns:
                raise self.error("a result comes before the header `# size count type ...`")
            if self.run.finished:
                raise self.error(f"a result comes after the footer, {_MIXED}")
            self.require_whole_row()
            # The operation is blank for hypercube, and before 2.13.4 for all that do not reduce.
            if self.columns[0] == "redop" and cells and _is_cell(cells[0]):
                cells.insert(0, "none")
            size, count = int(found[1]), int(found[2])
            if count and size % count == 0:
                self.run.bytes_per_count = size // count
            self.pending, self.cells = (size, found[3].lower()), cells
        elif self.pending:
            if all(_is_cell(cell) for cell in cells[: len(self.columns) - len(self.cells)]):
                self.cells += cells
        elif self.columns and not self.run.finished and _is_damaged_row(cells):
            raise self.error("this looks like a result, but lacks a plain size, count and type")
        if self.pending and len(self.cells) >= len(self.columns):
            if any(map(_is_cell, self.cells[self.cells_max :][:1])):
                raise self.error(
                    f"the row for {self.pending[0]} bytes has too many columns, {_MIXED}"
                )
            self.record_row(*self.pending)
            self.pending = None

    def record_row(self, size: int, type_name: str) -> None:
        run, cells = self.run, list(zip(self.columns, self.cells, strict=False))
        self.rows += 1
        if self.rows > ROWS_MAX:
            raise self.error(f"there are more than {ROWS_MAX:,} results")
        for column, cell in cells:
            if column != "time" and (column not in ("#wrong", "error") or cell.upper() == "N/A"):
                continue
            value = _number(cell)
            if column == "error":  # the largest difference; 2.11 counts a NaN there as a pass
                if value is None:
                    run.failure = run.failure or f"gave an error of {_plain(cell)} at {size} bytes"
            elif value is None or value < 0:
                raise self.error(f"{column} is {cell!r}, but must be a number such as 1234.5")
            elif column == "#wrong":
                run.checked = True
                if value:
                    run.wrong[size] += math.ceil(value)
            elif size and value:  # some collectives round small sizes down to nothing
                run.times_us.setdefault(size, []).append(value)
        last = dict(cells)
        self.sizes[type_name, last.get("redop", "none").lower(), last.get("root", "")].append(size)
        time, algbw, busbw = (_number(last.get(name, "")) for name in ("time", "algbw", "busbw"))
        if time and algbw and busbw and math.isclose(algbw, size / time / 1e3, rel_tol=0.01):
            ratio = (busbw - _rounding(last["busbw"])) / (algbw + _rounding(last["algbw"]))
            run.bus_ratio = max(run.bus_ratio, ratio)


def _rounding(cell: str) -> float:
    """A unit of the last digit printed."""
    return float(Decimal(1).scaleb(int(Decimal(cell).as_tuple().exponent)))


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _is_cell(cell: str) -> bool:
    return cell.upper() in ("N/A", "NAN", "-NAN", "INF") or _number(cell) is not None


def _is_damaged_row(cells: list[str]) -> bool:
    """Whether a line is as long as the shortest row of any release, and is mostly numbers."""
    return len(cells) >= 11 and cells[0][0].isdigit() and sum(map(_is_cell, cells)) >= 7


def _plain(text: str) -> str:
    """Shortens a text, and makes it safe for a terminal and for a comment in a policy."""
    return "".join(c if c.isprintable() else "?" for c in text.strip()[:_QUOTE_CHARACTERS_MAX])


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


def read(path: Path) -> list[Run]:
    """The runs in a file: one, unless outputs were appended to one another."""
    parser = _Parser(str(path))
    try:
        for line in _lines(path):
            parser.parse_line(line)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    *runs, last = parser.runs
    if runs and parser.opened < 0 and not (last.ranks or parser.columns):
        # No run followed, so that was the log of ranks whose output came late.
        runs[-1].log |= last.log
        runs[-1].log_hosts |= last.log_hosts
        runs[-1].program = runs[-1].program or last.program
        runs[-1].failure = runs[-1].failure or last.failure
        return runs
    return parser.runs
