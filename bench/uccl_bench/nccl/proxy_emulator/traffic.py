"""The messages that NCCL, with default settings and one rank per node, gives a plugin.

Each function returns one rank's transfers for one operation. Step, slice and chunk have NCCL's
meanings here: a step is one staging slot, and a slice is one message of a chunk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

KIB = 1024
STEPS = 8  # slots in a staging buffer
# Sends and receives (p2p) are staged in a pool of blocks that the peers on a channel share.
POOL_BLOCK_BYTES = 128 * KIB
POOL_BLOCKS = 16
PEERS_PER_CHANNEL = 8

# The sizes by which NCCL cuts an operation up.
_CHANNEL_ALIGN_BYTES = 4 * KIB
_CHUNK_ALIGN_BYTES = 16
_SLICE_BYTES_MIN = 32 * KIB
_LL128_TREE_CHUNK_BYTES_MIN = 18_000  # a chunk is halved until it is no larger


class Protocol(IntEnum):
    LL = 0
    LL128 = 1
    SIMPLE = 2


class Algorithm(IntEnum):
    TREE = 0
    RING = 1


STEP_BYTES = {Protocol.LL: 64 * KIB, Protocol.LL128: 614_400, Protocol.SIMPLE: 512 * KIB}
_LINE_PAYLOAD_AND_BYTES = {
    Protocol.LL: (8, 16),
    Protocol.LL128: (1920, 2048),
    Protocol.SIMPLE: (1, 1),
}


@dataclass
class Transfer:
    """What one operation moves over one logical connection."""

    sending: bool
    peer: int
    channel: int = 0
    protocol: Protocol = Protocol.SIMPLE
    slot_bytes: int = STEP_BYTES[Protocol.SIMPLE]
    sizes: list[int] = field(default_factory=list)
    p2p: bool = False
    algorithm: Algorithm | None = None
    # Which of the sending node's ranks it comes from. Under PXN, in which ranks send through
    # one another's NICs, they share one p2p comm.
    local: int = 0
    # A send's message i waits until message i - lag of each of these transfers has been consumed.
    after: Sequence[int] = ()
    lag: int = 0
    # For a caller's own data: each message's address, and whether to add it there as float32.
    addresses: list[int] = field(default_factory=list)
    reduces: list[bool] = field(default_factory=list)

    def add(self, payload: int, address: int | None = None, reduce: bool = False) -> None:
        per_line, line_bytes = _LINE_PAYLOAD_AND_BYTES[self.protocol]
        self.sizes.append(_divide_up(payload, per_line) * line_bytes)
        if address is not None:
            self.addresses.append(address)
            self.reduces.append(reduce)


def _divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def _split(start: int, size: int, count: int, unit: int, least: int = 0) -> list[tuple[int, int]]:
    """Offset and size of `count` consecutive parts, of which the last may be short or empty."""
    part = max(_divide_up(size, count * unit) * unit, least)
    return [(start + min(i * part, size), max(0, min(part, size - i * part))) for i in range(count)]


def _cut(start: int, size: int, most: int) -> Iterator[tuple[int, int]]:
    """Offset and size of consecutive parts of `most` bytes. There is always at least one."""
    for offset in range(0, max(size, 1), most):
        yield start + offset, min(most, size - offset)


def channel_parts(size: int, channels: int) -> list[tuple[int, int]]:
    """Each channel's part of an operation; a small one leaves channels unused."""
    first, *others = _split(0, size, channels, _CHANNEL_ALIGN_BYTES)
    return [first, *(share for share in others if share[1])]


def _step_payload(protocol: Protocol) -> int:
    per_line, line_bytes = _LINE_PAYLOAD_AND_BYTES[protocol]
    return STEP_BYTES[protocol] // line_bytes * per_line


def default_protocol(size: int, ranks: int, channels: int) -> Protocol:
    """LL while one slot holds a hop's data. NCCL uses LL128 only with GPU memory."""
    fits = size <= ranks * channels * _step_payload(Protocol.LL)
    return Protocol.LL if fits else Protocol.SIMPLE


def ring(
    rank: int,
    ranks: int,
    size: int,
    protocol: Protocol = Protocol.SIMPLE,
    channels: int = 2,
    data: int | None = None,
) -> list[Transfer]:
    """Ring AllReduce; with `data` and Simple, a real sum of the float32 at that address."""
    # Simple cuts a chunk of four steps into two messages.
    slices = 2 if protocol is Protocol.SIMPLE else 1
    slot_bytes = slices * STEP_BYTES[protocol]
    chunk_bytes = slices * slices * _step_payload(protocol)
    transfers: list[Transfer] = []
    for channel, share in enumerate(channel_parts(size, channels)):
        receive = Transfer(False, (rank - 1) % ranks, channel, protocol, slot_bytes)
        send = Transfer(True, (rank + 1) % ranks, channel, protocol, slot_bytes)
        send.after, send.lag = [len(transfers)], slices
        receive.algorithm = send.algorithm = Algorithm.RING
        transfers += [receive, send]
        for loop in _cut(*share, ranks * chunk_bytes):
            chunks = _split(*loop, ranks, _CHUNK_ALIGN_BYTES)
            for hop in range(2 * ranks - 2):
                for transfer, sender in ((receive, rank - 1), (send, rank)):
                    chunk = chunks[(sender - 1 - hop) % ranks]
                    for offset, length in _split(
                        *chunk, slices, _CHUNK_ALIGN_BYTES, _SLICE_BYTES_MIN
                    ):
                        address = None if data is None else data + offset
                        transfer.add(length, address, reduce=hop < ranks - 1)
    return transfers


