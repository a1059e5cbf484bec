"""Quantities as people write them. Each parser raises a ValueError that shows a valid example.

cext/base/quantity.pyx reads the same spellings for settings and tuner policies.
"""

import re
from fractions import Fraction

_NUMBER = r"\+?(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([^\d.,\s].*)?")
_LENGTH_MAX = 64
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], Fraction(1)),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Fraction(1, 10**3)),
    **dict.fromkeys(["us", "usec", "microsecond", "microseconds"], Fraction(1, 10**6)),
    **dict.fromkeys(["\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], Fraction(1, 10**6)),
    **dict.fromkeys(["ns", "nsec", "nanosecond", "nanoseconds"], Fraction(1, 10**9)),
    **dict.fromkeys(["min", "minute", "minutes"], Fraction(60)),
    **dict.fromkeys(["h", "hour", "hours"], Fraction(3600)),
}


def _split(value: object, problem: ValueError) -> tuple[Fraction, str]:
    text = str(value).strip()
    found = _QUANTITY.fullmatch(text) if len(text) <= _LENGTH_MAX else None
    if found is None:
        raise problem
    return Fraction(found[1].replace("_", "")), "".join((found[2] or "").split())


def parse_bytes(value: object) -> int:
    """K, M and G are binary, as in nccl-tests, and so are KiB, MiB and GiB; kB and MB are not."""
    problem = ValueError(f"{value!r:.80} is not a size; write it like 4096, 128K, 16 MiB or 2 MB")
    if re.fullmatch(r"\s*0[xX][0-9a-fA-F]{1,16}\s*", str(value)):
        return int(str(value), 16)
    number, unit = _split(value, problem)
    found = re.fullmatch(r"(?:([kmgt])(i?))?(b|bytes?)?", unit.lower())
    if found is None or (not found[1] and number.denominator != 1):
        raise problem
    base = 1000 if found[3] and not found[2] else 1024
    return int(number * base ** _POWERS[found[1] or ""])


def parse_rate(value: object) -> int:
    """Bits per second. Only a capital B, or the word, means bytes."""
    problem = ValueError(f"{value!r:.80} is not a rate; write it like 200 Mbit/s, 100G or 25 MB/s")
    number, unit = _split(value, problem)
    found = re.fullmatch(r"([kmgt]?)(bits?|bytes?|be?)?(/s|/sec|ps)?", unit, re.IGNORECASE)
    if found is None or not (found[1] or found[2] or number == 0):
        raise problem
    name = found[2] or ""
    in_bytes = name == "B" or name.lower().startswith("byte")
    return int(number * 1000 ** _POWERS[found[1].lower()] * (8 if in_bytes else 1))


def parse_seconds(value: object) -> float:
    problem = ValueError(f"{value!r:.80} is not a time; write it like 200 ms or 1.5 s")
    number, unit = _split(value, problem)
    if unit.lower() not in _SECONDS:
        raise problem
    return float(number * _SECONDS[unit.lower()])


def parse_share(value: object) -> float:
    problem = ValueError(f"{value!r:.80} is not a share; write it like 25%, 0.25 or 1/4")
    number, unit = _split(value, problem)
    found = re.fullmatch(r"(%|percent)?|/([1-9]\d*)", unit)
    if found is None:
        raise problem
    return float(number / (100 if found[1] else int(found[2] or 1)))
