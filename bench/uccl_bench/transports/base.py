"""What a benchmark asks of a transport.

Each method prepares an operation on given buffers, outside the timed part, and returns a call
that runs it to the end, any number of times. All ranks prepare the same operations in the same
order, even those with nothing to move.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from uccl_bench.payload import Array
from uccl_py import _native
from uccl_py._bootstrap import ports as _ports

Operation = Callable[[], object]
Buffers = Mapping[int, Array]  # bytes, by the rank at the other end

_PIECE_BYTES = 256 * 1024


class Team(Protocol):
    """The ranks of a job, and a way to talk that is not being measured."""

    rank: int
    size: int
    address: str  # of this rank's host, for peers that listen on TCP

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which JSON must be able to hold, in rank order."""


def listen(team: Team) -> socket.socket:
    """On this rank's address, and within UCCL_PY_PORT_RANGE."""
    return _ports.listen_within(team.address, _ports.port_range(_native.settings([])))


class Transport(ABC):
    def __init__(self, team: Team) -> None:
        self.team = team

    @abstractmethod
    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        """Sends and receives all of these at once."""

    def all_to_all(self, source: Array, target: Array) -> Operation:
        """Part r of `source` goes to rank r, and part r of `target` comes from it."""
        rank, size = self.team.rank, self.team.size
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

    def all_reduce(self, array: Array) -> Operation:
        """Sums in place. For a transport with no collective of its own, this is a plain ring."""
        rank, size = self.team.rank, self.team.size
        parts = np.array_split(array, size)
        scratch = np.ones_like(parts[0])
        steps = []
        for step in range(2 * (size - 1)):
            sent, due = parts[(rank - step) % size], parts[(rank - step - 1) % size]
            landing = scratch[: due.size] if step < size - 1 else due
            exchange = self.exchange(
                {(rank + 1) % size: sent.view(np.uint8)},
                {(rank - 1) % size: landing.view(np.uint8)},
            )
            steps.append((exchange, landing, due))

        def run() -> None:
            for exchange, landing, due in steps:
                exchange()
                if landing is not due:
                    due += landing

        return run

    def broadcast(self, array: Array) -> Operation:
        """Bytes from rank 0. For a transport with no collective of its own, a pipelined chain."""
        rank, size = self.team.rank, self.team.size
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
