"""How ranks meet before they have an engine.

Every rank connects to rank 0 and says who it is. Once all have, rank 0 stops listening, so that the
next communicator can use the same port, and tells each its place. Each then opens its endpoint and
sends its handle, and rank 0 sends all the handles to all. An error at any rank goes to every rank.
A process that may belong to another job is turned away, and the rest go on waiting.
"""

from __future__ import annotations

import errno
import json
import selectors
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from ipaddress import ip_interface
from itertools import groupby
from typing import Any

from uccl_py import _native
from uccl_py._bootstrap.addresses import Sighting, host_addresses, offer
from uccl_py._bootstrap.bootstrap_socket import Venue, local_address
from uccl_py._bootstrap.identity import Identity, objection, other_release
from uccl_py._bootstrap.job import Job
from uccl_py._bootstrap.placement import Place, assign_places, host_id
from uccl_py._bootstrap.ports import port_range
from uccl_py._bootstrap.sockets import Channel, Deadline, Message, encode
from uccl_py._errors import RendezvousError
from uccl_py._release import __version__
from uccl_py._settings import Setting, to_overrides

_HELLO_BYTES_MAX = 1 << 16
_HANDLES_BYTES_MAX = 1 << 28
# Rank 0 keeps the time, as only it knows who is missing. Others give it this long to tell them.
_GRACE_SECONDS = 5.0
# How long rank 0 stays, after an error, to tell ranks that are still on their way.
_LINGER_SECONDS = 2.0
# For opening the endpoints, however little of the timeout the meeting left.
_OPENING_SECONDS_MIN = 30.0


def meet(
    job: Job, timeout: float | None, settings: Mapping[str, Setting] | None = None
) -> AbstractContextManager[Meeting]:
    """`attend` at rank 0's socket."""
    return attend((_Root if job.rank == 0 else _Member)(job, timeout, settings or {}))


@contextmanager
def attend(meeting: Meeting) -> Iterator[Meeting]:
    """Waits for every rank. An exception in the block is passed on to the others."""
    try:
        meeting.join()
        yield meeting
    except RendezvousError as error:
        meeting.report(str(error))
        raise
    except BaseException as error:
        meeting.report(f"rank {meeting.rank} failed to start: {type(error).__name__}: {error}")
        raise
    finally:
        meeting.close()


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 1, 4-7"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])
    ]
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(names)}"


def other_size(rank: int, size: int, root_size: int) -> str | None:
    if size == root_size:
        return None
    return f"rank {rank} has world size {size}, but rank 0 has {root_size}"


class Meeting(ABC):
    place: Place

    def __init__(self, job: Job, timeout: float | None, settings: Mapping[str, Setting]) -> None:
        # Unchecked, since the doctor's ranks meet in order to report bad settings.
        in_force = _native.settings(to_overrides(settings), checked=False)
        self._identity = Identity(__version__, in_force["job_id"].strip(), job.key, job.names)
        self._ports = port_range(in_force)
        self._addresses = host_addresses(settings)
        self._last_refusal: str | None = None
        self._job = job
        self._timeout = timeout
        self._deadline = Deadline(timeout)

    @property
    def rank(self) -> int:
        return self._job.rank

    @abstractmethod
    def join(self) -> None:
        """Waits until every rank is here, and sets `place`."""

    @abstractmethod
    def exchange(self, handle: bytes) -> list[bytes]:
        """Every rank's value, in rank order. May be repeated, each time with the whole timeout."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, in rank order. It must be one that JSON can carry."""
        return [json.loads(each) for each in self.exchange(json.dumps(value).encode())]

    @property
    def placement(self) -> Place:
        return self.place

    @abstractmethod
    def report(self, error: str) -> None:
        """Tells the other ranks why this one gives up."""

    @abstractmethod
    def close(self) -> None: ...

    def _refusal_note(self) -> str:
        """For the end of a timeout's message, since that process may be the missing rank."""
        return f". A process was turned away: {self._last_refusal}" if self._last_refusal else ""

    def _opening_deadline(self, grace: float = 0) -> Deadline:
        if self._timeout is None:
            return Deadline(None)
        return Deadline(max(self._timeout, _OPENING_SECONDS_MIN) + grace)


