"""What a worker takes from each publisher, and the pieces in which that travels."""

import difflib
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from uccl_py._errors import MismatchError
from uccl_py._weights import boxes
from uccl_py._weights.boxes import Box
from uccl_py._weights.layout import Entry, Layout, interned, write_lines

# Each relay delays a stripe by one piece, and each piece costs about as much Python time. The sum
# is least if a piece is the geometric mean of the stripe and some constant.
_PIECE_SCALE_BYTES = 2 << 10
_PIECE_MIN_BYTES = 32 << 10
PIECE_MAX_BYTES = 4 << 20
# One piece from every stripe makes at most this much, which bounds a worker's buffers.
_ROUND_MAX_BYTES = 16 << 20
# A worker posts receives for this much over all its stripes, and for at least DEPTH_MIN pieces of
# each. That is 160 µs at 400G.
_IN_FLIGHT_BYTES = 8 << 20
DEPTH_MIN, DEPTH_MAX = 4, 16
# What several publishers hold is shared out among them in regions of at least this size.
_SHARE_MIN_BYTES = 256 << 10
# Uneven shards may load a publisher's NIC by this much more than a worker's.
_OVERLOAD = 1.05

# The number, in some layout, of the box that it lies in; its own box; and its elements' size.
Region = tuple[int, Box, int]


class Piece(NamedTuple):
    """One message: its regions, end to end."""

    regions: list[Region]
    size: int


class StripePlan(NamedTuple):
    """What one worker takes from one publisher."""

    pieces: list[Piece]  # numbered by the worker's boxes
    order: bytes  # the text from which the publisher cuts the same pieces
    key: str  # workers with the same key can relay to each other
    width: int  # how many of them the publisher should feed itself
    depth: int  # how many pieces are in flight


def catalogue(layouts: Sequence[Layout]) -> dict[str, Entry]:
    """Every tensor that is published, whole. The publishers must agree about each."""
    found: dict[str, Entry] = {}
    for publisher, layout in enumerate(layouts):
        for name, entry in layout.items():
            known = found.setdefault(name, entry)
            if (known.dtype, known.itemsize, known.shape) != (*entry[:2], entry.shape):
                first = next(at for at, each in enumerate(layouts) if name in each)
                raise MismatchError(
                    f"{name!r} is {known.describe()} at publisher {first}, but {entry.describe()} "
                    f"at publisher {publisher}; publish a part of a tensor as a Shard or a DTensor"
                )
    return {name: narrowed(entry, boxes.whole(entry.shape)) for name, entry in found.items()}


def narrowed(entry: Entry, box: Box) -> Entry:
    only = (box,) if boxes.count(box) else ()
    return entry if only == entry.boxes else interned(entry._replace(boxes=only))


def require_published(names: Iterable[str], published: Layout) -> None:
    if missing := [name for name in names if name not in published]:
        near = difflib.get_close_matches(str(missing[0]), published, 1)
        raise MismatchError(
            f"no publisher has {missing[0]!r}"
            + (f", nor {len(missing) - 1} more of the names" if missing[1:] else "")
            + (f"; the nearest name is {near[0]!r}" if near else "; pass every trainer's handle")
        )


