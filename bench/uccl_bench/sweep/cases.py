"""Each test at one size: its buffers, its operation, and its right answer."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from uccl_bench import payload
from uccl_bench.payload import Array
from uccl_bench.sweep.options import TYPES, Options
from uccl_bench.transports.base import Operation, Team, Transport
from uccl_bench.transports.engine import Engine


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # registers the name
    dtype: np.dtype[Any] = np.dtype(TYPES[name])
    return dtype


class Case(ABC):
    """Out of place, `source` goes to `target`. In place, `target` holds the input too."""

    size: int  # the columns, as nccl-tests defines them
    count: int
    root = -1
    bus_factor = 1.0
    source: Array
    target: Array

    def __init__(self, team: Team, options: Options, size: int, type_name: str, op: str) -> None:
        self.team, self.options, self.type_name, self.op = team, options, type_name, op
        self.dtype = _dtype(type_name)
        self.count = size // self.dtype.itemsize
        self.size = self.count * self.dtype.itemsize
        self._lay_out()

    def _buffer(self, count: int) -> Array:
        return np.ones(count + self.options.unalign, self.dtype)[self.options.unalign :]

    @abstractmethod
    def _lay_out(self) -> None: ...

    @abstractmethod
    def operation(self, transport: Transport, in_place: bool) -> Operation: ...

    @abstractmethod
    def fill(self, seed: int, in_place: bool) -> None:
        """Writes the input, and over the output something that is no answer."""

    @abstractmethod
    def count_wrong(self, seed: int) -> int: ...


class AllReduce(Case):
    def _lay_out(self) -> None:
        self.bus_factor = 2 * (self.team.size - 1) / self.team.size
        self.source, self.target = self._buffer(self.count), self._buffer(self.count)

    def operation(self, transport: Transport, in_place: bool) -> Operation:
        if not isinstance(transport, Engine):  # the peers sum, in place
            return transport.all_reduce(self.target)
        if in_place:
            return transport.all_reduce(self.target, self.op)
        return transport.all_reduce(self.source, self.op, self.target)

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(payload.UNWRITTEN)
        tile = payload.operand(self.team.rank, self.team.size, self.op, seed, self.count)
        payload.fill(self.target if in_place else self.source, tile)

    def count_wrong(self, seed: int) -> int:
        tile = payload.reduced(self.team.size, self.op, seed, self.dtype, self.count)
        return payload.count_wrong(self.target, tile)


class _Exchange(Case):
    """Sends `count` elements to each of some ranks, and receives as many from each of others."""

    @abstractmethod
    def _peers(self) -> tuple[list[int], list[int]]:
        """The receivers of this rank's messages, and the senders of those it gets."""

    def _lay_out(self) -> None:
        self._receivers, self._senders = self._peers()
        parts = max(len(self._receivers), len(self._senders))
        self.source = self._buffer(len(self._receivers) * self.count).view(np.uint8)
        self.target = self._buffer(parts * self.count).view(np.uint8)

    def _parts(self, buffer: Array, peers: list[int]) -> dict[int, Array]:
        size = self.count * self.dtype.itemsize
        return {peer: buffer[i * size : (i + 1) * size] for i, peer in enumerate(peers)}

    def _move(self, transport: Transport) -> Operation:
        sends = self._parts(self.source, self._receivers)
        return transport.exchange(sends, self._parts(self.target, self._senders))

    def operation(self, transport: Transport, in_place: bool) -> Operation:
        move = self._move(transport)

        def copy_aside_and_move() -> None:
            self.source[:] = self.target[: self.source.size]
            move()

        return copy_aside_and_move if in_place else move

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(0)
        parts = self._parts(self.target if in_place else self.source, self._receivers)
        for peer, data in parts.items():
            payload.fill(data, payload.message(self.team.rank, peer, seed, data.size))

    def count_wrong(self, seed: int) -> int:
        wrong = 0
        for peer, data in self._parts(self.target, self._senders).items():
            tile = payload.message(peer, self.team.rank, seed, data.size)
            wrong += payload.count_wrong(data, tile, self.dtype.itemsize)
        return wrong


class Permutation(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        rank, size = self.team.rank, self.team.size
        return [(rank + 1) % size], [(rank - 1) % size]


class Incast(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        self.root = self.options.root
        self.bus_factor = self.team.size - 1
        if self.team.rank == self.root:
            return [], [rank for rank in range(self.team.size) if rank != self.root]
        return [self.root], []


class AllToAll(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        ranks = self.team.size
        part = self.size // ranks // 16 * 16
        self.size, self.count = part * ranks, part // self.dtype.itemsize
        self.bus_factor = (ranks - 1) / ranks
        return [*range(ranks)], [*range(ranks)]

    def _move(self, transport: Transport) -> Operation:
        return transport.all_to_all(self.source, self.target)


CASES: dict[str, type[Case]] = {
    "all_reduce": AllReduce,
    "alltoall": AllToAll,
    "incast": Incast,
    "permutation": Permutation,
}
