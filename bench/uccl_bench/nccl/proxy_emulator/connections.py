"""What NCCL's service thread does: connections, staging buffers and their registration."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uccl_bench.errors import BenchError
from uccl_bench.nccl.proxy_emulator import _emulator
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import UNSET, Handle, Net
from uccl_bench.nccl.proxy_emulator.replay import Sub
from uccl_bench.nccl.proxy_emulator.traffic import (
    POOL_BLOCK_BYTES,
    POOL_BLOCKS,
    STEP_BYTES,
    STEPS,
    Protocol,
    Transfer,
)

AllGather = Callable[[Any], list[Any]]  # of values that JSON can carry

# What NCCL tells setNetAttr while it connects: the most concurrent peers, and a mask of ncclFunc_t.
_P2P_ATTR = 8, 0x7C0
_COLLECTIVE_ATTR = 4, UNSET
_RETRY_SECONDS = 0.0002  # between calls of connect and accept; NCCL itself spins


class CommKey(NamedTuple):
    """Identifies a comm, and is the same at both its ends."""

    source: int
    target: int
    channel: int
    p2p: bool
    group: int  # each maxRecvs of a node's sending ranks share a comm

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
        self._max_recvs = min(net.properties(device).fields["maxRecvs"], _emulator.MAX_RECVS)
        self._comms: dict[tuple[bool, CommKey], int] = {}
        self._connections: dict[tuple[bool, CommKey, int], Connection] = {}
        self._pools: dict[tuple[bool, int], Memory]  # by direction and channel
        self._pools = defaultdict(lambda: Memory(POOL_BLOCKS * POOL_BLOCK_BYTES))

    def _comm_key(self, transfer: Transfer) -> CommKey:
        ends = (self._rank, transfer.peer) if transfer.sending else (transfer.peer, self._rank)
        return CommKey(*ends, transfer.channel, transfer.p2p, transfer.local // self._max_recvs)

    def _key(self, transfer: Transfer) -> tuple[bool, CommKey, int]:
        return transfer.sending, self._comm_key(transfer), transfer.local

    def open(self, transfers: Sequence[Transfer], all_gather: AllGather) -> None:
        """Makes any missing connections. Every rank calls it, with its part of one operation."""
        wanted = dict.fromkeys((t.sending, self._comm_key(t)) for t in transfers)
        missing = [end for end in wanted if end not in self._comms]
        listening = {key: self._net.listen(self._device) for sending, key in missing if not sending}
        handles = all_gather({str(key): handle.hex() for key, (_, handle) in listening.items()})
        connecting = {}
        for key in (key for sending, key in missing if sending):
            if str(key) not in handles[key.target]:
                raise BenchError(f"rank {key.target} expects nothing from rank {key.source}")
            connecting[key] = Handle(bytes.fromhex(handles[key.target][str(key)]))
        self._complete_connections(
            {key: listener for key, (listener, _) in listening.items()}, connecting
        )
        for transfer in transfers:
            if self._key(transfer) not in self._connections:
                self._register(transfer)

    def _complete_connections(
        self, listeners: dict[CommKey, int], connecting: dict[CommKey, Handle]
    ) -> None:
        deadline = time.monotonic() + self._timeout
        while listeners or connecting:
            for key, handle in list(connecting.items()):
                self._set_net_attr(key)
                if comm := self._net.connect(handle, self._device):
                    self._comms[True, key] = comm
                    del connecting[key]
            for key, listener in list(listeners.items()):
                self._set_net_attr(key)
                if comm := self._net.accept(listener):
                    self._comms[False, key] = comm
                    self._net.close_listen(listeners.pop(key))
            if (pending := [*connecting, *listeners]) and time.monotonic() > deadline:
                raise BenchError(
                    f"{self._net.name}: rank {pending[0].source} did not connect to rank "
                    f"{pending[0].target} within {self._timeout:g} s; check that the chosen "
                    "devices can reach each other"
                )
            time.sleep(_RETRY_SECONDS)

    def _set_net_attr(self, key: CommKey) -> None:
        peers, operations = _P2P_ATTR if key.p2p else _COLLECTIVE_ATTR
        self._net.set_net_attr(peers, key.channel + 1, operations)

    def _register(self, transfer: Transfer) -> None:
        key = self._key(transfer)
        connection = self._connections[key] = Connection(self._comms[key[:2]], transfer.sending)
        if transfer.p2p:
            buffers = {Protocol.SIMPLE: self._pools[transfer.sending, transfer.channel]}
        else:
            buffers = {protocol: Memory(STEPS * STEP_BYTES[protocol]) for protocol in Protocol}
        for protocol, memory in buffers.items():
            mhandle = self._net.register(connection.comm, memory.address, memory.size)
            connection.buffers[protocol] = memory, mhandle

    def bind(self, transfers: Sequence[Transfer], rounds: int) -> list[Sub]:
        """Gives each transfer its slots, and moves its connection's step counter past them."""
        batches: dict[tuple[bool, int], list[Transfer]] = defaultdict(list)
        for transfer in transfers:
            if transfer.p2p:
                batches[transfer.sending, transfer.channel].append(transfer)
        subs = [
            self._bind(transfer, batches[transfer.sending, transfer.channel], rounds)
            for transfer in transfers
        ]
        _group_receives(subs)
        return subs

    def _bind(self, transfer: Transfer, batch: list[Transfer], rounds: int) -> Sub:
        _, comm_key, local = key = self._key(transfer)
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
        tag = comm_key.source + local
        seed = zlib.crc32(f"{comm_key}/{local}/{steps}".encode())
        return Sub(transfer, connection.comm, mhandle, tag, seed, address, stride, depth, first)

    def close(self) -> None:
        """Closes everything in NCCL's order, which unmaps a comm's memory before closing it."""
        last_users = {(c.sending, c.comm): c for c in self._connections.values()}
        for connection in self._connections.values():
            for memory, mhandle in connection.buffers.values():
                self._net.deregister(connection.comm, mhandle)
                if memory not in self._pools.values():
                    memory.close()
            if last_users[connection.sending, connection.comm] is connection:
                close = self._net.close_send if connection.sending else self._net.close_recv
                close(connection.comm)
        for pool in self._pools.values():
            pool.close()


def _group_receives(subs: Iterable[Sub]) -> None:
    """Makes neighbouring receives on one comm share each irecv."""
    leader = None
    for sub in subs:
        if leader and not sub.transfer.sending and sub.comm == leader.comm:
            leader.group_size += 1
            sub.group_size = 0
        else:
            leader = sub
