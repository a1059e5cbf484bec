"""What NCCL's service thread does: connections, staging buffers and their registration."""

import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uccl_bench.errors import BenchError
from uccl_bench.nccl.proxy_emulator import _emulator
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import UNSET, Handle, Net
from uccl_bench.nccl.proxy_emulator.replay import Lane
from uccl_bench.nccl.proxy_emulator.traffic import (
    POOL_BLOCK_BYTES,
    POOL_BLOCKS,
    STEP_BYTES,
    STEPS,
    Protocol,
    Transfer,
)

AllGather = Callable[[Any], list[Any]]  # of values that JSON can carry

_P2P_OPERATIONS = 0x7C0


class Route(NamedTuple):
    """Names a comm alike at both its ends."""

    source: int
    target: int
    channel: int
    p2p: bool
    group: int

    def __str__(self) -> str:
        return "/".join(str(int(part)) for part in self)


@dataclass
class Connection:
    """One logical connection. Several share a comm when a plugin groups receives."""

    comm: int
    sending: bool
    buffers: dict[Protocol, tuple[Memory, int]] = field(default_factory=dict)  # with its mhandle
    step: int = 0


class Connections:
    def __init__(self, net: Net, rank: int, device: int, timeout: float) -> None:
        self._net = net
        self._rank = rank
        self._device = device
        self._timeout = timeout
        self._group_limit = min(net.properties(device).fields["maxRecvs"], _emulator.GROUP_LIMIT)
        self._comms: dict[tuple[bool, Route], int] = {}
        self._connections: dict[tuple[bool, Route, int], Connection] = {}
        self._pools: dict[tuple[bool, int], Memory] = {}

    def _route(self, transfer: Transfer) -> Route:
        ends = (self._rank, transfer.peer) if transfer.sending else (transfer.peer, self._rank)
        return Route(*ends, transfer.channel, transfer.p2p, transfer.local // self._group_limit)

    def _key(self, transfer: Transfer) -> tuple[bool, Route, int]:
        return transfer.sending, self._route(transfer), transfer.local

    def open(self, transfers: Sequence[Transfer], all_gather: AllGather) -> None:
        """Makes those that are missing. Every rank calls it, with its part of one operation."""
        wanted = dict.fromkeys((t.sending, self._route(t)) for t in transfers)
        missing = [key for key in wanted if key not in self._comms]
        listening = {
            route: self._net.listen(self._device) for sending, route in missing if not sending
        }
        offers = all_gather({str(route): handle.hex() for route, (_, handle) in listening.items()})
        connecting = {}
        for route in (route for sending, route in missing if sending):
            if str(route) not in offers[route.target]:
                raise BenchError(f"rank {route.target} expects nothing from rank {route.source}")
            connecting[route] = Handle(bytes.fromhex(offers[route.target][str(route)]))
        self._join({route: listener for route, (listener, _) in listening.items()}, connecting)
        for transfer in transfers:
            if self._key(transfer) not in self._connections:
                self._register(transfer)

    def _join(self, listeners: dict[Route, int], connecting: dict[Route, Handle]) -> None:
        deadline = time.monotonic() + self._timeout
        while listeners or connecting:
            for route, handle in list(connecting.items()):
                self._advise(route)
                if comm := self._net.connect(handle, self._device):
                    self._comms[True, route] = comm
                    del connecting[route]
            for route, listener in list(listeners.items()):
                self._advise(route)
                if comm := self._net.accept(listener):
                    self._comms[False, route] = comm
                    self._net.close_listen(listeners.pop(route))
            if (pending := [*connecting, *listeners]) and time.monotonic() > deadline:
                raise BenchError(
                    f"{self._net.name}: rank {pending[0].source} did not connect to rank "
                    f"{pending[0].target} within {self._timeout:g} s; check that the chosen "
                    "devices can reach each other"
                )
            time.sleep(0.0002)

    def _advise(self, route: Route) -> None:
        peers, operations = (8, _P2P_OPERATIONS) if route.p2p else (4, UNSET)
        self._net.advise(peers, route.channel + 1, operations)

    def _register(self, transfer: Transfer) -> None:
        key = self._key(transfer)
        connection = self._connections[key] = Connection(self._comms[key[:2]], transfer.sending)
        if transfer.p2p:
            pool = (transfer.sending, transfer.channel)
            if pool not in self._pools:
                self._pools[pool] = Memory(POOL_BLOCKS * POOL_BLOCK_BYTES)
            buffers = {Protocol.SIMPLE: self._pools[pool]}
        else:
            buffers = {protocol: Memory(STEPS * STEP_BYTES[protocol]) for protocol in Protocol}
        for protocol, memory in buffers.items():
            mhandle = self._net.register(connection.comm, memory.address, memory.size)
            connection.buffers[protocol] = memory, mhandle

    def bind(self, transfers: Sequence[Transfer], rounds: int) -> list[Lane]:
        """Gives each transfer its slots, and moves its connection's step counter past them."""
        batches: dict[tuple[bool, int], list[Transfer]] = {}
        for transfer in transfers:
            if transfer.p2p:
                batches.setdefault((transfer.sending, transfer.channel), []).append(transfer)
        lanes = [
            self._bind(transfer, batches.get((transfer.sending, transfer.channel), []), rounds)
            for transfer in transfers
        ]
        _group(lanes)
        return lanes

    def _bind(self, transfer: Transfer, batch: list[Transfer], rounds: int) -> Lane:
        _, route, local = key = self._key(transfer)
        connection = self._connections[key]
        memory, mhandle = connection.buffers[transfer.protocol]
        if transfer.p2p:
            address = memory.address + batch.index(transfer) * POOL_BLOCK_BYTES
            stride, steps = len(batch) * POOL_BLOCK_BYTES, 1
            depth = min(STEPS, POOL_BLOCKS // len(batch))
        else:
            address, stride = memory.address, transfer.slot_bytes
            steps = transfer.slot_bytes // STEP_BYTES[transfer.protocol]
            depth = STEPS // steps
        first = -(-connection.step // steps)
        connection.step = (first + rounds * len(transfer.sizes)) * steps
        tag = route.source + local
        seed = zlib.crc32(f"{route}/{local}/{steps}".encode())
        return Lane(transfer, connection.comm, mhandle, tag, seed, address, stride, depth, first)

    def close(self) -> None:
        """In NCCL's order: a connection's memory is gone before its comm is closed."""
        users = {(c.sending, c.comm): c for c in self._connections.values()}
        for connection in self._connections.values():
            for memory, mhandle in connection.buffers.values():
                self._net.deregister(connection.comm, mhandle)
                if memory not in self._pools.values():
                    memory.close()
            if users[connection.sending, connection.comm] is connection:
                close = self._net.close_send if connection.sending else self._net.close_recv
                close(connection.comm)
        for pool in self._pools.values():
            pool.close()


def _group(lanes: Iterable[Lane]) -> None:
    """Neighbouring receives on one comm are posted together."""
    leader = None
    for lane in lanes:
        if leader and not lane.transfer.sending and lane.comm == leader.comm:
            leader.members += 1
            lane.members = 0
        else:
            leader = lane
