"""Each test at one size: its buffers, its call, and the right result."""

import importlib
from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from uccl_bench import payload
from uccl_bench.errors import UsageError
from uccl_bench.payload import Array
from uccl_bench.sweep.options import REDUCTIONS, TYPES, Options
from uccl_bench.transports.base import Call, Transport, World
from uccl_bench.transports.engine import Engine


def _aligned(size: int) -> int:
    """Rounds a rank's block down to a multiple of 16 bytes, as nccl-tests does."""
    return size // 16 * 16


def _dtype(name: str) -> np.dtype[Any]:
    if not hasattr(np, TYPES[name]):
        importlib.import_module("ml_dtypes")  # This registers the types that NumPy lacks.
    dtype: np.dtype[Any] = np.dtype(TYPES[name])
    return dtype


class Case(ABC):
    """Out of place, `source` goes to `target`. In place, `target` holds the input too."""

    # `size` and `count` are the columns of those names, as nccl-tests defines them.
    size: int
    count: int
    algbw_factor = 1.0
    bus_factor = 1.0
    source: Array
    target: Array

    def __init__(
        self, world: World, options: Options, size: int, type_name: str, op: str, root: int
    ) -> None:
        self.world, self.options, self.type_name, self.op = world, options, type_name, op
        self.root = root  # -1 if the test has none
        self.dtype = _dtype(type_name)
        self.count = size // self.dtype.itemsize
        self.size = self.count * self.dtype.itemsize
        self._lay_out()

    def _split_among_ranks(self) -> None:
        """Makes `count` one rank's block of the size, rounded down as nccl-tests does."""
        ranks = self.world.size
        part = _aligned(self.size // ranks)
        self.size, self.count = part * ranks, part // self.dtype.itemsize
        self.bus_factor = (ranks - 1) / ranks

    def _buffer(self, count: int) -> Array:
        return np.ones(count + self.options.unalign, self.dtype)[self.options.unalign :]

    @property
    def buffers(self) -> dict[str, Array]:
        """The arrays that the case has, by the names of their attributes."""
        return {name: getattr(self, name) for name in ("source", "target") if hasattr(self, name)}

    def _operand(self, rank: int, op: str, seed: int) -> Array:
        limit = payload.exact_in(self.dtype)
        tile = payload.operand(rank, self.world.size, op, seed, self.count, limit)
        return tile.astype(self.dtype)

    def _mulsum(self, sum_in_place: Call, in_place: bool) -> Call:
        """The communicator has no mulsum, so each rank multiplies first, within the timed part."""
        array = self.target if in_place else self.source
        multiplier = self.dtype.type(payload.multiplier(self.world.rank))

        def run() -> None:
            with np.errstate(all="ignore"):  # Timed iterations reuse their results, and overflow.
                np.multiply(array, multiplier, out=self.target)
            sum_in_place()

        return run

    @abstractmethod
    def _lay_out(self) -> None:
        """Allocates the buffers, and adjusts the size, the count and the bandwidth factors."""

    @abstractmethod
    def prepare(self, transport: Transport, in_place: bool) -> Call: ...

    @abstractmethod
    def fill(self, seed: int, in_place: bool) -> None:
        """Writes the input, and fills the output with a value that no right result has."""

    @abstractmethod
    def count_wrong(self, seed: int) -> int: ...


class AllReduce(Case):
    def _lay_out(self) -> None:
        self.bus_factor = 2 * (self.world.size - 1) / self.world.size
        self.source, self.target = self._buffer(self.count), self._buffer(self.count)

    def prepare(self, transport: Transport, in_place: bool) -> Call:
        if not isinstance(transport, Engine):  # Other libraries only sum, and in place.
            return transport.all_reduce(self.target)
        if self.op == "mulsum":
            return self._mulsum(transport.all_reduce(self.target), in_place)
        if in_place:
            return transport.all_reduce(self.target, self.op)
        return transport.all_reduce(self.source, self.op, self.target)

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(payload.UNWRITTEN)
        tile = self._operand(self.world.rank, self.op, seed)
        payload.fill(self.target if in_place else self.source, tile)

    def count_wrong(self, seed: int) -> int:
        tile = payload.reduced(self.world.size, self.op, seed, self.dtype, self.count)
        return payload.count_wrong(self.target, tile)


class Blocks(Case):
    """The collectives whose input and output are one block, or one for each rank."""

    def _lay_out(self) -> None:
        test, ranks = self.options.test, self.world.size
        self._gathers = test in ("all_gather", "gather", "hypercube")
        self._scatters = test in ("reduce_scatter", "scatter")
        self._tile_op = self.op if test in REDUCTIONS else "max"
        if self._gathers or self._scatters:
            self._split_among_ranks()
        self.source = self._buffer(self.count * (ranks if self._scatters else 1))
        self.target = self._buffer(self.size // self.dtype.itemsize)

    def _arrays(self, in_place: bool) -> tuple[Array, Array]:
        """The input and the output of the call."""
        own = self.target[self.world.rank * self.count :][: self.count]
        array = (own if self._gathers else self.target) if in_place else self.source
        return array, own if self._scatters else self.target

    def prepare(self, transport: Transport, in_place: bool) -> Call:
        if not isinstance(transport, Engine):
            return transport.all_gather(self.source, self.target)
        test, mulsum = self.options.test, self.op == "mulsum"
        array, out = self._arrays(in_place or mulsum)
        options: dict[str, Any] = {"root": self.root} if self.root >= 0 else {}
        if mulsum:
            return self._mulsum(transport.collective(test, array, out=out, **options), in_place)
        options |= {"op": self.op} if test in REDUCTIONS else {}
        if test != "broadcast":
            return transport.collective(test, array, out=out, **options)
        broadcast = transport.collective(test, out, **options)

        def copy_and_broadcast() -> None:
            out[:] = array
            broadcast()

        return broadcast if in_place or self.world.rank != self.root else copy_and_broadcast

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(payload.UNWRITTEN)
        ranks = self.world.size
        blocks = np.split(self._arrays(in_place)[0], ranks if self._scatters else 1)
        for index, block in enumerate(blocks):
            payload.fill(block, self._operand(self.world.rank, self._tile_op, seed * ranks + index))

    def count_wrong(self, seed: int) -> int:
        test, rank, ranks = self.options.test, self.world.rank, self.world.size
        if test in ("reduce", "gather") and rank != self.root:
            return 0
        out, seed = self._arrays(False)[1], seed * ranks + (rank if self._scatters else 0)
        if test in REDUCTIONS:
            tiles = [payload.reduced(ranks, self.op, seed, self.dtype, self.count)]
        else:
            senders = range(ranks) if self._gathers else [self.root]
            tiles = [self._operand(sender, self._tile_op, seed) for sender in senders]
        return sum(map(payload.count_wrong, np.split(out, len(tiles)), tiles))


class Hypercube(Blocks):
    """An all-gather made of messages: in each step, pairs of ranks swap all that they have."""

    def _lay_out(self) -> None:
        ranks = self.world.size
        if ranks.bit_count() != 1:
            raise UsageError(f"hypercube needs a power of two of ranks, not {ranks}")
        super()._lay_out()
        self.algbw_factor, self.bus_factor = (ranks - 1) / ranks, 1.0

    def prepare(self, transport: Transport, in_place: bool) -> Call:
        assert isinstance(transport, Engine)
        communicator, rank = transport.communicator, self.world.rank

        def held(holder: int, blocks: int) -> Array:
            return self.target[holder // blocks * blocks * self.count :][: blocks * self.count]

        own, widths = held(rank, 1), [2**n for n in range(self.world.size.bit_length() - 1)]
        steps = [(rank ^ n, held(rank, n), held(rank ^ n, n)) for n in widths]

        def run() -> None:
            if not in_place:
                own[:] = self.source
            for peer, ours, theirs in steps:
                receive = communicator.irecv(theirs, peer)
                communicator.send(ours, peer)
                receive.wait()

        return run


class Barrier(Case):
    def _lay_out(self) -> None:
        self.size = self.count = 0

    def prepare(self, transport: Transport, in_place: bool) -> Call:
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

    def _bytes(self, sender: int, receiver: int) -> int:
        return self.count * self.dtype.itemsize

    def _parts(self, buffer: Array, outgoing: bool) -> dict[int, Array]:
        """Cuts the buffer into its messages, by the rank at the other end."""
        rank, peers = self.world.rank, self._receivers if outgoing else self._senders
        sizes = (self._bytes(rank, peer) if outgoing else self._bytes(peer, rank) for peer in peers)
        edges = pairwise(accumulate(sizes, initial=0))
        return {peer: buffer[a:b] for peer, (a, b) in zip(peers, edges, strict=True)}

    def _move(self, transport: Transport) -> Call:
        sends = self._parts(self.source, outgoing=True)
        return transport.exchange(sends, self._parts(self.target, outgoing=False))

    def prepare(self, transport: Transport, in_place: bool) -> Call:
        move = self._move(transport)

        def copy_aside_and_move() -> None:
            self.source[:] = self.target[: self.source.size]
            move()

        return copy_aside_and_move if in_place else move

    def fill(self, seed: int, in_place: bool) -> None:
        self.target.fill(0)
        parts = self._parts(self.target if in_place else self.source, outgoing=True)
        for peer, data in parts.items():
            payload.fill(data, payload.message(self.world.rank, peer, seed, data.size))

    def count_wrong(self, seed: int) -> int:
        wrong = 0
        for peer, data in self._parts(self.target, outgoing=False).items():
            tile = payload.message(peer, self.world.rank, seed, data.size)
            wrong += payload.count_wrong(data, tile, self.dtype.itemsize)
        return wrong


class Permutation(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        rank, size = self.world.rank, self.world.size
        return [(rank + 1) % size], [(rank - 1) % size]


class SendRecv(Permutation):
    def _move(self, transport: Transport) -> Call:
        assert isinstance(transport, Engine)
        communicator = transport.communicator

        def run() -> None:
            receive = communicator.irecv(self.target, self._senders[0])
            communicator.send(self.source, self._receivers[0])
            receive.wait()

        return run


class Incast(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        self.bus_factor = self.world.size - 1
        if self.world.rank == self.root:
            return [], [rank for rank in range(self.world.size) if rank != self.root]
        return [self.root], []


class AllToAll(_Exchange):
    def _peers(self) -> tuple[list[int], list[int]]:
        self._split_among_ranks()
        return [*range(self.world.size)], [*range(self.world.size)]

    def _move(self, transport: Transport) -> Call:
        return transport.all_to_all(self.source, self.target)


class UnevenAllToAll(AllToAll):
    """As in nccl-tests, a rank sends more to those that are further ahead of it in rank order."""

    def _lay_out(self) -> None:
        super()._lay_out()
        self.size = sum(self._bytes(0, peer) for peer in self._receivers)

    def _bytes(self, sender: int, receiver: int) -> int:
        ranks, spread = self.world.size, self.options.spread
        total = self.count * self.dtype.itemsize * ranks
        if ranks == 1:
            return total
        by_distance = (receiver - sender) % ranks * total / sum(range(ranks))
        return _aligned(int((1 - spread) * (total / ranks) + spread * by_distance))

    def _move(self, transport: Transport) -> Call:
        assert isinstance(transport, Engine)
        rank, peers = self.world.rank, self._receivers
        return transport.collective(
            "all_to_all",
            self.source[: self.size],
            self.target[: self.size],
            [self._bytes(rank, peer) for peer in peers],
            [self._bytes(peer, rank) for peer in peers],
        )


CASES: dict[str, type[Case]] = {
    "all_reduce": AllReduce,
    **dict.fromkeys(
        ("all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter"), Blocks
    ),
    "hypercube": Hypercube,
    "alltoall": AllToAll,
    "alltoallv": UnevenAllToAll,
    "sendrecv": SendRecv,
    "barrier": Barrier,
    "incast": Incast,
    "permutation": Permutation,
}
