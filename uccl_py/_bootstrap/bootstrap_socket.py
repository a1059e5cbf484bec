"""The bootstrap socket: where rank 0 listens, and how the other ranks connect to it."""

import errno
import hashlib
import ipaddress
import itertools
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from uccl_py._bootstrap import sockets
from uccl_py._bootstrap.addresses import plain_ip
from uccl_py._bootstrap.job import Job
from uccl_py._bootstrap.sockets import LISTEN_BACKLOG, Deadline
from uccl_py._errors import RendezvousError

# TCP's maximum segment size, in both directions. Small segments pass even a switch whose MTU is too
# small, so the ranks still meet, and can then report that switch.
_SEGMENT_BYTES = 1200
# Bounds on one attempt to connect. Even an attempt at the deadline gets time to succeed.
_CONNECT_SECONDS_MIN, _CONNECT_SECONDS_MAX = 0.1, 5.0
# Bounds on the timeout of a TCPStore, which must be finite.
_STORE_SECONDS_MIN, _STORE_SECONDS_MAX = 1, 3600
# When rank 0 must be searched for, how many other hosts are tried between visits to the likeliest.
_SEARCH_BATCH = 8
# Where rank 0 publishes its port in a torch store. "0" means that it is not listening.
_PORT_KEY = "uccl_py/rendezvous/port"


def local_address(connection: socket.socket) -> str | None:
    """The IP address of this end of the connection; None for a Unix socket."""
    if connection.family == socket.AF_UNIX:
        return None
    return plain_ip(connection.getsockname()[0])


def listening_address(address: str) -> str:
    """The address that rank 0 binds, or "" for every interface.

    A host's own name often resolves to 127.0.1.1 on that host, and to something else on the others.
    So only a literal address says which interface the other ranks will use.
    """
    if address == "localhost":
        return "127.0.0.1"
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return ""
    return address