def plan(
    layouts: Sequence[Layout], wanted: Layout, salt: str = "", in_order: bool = False
) -> dict[int, StripePlan]:
    """A stripe for each publisher that has something to give.

    `salt` goes into the keys. `in_order` says that the worker takes one tensor after another.
    """
    taken, loads = _assign(layouts, wanted)
    sizes = {publisher: size for publisher, size in enumerate(loads) if size}
    total = sum(sizes.values())
    model = {name: entry for layout in layouts for name, entry in layout.items()}
    model_bytes = sum(math.prod(entry.shape) * entry.itemsize for entry in model.values())
    each_part = (boxes.count(box) * each.itemsize for each in wanted.values() for box in each.boxes)
    starts = list(itertools.accumulate(each_part, initial=0))
    stripes = {}
    for publisher, size in sizes.items():
        limit = min(math.isqrt(size * _PIECE_SCALE_BYTES), _ROUND_MAX_BYTES // len(sizes))
        limit = min(max(limit, _PIECE_MIN_BYTES), PIECE_MAX_BYTES)
        depth = min(max(_IN_FLIGHT_BYTES // len(sizes) // limit, DEPTH_MIN), DEPTH_MAX)
        regions = ((theirs, box) for theirs, (_, box, _) in taken[publisher])
        order = write_lines(itertools.chain([(limit, depth)], regions))
        key = hashlib.sha256(order + salt.encode()).hexdigest()
        pieces = pack((region for _, region in taken[publisher]), limit)
        # A publisher that gives a 16th of what arrives meanwhile can feed 16 workers at full speed.
        # But those that want an 8th of the model must leave room for those that want the rest.
        first, last = pieces[0].regions[0][0], pieces[-1].regions[-1][0]
        meanwhile = starts[last + 1] - starts[first] if in_order else total
        width = max(1, int(_OVERLOAD * meanwhile / size * total / model_bytes))
        stripes[publisher] = StripePlan(pieces, order, key, width, depth)
    return stripes


def _assign(
    layouts: Sequence[Layout], wanted: Layout
) -> tuple[list[list[tuple[int, Region]]], list[int]]:
    """For each publisher, the regions that it gives, with its own numbers; and their bytes."""
    firsts = [_first_numbers(layout) for layout in layouts]
    taken: list[list[tuple[int, Region]]] = [[] for _ in layouts]
    loads, mine = [0] * len(layouts), itertools.count()
    for name, (_, itemsize, _, _, wanted_boxes) in wanted.items():
        # For each box that is published, who has it, and under what number.
        holders: dict[Box, dict[int, int]] = {}
        for publisher, layout in enumerate(layouts):
            if name in layout:
                for number, held in enumerate(layout[name].boxes, firsts[publisher][name]):
                    holders.setdefault(held, {})[publisher] = number
        for box, part in zip(wanted_boxes, mine, strict=False):
            for both, numbers in _cover(name, box, holders):
                for publisher, share in share_out(both, itemsize, list(numbers), loads):
                    taken[publisher].append((numbers[publisher], (part, share, itemsize)))
    return taken, loads


def _cover(
    name: str, box: Box, holders: dict[Box, dict[int, int]]
) -> Iterator[tuple[Box, dict[int, int]]]:
    """Cuts a box into regions that each lie in one published box, and gives that one's holders."""
    missing = [box]
    for held, numbers in holders.items():
        rest: list[Box] = []
        for gap in missing:
            if (both := boxes.overlap(gap, held)) is None:
                rest.append(gap)
            else:
                rest += boxes.without(gap, both)
                yield both, numbers
        missing = rest
    if missing:
        raise MismatchError(
            f"no publisher has {boxes.text(missing[0])} of {name!r}; pass the handle of every "
            "trainer that holds a shard"
        )


def _first_numbers(layout: Layout) -> dict[str, int]:
    counts = (len(entry.boxes) for entry in layout.values())
    return dict(zip(layout, itertools.accumulate(counts, initial=0), strict=False))


def share_out(
    box: Box, itemsize: int, among: Sequence[int], loads: list[int]
) -> Iterator[tuple[int, Box]]:
    """Deals a box out to whichever of its holders has the least load, and adds to their loads."""
    elements = boxes.count(box)
    if len(among) == 1:
        loads[among[0]] += elements * itemsize
        yield among[0], box
        return
    limit = max(-(-elements // len(among)), _SHARE_MIN_BYTES // itemsize)
    if (row := boxes.count(box[1:])) <= limit:
        limit += -limit % row  # Otherwise two holders would split an odd number of rows in three.
    for _, share in boxes.tiles(box, limit):
        holder = min(among, key=loads.__getitem__)
        loads[holder] += boxes.count(share) * itemsize
        yield holder, share


def pack(regions: Iterable[Region], limit: int) -> list[Piece]:
    """Cuts large regions and joins small ones, in order, into pieces of at most `limit` bytes."""
    pieces: list[Piece] = []
    joined: list[Region] = []
    filled = 0
    for part, box, itemsize in regions:
        for _, tile in boxes.tiles(box, limit // itemsize):
            size = boxes.count(tile) * itemsize
            if filled + size > limit:
                pieces.append(Piece(joined, filled))
                joined, filled = [], 0
            joined.append((part, tile, itemsize))
            filled += size
    return [*pieces, Piece(joined, filled)] if joined else pieces
