"""NCCL's SendRecv kernel, and its ring AllReduce of bytes under the Simple protocol, on the CPU.

They fill and drain the staging buffers just as the GPU does, so NCCL's own proxy thread moves the
data through the network under test. The offsets are private to NCCL, and hold for one release.
x86 keeps loads and stores in order, which gives the counters the ordering they need.
"""

import ctypes
import struct
from collections import Counter, defaultdict, deque

import numpy as np

RELEASE = "2.30.7"
STEPS = 8
LL_SLOT_BYTES = 65536
BATCH_BYTES = 16
SEND_RECV, COLLECTIVE = 0, 1  # kinds of batch
ITEM_BYTES = {SEND_RECV: 48, COLLECTIVE: 128}
CHANNEL_BYTES = 368
RECORD_BYTES = 24
SEND_CONNECTION, RECEIVE_CONNECTION = 152, 456  # in a peer
RING_SEND_CONNECTION, RING_RECEIVE_CONNECTION = 0, 304
SLICE_STEPS, CHUNK_SLICES = 2, 2  # of a ring
GRAIN_BYTES = 512


def unpack(layout, address):
    return struct.unpack("<" + layout, ctypes.string_at(address, struct.calcsize("<" + layout)))


def word(address):
    """Signed, because a shared connection's head starts below zero."""
    return ctypes.c_int64.from_address(address)


def halves(address, count):
    return memoryview((ctypes.c_char * (4 * count)).from_address(address)).cast("B").cast("I")


