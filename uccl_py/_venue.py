"""The socket at which rank 0 waits, and how the other ranks reach it."""

import errno
import hashlib
import ipaddress
import os
import socket
import sys
from datetime import timedelta
from typing import Any

from uccl_py._channel import Deadline
from uccl_py._errors import RendezvousError
from uccl_py._job import Job

# In both directions, so that ranks meet even through a switch whose MTU is too small, and can then
# be told about it.
_SEGMENT_BYTES = 1200
_CONNECT_SECONDS = 5.0
_STORE_KEY = "uccl_py/rendezvous/port"


def local_address(connection: socket.socket) -> str | None:
    """The IP address of this end, with IPv4 in its usual form; None for a Unix socket."""
    if connection.family == socket.AF_UNIX:
        return None
    address = ipaddress.ip_address(connection.getsockname()[0].partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def listening_address(address: str) -> str:
    """Where rank 0 binds: "" for every interface.

    A host's own name often resolves to 127.0.1.1 there, and to something else for the other hosts,
    so only a literal address says which interface they will use.
    """
    if address == "localhost":
        return "127.0.0.1"
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return ""
    return address


class Venue:
    """A Unix socket, a TCP port, or a TCP port announced through a torch store."""

    def __init__(self, job: Job, deadline: Deadline) -> None:
        self._job = job
        self._deadline = deadline
        self._host = (job.address or "").strip("[]")
        self._store = self._find_store() if job.address else None

    def __str__(self) -> str:
        if not self._host:
            return "this host"
        through = "the torch store at " if self._store is not None else ""
        return f"{through}{self._host} port {self._job.port}"

    def listen(self) -> socket.socket:
        try:
            return self._listen_tcp() if self._host else self._listen_unix()
        except OSError as error:
            advice = "MASTER_ADDR must be an address of rank 0's host"
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                advice = "either two processes are rank 0, or MASTER_PORT must name a free port"
            raise RendezvousError(
                f"rank 0 cannot listen at {self}: {os.strerror(error.errno or 0)}; {advice}"
            ) from None

    def connect(self) -> socket.socket:
        """Makes one attempt at each address."""
        if not self._host:
            return self._dial(socket.AF_UNIX, self._unix_name())
        try:
            choices = socket.getaddrinfo(self._host, self._tcp_port(), type=socket.SOCK_STREAM)
        except UnicodeError:
            raise RendezvousError(f"{self._host!r} is not a host name; check MASTER_ADDR") from None
        errors = []
        for family, _, _, _, address in choices:
            try:
                return self._dial(family, address)
            except OSError as error:
                errors.append(error)
        raise errors[0]

    def _unix_name(self) -> str:
        # An abstract name leaves no file behind.
        return f"\0uccl-py/{os.getuid()}/{hashlib.sha256(self._job.key.encode()).hexdigest()[:32]}"

    def _listen_unix(self) -> socket.socket:
        return socket.create_server(self._unix_name(), family=socket.AF_UNIX, backlog=4096)

    def _listen_tcp(self) -> socket.socket:
        host = listening_address(self._host)
        both = not host and socket.has_dualstack_ipv6()
        server = socket.create_server(
            (host, self._job.port if self._store is None else 0),
            family=socket.AF_INET6 if both or ":" in host else socket.AF_INET,
            backlog=4096,
            dualstack_ipv6=both,
        )
        if self._store is not None:
            self._ask_store("set", _STORE_KEY, str(server.getsockname()[1]))
        return server

    def _tcp_port(self) -> int:
        if self._store is None:
            return self._job.port
        # A port left by an earlier communicator or attempt refuses us, and we come back here.
        if not self._ask_store("check", [_STORE_KEY]):
            raise ConnectionError("it has not announced itself")
        return int(self._ask_store("get", _STORE_KEY))

    def _dial(self, family: int, address: Any) -> socket.socket:
        connection = socket.socket(family)
        try:
            # With nobody listening, a local socket can be given the very port that it dials, and
            # connect to itself. That must neither pass for rank 0 nor keep rank 0 from binding.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
            connection.settimeout(min(_CONNECT_SECONDS, max(self._deadline.left(), 0.1)))
            connection.connect(address)
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nobody listens there")
        except BaseException:
            connection.close()
            raise
        return connection

    def _find_store(self) -> Any:
        if self._job.port_has_store:
            return self._join_store()
        # Without torchrun, init_process_group() has put a store of its own on MASTER_PORT.
        torch = sys.modules.get("torch.distributed")
        if torch is None or not torch.is_available() or not torch.is_initialized():
            return None
        store = torch.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return store if getattr(store, "port", None) == self._job.port else None

    def _join_store(self) -> Any:
        try:
            from torch.distributed import TCPStore

            timeout = timedelta(seconds=min(max(self._deadline.left(), 1), 3600))
            return TCPStore(self._host, self._job.port, is_master=False, timeout=timeout)
        except (ImportError, RuntimeError) as error:
            raise RendezvousError(
                f"cannot join torchrun's store at {self._host} port {self._job.port}: {error}"
            ) from error

    def _ask_store(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise RendezvousError(f"lost {self}: {error}") from error
