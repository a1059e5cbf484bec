"""Kernel TCP, over one or several connections to each peer.

A message is cut into blocks, and each goes to whichever connection has room. Equal stripes would
be simpler, but would make every message wait for the connection that hashed worst.
"""

import select
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from uccl_bench.errors import BenchError
from uccl_bench.transports.base import Buffers, Call, Transport, World, listen

_BLOCK_BYTES = 64 * 1024
_HEADER = struct.Struct("=QQ")  # the number of the exchange, and the block's offset


@dataclass
class _Message:
    data: memoryview
    number: int  # of the exchange
    block_bytes: int
    progress: int = 0  # bytes handed to a connection, or received


class Tcp(Transport):
    def __init__(self, world: World, flows: int, controller: str | None) -> None:
        super().__init__(world)
        self._flows = flows
        self._controller = controller  # of congestion; None takes the system's
        self._number = 0
        self._outgoing: dict[int, list[socket.socket]] = {}
        self._incoming: dict[int, list[socket.socket]] = {}
        # A header can be read before its exchange begins, if its connection ran ahead.
        self._headers: dict[socket.socket, bytes] = {}

    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        self._open(sends, receives)
        return lambda: self._run(sends, receives)

    def _run(self, sends: Buffers, receives: Buffers) -> None:
        self._number += 1
        tasks: dict[int, Iterator[None]] = {}
        senders: set[int] = set()
        arriving = []
        with select.epoll() as poll:
            for buffers, socks in ((receives, self._incoming), (sends, self._outgoing)):
                for peer, data in buffers.items():
                    block_bytes = _BLOCK_BYTES if self._flows > 1 else data.size
                    message = _Message(data.data, self._number, block_bytes)
                    for sock in socks[peer]:
                        if buffers is sends:
                            tasks[sock.fileno()] = _send(sock, message)
                            senders.add(sock.fileno())
                        else:
                            tasks[sock.fileno()] = self._receive(sock, message)
                            arriving.append(message)
                        poll.register(sock, select.EPOLLOUT if buffers is sends else select.EPOLLIN)
            while senders or arriving:
                if arriving and arriving[-1].progress == len(arriving[-1].data):
                    arriving.pop()
                    continue
                for descriptor, _ in poll.poll():
                    try:
                        next(tasks[descriptor])
                    except StopIteration:
                        poll.unregister(descriptor)
                        senders.discard(descriptor)

    def _receive(self, sock: socket.socket, message: _Message) -> Iterator[None]:
        """Does one read each time the connection is readable."""
        while message.progress < len(message.data):
            while missing := _HEADER.size - len(self._headers[sock]):
                self._headers[sock] += (part := sock.recv(missing))
                _check_open(len(part))
                if len(part) < missing:
                    yield
            number, offset = _HEADER.unpack(self._headers[sock])
            if number != message.number:
                return
            self._headers[sock] = b""
            block = message.data[offset : offset + message.block_bytes]
            while block:
                with suppress(BlockingIOError):
                    count = _check_open(sock.recv_into(block, 0, socket.MSG_DONTWAIT))
                    message.progress += count
                    block = block[count:]
                yield

    def _open(self, sends: Buffers, receives: Buffers) -> None:
        new = receives.keys() - self._incoming.keys()
        listeners = {peer: listen(self.world) for peer in new}
        own = {str(peer): each.getsockname()[:2] for peer, each in listeners.items()}
        addresses = self.world.all_gather(own)
        for peer in sends.keys() - self._outgoing.keys():
            address, port = addresses[peer][str(self.world.rank)]
            self._outgoing[peer] = [self._connect(address, port) for _ in range(self._flows)]
        for peer, listener in listeners.items():
            with listener:
                self._incoming[peer] = [listener.accept()[0] for _ in range(self._flows)]
            self._headers |= dict.fromkeys(self._incoming[peer], b"")

    def _connect(self, address: str, port: int) -> socket.socket:
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._flows > 1:  # Otherwise a slow connection would queue many blocks.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _BLOCK_BYTES // 2)
        # This must come first, because the system's BBR would leave the connection paced for good.
        if name := self._controller:
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name.encode())
            except OSError as error:
                raise BenchError(
                    f"the kernel refused TCP's {name} controller ({error.strerror}); "
                    f"run `sudo modprobe tcp_{name}`"
                ) from None
        sock.connect((address, port))
        return sock


def _send(sock: socket.socket, message: _Message) -> Iterator[None]:
    """Does one write each time the connection is writable."""
    while (offset := message.progress) < len(message.data):
        header = _HEADER.pack(message.number, offset)
        block = message.data[offset : offset + message.block_bytes]
        message.progress += len(block)
        while block:
            with suppress(BlockingIOError):
                count = sock.sendmsg([header, block], [], socket.MSG_DONTWAIT)
                header, block = header[count:], block[max(0, count - len(header)) :]
            if block or message.progress < len(message.data):
                yield


def _check_open(count: int) -> int:
    if not count:
        raise ConnectionError("the sender closed its TCP connection early")
    return count


def connect(world: World, flows: int, controller: str | None = None) -> Transport:
    return Tcp(world, flows, controller)