def tree_parents(ranks: int, second: bool) -> dict[int, int]:
    """The parent of each rank but the root, in either half of the double binary tree."""

    def relabel(node: int) -> int:
        if not second:
            return node
        return (node + 1) % ranks if ranks % 2 else ranks - 1 - node

    parents = {}
    for node in range(1, ranks):
        bit = node & -node
        above = (node - bit) | 2 * bit
        parents[relabel(node)] = relabel(above if above < ranks else node - bit)
    return parents


def tree(
    rank: int,
    ranks: int,
    size: int,
    protocol: Protocol = Protocol.SIMPLE,
    channels: int = 2,
    data: int | None = None,
) -> list[Transfer]:
    """Tree AllReduce: up to the root and back down, chunk by chunk. `data` is as for a ring."""
    transfers: list[Transfer] = []
    for channel, (start, share) in enumerate(channel_parts(size, channels)):
        chunk_bytes = _step_payload(protocol)
        while (
            protocol is Protocol.LL128
            and chunk_bytes > _LL128_TREE_CHUNK_BYTES_MIN
            and share < STEPS * chunk_bytes
        ):
            chunk_bytes //= 2
        parents = tree_parents(ranks, second=channel % 2 == 1)
        children = [child for child, parent in parents.items() if parent == rank]
        above = [parents[rank]] if rank in parents else []

        first = len(transfers)
        from_children = range(first, first + len(children))
        from_above = [from_children.stop] if above else from_children
        for sending, peers, after in (
            (False, children + above, ()),
            (True, above, from_children),
            (True, children, from_above),
        ):
            for peer in peers:
                transfer = Transfer(
                    sending, peer, channel, protocol, STEP_BYTES[protocol], after=after
                )
                transfer.algorithm = Algorithm.TREE
                for offset, length in _cut(start, share, chunk_bytes):
                    address = None if data is None else data + offset
                    transfer.add(length, address, reduce=not sending and peer in children)
                transfers.append(transfer)
    return transfers


@dataclass(frozen=True)
class Message:
    """One ncclSend or ncclRecv."""

    sending: bool
    peer: int
    size: int
    data: int | None = None
    local: int = 0


def point_to_point(
    rank: int, ranks: int, messages: Sequence[Message], channels: int = 1, locals_: int = 1
) -> list[Transfer]:
    """A group of sends and receives. `locals_` is how many ranks send through each peer."""
    transfers: dict[tuple[bool, int, int, int], Transfer] = {}
    for message in messages:
        distance = (message.peer - rank if message.sending else rank - message.peer) % ranks
        batch = (distance - 1) % ranks // (PEERS_PER_CHANNEL // locals_)
        for part, share in enumerate(channel_parts(message.size, channels)):
            channel = batch * channels + part
            key = (message.sending, message.peer, channel, message.local)
            transfer = transfers.setdefault(
                key, Transfer(*key[:3], slot_bytes=POOL_BLOCK_BYTES, p2p=True, local=message.local)
            )
            # A smaller message is cut finer.
            divisor = 4 if share[1] < POOL_BLOCK_BYTES else 2 if share[1] < 1024 * KIB else 1
            for offset, length in _cut(*share, POOL_BLOCK_BYTES // divisor):
                transfer.add(length, None if message.data is None else message.data + offset)
    return list(transfers.values())


def all_to_all(rank: int, ranks: int, size: int, channels: int = 1) -> list[Transfer]:
    """`size` is all that a rank sends, its own part included, which never reaches the network."""
    messages = [
        Message(sending, (rank + distance if sending else rank - distance) % ranks, size // ranks)
        for distance in range(1, ranks)
        for sending in (False, True)
    ]
    return point_to_point(rank, ranks, messages, channels)


def ping_pong(rank: int, ranks: int, sizes: Sequence[int], reply: int) -> list[Transfer]:
    """Rank 0 sends `sizes` to the last rank, which replies once it has them all."""
    if rank == 0:
        return [
            Transfer(False, ranks - 1, sizes=[reply]),
            Transfer(True, ranks - 1, sizes=list(sizes)),
        ]
    if rank == ranks - 1:
        return [
            Transfer(False, 0, sizes=list(sizes)),
            Transfer(True, 0, sizes=[reply], after=[0], lag=1 - len(sizes)),
        ]
    return []
