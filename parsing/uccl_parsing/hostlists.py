"""Slurm's lists of hosts, in which gpu[01-03,07],login is five names."""

import math
import re

import hostlist

HOSTS_MAX = 65_536
_RANGES_MAX = 8  # in one name
_NAME = re.compile(r"(?:\[[^][]*\]|[^\s,])+")


def expand(text: str) -> list[str]:
    """The names in their order, with any repeats. Commas or spaces part them."""
    names: list[str] = []
    for written in _NAME.findall(text):
        pattern = "".join(written.split())
        if pattern.count("[") > _RANGES_MAX:
            raise ValueError(f"{pattern:.40} has more than {_RANGES_MAX} ranges; list them apart")
        if len(names) + _count(pattern) > HOSTS_MAX:
            raise ValueError(f"{pattern:.80} makes more than {HOSTS_MAX} hosts")
        try:
            if re.search(r"\d\s+\d", written):
                raise hostlist.BadHostlist
            names += hostlist.expand_hostlist(pattern, allow_duplicates=True)
        except hostlist.BadHostlist:
            raise ValueError(f"{written:.80} is not a range of hosts, such as gpu[01-16]") from None
    return names


def _count(pattern: str) -> int:
    """Counts first, because the library would make millions of names before it refused them."""
    brackets = (re.findall(r"(\d+)(?:-(\d+))?", part) for part in re.findall(r"\[.*?\]", pattern))
    return math.prod(
        max(1, sum(max(1, int(last or first) - int(first) + 1) for first, last in spans))
        for spans in brackets
    )
