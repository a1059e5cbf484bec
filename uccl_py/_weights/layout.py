"""What a publisher tells workers about its tensors. It travels as JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from uccl_py._weights.arrays import LIBRARIES
from uccl_py._weights.boxes import Box


class Entry(NamedTuple):
    """One tensor, and the boxes of it that somebody has or wants. None of those is empty."""

    dtype: str
    itemsize: int
    library: str
    shape: tuple[int, ...]
    boxes: list[Box]

    def describe(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


# Entries by name. A layout's boxes are numbered from 0, in order, across all its entries.
Layout = Mapping[str, Entry]


def encode(layout: Layout) -> bytes:
    return json.dumps(layout, separators=(",", ":")).encode()


def decode(data: bytes) -> Layout:
    """Raises ValueError or TypeError unless the data is a layout."""
    layout = {}
    for name, (dtype, itemsize, library, shape, held) in dict(json.loads(data)).items():
        whole = decode_box([(0, length) for length in shape])
        if not (type(dtype) is str and library in LIBRARIES and itemsize in range(1, 33)):
            raise ValueError(f"{name!r} has no known type")
        within = [decode_box(box, whole) for box in held]
        layout[name] = Entry(dtype, int(itemsize), library, tuple(shape), within)
    return layout


def decode_box(sides: Any, outer: Box | None = None) -> Box:
    """Raises ValueError or TypeError unless it is a box, and a region of `outer` if given."""
    box = tuple([(start, stop) for start, stop in sides])
    for (start, stop), (low, high) in zip(box, box if outer is None else outer, strict=True):
        whole_numbers = type(start) is type(stop) is int
        if not (whole_numbers and 0 <= low <= start <= stop - (outer is not None) and stop <= high):
            raise ValueError(f"the region {box} is out of bounds")
    return box