def as_array(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def set_bits(mask):
    return [bit for bit in range(64) if mask >> bit & 1]


class Connection:
    """One direction's ring of staging slots. Each transfer yields whenever it has to wait."""

    def __init__(self, address):
        self.ll, self.simple, tail, head, self.slot_bytes, self.records = unpack(
            "Q8xQ24xQQ8xI20xQ", address
        )
        self.tail, self.head, self.step = word(tail), word(head), word(address + 104)

    def record(self):
        return self.records + self.step.value % STEPS * RECORD_BYTES

    def simple_slot(self):
        mode, offset = unpack("ii", self.record())
        return self.simple + (offset if mode == 1 else self.step.value % STEPS * self.slot_bytes)

    def ll_slot(self, size):
        """The slot as alternating data and flags, and the flags that mean it is full."""
        words = (size + 7) // 8 * 2
        flags = struct.pack("<I", (self.step.value + 1) & 0xFFFFFFFF) * words
        return halves(self.ll + self.step.value % STEPS * LL_SLOT_BYTES, 2 * words), flags

    def send(self, source, size, ll, steps=1):
        while self.head.value + STEPS < self.step.value + steps:
            yield
        if ll:
            slot, flags = self.ll_slot(size)
            data = ctypes.string_at(source, size).ljust(len(flags), b"\0")
            slot[0::2] = memoryview(data).cast("I")
            slot[1::2] = memoryview(flags).cast("I")
            word(self.record() + 8).value = slot.nbytes
        else:
            ctypes.memmove(self.simple_slot(), source, size)
            word(self.record() + 8).value = size
            self.tail.value = self.step.value + steps
        self.step.value += steps

    def receive(self, target, size, ll, steps=1):
        if ll:  # as on a GPU, the flags alone decide, whatever the network has reported
            slot, flags = self.ll_slot(size)
            while slot[1::2].tobytes() != flags:
                yield
            ctypes.memmove(target, slot[0::2].tobytes(), size)
        else:
            while self.tail.value < self.step.value + steps:
                yield
            ctypes.memmove(target, self.simple_slot(), size)
        self.step.value += steps
        self.head.value = self.step.value


def ring_hop(incoming, outgoing, source, target, size, adds):
    """Takes a chunk from the rank before, adds ours, and passes it on, or only some of that."""
    slot_bytes = (incoming or outgoing).slot_bytes
    most = max(-(-size // (16 * CHUNK_SLICES)) * 16, slot_bytes * SLICE_STEPS // 32)
    for at in range(0, most * CHUNK_SLICES, most):
        length = max(min(most, size - at), 0)
        if incoming:
            yield from incoming.receive(target + at, length, False, SLICE_STEPS)
        if adds:
            total = as_array(target + at, length)
            total += as_array(source + at, length)
        if outgoing:
            yield from outgoing.send(
                (target if incoming else source) + at, length, False, SLICE_STEPS
            )


class Kernel:
    def __init__(self):
        self.queues = defaultdict(deque)  # of chunks, by connection
        self.chunks = Counter()  # that crossed the network, by protocol

    def waiting(self):
        return sum(map(len, self.queues.values()))

    def launch(self, arguments):
        """Queue a launch's transfers. Its arguments last only as long as this call."""
        communicator, channels, in_ring, ring_mask, ring = unpack("QQB3xIQ", arguments)
        for batch, channel in enumerate(set_bits(channels)):
            while True:
                flags, base, items = unpack("IIQ", arguments + 32 + batch * BATCH_BYTES)
                kind = flags >> 15 & 3
                queue = {SEND_RECV: self.queue_item, COLLECTIVE: self.queue_all_reduce}[kind]
                for item in set_bits(items):
                    offset = base + item * ITEM_BYTES[kind]
                    address = ring + (offset & ring_mask) if in_ring else arguments + offset
                    queue(communicator, channel, address)
                if not flags & 0x3FFF:
                    break
                batch += flags & 0x3FFF

    def queue_item(self, communicator, channel, item):
        (rank,) = unpack("i", communicator)
        channel_count, first_channel, ll_bits = unpack("BB4xB", item + 40)
        part = (channel - first_channel) % channel_count
        peers = word(communicator + 96 + channel * CHANNEL_BYTES).value
        for side, place in enumerate((SEND_CONNECTION, RECEIVE_CONNECTION)):
            buffer, size = unpack("Q8xQ", item + 8 * side)
            (peer,) = unpack("i", item + 32 + 4 * side)
            parts, code = unpack("BxB", item + 42 + side)
            if part >= parts:
                continue
            share = -(-size // parts // 4096) * 4096
            start, end = min(part * share, size), min((part + 1) * share, size)
            if peer == rank:
                if place == SEND_CONNECTION:
                    ctypes.memmove(word(item + 8).value + start, buffer + start, end - start)
                continue
            address = word(peers + 8 * peer).value + place
            connection = Connection(address)
            transfer = connection.send if place == SEND_CONNECTION else connection.receive
            chunk = code if code < 8 else (8 + code % 8) << (code // 8 - 1)
            ll = ll_bits >> side & 1
            for at in range(start, end, chunk) or [start]:
                self.queues[address].append(transfer(buffer + at, min(chunk, end - at), ll))
                self.chunks["LL" if ll else "Simple"] += 1

    def queue_all_reduce(self, communicator, channel, item):
        """The caller sees to it that a collective is a sum of bytes by Ring and Simple."""
        (ranks,) = unpack("i", communicator + 4)
        peers, before, after, position = unpack(
            "Qii16xi", communicator + 96 + channel * CHANNEL_BYTES
        )
        incoming = Connection(word(peers + 8 * before).value + RING_RECEIVE_CONNECTION)
        address = word(peers + 8 * after).value + RING_SEND_CONNECTION
        outgoing = Connection(address)
        first, last, target, source, *sizes, grains = unpack("BB22xQQ40x4Q", item)
        part = 0 if channel == first else 2 if channel == last else 1
        start = sizes[0] + (channel - first - 1) * sizes[1] if part else 0
        end = start + sizes[part]
        chunk = (grains >> 21 * part & (1 << 21) - 1) * GRAIN_BYTES
        for lap in range(start, end, ranks * chunk):
            step = min(chunk, -(-(end - lap) // (16 * ranks)) * 16)
            for hop in range(2 * ranks - 1):
                at = lap + (position - 1 - hop) % ranks * step
                ends = hop > 0 and incoming, hop < 2 * ranks - 2 and outgoing
                self.queues[address].append(
                    ring_hop(*ends, source + at, target + at, min(step, end - at), 0 < hop < ranks)
                )
                self.chunks["Simple"] += 1

    def advance(self):
        """Move a chunk of each connection that need not wait, and return whether any did."""
        moved = False
        for address, queue in list(self.queues.items()):
            if next(queue[0], "finished"):
                queue.popleft()
                moved = True
            if not queue:
                del self.queues[address]
        return moved
