"""Reads the counters of the fabric's ports, cheaply enough to do so during a timed run.

A reading keeps the kernel's netlink replies as they came, and decodes them only when asked.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from uccl_bench.lab.fabric import inside

_RTM_NEWQDISC, _RTM_GETQDISC = 36, 38
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_DUMP_REQUEST = 0x301
_TC_H_ROOT = 0xFFFF_FFFF
_TCA_STATS = 3
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_QDISC = struct.Struct("=4xi4xI4x")  # of tcmsg: the interface and the parent
_ATTRIBUTE = struct.Struct("=HH")
_STATS = struct.Struct("=Q4xI")  # of tc_stats: the bytes and the drops
_REQUEST_BYTES = _HEADER.size + _QDISC.size
_REQUEST = _HEADER.pack(_REQUEST_BYTES, _RTM_GETQDISC, _DUMP_REQUEST, 0, 0) + bytes(_QDISC.size)


class Counters(NamedTuple):
    bytes: int
    drops: int


class Reading:
    def __init__(self, replies: dict[str, bytes], names: dict[str, dict[int, str]]) -> None:
        self._replies = replies
        self._names = names

    @cached_property
    def ports(self) -> dict[tuple[str, str], Counters]:
        """What each port has sent and dropped, by node and interface."""
        return {
            (node, self._names[node][index]): counters
            for node, reply in self._replies.items()
            for index, counters in _decode(reply)
        }

    @property
    def drops(self) -> int:
        return sum(counters.drops for counters in self.ports.values())

    def bytes_towards(self, neighbour: str) -> int:
        """Bytes sent to a node, by the switch ports that lead to it, which bear its name."""
        ports = self.ports.items()
        return sum(port.bytes for (_, name), port in ports if name.partition("-")[0] == neighbour)

    def bytes_from(self, sender: str) -> int:
        return sum(port.bytes for (node, _), port in self.ports.items() if node == sender)


class Ports:
    def __init__(self, nodes: Sequence[str]) -> None:
        self._sockets = {}
        self._names = {}
        for node in nodes:
            with inside(node):
                self._sockets[node] = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
                self._names[node] = dict(socket.if_nameindex())

    def read(self) -> Reading:
        return Reading({node: _dump(each) for node, each in self._sockets.items()}, self._names)


def _dump(netlink: socket.socket) -> bytes:
    netlink.send(_REQUEST)
    reply = b""
    while True:
        part = netlink.recv(32_768)
        reply += part
        if any(kind in (_NLMSG_DONE, _NLMSG_ERROR) for kind, _, _ in _messages(part)):
            return reply


def _messages(data: bytes) -> Iterator[tuple[int, int, int]]:
    start = 0
    while start < len(data):
        length, kind, *_ = _HEADER.unpack_from(data, start)
        yield kind, start + _HEADER.size, start + length
        start += (length + 3) & ~3


def _decode(data: bytes) -> Iterator[tuple[int, Counters]]:
    for kind, start, end in _messages(data):
        if kind != _RTM_NEWQDISC:
            continue
        interface, parent = _QDISC.unpack_from(data, start)
        start += _QDISC.size
        while parent == _TC_H_ROOT and start < end:
            length, attribute = _ATTRIBUTE.unpack_from(data, start)
            if attribute == _TCA_STATS:
                yield interface, Counters(*_STATS.unpack_from(data, start + _ATTRIBUTE.size))
            start += (length + 3) & ~3
