"""`--tune`, which changes the core's tuning constants (cext/core/tuning.pxd) in a simulation."""

import difflib
from collections.abc import Iterable, Mapping

from uccl_bench.errors import UsageError
from uccl_bench.sim._cluster import default_tuning

Tuning = Mapping[str, float]  # the constants that differ from their defaults, by GROUP.NAME

# The core trusts its tuning, so the limits are enforced here. A value must be within this factor of
# its default, which keeps divisors above zero, products in range and timers from firing endlessly.
_FACTOR_MAX = 1000
_FRACTIONS = ("_share", "_gain", "_decay", "cut_factor", "cut_min_factor")  # these are at most 1
_LIMITS = {
    "window.start_chunks": (1, 1024),  # a receiver's bitmap covers twice this many
    "window.max_chunks": (1, 1024),
    "budget.start_chunks": (1, 1024),
    "budget.min_chunks": (1, 1024),
    "budget.capacity_share": (1 / 64, 1),  # the smallest wire holds 64 chunks
    "standing.most_share": (0.001, 0.9),  # some of the pace must be left
    "tx_queue.min_chunks": (1, 512),  # half of the queue's ring
    "tx_queue.max_chunks": (1, 512),
    "delay.baseline_probes": (1, 64),  # more than one for each path only floods the link
    "liveness.probe_copies": (1, 64),
    "delay.lateness_shift": (1, 20),
    "pipes.usage_shift": (1, 40),
    "spray.quarantine_max_doublings": (1, 20),  # these two shift a time in 64 bits
    "pipes.backoff_max_doublings": (1, 20),
}
_DOUBLINGS_MAX = 20


def parse(assignments: Iterable[str]) -> Tuning:
    """Reads each GROUP.NAME=VALUE, and refuses values that could crash or hang the core."""
    defaults = {f"{g}.{n}": v for g, values in default_tuning().items() for n, v in values.items()}
    tuning = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if name not in defaults:
            close = difflib.get_close_matches(name, defaults)
            hint = f"did you mean {' or '.join(close)}?" if close else "see cext/core/tuning.pyx"
            raise UsageError(f"--tune {assignment}: there is no constant {name!r}; {hint}")
        try:
            tuning[name] = _value(name, text, defaults[name])
        except ValueError as error:
            raise UsageError(f"--tune {assignment}: {error}") from None
    tuned = defaults | tuning
    probes_max = _DOUBLINGS_MAX * tuned["liveness.probes_per_doubling"]
    if tuned["liveness.backoff_max_probes"] > probes_max:
        raise UsageError(
            f"--tune: a timeout may double {_DOUBLINGS_MAX} times, so lower "
            f"liveness.backoff_max_probes to {probes_max} or raise liveness.probes_per_doubling"
        )
    return tuning


def _value(name: str, text: str, default: float) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"expected a number, as in {name}={default}") from None
    whole = isinstance(default, int)
    least = -(-default // _FACTOR_MAX) if whole else default / _FACTOR_MAX
    most = min(default * _FACTOR_MAX, 1) if name.endswith(_FRACTIONS) else default * _FACTOR_MAX
    least, most = _LIMITS.get(name, (least, most))
    if not least <= value <= most:
        raise ValueError(f"it must be from {least:g} to {most:g}; the default is {default:g}")
    if whole and not value.is_integer():
        raise ValueError(f"it must be a whole number; the default is {default}")
    return int(value) if whole else value
