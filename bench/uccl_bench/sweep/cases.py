"""Each test at one size: its buffers, its operation, and its right answer."""

import importlib
from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from uccl_bench import payload
from uccl_bench.payload import Array
from uccl_bench.sweep.options import REDUCTIONS, TYPES, Options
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

    def _share_out(self) -> None:
        """Makes `count` one rank's block of the size, rounded down as nccl-tests does."""
        ranks = self.team.size
        part = self.size // ranks // 16 * 16
        self.size, self.count = part * ranks, part // self.dtype.itemsize
        self.bus_factor = (ranks - 1) / ranks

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


class Blocks(Case):
    """The collectives whose input and output are one block, or one for each rank."""

    def _lay_out(self) -> None:
        test, ranks = self.options.test, self.team.size
        self._gathers = test in ("all_gather", "gather")
        self._scatters = test in ("reduce_scatter", "scatter")
        self._operands = self.op if test in REDUCTIONS else "max"
        if test not in ("all_gather", "reduce_scatter"):
            self.root = self.options.root
        if self._gathers or self._scatters:
            self._share_out()
        self.source = self._buffer(self.count * (ranks if self._scatters else 1))
        self.target = self._buffer(self.size // self.dtype.itemsize)

    def _arrays(self, in_place: bool) -> tuple[Array, Array]:
        own = self.target[self.team.rank * self.count :][: self.count]
        array = (own if self._gathers else self.target) if in_place else self.source
        return array, own if self._scatters else self.target

    def operation(self, transport: Transport, in_place: bool) -> Operation:
        assert isinstance(transport, Engine)
        test, (array, out) = self.options.test, self._arrays(in_place)
        options: dict[str, Any] = {"op": self.op} if test in REDUCTIONS else {}
        options |= {"root": self.root} if self.root >= 0 else {}
        if test != "broadcast":
            return transport.collective(test, array, out=out, **options)
        broadcast = transport.collective(test, out, **options)

        def copy_and_broadcast() -> None:
            out[:] = array
            broadcast()

        return broadcast if in_place or self.team.rank != self.root else copy_and_broadcast

    def _tile(self, rank: int, seed: int) -> Array:
        tile = payload.operand(rank, self.team.size, self._operands, seed, self.count)
        return tile.astype(self.dtype)

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(payload.UNWRITTEN)
        ranks = self.team.size
        blocks = np.split(self._arrays(in_place)[0], ranks if self._scatters else 1)
        for index, block in enumerate(blocks):
            payload.fill(block, self._tile(self.team.rank, seed * ranks + index))

    def count_wrong(self, seed: int) -> int:
        test, rank, ranks = self.options.test, self.team.rank, self.team.size
        if test in ("reduce", "gather") and rank != self.root:
            return 0
        out, seed = self._arrays(False)[1], seed * ranks + (rank if self._scatters else 0)
        if test in REDUCTIONS:
            tiles = [payload.reduced(ranks, self.op, seed, self.dtype, self.count)]
        else:
            tiles = [self._tile(r, seed) for r in (range(ranks) if self._gathers else [self.root])]
        return sum(map(payload.count_wrong, np.split(out, len(tiles)), tiles))


class Barrier(Case):
    def _lay_out(self) -> None:
        self.size = self.count = 0

    def operation(self, transport: Transport, in_place: bool) -> Operation:
        assert isinstance(transport, Engine)
        return transport.collective("barrier")

    def fill(self, seed: int, in_place: bool) -> None:
        pass

    def count_wrong(self, seed: int) -> int:
        return 0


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


class SendRecv(Permutation):
    def _move(self, transport: Transport) -> Operation:
        assert isinstance(transport, Engine)
        communicator = transport.communicator

        def run() -> None:
            receive = communicator.irecv(self.target, self._senders[0])
            communicator.send(self.source, self._receivers[0])
            receive.wait()

        return run


class Incast(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        self.root = self.options.root
        self.bus_factor = self.team.size - 1
        if self.team.rank == self.root:
            return [], [rank for rank in range(self.team.size) if rank != self.root]
        return [self.root], []


class AllToAll(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        self._share_out()
        return [*range(self.team.size)], [*range(self.team.size)]

    def _move(self, transport: Transport) -> Operation:
        return transport.all_to_all(self.source, self.target)


class UnevenAllToAll(AllToAll):
    """What two ranks swap is in proportion to the sum of their numbers, modulo the ranks."""

    def _edges(self) -> list[int]:
        ranks = self.team.size
        weights = [(self.team.rank + peer) % ranks for peer in range(ranks)] if ranks > 1 else [1]
        counts = [self.count * ranks * weight // sum(weights) for weight in weights]
        return [0, *accumulate(count * self.dtype.itemsize for count in counts)]

    def _parts(self, buffer: Array, peers: list[int]) -> dict[int, Array]:
        return {peer: buffer[a:b] for peer, (a, b) in enumerate(pairwise(self._edges()))}

    def _move(self, transport: Transport) -> Operation:
        assert isinstance(transport, Engine)
        edges = self._edges()
        arrays = self.source[: edges[-1]], self.target[: edges[-1]]
        counts = [b - a for a, b in pairwise(edges)]
        return transport.collective("all_to_all", *arrays, counts, counts)


CASES: dict[str, type[Case]] = {
    "all_reduce": AllReduce,
    **dict.fromkeys(
        ("all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter"), Blocks
    ),
    "alltoall": AllToAll,
    "alltoallv": UnevenAllToAll,
    "sendrecv": SendRecv,
    "barrier": Barrier,
    "incast": Incast,
    "permutation": Permutation,
}
