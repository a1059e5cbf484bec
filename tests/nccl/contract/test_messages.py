"""Matching, sizes and requests on one connection."""

import ctypes
import mmap

import pytest

from nccl.contract import resources
from nccl.contract.connections import CANARY, carry, drive, finish, until
from nccl.contract.setups import ADDRESS, IB, OURS, PLAIN, SOCKET, TABLES, VERBS, under
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import Buffer, NetError

ROOM = 1 << 14
OPTIONAL_COMPLETION = 1


def stream(rig, sender, receiver, sizes, presets=(0,)):
    """Sends messages of these sizes, many at a time, each into a roomier buffer."""
    slots = receiver.memory.size // ROOM
    for start in range(0, len(sizes), slots):
        messages = [rig.random.randbytes(size) for size in sizes[start : start + slots]]
        receiver.wipe()
        for slot, data in enumerate(messages):
            receiver.receive(receiver.buffer(slot * ROOM, ROOM), preset=rig.random.choice(presets))
            sender.put(slot * ROOM, data)
        drive(sender, receiver)
        assert all(receiver.holds(slot * ROOM, data, ROOM) for slot, data in enumerate(messages))
    assert receiver.sizes[-len(sizes) :] == [[size] for size in sizes]


@under(OURS, SOCKET, VERBS, IB)
def test_empty_message__pointer_is_never_used(rig):
    sender, receiver = rig.connect()
    forbidden = Memory(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden.address), mmap.PAGESIZE, 0) == 0
    messages = [rig.random.randbytes(ROOM) for _ in range(4)]
    for turn, data in enumerate(messages):
        receiver.receive(receiver.buffer(2 * turn * ROOM, ROOM))
        sender.put(turn * ROOM, data)
        nothing = Buffer(forbidden.address, 0, 0, receiver.mhandle)
        receiver.receive(nothing if turn % 2 else receiver.buffer((2 * turn + 1) * ROOM, ROOM))
        sender.send(Buffer(forbidden.address, 0, 0, sender.mhandle))
    drive(sender, receiver)
    assert receiver.sizes == [[ROOM], [0]] * 4
    assert all(receiver.holds(2 * i * ROOM, data, 2 * ROOM) for i, data in enumerate(messages))
    if rig.setup.transport != "socket":  # which has no flush
        request = receiver.net.iflush(receiver.comm, [nothing])
        finish([(receiver.net, request)] if request else [])


@under(OURS, SOCKET, VERBS, IB)
def test_short_send__leaves_the_rest_of_the_buffer(rig):
    stream(rig, *rig.connect(), [1, 7, 127, 128, 129, 511, 512, 513, 4095, 4097, ROOM - 1, ROOM])


@under(TABLES, ADDRESS, SOCKET)
@pytest.mark.parametrize("size", [101, 70_000])
def test_oversize_send__is_an_error_and_never_overruns(rig, size):
    sender, receiver = rig.connect()
    receiver.receive(receiver.buffer(0, 100))
    sender.put(0, bytes(size))
    with pytest.raises(NetError) as raised:
        drive(sender, receiver)
    assert raised.value.result == "ncclInvalidUsage"
    assert receiver.holds(100, b"", size)


@under(OURS, VERBS, IB)
def test_single_receive__tag_is_checked(rig):
    sender, receiver = rig.connect(size=9 * ROOM)
    tags = rig.random.sample(range(8), 8)
    receiver.receive(receiver.buffer(8 * ROOM, ROOM, tag=3))
    receiver.receive(*(receiver.buffer(i * ROOM, ROOM, tag) for i, tag in enumerate(tags)))
    first = rig.random.randbytes(300)
    messages = {tag: rig.random.randbytes(rig.random.choice((200, 9000))) for tag in tags}
    sender.put(5 * ROOM, messages[5], tag=5)
    for _ in range(200):
        sender.step()
        receiver.step()
    assert receiver.sizes == []
    assert receiver.holds(8 * ROOM, b"", ROOM)
    sender.put(8 * ROOM, first, tag=3)
    for tag in rig.random.sample(sorted(set(tags) - {5}), 7):
        sender.put(tag * ROOM, messages[tag], tag)
    drive(sender, receiver)
    assert receiver.sizes == [[len(first)], [len(messages[tag]) for tag in tags]]
    assert receiver.holds(8 * ROOM, first, ROOM)
    assert all(receiver.holds(i * ROOM, messages[tag], ROOM) for i, tag in enumerate(tags))


