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

from uccl_bench.transports.base import Buffers, Operation, Team, Transport, listen

_BLOCK_BYTES = 64 * 1024
_HEADER = struct.Struct("=QQ")  # the number of the exchange, and the block's offset


@dataclass
class _Message:
    data: memoryview
    number: int
    block_bytes: int
    progress: int = 0  # bytes handed to a connection, or received


class Tcp(Transport):
    def __init__(self, team: Team, flows: int) -> None:
        super().__init__(team)
        self._flows = flows
        self._number = 0
        self._outgoing: dict[int, list[socket.socket]] = {}
        self._incoming: dict[int, list[socket.socket]] = {}
        # A header can be read before its exchange begins, if its connection ran ahead.
        self._headers: dict[socket.socket, bytes] = {}

    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        self._open(sends, receives)
        return lambda: self._run(sends, receives)

    def _run(self, sends: Buffers, receives: Buffers) -> None:
        self._number += 1
        tasks: dict[int, Iterator[None]] = {}
        senders: set[int] = set()
        arriving = []
        with select.epoll() as poll:
            for buffers, links in ((receives, self._incoming), (sends, self._outgoing)):
                for peer, data in buffers.items():
                    block_bytes = _BLOCK_BYTES if self._flows > 1 else data.size
                    message = _Message(data.data, self._number, block_bytes)
                    for link in links[peer]:
                        if buffers is sends:
                            tasks[link.fileno()] = _send(link, message)
                            senders.add(link.fileno())
                        else:
                            tasks[link.fileno()] = self._receive(link, message)
                            arriving.append(message)
                        poll.register(link, select.EPOLLOUT if buffers is sends else select.EPOLLIN)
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

    def _receive(self, link: socket.socket, message: _Message) -> Iterator[None]:
        """Does one read each time the connection is readable."""
        while message.progress < len(message.data):
            while missing := _HEADER.size - len(self._headers[link]):
                self._headers[link] += (part := link.recv(missing))
                _check_open(len(part))
                if len(part) < missing:
                    yield
            number, offset = _HEADER.unpack(self._headers[link])
            if number != message.number:
                return
            self._headers[link] = b""
            block = message.data[offset : offset + message.block_bytes]
            while block:
                with suppress(BlockingIOError):
                    count = _check_open(link.recv_into(block, 0, socket.MSG_DONTWAIT))
                    message.progress += count
                    block = block[count:]
                yield

    def _open(self, sends: Buffers, receives: Buffers) -> None:
        new = receives.keys() - self._incoming.keys()
        listeners = {peer: listen(self.team) for peer in new}
        doors = self.team.gather({str(peer): x.getsockname()[:2] for peer, x in listeners.items()})
        for peer in sends.keys() - self._outgoing.keys():
            address, port = doors[peer][str(self.team.rank)]
            links = [socket.create_connection((address, port)) for _ in range(self._flows)]
            for link in links:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._flows > 1:  # else a slow connection would hoard blocks
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _BLOCK_BYTES // 2)
            self._outgoing[peer] = links
        for peer, listener in listeners.items():
            with listener:
                self._incoming[peer] = [listener.accept()[0] for _ in range(self._flows)]
            self._headers |= dict.fromkeys(self._incoming[peer], b"")


def _send(link: socket.socket, message: _Message) -> Iterator[None]:
    """Does one write each time the connection is writable."""
    while (offset := message.progress) < len(message.data):
        header = _HEADER.pack(message.number, offset)
        block = message.data[offset : offset + message.block_bytes]
        message.progress += len(block)
        while block:
            with suppress(BlockingIOError):
                count = link.sendmsg([header, block], [], socket.MSG_DONTWAIT)
                header, block = header[count:], block[max(0, count - len(header)) :]
            if block or message.progress < len(message.data):
                yield


def _check_open(count: int) -> int:
    if not count:
        raise ConnectionError("the sender closed its TCP connection early")
    return count


def connect(team: Team, flows: int) -> Transport:
    return Tcp(team, flows)
