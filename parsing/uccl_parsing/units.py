"""Quantities as people write them. Each parser raises a ValueError that shows valid examples.

Sizes, rates and times are read by the parser that settings use, in cext/base/quantity.pyx.
"""

import re
from collections.abc import Callable
from fractions import Fraction

from uccl_parsing import _quantity

# The lengths are limited, so that no text can stand for a number with millions of digits.
_SHARE = re.compile(
    r"((?=\.?[0-9])[0-9]{0,30}(?:\.[0-9]{0,30})?(?:[eE][+-]?[0-9]{1,2})?)"
    r"\s*(?:(%)|/\s*([1-9][0-9]{0,30}))?"
)


def _parse(parser: Callable[[str], int | None], value: object, kind: str, examples: str) -> int:
    parsed = parser(str(value).strip())
    if parsed is None:
        raise ValueError(f"{value!r:.80} is not a {kind}; write it like {examples}")
    return parsed


def parse_bytes(value: object) -> int:
    """K, M and G are binary, as in nccl-tests, and so are KiB, MiB and GiB; kB and MB are not."""
    return _parse(_quantity.size_bytes, value, "size", "4096, 128K, 16 MiB or 2 MB")


def parse_rate(value: object) -> int:
    """Returns bits per second. Only a capital B means bytes."""
    return _parse(_quantity.rate_bits_per_second, value, "rate", "200 Mbit/s, 100G or 25 MB/s")


def parse_seconds(value: object) -> float:
    return _parse(_quantity.time_ns, value, "time", "50 us, 200 ms, 1.5 s or 2 min") / 10**9


def parse_share(value: object) -> float:
    found = _SHARE.fullmatch(str(value).strip())
    if found is None:
        raise ValueError(f"{value!r:.80} is not a share; write it like 25%, 0.25 or 1/4")
    number, percent, denominator = found.groups()
    return float(Fraction(number) / (100 if percent else int(denominator or 1)))
