"""Quantities as people write them. Each parser raises a ValueError that shows a valid example."""

import math
import re
from fractions import Fraction

_NUMBER = r"\+?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([^\d.,\s].*)?")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], Fraction(1)),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Fraction(1, 10**3)),
    **dict.fromkeys(["us", "usec", "\N{MICRO SIGN}s", "\u03bcs"], Fraction(1, 10**6)),
    **dict.fromkeys(["ns", "nsec"], Fraction(1, 10**9)),
    **dict.fromkeys(["min", "minute", "minutes"], Fraction(60)),
}


def _split(value: object, problem: ValueError) -> tuple[Fraction, str]:
    found = _QUANTITY.fullmatch(str(value).strip())
    if found is None:
        raise problem
    return Fraction(found[1].replace("_", "")), "".join((found[2] or "").split())


def parse_bytes(value: object) -> int:
    """K, M and G are binary, as in nccl-tests, and so are KiB, MiB and GiB; kB and MB are not."""
    problem = ValueError(f"{value!r} is not a size; write it like 4096, 128K, 16 MiB or 2 MB")
    number, unit = _split(value, problem)
    found = re.fullmatch(r"(?:([kmgt])(i?))?(b|bytes?)?", unit.lower())
    if found is None or (not found[1] and number.denominator != 1):
        raise problem
    base = 1000 if found[3] and not found[2] else 1024
    return int(number * base ** _POWERS[found[1] or ""])


def parse_rate(value: object) -> int:
    """Bits per second. Only a capital B, or the word, means bytes."""
    problem = ValueError(f"{value!r} is not a rate; write it like 200 Mbit/s, 100G or 25 MB/s")
    number, unit = _split(value, problem)
    found = re.fullmatch(r"([kmgt]?)(bits?|bytes?|be?)?(/s|/sec|ps)?", unit, re.IGNORECASE)
    if found is None or not (found[1] or found[2]):
        raise problem
    name = found[2] or ""
    in_bytes = name == "B" or name.lower().startswith("byte")
    return int(number * 1000 ** _POWERS[found[1].lower()] * (8 if in_bytes else 1))


def parse_seconds(value: object) -> float:
    problem = ValueError(f"{value!r} is not a time; write it like 200 ms or 1.5 s")
    number, unit = _split(value, problem)
    if unit.lower() not in _SECONDS:
        raise problem
    return float(number * _SECONDS[unit.lower()])


def parse_share(value: object) -> float:
    problem = ValueError(f"{value!r} is not a share; write it like 25%, 0.25 or 1/4")
    number, unit = _split(value, problem)
    found = re.fullmatch(r"(%|percent)?|/([1-9]\d*)", unit)
    if found is None:
        raise problem
    return float(number / (100 if found[1] else int(found[2] or 1)))


def format_bytes(count: int) -> str:
    for power, prefix in ((3, "G"), (2, "M"), (1, "K")):
        if count and count % 1024**power == 0:
            return f"{count // 1024**power} {prefix}iB"
        if count and count % 1000**power == 0:
            return f"{count // 1000**power} {prefix.replace('K', 'k')}B"
    return f"{count} B"


def rate_unit(bits_per_second: float) -> tuple[int, str]:
    """The divisor and the name of the unit that suits this rate."""
    power = min(4, int(math.log10(max(bits_per_second, 1))) // 3)
    return 1000**power, f"{' kMGT'[power].strip()}bit/s"


def format_rate(bits_per_second: float) -> str:
    divisor, name = rate_unit(bits_per_second)
    return f"{bits_per_second / divisor:g} {name}"


def time_unit(seconds: float) -> tuple[float, str]:
    """The divisor and the name of the unit that suits this time."""
    if seconds >= 1:
        return 1.0, "s"
    return (1e-6, "us") if 0 < seconds < 1e-3 else (1e-3, "ms")


def format_seconds(seconds: float) -> str:
    divisor, name = time_unit(seconds)
    return f"{float(f'{seconds / divisor:.3g}'):g} {name}"
