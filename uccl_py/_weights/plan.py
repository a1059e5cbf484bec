"""What a worker takes from each publisher, and the pieces in which that travels."""

import difflib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from uccl_py._errors import MismatchError
from uccl_py._weights import boxes
from uccl_py._weights.boxes import Box
from uccl_py._weights.layout import Entry, Layout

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


class Region(NamedTuple):
    part: int  # the number, in some layout, of the box that it lies in
    box: Box
    itemsize: int

    @property
    def size(self) -> int:
        return boxes.count(self.box) * self.itemsize


class Piece(NamedTuple):
    """One message: its regions, end to end."""

    regions: list[Region]
    size: int


class StripePlan(NamedTuple):
    """What one worker takes from one publisher."""

    pieces: list[Piece]  # numbered by the worker's boxes
    order: bytes  # JSON from which the publisher cuts the same pieces
    key: str  # workers with the same key can relay to each other
    width: int  # how many of them the publisher should feed itself
    depth: int  # how many pieces are in flight


def catalogue(layouts: Sequence[Layout]) -> dict[str, Entry]:
    """Every tensor that is published, whole. The publishers must agree about each."""
    found: dict[str, tuple[int, Entry]] = {}
    for publisher, layout in enumerate(layouts):
        for name, entry in layout.items():
            first, known = found.setdefault(name, (publisher, entry))
            if (known.dtype, known.itemsize, known.shape) != (*entry[:2], entry.shape):
                raise MismatchError(
                    f"{name!r} is {known.describe()} at publisher {first}, but {entry.describe()} "
                    f"at publisher {publisher}; publish a part of a tensor as a Shard or a DTensor"
                )
    return {name: narrowed(entry, boxes.whole(entry.shape)) for name, (_, entry) in found.items()}


def narrowed(entry: Entry, box: Box) -> Entry:
    return entry._replace(boxes=[box] if boxes.count(box) else [])


def require_published(names: Iterable[str], published: Layout) -> None:
    if missing := [name for name in names if name not in published]:
        near = difflib.get_close_matches(str(missing[0]), published, 1)
        raise MismatchError(
            f"no publisher has {missing[0]!r}"
            + (f", nor {len(missing) - 1} more of the names" if missing[1:] else "")
            + (f"; the nearest name is {near[0]!r}" if near else "; pass every trainer's handle")
        )


def plan(layouts: Sequence[Layout], wanted: Layout, salt: str = "") -> dict[int, StripePlan]:
    """A stripe for each publisher that has something to give. `salt` goes into the keys."""
    taken = _assign(layouts, wanted)
    sizes = {at: sum(region.size for _, region in each) for at, each in enumerate(taken) if each}
    total = sum(sizes.values())
    model = {name: entry for layout in layouts for name, entry in layout.items()}
    model_bytes = sum(math.prod(entry.shape) * entry.itemsize for entry in model.values())
    stripes = {}
    for publisher, size in sizes.items():
        limit = min(math.isqrt(size * _PIECE_SCALE_BYTES), _ROUND_MAX_BYTES // len(sizes))
        limit = min(max(limit, _PIECE_MIN_BYTES), PIECE_MAX_BYTES)
        depth = min(max(_IN_FLIGHT_BYTES // len(sizes) // limit, DEPTH_MIN), DEPTH_MAX)
        regions = [(theirs, region.box) for theirs, region in taken[publisher]]
        order = json.dumps([limit, depth, regions], separators=(",", ":")).encode()
        # A publisher that gives a 16th of a pull can feed 16 workers at full speed. But workers
        # that want an 8th of the model must leave room for those that want the other seven.
        width = max(1, int(_OVERLOAD * total / size * total / model_bytes))
        key = hashlib.sha256(order + salt.encode()).hexdigest()
        pieces = pack((region for _, region in taken[publisher]), limit)
        stripes[publisher] = StripePlan(pieces, order, key, width, depth)
    return stripes


def _assign(layouts: Sequence[Layout], wanted: Layout) -> list[list[tuple[int, Region]]]:
    """For each publisher, the regions that it gives, each with the number of its own box."""
    # By name and box, the publishers that hold it, each with its number for that box.
    holders: dict[str, dict[Box, dict[int, int]]] = {name: {} for name in wanted}
    for publisher, layout in enumerate(layouts):
        for number, (name, box) in enumerate(_numbered(layout)):
            if name in holders:
                holders[name].setdefault(box, {})[publisher] = number
    taken: list[list[tuple[int, Region]]] = [[] for _ in layouts]
    loads = [0] * len(layouts)
    for mine, (name, box) in enumerate(_numbered(wanted)):
        itemsize, missing = wanted[name].itemsize, [box]
        for held, numbers in holders[name].items():
            rest: list[Box] = []
            for gap in missing:
                if (both := boxes.overlap(gap, held)) is None:
                    rest.append(gap)
                    continue
                rest += boxes.without(gap, both)
                for publisher, share in share_out(both, itemsize, list(numbers), loads):
                    taken[publisher].append((numbers[publisher], Region(mine, share, itemsize)))
            missing = rest
        if missing:
            raise MismatchError(
                f"no publisher has {boxes.text(missing[0])} of {name!r}; pass the handle of every "
                "trainer that holds a shard"
            )
    return taken


def _numbered(layout: Layout) -> Iterator[tuple[str, Box]]:
    return ((name, box) for name, entry in layout.items() for box in entry.boxes)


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
            joined.append(Region(part, tile, itemsize))
            filled += size
    return [*pieces, Piece(joined, filled)] if joined else pieces
