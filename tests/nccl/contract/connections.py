"""Single connections, called one step at a time from the test's own thread."""

import time
from collections import defaultdict, deque
from functools import partial

from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import Buffer, Handle

TIMEOUT_SECONDS = 60
CANARY = b"\xc5"
DEPTH = 8  # the most requests that NCCL keeps outstanding on a connection


def until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.00005)
    return value


def join(sender, receiver, listener, handle, device=0):
    """Calls connect and accept until both give a comm, and returns the two."""
    copy, comms = Handle(handle), [0, 0]

    def both():
        comms[0] = comms[0] or sender.connect(copy, device)
        comms[1] = comms[1] or receiver.accept(listener)
        return all(comms)

    until(both)
    return comms


def connect(sender, receiver, devices=(0, 0)):
    listener, handle = receiver.listen(devices[1])
    comms = join(sender, receiver, listener, handle, devices[0])
    receiver.close_listen(listener)
    return comms


class End:
    """A comm with registered memory. Like NCCL, it tests only each queue's oldest request."""

    def __init__(self, net, comm, sending, size):
        self.net, self.comm, self.sending = net, comm, sending
        self.memory = Memory(size)
        self.bytes = self.memory.bytes
        self.wipe()
        self.mhandle = net.register(comm, self.memory.address, size)
        self.sizes = []  # of each finished request
        self._waiting, self._inflight = defaultdict(deque), defaultdict(deque)

    def wipe(self):
        self.bytes[:] = CANARY * self.memory.size

    def buffer(self, offset, size, tag=0):
        return Buffer(self.memory.address + offset, size, tag, self.mhandle)

    def send(self, buffer):
        self._waiting[buffer.tag].append((partial(self.net.isend, self.comm, buffer), 1))

    def put(self, offset, data, tag=0):
        self.bytes[offset : offset + len(data)] = data
        self.send(self.buffer(offset, len(data), tag))

    def receive(self, *buffers, **options):
        call = partial(self.net.irecv, self.comm, buffers, **options)
        self._waiting[None].append((call, len(buffers)))

    def post(self):
        """Posts what is queued, as far as it can. Returns whether everything is posted."""
        for queue, waiting in self._waiting.items():
            while waiting and len(self._inflight[queue]) < DEPTH and (request := waiting[0][0]()):
                self._inflight[queue].append((request, waiting.popleft()[1]))
        return not any(self._waiting.values())

    def step(self):
        """Posts, and tests once. Returns whether everything is done."""
        posted = self.post()
        for inflight in self._inflight.values():
            while inflight and (sizes := self.net.test(*inflight[0])) is not None:
                inflight.popleft()
                self.sizes.append(sizes)
        return posted and not any(self._inflight.values())

    def holds(self, offset, data, room):
        """Whether the `room` bytes at `offset` are `data`, and untouched after it."""
        return self.bytes[offset : offset + room] == data.ljust(room, CANARY)

    def unmap(self):
        if not self.bytes.closed:
            self.net.deregister(self.comm, self.mhandle)
            self.memory.close()

    def close(self):
        if self.comm:
            self.unmap()
            (self.net.close_send if self.sending else self.net.close_recv)(self.comm)
            self.comm = 0


def drive(*ends):
    """Posts and tests the requests of these ends until all are done."""
    until(lambda: all([end.step() for end in ends]))  # noqa: C419 (each must get its step)


def carry(sender, receiver, data):
    """Moves one message, and checks it."""
    receiver.wipe()
    receiver.receive(receiver.buffer(0, receiver.memory.size))
    sender.put(0, data)
    drive(sender, receiver)
    assert receiver.sizes[-1] == [len(data)]
    assert receiver.holds(0, data, receiver.memory.size)


def finish(pending):
    """Tests each (net, request) in turn, with NULL for the sizes, until all are done."""
    pending = list(pending)

    def all_done():
        pending[:] = [(net, request) for net, request in pending if net.test(request, 0) is None]
        return not pending

    until(all_done)