@under(OURS)
def test_group__one_send_finishes_before_the_next_is_posted(rig):
    sender, receiver = rig.connect()
    receiver.receive(*(receiver.buffer(tag * ROOM, ROOM, tag) for tag in range(3)))
    for tag in (2, 0, 1):
        assert not receiver.step()
        sender.put(0, bytes([tag]) * 5000, tag)
        drive(sender)
    drive(receiver)
    assert all(receiver.holds(tag * ROOM, bytes([tag]) * 5000, ROOM) for tag in range(3))


@under(OURS)
def test_requests__all_32_may_be_tested_in_any_order(rig):
    sender, receiver = rig.connect(size=32 * 2048)
    sender.bytes[:] = rig.random.randbytes(32 * 2048)
    pending = []
    for offset in range(0, 32 * 2048, 2048):
        request = receiver.net.irecv(receiver.comm, [receiver.buffer(offset, 2048)])
        pending.append((receiver.net, request))
        pending.append((sender.net, sender.net.isend(sender.comm, sender.buffer(offset, 2048))))
    assert all(request for _, request in pending)
    for one in rig.random.sample(pending, len(pending)):
        finish([one])
    assert receiver.bytes[:] == sender.bytes[:]


@under(OURS, VERBS, IB)
def test_idle_side__gets_no_calls(rig):
    sender, receiver = rig.connect()
    for busy, idle in ((sender, receiver), (receiver, sender)):
        data = rig.random.randbytes(rig.scaled(1 << 17))
        receiver.receive(receiver.buffer(0, len(data)))
        sender.put(0, data)
        until(receiver.post)
        until(sender.post)
        drive(busy)
        assert receiver.holds(0, data, len(data))
        drive(idle)


@under(OURS, SOCKET)
def test_recycled_request__forgets_optional_completion(rig):
    sizes = [rig.random.choice((0, 16, 512, 2048)) for _ in range(rig.scaled(320))]
    stream(rig, *rig.connect(), sizes, presets=(0, OPTIONAL_COMPLETION, 0xDEAD0001, 0x5A5A5A5A))


@under(PLAIN, ADDRESS, SOCKET, VERBS, IB)
def test_registrations__overlapping_in_one_page_are_each_usable(rig):
    sender, receiver = rig.connect()
    page = Memory(mmap.PAGESIZE)
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    for _ in range(2):
        ranges = [(0, 64), (64, 64), (32, 64), (40, 8), (0, 4096), (0, 64), (4000, 96)]
        live = [
            Buffer(
                page.address + at,
                size,
                0,
                receiver.net.register(receiver.comm, page.address + at, size),
            )
            for at, size in rig.random.sample(ranges, len(ranges))
        ]
        while live:
            for buffer in live:
                data, offset = rig.random.randbytes(buffer.size), buffer.address - page.address
                page.bytes[:] = CANARY * page.size
                receiver.receive(buffer)
                sender.put(0, data)
                drive(sender, receiver)
                assert page.bytes[:] == (CANARY * offset + data).ljust(page.size, CANARY)
            receiver.net.deregister(
                receiver.comm, live.pop(rig.random.randrange(len(live))).mhandle
            )
        # New memory at the old address, where a cached MR would point at the old.
        fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = ctypes.c_void_p(page.address)
        assert (
            libc.mmap(address, page.size, protection, fixed, -1, ctypes.c_long(0)) == page.address
        )


@under(PLAIN)
@pytest.mark.parametrize("span", [16, 1024, 2048])
def test_counters__small_messages_one_wrap_apart_are_distinct(rig, span):
    """The windows are 16 control segments and 2048 chunks. Counters start 256 short of a wrap."""
    sender, receiver = rig.connect(size=64 * ROOM)
    for between in (span - 1, span, span + 1):
        stream(rig, sender, receiver, [8, *[600] * between, 8])


@under(PLAIN)
def test_stalled_receiver__sender_is_refused_in_bounded_memory(rig):
    sender, receiver = rig.connect()
    carry(sender, receiver, b"warm")
    sender.bytes[:] = rig.random.randbytes(sender.memory.size)
    before, requests = resources.memory_bytes(), []
    for _ in range(20_000):
        if request := sender.net.isend(sender.comm, sender.buffer(64 * len(requests), 64)):
            requests.append((sender.net, request))
        assert sender.net.test(requests[0][1]) is None
    assert len(requests) == 32 * 8
    assert resources.growth(before) < 1 << 20
    for index in range(len(requests)):
        receiver.receive(receiver.buffer(64 * index, 64))
    drive(receiver)
    finish(requests)
    assert receiver.bytes[: 64 * len(requests)] == sender.bytes[: 64 * len(requests)]