class _Root(Meeting):
    def __init__(self, job: Job, timeout: float | None, settings: Mapping[str, Setting]) -> None:
        super().__init__(job, timeout, settings)
        self._selector = selectors.DefaultSelector()
        self._server: socket.socket | None = None
        self._members: dict[Channel, int] = {}
        self._unnamed: dict[int, Channel] = {}  # members whom no name shows to be of this job
        self._sightings = {0: Sighting(host_id(), job.local_rank)}

    def join(self) -> None:
        size = self._job.world_size
        if size > 1:
            self._gather()
        sightings = [self._sightings[rank] for rank in range(size)]
        self.place, *_ = places = assign_places(self._addresses, sightings)
        for channel, rank in self._members.items():
            channel.send(place=places[rank])

    def exchange(self, handle: bytes) -> list[bytes]:
        handles = {0: handle.hex()}
        deadline = self._opening_deadline()
        while len(handles) < self._job.world_size:
            if not deadline.left():
                raise RendezvousError(f"{self._missing(handles)} fell silent after joining")
            for channel, message in self._poll(deadline):
                rank = self._members[channel]
                if message is None or "handle" not in message:
                    problem = (message or {}).get("error", f"rank {rank} exited after joining")
                    raise RendezvousError(problem)
                handles[rank] = message["handle"]
        ordered = [handles[rank] for rank in range(self._job.world_size)]
        self._tell_all(encode(handles=ordered))
        return [bytes.fromhex(text) for text in ordered]

    def report(self, error: str) -> None:
        self._tell_all(encode(error=error))

    def close(self) -> None:
        self._stop_listening()
        for channel in list(self._members):
            self._drop(channel)
        self._selector.close()

    def _gather(self) -> None:
        self._venue = venue = Venue(self._job, self._ports, self._deadline)
        self._server = venue.listen()
        self._server.setblocking(False)
        self._selector.register(self._server, selectors.EVENT_READ)
        problem = None
        while len(self._sightings) < self._job.world_size and self._deadline.left():
            for channel, message in self._poll(self._deadline):
                if message is None or channel in self._members:
                    # One that leaves may be started again.
                    self._drop(channel)
                elif (fault := self._admit(channel, message)) and not problem:
                    problem = fault
                    self._deadline.shorten(_LINGER_SECONDS)
        if not problem and len(self._sightings) < self._job.world_size:
            problem = (
                f"timed out waiting for {self._missing(self._sightings)} of "
                f"{self._job.world_size} to join rank 0 at {venue}; {venue.advice}"
            ) + self._refusal_note()
        if problem:
            raise RendezvousError(problem)
        self._stop_listening()

    def _admit(self, channel: Channel, hello: Message) -> str | None:
        """Returns what is wrong with the job, if this hello shows that something is."""
        own, theirs = self._identity, Identity.read(hello)
        rank: Any = hello.get("rank")
        named = own.vouches_for(theirs)
        problem = objection(rank, theirs, own)
        if not problem and not _is_hello(hello):
            self._refuse(channel, "that is not a rank's greeting")
            return None
        problem = problem or other_size(rank, hello["world_size"], self._job.world_size)
        if problem:
            # A scheduler's job may hold several programs, so only these make it our own rank.
            if named and (own.job_id or own.key):
                self._members[channel] = -1
                return problem
            self._refuse(channel, problem, other_job=own.difference(theirs) is not None)
            return None

        if rank in self._sightings:
            problem = f"two processes are rank {rank}; give each a rank of its own"
            if named == (rank not in self._unnamed):  # Nothing says which of them to keep.
                self._members[channel] = -1
                return problem
            if not named:
                self._refuse(channel, problem)
                return None
            self._refuse(self._unnamed[rank], problem)
        self._members[channel] = rank
        if not named:
            self._unnamed[rank] = channel
        channel.limit = _HANDLES_BYTES_MAX
        self._deadline.shorten(hello["seconds"])
        self._sightings[rank] = Sighting(
            hello["host"],
            hello["local_rank"],
            hello["offered"],
            hello["address"],
            local_address(channel.socket),
        )
        return None

    def _refuse(self, channel: Channel, reason: str, other_job: bool = False) -> None:
        self._last_refusal = reason
        channel.send(error=reason, other_job=other_job)
        self._drop(channel)

    def _poll(self, deadline: Deadline) -> Iterator[tuple[Channel, Message | None]]:
        """The messages that have come, with None for a connection that is no good any more."""
        for key, _ in self._selector.select(deadline.slice()):
            if key.data is None:
                self._accept()
                continue
            if key.data.socket.fileno() < 0:  # dropped since the selector was asked
                continue
            try:
                message = key.data.read(0)
            except OSError:
                yield key.data, None
            else:
                if message is not None:
                    yield key.data, message

    def _accept(self) -> None:
        assert self._server is not None
        try:
            channel = Channel(self._server.accept()[0], _HELLO_BYTES_MAX)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise RendezvousError(
                    "rank 0 needs one open file for each rank while they meet; raise `ulimit -n`"
                ) from None
        else:
            self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def _drop(self, channel: Channel) -> None:
        if channel in self._members:
            rank = self._members.pop(channel)
            self._sightings.pop(rank, None)
            self._unnamed.pop(rank, None)
        self._selector.unregister(channel.socket)
        channel.close()

    def _stop_listening(self) -> None:
        if self._server is not None:
            self._venue.withdraw()
            self._selector.unregister(self._server)
            self._server.close()
            self._server = None
        for key in list(self._selector.get_map().values()):
            if key.data not in self._members:
                self._drop(key.data)

    def _tell_all(self, line: bytes) -> None:
        # A rank that has its answer may come straight back for the next communicator.
        self._stop_listening()
        for channel in self._members:
            channel.send_line(line)

    def _missing(self, present: Iterable[int]) -> str:
        return name_ranks(set(range(self._job.world_size)).difference(present))


