"""An endpoint's lifelines: whom it dials and admits, and what it does when one ends."""

import errno
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from uccl_py import _native
from uccl_py._bootstrap.job import DEFAULT_PORT
from uccl_py._bootstrap.sockets import ANY_PORT, listen, on_free_port, port_within
from uccl_py._errors import Error
from uccl_py._lifelines.link import (
    GOODBYE,
    GREETING_BYTES,
    WORD_BYTES,
    Contact,
    Link,
    death_notice,
    read_greeting,
    start_dialling,
    write_greeting,
)
from uccl_py._lifelines.loop import Loop, Task

# How long a caller waits for new lifelines. Any that take longer are made in the background.
CONNECT_WAIT_SECONDS = 0.25
JOIN_WAIT_SECONDS = 1.0
# A connection must be made within this time, and one that was accepted must greet within it.
_SETUP_SECONDS = 2.5
# A lifeline that fails or breaks is dialled again after each of these pauses, and then given up.
_REDIAL_SECONDS = (0.5, 1, 2, 4, 8, 16, 32, 64)
# Of the accepted connections that have yet to greet, only the newest are kept.
_UNPROVEN_MAX = 32
_ACCEPT_PAUSE_SECONDS = 0.5


@dataclass(eq=False)
class _Watch:
    """The wish for a lifeline to a peer, which outlasts any one connection."""

    contact: Contact
    wants_news: bool
    failures: int = 0
    settled: bool = False  # The first attempt has succeeded, failed or taken too long.
    on_settled: list[Task] = field(default_factory=list)


