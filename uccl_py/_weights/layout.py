"""What a publisher tells workers about its tensors. It travels as JSON."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from uccl_py._weights.arrays import LIBRARIES
from uccl_py._weights.boxes import Box

_RECORDS_PER_LINE = 32


class Entry(NamedTuple):
    """One tensor, and the boxes of it that somebody has or wants. None of those is empty."""

    dtype: str
    itemsize: int
    library: str
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]

    def describe(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@lru_cache(maxsize=1024)
def interned(entry: Entry) -> Entry:
    """A model's layers are alike, so sharing their entries spares the garbage collector."""
    return entry


# Entries by name. A layout's boxes are numbered from 0, in order, across all its entries.
Layout = Mapping[str, Entry]


def write_lines(records: Iterable[object]) -> bytes:
    """JSON lists of a few records each, so that a reader never holds many as lists."""
    rest = iter(records)
    batches = iter(lambda: list(itertools.islice(rest, _RECORDS_PER_LINE)), [])
    return "\n".join(json.dumps(batch, separators=(",", ":")) for batch in batches).encode()


def read_lines(data: bytes) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(json.loads, data.splitlines()))


def encode(layout: Layout) -> bytes:
    return write_lines((name, *entry) for name, entry in layout.items())


def decode(data: bytes) -> Layout:
    """Raises ValueError or TypeError unless the data is a layout."""
    layout = {}
    for name, dtype, itemsize, library, shape, held in read_lines(data):
        whole = decode_box([(0, length) for length in shape])
        known = library in LIBRARIES and itemsize in range(1, 33)
        if not (known and type(name) is type(dtype) is str):
            raise ValueError(f"{name!r} has no known type")
        within = tuple([decode_box(box, whole) for box in held])
        layout[name] = interned(Entry(dtype, int(itemsize), library, tuple(shape), within))
    return layout


def decode_box(sides: Any, outer: Box | None = None) -> Box:
    """Raises ValueError or TypeError unless it is a box, and a region of `outer` if given."""
    box = tuple([(start, stop) for start, stop in sides])
    for (start, stop), (low, high) in zip(box, box if outer is None else outer, strict=True):
        whole_numbers = type(start) is type(stop) is int
        if not (whole_numbers and 0 <= low <= start <= stop - (outer is not None) and stop <= high):
            raise ValueError(f"the region {box} is out of bounds")
    # Sharing the tuple spares the garbage collector, with many tensors.
    return outer if outer is not None and box == outer else box
