"""Slurm's lists of hosts, in which gpu[01-03,07],login is five names.

The libraries that read these are under the GPL, or sort the names, whose order places ranks.
"""

import math
import re
from itertools import product

HOSTS_MAX = 65_536
_RANGES_MAX = 8  # in one name
_NAME = re.compile(r"(?:\[[^][]*\]|[^\s,])+")
_BRACKETS = re.compile(r"\[([^][]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*")


def expand(text: str) -> list[str]:
    """The names in their order, with any repeats. Commas or spaces part them."""
    names: list[str] = []
    for pattern in _NAME.findall(text):
        if pattern.count("[") > _RANGES_MAX:
            raise ValueError(f"{pattern:.40} has more than {_RANGES_MAX} ranges; list them apart")
        parts = _BRACKETS.split(pattern)
        ranges = [[_span(each, pattern) for each in part.split(",")] for part in parts[1::2]]
        if re.search(r"[][]", "".join(parts[::2])):
            raise _malformed(pattern)
        count = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in ranges)
        if len(names) + count > HOSTS_MAX:
            raise ValueError(f"{pattern:.80} makes more than {HOSTS_MAX} hosts")
        choices = [[part] for part in parts]
        choices[1::2] = (
            [f"{number:0{width}}" for numbers, width in spans for number in numbers]
            for spans in ranges
        )
        names += map("".join, product(*choices))
    return names


def _span(text: str, pattern: str) -> tuple[range, int]:
    """The numbers in such as 01-03, and how many digits each has at least."""
    span = _SPAN.fullmatch(text)
    if span is None or int(span[2] or span[1]) < int(span[1]):
        raise _malformed(pattern)
    return range(int(span[1]), int(span[2] or span[1]) + 1), len(span[1])


def _malformed(pattern: str) -> ValueError:
    return ValueError(f"{pattern:.80} is not a range of hosts, such as gpu[01-16]")
