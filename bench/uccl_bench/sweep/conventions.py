"""How nccl-tests reads its flags and variables, and which of their values need NCCL itself."""

import math
import os
import re
from collections.abc import Iterable

from uccl_bench import units
from uccl_bench.errors import UsageError

_NO_KERNELS = "is for NCCL's GPU kernels, and uccl-py moves data with the NIC and the CPU"
# For each flag, the values that can be honoured, and why no other can.
_LIMITED = {
    "-G": ((0,), "needs a CUDA graph, and uccl-py's calls cannot be captured in one"),
    "-R": ((0, 1), "asks for NCCL's symmetric memory, which uccl-py does not have"),
    "-x": ((0, -1), f"sets a CTA policy, which {_NO_KERNELS}"),
    "-D": ((0,), f"chooses a device implementation, which {_NO_KERNELS}"),
    "-V": ((16,), f"sets a CTA count, which {_NO_KERNELS}"),
}


def read_bytes(flag: str, text: str) -> int:
    """nccl-tests reads only the first letter of a unit, so KB is binary here, like K and KiB."""
    try:
        return units.parse_bytes(re.sub(r"(?i)(?<=[kmgt])(b|bytes?)\s*$", "", text))
    except ValueError:
        raise UsageError(
            f"{flag}: {text!r:.80} is not a size; write it like 4096, 128K, 1.5M or 8G"
        ) from None


def read_integer(text: str) -> int:
    """Reads an integer as strtol does: 0x starts hexadecimal, and 0 octal."""
    return int(text, 8 if re.fullmatch(r"\s*[-+]?0\d+\s*", text) else 0)


def spell_out(word: str, flags: Iterable[str]) -> str:
    """Expands a long flag that was cut to a prefix which no other has, as getopt does."""
    name, equals, value = word.partition("=")
    name = name.replace("--agg-iters", "--agg_iters")  # the spelling of nccl-tests 2.0
    found = [flag for flag in flags if flag.startswith(name)]
    return f"{found[0]}{equals}{value}" if len(found) == 1 and name.startswith("--") else word


def check_limited(flag: str, value: int) -> None:
    possible, reason = _LIMITED[flag]
    if value not in possible:
        raise UsageError(f"{flag} {value} {reason}; give {flag} {possible[0]}, or leave it out")


def check_variables(test: str) -> None:
    mask, split = (os.environ.get(f"NCCL_TESTS_{name}") for name in ("SPLIT_MASK", "SPLIT"))
    # A mask of 0, which scripts often set, leaves every rank in one group.
    if (rule := f"&{mask}" if mask else split) and not re.fullmatch(
        r"(?i)(and|&)\s*(0[xb])?0+\s*", rule
    ):
        raise UsageError(
            f"NCCL_TESTS_SPLIT{'_MASK' if mask else ''} divides the ranks into groups, but a sweep "
            "has one communicator; unset it, and start a job for each group"
        )
    if test == "alltoallv" and os.environ.get("NCCL_TESTS_ALLTOALLV_MATRIX_FILE"):
        raise UsageError(
            "NCCL_TESTS_ALLTOALLV_MATRIX_FILE gives each pair its own size, but a sweep takes its "
            "sizes from -b and -e; unset it"
        )


def read_variable(name: str) -> float | None:
    """The number in NCCL_TESTS_`name`, if that is set."""
    if not (text := os.environ.get(f"NCCL_TESTS_{name}")):
        return None
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise UsageError(f"NCCL_TESTS_{name} is {text!r}; set it to a number, or unset it")
