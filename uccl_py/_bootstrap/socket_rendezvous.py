"""The rendezvous at rank 0's bootstrap socket, to which every other rank connects.

Rank 0 stops listening as soon as all have joined, so the next communicator can use the same port.

A member sends its hello, and rank 0 replies with "place". In each all-gather a member sends its
value as "handle", and rank 0 replies with "handles". Either side may send "error" in their place.
"""

import errno
import selectors
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from ipaddress import ip_interface
from typing import Any

from uccl_py._bootstrap.addresses import RankInfo, offered_addresses
from uccl_py._bootstrap.bootstrap_socket import BootstrapSocket, local_address
from uccl_py._bootstrap.job import Identity, Job, identity_mismatch, release_mismatch, size_mismatch
from uccl_py._bootstrap.placement import Placement, assign_placements, host_id
from uccl_py._bootstrap.rendezvous import Rendezvous, describe_ranks
from uccl_py._bootstrap.sockets import Connection, Deadline, Message, encode
from uccl_py._errors import RendezvousError
from uccl_py._settings import Setting

# A connection may send only a short message until rank 0 has admitted it.
_HELLO_BYTES_MAX = 1 << 16
_MESSAGE_BYTES_MAX = 1 << 28
# A hello's timeout is at most this many seconds, because JSON has no infinity.
_TIMEOUT_MAX = 1e9
# Only rank 0 knows which ranks are missing, so the others wait this much longer, for its error.
_GRACE_SECONDS = 5.0
# After an error, rank 0 listens for this much longer, to tell ranks that have yet to connect.
_LINGER_SECONDS = 2.0
# The rank of a member whose hello has failed the job. It stays only to be sent the error.
_NO_RANK = -1


def socket_rendezvous(
    job: Job, timeout: float | None, settings: Mapping[str, Setting] | None = None
) -> AbstractContextManager[Rendezvous]:
    """Gives this rank's `Rendezvous`, once every rank has joined."""
    return (_Root if job.rank == 0 else _Member)(job, timeout, settings or {}).joined()


class _Root(Rendezvous):
    """Rank 0, which serves the other ranks."""

    def __init__(self, job: Job, timeout: float | None, settings: Mapping[str, Setting]) -> None:
        super().__init__(job, timeout, settings)
        self._selector = selectors.DefaultSelector()
        self._server: socket.socket | None = None
        self._members: dict[Connection, int] = {}  # with the rank of each
        # The members that share no name with this job, and so might belong to another.
        self._unconfirmed: dict[int, Connection] = {}
        self._ranks = {0: RankInfo(host_id(), job.local_rank)}

    def _join(self) -> None:
        size = self._job.world_size
        if size > 1:
            self._accept_members()
        ranks = [self._ranks[rank] for rank in range(size)]
        placements = assign_placements(self._addresses, ranks)
        self.placement = placements[0]
        for connection, rank in self._members.items():
            connection.send(place=placements[rank])

    def all_gather(self, value: bytes) -> list[bytes]:
        values = {0: value.hex()}
        deadline = self._all_gather_deadline()
        while len(values) < self._job.world_size:
            if not deadline.left():
                raise RendezvousError(f"{self._describe_missing(values)} fell silent after joining")
            for connection, message in self._poll(deadline):
                rank = self._members[connection]
                if message is None or "handle" not in message:
                    problem = (message or {}).get("error", f"rank {rank} exited after joining")
                    raise RendezvousError(problem)
                values[rank] = message["handle"]
        ordered = [values[rank] for rank in range(self._job.world_size)]
        self._broadcast(encode(handles=ordered))
        return [bytes.fromhex(text) for text in ordered]

    def _send_error(self, error: str) -> None:
        self._broadcast(encode(error=error))

    def _close(self) -> None:
        self._stop_listening()
        for connection in list(self._members):
            self._drop(connection)
        self._selector.close()

    def _accept_members(self) -> None:
        self._socket = BootstrapSocket(self._job, self._ports, self._join_deadline)
        self._server = self._socket.listen()
        self._server.setblocking(False)
        self._selector.register(self._server, selectors.EVENT_READ)
        problem = None
        while len(self._ranks) < self._job.world_size and self._join_deadline.left():
            for connection, message in self._poll(self._join_deadline):
                if message is None or connection in self._members:
                    # A rank that leaves is no error yet, because it may be started again.
                    self._drop(connection)
                elif (fault := self._admit(connection, message)) and not problem:
                    problem = fault
                    self._join_deadline.shorten(_LINGER_SECONDS)
        if not problem and len(self._ranks) < self._job.world_size:
            problem = (
                f"timed out waiting for {self._describe_missing(self._ranks)} of "
                f"{self._job.world_size} to join rank 0 at {self._socket}; "
                f"{self._socket.timeout_advice}"
            ) + self._refusal_note()
        if problem:
            raise RendezvousError(problem)
        self._stop_listening()

    def _admit(self, connection: Connection, hello: Message) -> str | None:
        """Admits or refuses the sender of a hello. Returns an error if the whole job must fail."""
        own, theirs = self._identity, Identity.from_hello(hello)
        rank: Any = hello.get("rank")
        confirmed = own.confirms_same_job(theirs)
        problem = identity_mismatch(rank, theirs, own)
        if not problem and not _is_hello(hello):
            self._refuse(connection, "that is not a rank's hello")
            return None
        problem = problem or size_mismatch(rank, hello["world_size"], self._job.world_size)
        if problem:
            # Only a rank of this very job may fail it. A scheduler's name does not prove that,
            # because one batch job may run several programs.
            if confirmed and (own.job_id or own.key):
                self._members[connection] = _NO_RANK
                return problem
            self._refuse(connection, problem, other_job=own.difference(theirs) is not None)
            return None

        if rank in self._ranks:
            problem = f"two processes are rank {rank}; give each a rank of its own"
            # If just one of the two is confirmed to be of this job, that one stays.
            if confirmed == (rank not in self._unconfirmed):
                self._members[connection] = _NO_RANK
                return problem
            if not confirmed:
                self._refuse(connection, problem)
                return None
            self._refuse(self._unconfirmed[rank], problem)
        self._members[connection] = rank
        if not confirmed:
            self._unconfirmed[rank] = connection
        connection.message_bytes_max = _MESSAGE_BYTES_MAX
        self._join_deadline.shorten(hello["seconds"])  # The earliest timeout of any rank applies.
        self._ranks[rank] = RankInfo(
            hello["host"],
            hello["local_rank"],
            hello["offered"],
            hello["address"],
            local_address(connection.socket),
        )
        return None

    def _refuse(self, connection: Connection, reason: str, other_job: bool = False) -> None:
        self._last_refusal = reason
        connection.send(error=reason, other_job=other_job)
        self._drop(connection)

    def _poll(self, deadline: Deadline) -> Iterator[tuple[Connection, Message | None]]:
        """Yields the messages that have arrived, and None for each connection that has failed."""
        for key, _ in self._selector.select(deadline.poll_timeout()):
            if key.data is None:
                self._accept()
                continue
            if key.data.socket.fileno() < 0:  # It was dropped earlier in this loop.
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
            connection = Connection(self._server.accept()[0], _HELLO_BYTES_MAX)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise RendezvousError(
                    "rank 0 needs one open file for each rank while they meet; raise `ulimit -n`"
                ) from None
        else:
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _drop(self, connection: Connection) -> None:
        if connection in self._members:
            rank = self._members.pop(connection)
            self._ranks.pop(rank, None)
            self._unconfirmed.pop(rank, None)
        self._selector.unregister(connection.socket)
        connection.close()

    def _stop_listening(self) -> None:
        if self._server is not None:
            self._socket.unpublish()
            self._selector.unregister(self._server)
            self._server.close()
            self._server = None
        for key in list(self._selector.get_map().values()):
            if key.data not in self._members:
                self._drop(key.data)

    def _broadcast(self, line: bytes) -> None:
        # Stop first: a rank that gets this may connect again at once, for the next communicator.
        self._stop_listening()
        for connection in self._members:
            connection.send_line(line)

    def _describe_missing(self, present: Iterable[int]) -> str:
        return describe_ranks(set(range(self._job.world_size)).difference(present))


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
    return bool(0 < hello["rank"] < hello["world_size"] and 0 <= hello["seconds"] <= _TIMEOUT_MAX)


