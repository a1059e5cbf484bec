"""Data to send, and the check of what arrived.

A buffer repeats one random tile. The tile's length is prime, so data that lands at a wrong offset,
or comes from another rank or round, does not match; and no buffer needs a second copy to check it.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_TILE = 65_521
_REDUCERS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": np.add,
    "avg": np.add,
    "mulsum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
# No result exceeds this. Whole numbers up to it are exact in every type but the 8-bit floats, so
# the order of a sum does not matter.
EXACT = 126
_EXACT_IN_FLOAT8 = {"float8_e4m3fn": 16, "float8_e5m2": 8}
UNWRITTEN = EXACT + 1  # no result has this value


def exact_in(dtype: np.dtype[Any]) -> int:
    """The largest result that `operand` may produce if it is to be exact in this type."""
    return _EXACT_IN_FLOAT8.get(dtype.name, EXACT)


def multiplier(rank: int) -> int:
    """What `mulsum` multiplies this rank's operand by, as in nccl-tests."""
    return 1 + rank % 2


def message(sender: int, receiver: int, seed: int, size: int = _TILE) -> Array:
    """The tile of one message. No byte is 0, so a zeroed buffer shows what has arrived."""
    random = np.random.default_rng([sender, receiver, seed])
    return random.integers(1, 256, min(size, _TILE), np.uint8)


def operand(
    rank: int, ranks: int, op: str, seed: int, count: int = _TILE, limit: int = EXACT
) -> Array:
    """The tile that one rank brings to a reduction: small whole numbers, with exact results."""
    count = min(count, _TILE)
    random = np.random.default_rng([rank, seed])
    turn = (np.arange(count) + seed - rank) % ranks
    if op == "prod":  # at each position only three ranks hold more than 1
        factors = (2, 3, 4, 5) if limit == EXACT else (2, 4)  # any float holds a power of two
        return np.where(turn < 3, random.choice(factors, count), 1)
    if op in ("min", "max"):
        return random.integers(1, limit + 1, count)
    limit //= 2 if op == "mulsum" else 1
    # Only this many ranks add to each position, so that each has room for varied values.
    adding = min(ranks, max(2, limit // 8))
    return np.where(turn < adding, random.integers(1, limit // adding + 1, count), 0)


def reduced(ranks: int, op: str, seed: int, dtype: np.dtype[Any], count: int = _TILE) -> Array:
    """The tile that the reduction of every rank's `operand` must give."""
    tiles = (
        operand(rank, ranks, op, seed, count, exact_in(dtype))
        * (multiplier(rank) if op == "mulsum" else 1)
        for rank in range(ranks)
    )
    total = reduce(_REDUCERS[op], tiles)
    return (total / ranks if op == "avg" else total).astype(dtype)


def fill(array: Array, tile: Array) -> None:
    if array.size:
        rows, rest = _fold(array, tile.size)
        rows[:] = tile.astype(array.dtype)
        rest[:] = tile[: rest.size]


def count_wrong(array: Array, tile: Array, group: int = 1) -> int:
    """How many elements of `array` differ from the repeated `tile`, or how many groups of them."""
    if not array.size:
        return 0
    tile = np.tile(tile, group)
    rows, rest = _fold(array, tile.size)
    wrong = 0
    for row in (*rows, rest):
        different = row != tile[: row.size]
        if different.any():
            wrong += int(np.count_nonzero(different.reshape(-1, group).any(axis=1)))
    return wrong


def _fold(array: Array, width: int) -> tuple[Array, Array]:
    """Views the array as whole rows of this width, and the remainder."""
    whole = array.size - array.size % width
    return array[:whole].reshape(-1, width), array[whole:]
