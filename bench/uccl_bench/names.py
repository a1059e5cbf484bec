"""One name for each collective, which is nccl-tests'. Any other spelling of it is taken too."""

from collections.abc import Iterable

_SHOWN = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")


def _letters(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def find(typed: str, known: Iterable[str]) -> str | None:
    """The known name that differs from this at most in case, hyphens and underscores."""
    return next((name for name in known if _letters(name) == _letters(typed)), None)


def shown(name: str) -> str:
    """How the command writes a name that the scheduler, a scenario or NCCL has for a collective."""
    return find(name, _SHOWN) or name
