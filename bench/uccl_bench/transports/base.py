"""What a benchmark asks of a transport.

Each method prepares a `Call` on given buffers, outside the timed part. Calling that runs it to the
end, and may be repeated. All ranks prepare the same calls in the same order, even ranks that have
nothing to move.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from uccl_bench import internals
from uccl_bench.payload import Array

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

    def all_gather(self, source: Array, target: Array) -> Call:
        """Part r of `target` is rank r's `source`."""
        raise NotImplementedError(f"{type(self).__name__} has no AllGather")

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
        steps = [
            self.exchange(
                {rank + 1: pieces[step - 1]} if step and rank + 1 < size else {},
                {rank - 1: pieces[step]} if rank and step < len(pieces) else {},
            )
            for step in range(len(pieces) + 1)
        ]
        return lambda: [step() for step in steps]

    def counters(self) -> dict[str, int]:
        """Running totals of this rank, such as resends."""
        return {}
