"""Tests that hold back, reorder, repeat or lose chosen packets."""

import itertools
import os
import time

import pytest

from nccl.contract import network
from nccl.contract.connections import carry, drive, until
from nccl.contract.network import FLAG_LAST, KIND_CONTROL, KIND_DATA, Relay
from nccl.contract.setups import ADDRESS, PLAIN, under
from nccl.contract.test_traffic import replay
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.traffic import Message, Protocol

ROOM = 1 << 13
CHUNK = 1152  # what the relay's MTU leaves for payload


def without_chunks(packet):
    return [] if packet.kind == KIND_DATA else [0]


def idle(*ends):
    """Gives the ends time to act on what was just delivered."""
    for _ in range(20):
        time.sleep(0.0002)
        for end in ends:
            end.step()


@under(PLAIN)
@pytest.mark.parametrize(("mtu", "paths"), [(1283, 1), (1499, 7), (4157, 64)])
def test_ll128__lines_are_never_torn(rig, mtu, paths):
    os.environ["UCCL_PY_PATHS"] = str(paths)
    relay = Relay(mtu)
    relay.rule = network.disorder(rig.random)
    protocols = (Protocol.LL128, Protocol.LL)
    replay(rig, 2, lambda rank: (traffic.ring(rank, 2, 200_000, p) for p in protocols))
    inner = [chunk.payload_bytes for chunk in relay.chunks() if not chunk.flags & FLAG_LAST]
    assert len(inner) > 200
    assert all(size % 128 == 0 for size in inner)


@under(PLAIN)
def test_group__done_only_after_its_last_chunk_in_every_order(rig):
    relay = Relay()
    sender, receiver = rig.connect()
    carry(sender, receiver, bytes(100_000))  # opens the window
    assert max(chunk.payload_bytes for chunk in relay.chunks()) == CHUNK
    for order in itertools.permutations(range(3)):
        messages = [rig.random.randbytes(size) for size in (CHUNK + 600, 0, 700)]
        old = {chunk.sequence for chunk in relay.chunks()}
        relay.rule = without_chunks
        receiver.wipe()
        receiver.receive(*(receiver.buffer(tag * ROOM, ROOM, tag) for tag in range(3)))
        for tag, data in enumerate(messages):
            sender.put(tag * ROOM, data, tag)

        def held(old=old):
            idle(sender, receiver)
            new = {c.sequence: c for c in relay.chunks() if c.sequence not in old}
            for empty in [chunk for chunk in new.values() if not chunk.payload_bytes]:
                relay.deliver(new.pop(empty.sequence))
            return len(new) == 3 and list(new.values())

        chunks = until(held)
        for index in order:
            idle(sender, receiver)
            assert not receiver.step()
            relay.deliver(chunks[index])
            relay.deliver(chunks[index])
        drive(receiver)
        assert receiver.sizes[-1] == [len(data) for data in messages]
        assert all(receiver.holds(tag * ROOM, data, ROOM) for tag, data in enumerate(messages))
        drive(sender)
        relay.rule = relay.deliver_at_once
        carry(sender, receiver, bytes(100_000))


@under(PLAIN, ADDRESS)
def test_group__whole_when_first_done_in_random_order(rig):
    relay = Relay()
    sender, receiver = rig.connect()
    relay.rule = network.disorder(rig.random)
    for count in [*range(2, 9)] * 3:
        sizes = [rig.random.choice((0, 100, rig.random.randrange(ROOM))) for _ in range(count)]
        messages = [rig.random.randbytes(size) for size in sizes]
        receiver.wipe()
        receiver.receive(*(receiver.buffer(tag * ROOM, ROOM, tag) for tag in range(count)))
        for tag in rig.random.sample(range(count), count):
            sender.put(tag * ROOM, messages[tag], tag)
        sender.post()
        drive(receiver)
        assert all(receiver.holds(tag * ROOM, data, ROOM) for tag, data in enumerate(messages))
        assert receiver.sizes[-1] == sizes
        drive(sender)


@under(PLAIN)
@pytest.mark.parametrize("slow_path", range(3))
def test_small_messages__mixed_around_each_threshold_never_stall(rig, slow_path):
    os.environ["UCCL_PY_PATHS"] = "3"
    relay = Relay()
    relay.rule = lambda packet: [0.02 if packet.path == slow_path else 0]
    # A line, the largest eager message, a control segment, a chunk, and the eager allowance.
    sizes = [edge + step for edge in (1, 128, 512, 896, CHUNK, 16384) for step in (-1, 0, 1)]
    rig.random.shuffle(sizes)

    def operations(rank):
        peers = [peer for peer in range(3) if peer != rank]
        pairs = itertools.product((False, True), peers, sizes)
        yield traffic.point_to_point(rank, 3, [Message(*fields) for fields in pairs])

    replay(rig, 3, operations)
    assert any(packet.path == slow_path for packet in relay.seen)


@under(PLAIN, ADDRESS)
@pytest.mark.parametrize("failover", [False, True])
def test_late_packets__leave_a_reused_request_and_buffer_alone(rig, failover):
    os.environ["UCCL_PY_PATHS"] = "4"
    relay = Relay()
    sender, receiver = rig.connect()
    if failover:
        relay.rule = lambda packet: [] if packet.path % 2 else [0]
    for size in (8, 400, 3000, 30_000) * 3:
        carry(sender, receiver, rig.random.randbytes(size))
    stale = rig.random.sample(relay.seen, len(relay.seen))
    assert any(packet.path % 2 for packet in stale)

    data = rig.random.randbytes(30_000)
    relay.rule = without_chunks
    receiver.wipe()
    receiver.receive(receiver.buffer(0, len(data)))
    sender.put(0, data)
    idle(sender, receiver)
    for packet in stale:
        relay.deliver(packet)
        assert not sender.step()
        assert not receiver.step()
    idle(sender, receiver)
    assert receiver.holds(0, b"", receiver.memory.size)
    relay.rule = relay.deliver_at_once
    drive(sender, receiver)
    assert receiver.sizes[-1] == [len(data)]
    assert receiver.holds(0, data, receiver.memory.size)


@under(PLAIN, ADDRESS)
@pytest.mark.parametrize("then", ["no calls", "close", "finalize"])
def test_last_acknowledgement__lost_still_completes_the_send(rig, then):
    relay = Relay()
    sender, receiver = rig.connect()
    carry(sender, receiver, bytes(20_000))
    port, lost = relay.chunks()[0].target, []

    def rule(packet):
        chunk_seen = any(chunk.payload_bytes == 1000 for chunk in relay.chunks())
        if chunk_seen and packet.kind == KIND_CONTROL and packet.target != port and len(lost) < 2:
            lost.append(packet)
            return []
        return [0]

    relay.rule = rule
    receiver.receive(receiver.buffer(0, ROOM))
    sender.put(0, bytes(1000))
    sender.post()
    drive(receiver)
    if then == "close":
        receiver.close()
    elif then == "finalize":
        rig.finalize(receiver.net)
    drive(sender)
    assert lost
