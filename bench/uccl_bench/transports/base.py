"""What a benchmark asks of a transport.

Each method prepares a `Call` on given buffers, outside the timed part. Calling that runs it to the
end, and may be repeated. All ranks prepare the same calls in the same order, even ranks that have
nothing to move.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

import uccl_py
from uccl_bench import internals
from uccl_bench.errors import UsageError
from uccl_bench.payload import Array
from uccl_bench.scenario.weights import Model

Call = Callable[[], object]
Buffers = Mapping[int, Array]  # bytes, by the rank at the other end

_PIECE_BYTES = 256 * 1024  # the unit in which the fallback broadcast is pipelined


class World(Protocol):
    """This rank's place in its job, and an all-gather that is not being measured."""

    rank: int
    size: int
    address: str  # of this rank's host, for peers that listen on TCP

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which JSON must be able to hold, in rank order."""


def listen(world: World) -> socket.socket:
    """Listens on TCP, at this rank's address and within UCCL_PY_PORT_RANGE."""
    return internals.listen_within(world.address, internals.port_range(internals.settings([])))


class Weights:
    """One rank's tensors of a model: a trainer's shards, or all of a worker's."""

    def __init__(self, model: Model, rank: int) -> None:
        self.model, self.is_trainer = model, rank < model.trainers
        self.array = np.ones(model.size, np.uint8)
        self._spans = model.shards(rank) if self.is_trainer else model.tensors
        self.tensors = {name: self._view(span) for name, span in self._spans.items()}
        trainers = range(0 if self.is_trainer else model.trainers)
        self._parts = [[*map(self._view, model.shards(each).values())] for each in trainers]

    def _view(self, span: range) -> Array:
        return self.array[span.start : span.stop]

    def shards(self) -> dict[str, "uccl_py.Shard"]:
        """What a trainer publishes."""
        spans = self._spans
        return {
            name: uccl_py.Shard(self.tensors[name], [len(whole)], [spans[name].start - whole.start])
            for name, whole in self.model.tensors.items()
        }

    def pack(self, out: Array) -> Array:
        """Lays a trainer's shards end to end, which is how other libraries are fastest."""
        return np.concatenate(list(self.tensors.values()), out=out)

    def unpack(self, packed: Sequence[Array]) -> None:
        """Fills a worker's tensors from what each trainer packed."""
        for shards, array in zip(self._parts, packed, strict=True):
            offset = 0
            for shard in shards:
                shard[:] = array[offset : offset + shard.size]
                offset += shard.size


class Transport(ABC):
    def __init__(self, world: World) -> None:
        self.world = world

    @abstractmethod
    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        """Sends and receives all of these at once."""

    def all_to_all(self, source: Array, target: Array) -> Call:
        """Part r of `source` goes to rank r, and part r of `target` comes from it."""
        rank, size = self.world.rank, self.world.size
        outgoing, incoming = np.split(source, size), np.split(target, size)
        shifts = range(1, size)
        exchange = self.exchange(
            {(rank + shift) % size: outgoing[(rank + shift) % size] for shift in shifts},
            {(rank - shift) % size: incoming[(rank - shift) % size] for shift in shifts},
        )

        def run() -> None:
            exchange()
            incoming[rank][:] = outgoing[rank]

        return run

    def all_reduce(self, array: Array) -> Call:
        """Sums in place. For a transport with no collective of its own, this is a plain ring."""
        rank, size = self.world.rank, self.world.size
        parts = np.array_split(array, size)
        scratch = np.ones_like(parts[0])
        steps = []
        for step in range(2 * (size - 1)):
            outgoing, incoming = parts[(rank - step) % size], parts[(rank - step - 1) % size]
            target = scratch[: incoming.size] if step < size - 1 else incoming
            exchange = self.exchange(
                {(rank + 1) % size: outgoing.view(np.uint8)},
                {(rank - 1) % size: target.view(np.uint8)},
            )
            steps.append((exchange, target, incoming))

        def run() -> None:
            for exchange, target, incoming in steps:
                exchange()
                if target is not incoming:
                    incoming += target

        return run

    def broadcast(self, array: Array) -> Call:
        """Sends rank 0's bytes to all. A transport with no collective gets this pipelined chain."""
        rank, size = self.world.rank, self.world.size
        pieces = np.array_split(array, max(1, array.size // _PIECE_BYTES))
        # Both ends of a message must have it in the same step.
        due = dict(enumerate(pieces, rank))
        steps = [
            self.exchange(
                {rank + 1: due[step]} if step in due and rank + 1 < size else {},
                {rank - 1: due[step + 1]} if step + 1 in due and rank else {},
            )
            for step in range(len(pieces) + size - 2)
        ]
        return lambda: [step() for step in steps]

    def weights(self, weights: Weights) -> Call:
        """Updates the workers. By default rank 0 gathers the shards, and broadcasts them."""
        rank, model = self.world.rank, weights.model
        array = np.ones(model.size, np.uint8)
        packed = np.split(
            array, np.cumsum([*map(model.bytes_of, range(model.trainers - 1))], 0, int)
        )
        gather = self.exchange(
            {0: packed[rank]} if 0 < rank < model.trainers else {},
            dict(enumerate(packed[1:], 1)) if rank == 0 else {},
        )
        broadcast = self.broadcast_to(array, model.workers)

        def run() -> None:
            if weights.is_trainer:
                weights.pack(packed[rank])
            gather()
            broadcast()
            if not weights.is_trainer:
                weights.unpack(packed)

        return run

    def broadcast_to(self, array: Array, ranks: Sequence[int]) -> Call:
        """Sends rank 0's bytes to at least these ranks."""
        return self.broadcast(array)

    def counters(self) -> dict[str, int]:
        """Running totals of this rank, such as resends."""
        return {}


class WeightsTransport(Transport):
    """A library that is compared only on `weights`."""

    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        raise UsageError("it runs only the pattern weights")
