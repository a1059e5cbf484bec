"""Kernel TCP, with each message cut into one stripe per connection."""

import select
import socket
from contextlib import suppress
from itertools import pairwise

from uccl_bench.transports.base import Buffers, Operation, Team, Transport

_Part = tuple[socket.socket, memoryview, bool]  # True to send


class Tcp(Transport):
    def __init__(self, team: Team, flows: int) -> None:
        super().__init__(team)
        self._flows = flows
        self._outgoing: dict[int, list[socket.socket]] = {}
        self._incoming: dict[int, list[socket.socket]] = {}

    def stripes(self, size: int) -> list[int]:
        return [size * flow // self._flows for flow in range(self._flows + 1)]

    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        self._open(sends, receives)
        parts: list[_Part] = []
        for buffers, links in ((receives, self._incoming), (sends, self._outgoing)):
            for peer, data in buffers.items():
                edges = pairwise(self.stripes(data.size))
                for link, (start, end) in zip(links[peer], edges, strict=True):
                    if end > start:
                        parts.append((link, data[start:end].data, buffers is sends))
        return lambda: _pump(parts)

    def _open(self, sends: Buffers, receives: Buffers) -> None:
        here = (self.team.address, 0)
        new = receives.keys() - self._incoming.keys()
        listeners = {peer: socket.create_server(here, backlog=self._flows) for peer in new}
        doors = self.team.gather({str(peer): x.getsockname() for peer, x in listeners.items()})
        for peer in sends.keys() - self._outgoing.keys():
            address, port = doors[peer][str(self.team.rank)]
            self._outgoing[peer] = []
            for flow in range(self._flows):
                link = socket.create_connection((address, port))
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(bytes([flow]))
                self._outgoing[peer].append(link)
        for peer, listener in listeners.items():
            with listener:
                links = [listener.accept()[0] for _ in range(self._flows)]
            self._incoming[peer] = sorted(links, key=lambda link: link.recv(1))


def _pump(parts: list[_Part]) -> None:
    unfinished = {part[0].fileno(): part for part in parts}
    with select.epoll() as poll:
        for link, _, sending in parts:
            poll.register(link, select.EPOLLOUT if sending else select.EPOLLIN)
        while unfinished:
            for descriptor, _ in poll.poll():
                link, data, sending = unfinished[descriptor]
                with suppress(BlockingIOError):
                    if sending:
                        moved = link.send(data, socket.MSG_DONTWAIT)
                    elif not (moved := link.recv_into(data, 0, socket.MSG_DONTWAIT)):
                        raise ConnectionError("the sender closed its TCP connection early")
                    unfinished[descriptor] = (link, data[moved:], sending)
                    if moved == len(data):
                        poll.unregister(link)
                        del unfinished[descriptor]


def connect(team: Team, flows: int) -> Transport:
    return Tcp(team, flows)