def unwrap_store(store: Any) -> Any:
    """The store inside any PrefixStores that torch has wrapped it in."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class BootstrapSocket:
    """A Unix socket, a known TCP port, or a TCP port that rank 0 publishes in a torch store."""

    def __init__(self, job: Job, ports: range, deadline: Deadline) -> None:
        self._job = job
        self._ports = ports
        self._deadline = deadline
        self._host = (job.address or "").strip("[]")
        self._other_hosts = itertools.cycle(job.other_hosts)
        self._store = self._find_store() if job.address else None
        self._port = job.port if self._store is None else None
        if self._port and job.port_is_default:
            self._port = sockets.port_within(job.port, ports)

    def __str__(self) -> str:
        if not self._host:
            return "this host"
        if self._store is None:
            elsewhere = " (or another node of the step)" if self._job.other_hosts else ""
            return f"{self._host}{elsewhere} port {self._port}"
        store = f"the torch store at {self._host} port {self._job.port}"
        return f"{self._host} port {self._port}, announced in {store}" if self._port else store

    @property
    def timeout_advice(self) -> str:
        """What to check when the rendezvous has timed out."""
        started = "check that every rank was started"
        if not self._host or not self._port:
            return started
        unblocked = f"no firewall blocks TCP port {self._port}"
        if self._store is None:
            return f"{started} with the same MASTER_ADDR and MASTER_PORT, and that {unblocked}"
        return f"{started}, and that {unblocked}; UCCL_PY_PORT_RANGE keeps it within open ports"

    def listen(self) -> socket.socket:
        try:
            return self._listen_tcp() if self._host else self._listen_unix()
        except OSError as error:
            problem = f"{os.strerror(error.errno or 0)}; MASTER_ADDR must be an address of its host"
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                problem = (
                    f"{os.strerror(error.errno)}; either two processes are rank 0, or MASTER_PORT "
                    "must name a free port"
                )
                if self._store is not None:
                    problem = f"{error.strerror}"
            raise RendezvousError(f"rank 0 cannot listen at {self}: {problem}") from None

    def unpublish(self) -> None:
        """Takes rank 0's port out of the store, because the kernel may give it to another job."""
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(_PORT_KEY, "0")

    def next_hosts(self) -> list[str]:
        """The hosts on which the next attempt looks for rank 0."""
        count = min(_SEARCH_BATCH, len(self._job.other_hosts))
        return [self._host, *itertools.islice(self._other_hosts, count)]

    def connect(self, host: str) -> socket.socket:
        """Makes one attempt at each of the host's addresses."""
        if not host:
            return self._dial(socket.AF_UNIX, self._unix_name(), 0)
        try:
            choices = socket.getaddrinfo(host, self._tcp_port(), type=socket.SOCK_STREAM)
        except UnicodeError:
            raise RendezvousError(f"{host!r} is not a host name; check MASTER_ADDR") from None
        errors = []
        for family, _, _, _, address in choices:
            try:
                return sockets.on_free_port(self._ports, partial(self._dial, family, address))
            except OSError as error:
                errors.append(error)
        raise errors[0]

    def _unix_name(self) -> str:
        # An abstract name leaves no file behind.
        return f"\0uccl-py/{os.getuid()}/{hashlib.sha256(self._job.key.encode()).hexdigest()[:32]}"

    def _listen_unix(self) -> socket.socket:
        name = self._unix_name()
        return socket.create_server(name, family=socket.AF_UNIX, backlog=LISTEN_BACKLOG)

    def _listen_tcp(self) -> socket.socket:
        host = "" if self._job.other_hosts else listening_address(self._host)
        if self._port:
            return sockets.listen(host, self._port)
        server = sockets.listen_within(host, self._ports)
        self._port = server.getsockname()[1]
        self._call_store("set", _PORT_KEY, str(self._port))
        return server

    def _tcp_port(self) -> int | None:
        if self._store is not None:
            # The port is read at every attempt, because a rank 0 that crashed leaves a stale one.
            present = self._call_store("check", [_PORT_KEY])
            if not (announced := present and int(self._call_store("get", _PORT_KEY))):
                raise ConnectionError("it is not listening")
            self._port = announced
        return self._port

    def _dial(self, family: int, address: Any, own_port: int) -> socket.socket:
        connection = socket.socket(family)
        try:
            # With nobody listening, a local socket can be given the very port that it dials, and
            # connect to itself. That must neither pass for rank 0 nor keep rank 0 from binding.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
            if own_port:
                connection.bind(("", own_port))
            connection.settimeout(self._seconds_left(_CONNECT_SECONDS_MIN, _CONNECT_SECONDS_MAX))
            connection.connect(address)
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nobody listens there")
        except BaseException as error:
            connection.close()
            if own_port and isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL:
                # Another rank of this host has a connection between these very ports.
                error.errno = errno.EADDRINUSE
            raise
        return connection

    def _seconds_left(self, least: float, most: float) -> float:
        return min(max(self._deadline.left(), least), most)

    def _find_store(self) -> Any:
        """The torch store that holds the job's port, or None if the port is free for rank 0."""
        if self._job.port_has_store:
            return self._connect_to_store()
        # Without torchrun, init_process_group() has put a store of its own on MASTER_PORT.
        torch = sys.modules.get("torch.distributed")
        if torch is None or not torch.is_available() or not torch.is_initialized():
            return None
        store = unwrap_store(torch.distributed_c10d._get_default_store())
        return store if getattr(store, "port", None) == self._job.port else None

    def _connect_to_store(self) -> Any:
        try:
            from torch.distributed import TCPStore

            timeout = timedelta(seconds=self._seconds_left(_STORE_SECONDS_MIN, _STORE_SECONDS_MAX))
            return TCPStore(self._host, self._job.port, is_master=False, timeout=timeout)
        except (ImportError, RuntimeError) as error:
            raise RendezvousError(
                f"cannot join torchrun's store at {self._host} port {self._job.port}: {error}"
            ) from error

    def _call_store(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise RendezvousError(f"lost {self}: {error}") from error