def _is_hello(hello: Message) -> bool:
    fields: dict[str, type | tuple[type, ...]] = {
        "rank": int,
        "world_size": int,
        "local_rank": (int, type(None)),
        "host": str,
        "offered": list,
        "address": (str, type(None)),
        "seconds": (int, float),
    }
    if not all(name in hello and isinstance(hello[name], kind) for name, kind in fields.items()):
        return False
    try:
        for text in hello["offered"]:
            ip_interface(text)
    except ValueError:
        return False
    return bool(0 < hello["rank"] < hello["world_size"] and 0 <= hello["seconds"] <= 1e9)


class _Member(Meeting):
    _channel: Channel | None = None

    def join(self) -> None:
        venue = Venue(self._job, self._ports, self._deadline)
        for _ in self._deadline.polls():
            errors = []
            for host in venue.next_hosts():
                try:
                    self.place = Place(*self._greet(venue.connect(host)))
                    return
                except OSError as error:
                    self.close()
                    errors.append(error)
                if not self._deadline.left():
                    break
        raise RendezvousError(
            f"rank {self.rank} timed out waiting for rank 0 at {venue} ({errors[0]}); "
            f"{venue.advice}"
        )

    def exchange(self, handle: bytes) -> list[bytes]:
        assert self._channel is not None
        self._channel.send(handle=handle.hex())
        try:
            handles = self._await("handles", self._opening_deadline(_GRACE_SECONDS))
        except OSError as error:
            raise RendezvousError(f"lost rank 0 after joining: {error}") from None
        return [bytes.fromhex(text) for text in handles]

    def report(self, error: str) -> None:
        if self._channel is not None:
            self._channel.send(error=error)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _greet(self, connection: socket.socket) -> list[Any]:
        self._channel = Channel(connection, _HANDLES_BYTES_MAX)
        self._channel.send(
            **self._identity._asdict(),
            rank=self._job.rank,
            world_size=self._job.world_size,
            local_rank=self._job.local_rank,
            host=host_id(),
            offered=offer(self._addresses),
            address=local_address(connection),
            seconds=min(self._deadline.left(), 1e9),
        )
        return self._await("place", Deadline(self._deadline.left() + _GRACE_SECONDS))

    def _await(self, field: str, deadline: Deadline) -> list[Any]:
        assert self._channel is not None
        while (message := self._channel.read(deadline.slice())) is None:
            if not deadline.left():
                raise TimeoutError("the program there does not answer")
        if message["version"] == 1:
            raise RendezvousError(other_release(self.rank, __version__, None))
        if message.get("other_job") and self._job.other_hosts:  # Ours may be on the next host.
            raise ConnectionError(message["error"])
        if "error" in message:
            raise RendezvousError(message["error"])
        if not isinstance(value := message.get(field), list):
            raise ConnectionError("the program there is not a rank 0")
        return value