class _Member(Rendezvous):
    """Any rank but 0."""

    _connection: Connection | None = None

    def _join(self) -> None:
        root = BootstrapSocket(self._job, self._ports, self._join_deadline)
        for _ in self._join_deadline.attempts():
            errors = []
            for host in root.next_hosts():
                try:
                    self.placement = Placement(*self._send_hello(root.connect(host)))
                    return
                except OSError as error:
                    self._close()
                    errors.append(error)
                if not self._join_deadline.left():
                    break
        raise RendezvousError(
            f"rank {self.rank} timed out waiting for rank 0 at {root} ({errors[0]}); "
            f"{root.timeout_advice}"
        )

    def all_gather(self, value: bytes) -> list[bytes]:
        assert self._connection is not None
        self._connection.send(handle=value.hex())
        try:
            values = self._receive("handles", self._all_gather_deadline(_GRACE_SECONDS))
        except OSError as error:
            raise RendezvousError(f"lost rank 0 after joining: {error}") from None
        return [bytes.fromhex(text) for text in values]

    def _send_error(self, error: str) -> None:
        if self._connection is not None:
            self._connection.send(error=error)

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _send_hello(self, stream: socket.socket) -> list[Any]:
        """Returns rank 0's reply, which holds the fields of this rank's `Placement`."""
        self._connection = Connection(stream, _MESSAGE_BYTES_MAX)
        self._connection.send(
            **self._identity._asdict(),
            rank=self._job.rank,
            world_size=self._job.world_size,
            local_rank=self._job.local_rank,
            host=host_id(),
            offered=offered_addresses(self._addresses),
            address=local_address(stream),
            seconds=min(self._join_deadline.left(), _TIMEOUT_MAX),
        )
        return self._receive("place", Deadline(self._join_deadline.left() + _GRACE_SECONDS))

    def _receive(self, field: str, deadline: Deadline) -> list[Any]:
        assert self._connection is not None
        while (message := self._connection.read(deadline.poll_timeout())) is None:
            if not deadline.left():
                raise TimeoutError("the program there does not answer")
        if message["version"] == 1:  # Only the first release sends this version.
            raise RendezvousError(release_mismatch(self.rank, self._identity.release, None))
        if message.get("other_job") and self._job.other_hosts:
            # `_join` catches this, and looks for this job's rank 0 on the next host.
            raise ConnectionError(message["error"])
        if "error" in message:
            raise RendezvousError(message["error"])
        if not isinstance(value := message.get(field), list):
            raise ConnectionError("the program there is not a rank 0")
        return value
