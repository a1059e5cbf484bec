"""Quantities as people write and read them."""

import math

from uccl_parsing.units import parse_bytes as parse_bytes
from uccl_parsing.units import parse_rate as parse_rate
from uccl_parsing.units import parse_seconds as parse_seconds
from uccl_parsing.units import parse_share as parse_share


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