class Lifelines:
    """Any thread may call the public methods. The others run on the loop's thread.

    It does not keep its endpoint alive, and closes when that is freed.
    """

    def __init__(self, endpoint: _native.Endpoint, ports: range) -> None:
        self._loop = loop = Loop(self._close_sockets)
        self._endpoint = weakref.ref(endpoint, lambda _: loop.stop(wait=False))
        self._engine = endpoint.engine_id
        self._ports = ports
        self._servers: dict[str, socket.socket] = {}
        self._served_ports: dict[str, int] = {}  # by address
        self._watches: dict[tuple[Contact, bool], _Watch] = {}
        self._links: dict[Link, _Watch | None] = {}  # None for those that were accepted
        self._unproven: dict[Link, None] = {}  # oldest first
        self._subscribers: set[Link] = set()
        self._members: dict[bytes, int] = {}  # the engines of living ranks, by death notice
        self._waits_in_vain = False  # A wait has run out, and no peer has answered since.
        self._has_warned = False

    def serve(self, address: str, meeting_port: int = DEFAULT_PORT) -> int:
        """Accepts lifelines at one of this host's addresses. Returns the port, or 0 if it cannot.

        It keeps clear of `meeting_port`, which a later rendezvous may need.
        """
        if address not in self._served_ports:
            done: SimpleQueue[None] = SimpleQueue()
            if self._loop.submit(partial(self._serve, address, meeting_port, done)):
                done.get()
        return self._served_ports.get(address, 0)

    def watch(self, contact: Contact, on_settled: Task) -> bool:
        """Dials a peer. Returns True if it is worth waiting for the call of `on_settled`."""
        watch = self._watches.get((contact, False))
        if not self._can_dial(contact) or (watch is not None and watch.settled):
            return False
        started = self._loop.submit(partial(self._watch, contact, False, on_settled))
        return started and not self._waits_in_vain

    def watch_and_wait(self, contact: Contact, seconds: float) -> None:
        done: SimpleQueue[None] = SimpleQueue()
        if self.watch(contact, partial(done.put, None)):
            self._wait(done, seconds)

    def join(self, rank: int, ranks: Sequence[Contact]) -> None:
        """Dials the ranks that are a power of two away, and waits briefly for them.

        Each rank passes news of a death on once, so it reaches all in a few hops, by many routes.
        """
        size = len(ranks)
        steps = [sign << power for power in range((size - 1).bit_length()) for sign in (1, -1)]
        neighbours = set(filter(self._can_dial, (ranks[(rank + step) % size] for step in steps)))
        done: SimpleQueue[None] = SimpleQueue()
        started = neighbours and self._loop.submit(partial(self._join, ranks, neighbours, done))
        if started and not self._waits_in_vain:
            self._wait(done, JOIN_WAIT_SECONDS)

    def note_wait_in_vain(self) -> None:
        """Spares later callers the wait, which would add up where a firewall drops TCP."""
        self._waits_in_vain = True

    def warn(self, problem: str, advice: str = "") -> None:
        """Logs the first reason why a death may go unseen."""
        if not self._has_warned:
            self._has_warned = True
            _native.warn(
                f"{problem}, so noticing a killed process may take UCCL_PY_PEER_TIMEOUT{advice}"
            )

    def close(self) -> None:
        self._loop.stop()

    def _can_dial(self, contact: Contact) -> bool:
        return contact.port != 0 and contact.engine != self._engine

    def _wait(self, done: SimpleQueue[None], seconds: float) -> None:
        try:
            done.get(timeout=seconds)
        except Empty:
            self.note_wait_in_vain()

    # ---- Accepting

    def _serve(self, address: str, meeting_port: int, done: SimpleQueue[None]) -> None:
        try:
            if address not in self._servers:
                attempt = partial(self._listen, address, meeting_port)
                server = self._loop.open(partial(on_free_port, self._ports, attempt))
                self._servers[address] = server
                self._served_ports[address] = server.getsockname()[1]
                self._resume_accepting(server)
        except OSError as error:
            # These two mean that it is no IP address of this host, as on InfiniBand.
            if error.errno in (errno.EADDRNOTAVAIL, errno.EINVAL):
                self._served_ports[address] = 0
            else:
                self.warn(f"cannot listen on TCP at {address} ({error.strerror})")
        finally:
            done.put(None)

    def _listen(self, address: str, meeting_port: int, port: int) -> socket.socket:
        # The lower half of a range stays free, for dialling and for the rendezvous.
        if self._ports != ANY_PORT and (
            port < self._ports[len(self._ports) // 2]
            or port in (port_within(each, self._ports) for each in (meeting_port, DEFAULT_PORT))
        ):
            raise OSError(errno.EADDRINUSE, "the port is kept free")
        return listen(address, port)

    def _resume_accepting(self, server: socket.socket) -> None:
        self._loop.when_ready(server, partial(self._accept, server))

    def _accept(self, server: socket.socket) -> None:
        if len(self._unproven) >= _UNPROVEN_MAX:
            self._drop(next(iter(self._unproven)))
        try:
            link = Link(self._loop.open(lambda: server.accept()[0]))
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self.warn(f"cannot accept a TCP connection ({error.strerror})")
            self._loop.when_ready(server, None)
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, partial(self._resume_accepting, server))
            return
        self._links[link] = self._unproven[link] = None
        self._when_readable(link, partial(self._read_greeting, link))
        self._loop.call_later(_SETUP_SECONDS, partial(self._drop_if_unproven, link))

    def _drop_if_unproven(self, link: Link) -> None:
        if link in self._unproven:
            self._drop(link)

    def _read_greeting(self, link: Link) -> None:
        if (data := link.read(GREETING_BYTES)) is None:
            return
        if (greeting := read_greeting(self._engine, data)) is None:
            raise ConnectionError("it does not know this engine")
        del self._unproven[link]
        link.engine, link.greeted = greeting.engine, True
        link.send(greeting.answer)
        if greeting.wants_news:
            self._subscribers.add(link)
        self._when_readable(link, partial(self._read_word, link))

    # ---- Dialling

    def _join(
        self, ranks: Sequence[Contact], neighbours: set[Contact], done: SimpleQueue[None]
    ) -> None:
        def on_settled(contact: Contact) -> None:
            neighbours.remove(contact)
            if not neighbours:
                done.put(None)

        others = {each.engine for each in ranks} - {self._engine}
        self._members.update({death_notice(engine): engine for engine in others})
        for contact in list(neighbours):
            self._watch(contact, True, partial(on_settled, contact))

    def _watch(self, contact: Contact, wants_news: bool, on_settled: Task) -> None:
        new = _Watch(contact, wants_news)
        watch = self._watches.setdefault((contact, wants_news), new)
        watch.on_settled.append(on_settled)
        if watch.settled or self._loop.stopping:
            self._settle(watch)
        elif watch is new:
            self._dial(watch)

    def _settle(self, watch: _Watch) -> None:
        while watch.on_settled:
            watch.on_settled.pop(0)()
        watch.settled = True

    def _dial(self, watch: _Watch) -> None:
        try:
            attempt = partial(start_dialling, watch.contact)
            link = Link(self._loop.open(partial(on_free_port, self._ports, attempt)))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.EADDRINUSE):
                self.warn(f"cannot open a TCP connection ({error.strerror})")
            else:
                self._warn_unreachable(watch.contact, error.strerror)
            self._redial(watch)
            return
        self._links[link] = watch
        self._loop.when_ready(link.socket, partial(self._greet, link, watch), writing=True)
        self._loop.call_later(_SETUP_SECONDS, partial(self._on_setup_timeout, link, watch))

    def _on_setup_timeout(self, link: Link, watch: _Watch) -> None:
        self._settle(watch)
        # Once connected, it waits for the answer without limit, as the peer may be stopped.
        if link in self._links and not link.greeted:
            try:
                link.socket.getpeername()
            except OSError:
                self._warn_unreachable(watch.contact, os.strerror(errno.ETIMEDOUT))
                self._drop(link)

    def _greet(self, link: Link, watch: _Watch) -> None:
        greeting, answer = write_greeting(self._engine, watch.contact.engine, watch.wants_news)
        try:
            link.send(greeting)
        except OSError as error:
            self._warn_unreachable(watch.contact, error.strerror)
            self._drop(link)
            return
        link.greeted = True
        self._when_readable(link, partial(self._read_answer, link, watch, answer))

    def _read_answer(self, link: Link, watch: _Watch, expected: bytes) -> None:
        if (answer := link.read(WORD_BYTES)) is None:
            return
        if answer != expected:
            raise ConnectionError("another program has that port")
        link.engine, watch.failures = watch.contact.engine, 0
        self._waits_in_vain = False
        self._when_readable(link, partial(self._read_word, link))
        self._settle(watch)

    def _redial(self, watch: _Watch) -> None:
        self._settle(watch)
        if watch.failures < len(_REDIAL_SECONDS):
            self._loop.call_later(_REDIAL_SECONDS[watch.failures], partial(self._dial, watch))
            watch.failures += 1
        else:
            del self._watches[watch.contact, watch.wants_news]

    # ---- Deaths

    def _when_readable(self, link: Link, read: Task) -> None:
        def task() -> None:
            try:
                read()
            except EOFError:
                self._drop(link, for_good=link.engine is not None)
                if link.engine is not None:
                    self._on_death(link.engine)
            except OSError:
                self._drop(link)

        self._loop.when_ready(link.socket, task)

    def _read_word(self, link: Link) -> None:
        word = link.read(WORD_BYTES)
        if word == GOODBYE:
            self._drop(link, for_good=True)
        elif word is not None and word in self._members:
            self._on_death(self._members[word])

    def _on_death(self, engine: int) -> None:
        notice = death_notice(engine)
        if self._members.pop(notice, None) is not None:
            for link in list(self._subscribers):
                try:
                    link.send(notice)
                except OSError:
                    self._drop(link)
        if endpoint := self._endpoint():
            with suppress(Error):  # It is closed.
                endpoint.peer_died(engine)

    # ---- Sockets

    def _drop(self, link: Link, for_good: bool = False) -> None:
        """Closes a connection. Unless that is for good, whichever end dialled it dials again."""
        if link not in self._links:
            return
        watch = self._links.pop(link)
        self._unproven.pop(link, None)
        self._subscribers.discard(link)
        link.prepare_to_close(goodbye=self._loop.stopping)
        self._loop.close(link.socket)
        if watch is not None and for_good:
            self._settle(self._watches.pop((watch.contact, watch.wants_news)))
        elif watch is not None:
            self._redial(watch)

    def _close_sockets(self) -> None:
        for link in list(self._links):
            self._drop(link, for_good=True)
        while self._servers:
            self._loop.close(self._servers.popitem()[1])

    def _warn_unreachable(self, contact: Contact, why: str | None) -> None:
        """Warns only of a peer that the engine is talking to, and not of one that has left."""
        if self._has_warned or not (endpoint := self._endpoint()):
            return
        with suppress(Error):  # It is closed.
            peers = [each for each in endpoint.stats()["peers"] if each["engine"] == contact.engine]
            if any(peer["connected"] and peer["base_rtt_ns"] for peer in peers):
                self.warn(
                    f"cannot reach TCP port {contact.port} of {contact.address} ({why})",
                    ". If a firewall blocks it, set UCCL_PY_PORT_RANGE to ports that it passes",
                )
