"""Moves a piece's regions between their parts and one buffer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from uccl_py._weights import boxes
from uccl_py._weights.arrays import Bytes, word_type
from uccl_py._weights.boxes import Box
from uccl_py._weights.plan import Piece


class Readable(Protocol):
    box: Box

    def view(self, box: Box) -> Any: ...
    def read(self, box: Box, out: NDArray[Any]) -> None: ...


_Parts = Sequence[Readable] | Mapping[int, Readable]


def in_place(piece: Piece, parts: _Parts) -> Any:
    """The piece's own memory if that is one run, and otherwise None."""
    part, box, _ = piece.regions[0]
    return parts[part].view(box) if len(piece.regions) == 1 else None


def spread(piece: Piece, buffer: Bytes) -> list[tuple[int, Box, NDArray[Any]]]:
    """Each region's part and box, with the words of the buffer that stand for it."""
    found, offset = [], 0
    for part, box, itemsize in piece.regions:
        view: NDArray[Any] = np.ndarray(boxes.shape_of(box), word_type(itemsize), buffer, offset)
        found.append((part, box, view))
        offset += view.nbytes
    return found


def gather(piece: Piece, parts: _Parts) -> Any:
    """A buffer that holds the piece, copied only if it must be."""
    buffer = in_place(piece, parts)
    if buffer is None:
        buffer = np.empty(piece.size, np.uint8)
        for part, box, words in spread(piece, buffer):
            parts[part].read(box, words)
    return buffer
