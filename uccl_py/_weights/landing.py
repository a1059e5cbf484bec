"""Where a stripe's pieces arrive, and from where they are relayed."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uccl_py._weights import packing
from uccl_py._weights.arrays import Bytes, Part
from uccl_py._weights.boxes import Box
from uccl_py._weights.node import Signal, run_together
from uccl_py._weights.plan import Piece

# A stream waits for the worker that it feeds for at most this long, and this share of its time.
_WAIT_SECONDS, _WAIT_SHARE = 0.5, 0.25


class Landing(ABC):
    """Pieces arrive in order. `changed` tells of each, and of anything else that makes room."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.arrived = 0
        self.changed = Signal()
        self.followers: dict[object, int] = {}  # the piece that each will be sent next

    def has_room(self, number: int) -> bool:
        return True

    async def make_room(self, number: int) -> None:  # noqa: B027
        """Waits until `has_room`, or until followers have been waited for long enough."""

    @abstractmethod
    def buffer_for(self, number: int) -> Any: ...

    @abstractmethod
    def keep(self, number: int, buffer: Any) -> None:
        """Takes a piece that has arrived in the buffer that `buffer_for` gave."""

    @abstractmethod
    def relayed(self, number: int) -> Any:
        """A buffer with a piece that has arrived. Raises LookupError if that has gone."""


class InPlace(Landing):
    """Pieces go straight into the tensors, and are read back from there."""

    def __init__(self, pieces: list[Piece], parts: Mapping[int, Part]) -> None:
        super().__init__(pieces)
        self._parts = parts

    def buffer_for(self, number: int) -> Any:
        piece = self.pieces[number]
        buffer = packing.in_place(piece, self._parts)
        return np.empty(piece.size, np.uint8) if buffer is None else buffer

    def keep(self, number: int, buffer: Any) -> None:
        piece = self.pieces[number]
        if packing.in_place(piece, self._parts) is None:
            for part, box, words in packing.spread(piece, buffer):
                self._parts[part].write(box, words)

    def relayed(self, number: int) -> Any:
        return packing.gather(self.pieces[number], self._parts)


class Window(Landing):
    """Pieces wait in buffers of their own: `reach` ahead of the reader, and as many behind it."""

    def __init__(self, pieces: list[Piece], reach: int) -> None:
        super().__init__(pieces)
        self._reach = reach
        self._buffers: dict[int, Bytes] = {}
        self._opened = 0  # how many pieces the reader has started on
        self._unread: deque[tuple[int, Box, NDArray[Any]]] = deque()  # of the last of those
        self._started, self._waited = time.monotonic(), 0.0

    def _reader_allows(self, number: int) -> bool:
        return number < self._opened + self._reach

    def _followers_allow(self, number: int) -> bool:
        return number - 2 * self._reach not in self.followers.values()

    def has_room(self, number: int) -> bool:
        return self._reader_allows(number) and self._followers_allow(number)

    async def make_room(self, number: int) -> None:
        await self.changed.until(lambda: self._reader_allows(number))
        if not self._followers_allow(number):
            start = time.monotonic()
            patience = _WAIT_SECONDS + _WAIT_SHARE * (start - self._started) - self._waited
            caught_up = self.changed.until(lambda: self._followers_allow(number))
            await run_together(caught_up, timeout=max(patience, 0))
            self._waited += time.monotonic() - start

    def buffer_for(self, number: int) -> Bytes:
        # A follower that still needs this piece will go to another source.
        self._buffers.pop(number - 2 * self._reach, None)
        return np.empty(self.pieces[number].size, np.uint8)

    def keep(self, number: int, buffer: Bytes) -> None:
        self._buffers[number] = buffer

    def relayed(self, number: int) -> Bytes:
        return self._buffers[number]

    async def read_into(self, parts: Mapping[int, Part], end: int) -> None:
        """Fills the parts that are numbered below `end`, and were not filled before."""
        while True:
            while self._unread and self._unread[0][0] < end:
                part, box, words = self._unread.popleft()
                parts[part].write(box, words)
            number = self._opened
            if number == len(self.pieces) or self.pieces[number].regions[0][0] >= end:
                return
            await self.changed.until(lambda: self.arrived > self._opened)
            self._unread.extend(packing.spread(self.pieces[number], self._buffers[number]))
            self._opened += 1
            self.changed.notify()
