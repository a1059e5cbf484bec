"""What one run of nccl-tests showed."""

import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

_ELEMENT_BYTES_MAX = 8  # of any type that nccl-tests has


class Rank(NamedTuple):
    group: int  # NCCL_TESTS_SPLIT makes several, each with its own communicator
    pid: int
    host: str


@dataclass
class Run:
    source: str
    program: str | None = None  # such as allreduce
    times_us: dict[int, list[float]] = field(default_factory=dict)  # by size; out of and in place
    wrong: Counter[int] = field(default_factory=Counter)  # by size
    checked: bool = False  # whether nccl-tests validated the data
    finished: bool = False  # whether it printed its footer
    failure: str | None = None
    grouped: int = 1  # operations in an iteration
    ranks: dict[int, Rank] = field(default_factory=dict)  # from the lines `# Rank`
    bus_ratio: float = 0.0  # the least that busbw over algbw can be, given their rounding
    # `size` over `count`: an element's bytes, times the ranks if `count` is that of one rank.
    bytes_per_count: int = 0
    # What changes the times, besides the choice under test. Releases differ in which they show.
    conditions: dict[str, str] = field(default_factory=dict)
    log: dict[str, None] = field(default_factory=dict)  # NCCL's distinct messages, in order
    log_hosts: set[str] = field(default_factory=set)  # a name may have stray text before it
    warning: str | None = None  # the first that NCCL logged

    def time_us(self, size: int) -> float:
        return statistics.geometric_mean(self.times_us[size])

    def logged(self, pattern: str) -> list[str]:
        """The distinct texts of the first group of `pattern`, in messages that start with it."""
        found = map(re.compile(pattern).match, self.log)
        return list(dict.fromkeys(match[1] for match in found if match))

    @property
    def networks(self) -> list[str]:
        chosen, used = self.logged(r"Using network (.+)"), self.logged(r".* via NET/([^/]+)/")
        return sorted({*chosen, *used})

    @property
    def tuned(self) -> bool:
        """Whether our tuner was loaded."""
        return bool(self.logged(r"TUNER/UCCLpy: (policy)"))

    @property
    def rule_outcomes(self) -> list[str]:
        """What became of the tuner's rules: "applies", "is skipped", both or neither."""
        return self.logged(r"TUNER/UCCLpy: line \d+ (applies|is skipped)")

    @property
    def shape(self) -> tuple[int, int] | None:
        """Ranks and nodes of the communicator that was timed, or None if they are in doubt."""
        listed = [self.ranks[number] for number in sorted(self.ranks)]
        hosts = [rank.host for rank in listed if rank.group == listed[0].group]
        least = max(self.ranks, default=0) + 1 if len(hosts) == len(listed) else len(hosts)
        # NCCL's count is the better one, as containers may share a name.
        shapes = self.logged(r"comm \S+ rank \d+ nRanks (\d+ nNodes \d+)")
        if len(shapes) == 1:
            ranks, _, nodes = shapes[0].split()
            return (int(ranks), int(nodes)) if int(ranks) >= least else None
        if not listed or len(listed) != max(self.ranks) + 1:
            return None
        # The last `# Rank` lines may have been lost. So their number is checked against the logs of
        # older releases, against busbw over algbw, and against `count`, which all depend on it.
        counts = self.logged(r".*comm \S+ rank \d+ n[rR]anks (\d+)")
        if counts and str(len(hosts)) not in counts:
            return None
        passes = {"allreduce": 2, "allgather": 1, "reducescatter": 1}.get(self.program or "", 0)
        if passes * (len(hosts) - 1) / len(hosts) < self.bus_ratio < passes:
            return None
        in_blocks = passes == 1 and self.bytes_per_count > _ELEMENT_BYTES_MAX
        if in_blocks and self.bytes_per_count % len(hosts):
            return None
        return len(hosts), len(set(hosts))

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
