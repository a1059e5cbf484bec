"""Rectangular regions of a tensor. A box has a start and a stop for each dimension.

A pull calls these several times for each tensor, so they avoid generator expressions.
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import EllipsisType

Box = tuple[tuple[int, int], ...]


@lru_cache(maxsize=1024)
def whole(shape: tuple[int, ...]) -> Box:
    return tuple([(0, length) for length in shape])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def count(box: Box) -> int:
    """The number of elements in it."""
    elements = 1
    for start, stop in box:
        elements *= stop - start
    return elements


def overlap(one: Box, other: Box) -> Box | None:
    """What two boxes that are not empty have in common."""
    if one == other:  # Sharing the tuple spares the garbage collector, with many tensors.
        return one
    both = []
    for (a, b), (c, d) in zip(one, other, strict=True):
        if b <= c or d <= a:
            return None
        both.append((a if a > c else c, b if b < d else d))
    return tuple(both)


def without(box: Box, hole: Box) -> Iterator[Box]:
    """Boxes that make up the rest of `box`, given a `hole` that lies within it."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, hole, strict=True)):
        for side in (start, low), (high, stop):
            if side[0] < side[1]:
                yield (*hole[:axis], side, *box[axis + 1 :])


def index(box: Box, outer: Box) -> tuple[slice | EllipsisType, ...]:
    """What selects `box` from an array that holds `outer`. The result is never a scalar."""
    pairs = zip(box, outer, strict=True)
    return (*[slice(start - base, stop - base) for (start, stop), (base, _) in pairs], ...)


def text(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def tiles(box: Box, limit: int, touching: Box | None = None) -> Iterator[tuple[int, Box]]:
    """Cuts a box that is not empty into runs of at most `limit` elements, and numbers them.

    With `touching`, which lies within the box, it gives only the tiles that overlap that.
    """
    if count(box) <= limit:
        yield 0, box
        return
    axes: list[list[tuple[int, tuple[int, int]]]] = []
    room, stride = max(limit, 1), 1
    for (start, stop), (low, high) in zip(box[::-1], (touching or box)[::-1], strict=True):
        places = -(-(stop - start) // room)
        step = -(-(stop - start) // places)
        wanted = range((low - start) // step, (high - 1 - start) // step + 1)
        axes.append(
            [(n * stride, (start + n * step, min(start + (n + 1) * step, stop))) for n in wanted]
        )
        room, stride = max(room // (stop - start), 1), stride * -(-(stop - start) // step)
    for tile in itertools.product(*axes[::-1]):
        numbers, sides = zip(*tile, strict=True)
        yield sum(numbers), sides
