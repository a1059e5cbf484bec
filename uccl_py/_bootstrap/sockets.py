"""What the rendezvous needs from sockets: deadlines, allowed ports, and framed messages."""

import errno
import json
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

# No single call blocks for longer, so that a signal that another thread received is still noticed.
POLL_SECONDS_MAX = 0.2
_POLL_SECONDS_MIN = 0.001
_POLL_BACKOFF = 1.5
_SEND_TIMEOUT_SECONDS = 30
_RECV_BYTES = 1 << 16
# Every rank of a large job may connect at once.
LISTEN_BACKLOG = 4096
# The range that holds only port 0, with which the kernel chooses.
ANY_PORT = range(1)

# Every message starts with this key, whose value is the version of the messages' format.
_VERSION_KEY, _VERSION = "uccl-py", 2
_MESSAGE_START = f'{{"{_VERSION_KEY}":'.encode()

Message = dict[str, Any]


class Deadline:
    """A time limit that several waits share. With None, there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._end = float("inf") if seconds is None else time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def poll_timeout(self) -> float:
        """How long the next blocking call may take."""
        return min(POLL_SECONDS_MAX, max(self.left(), _POLL_SECONDS_MIN))

    def attempts(self) -> Iterator[None]:
        """Yields at once, and then with exponential backoff until the time is up."""
        pause = _POLL_SECONDS_MIN
        yield
        while left := self.left():
            time.sleep(min(pause, left))
            pause = min(_POLL_BACKOFF * pause, POLL_SECONDS_MAX)
            yield

    def shorten(self, seconds: float) -> None:
        """Makes the limit end within `seconds` from now."""
        self._end = min(self._end, time.monotonic() + seconds)


def port_range(settings: Mapping[str, Any]) -> range:
    """The ports that UCCL_PY_PORT_RANGE allows, given the values from `_native.settings`."""
    if not settings["port_range"]:
        return ANY_PORT
    first, last = map(int, settings["port_range"].split("-"))
    return range(first, last + 1)


def port_within(port: int, ports: range) -> int:
    """The allowed port that stands in for a default one."""
    return port if ports == ANY_PORT or port in ports else ports[port % len(ports)]


def on_free_port(ports: range, attempt: Callable[[int], socket.socket]) -> socket.socket:
    """Calls `attempt` with one port after another until one is free, and returns its socket."""
    # The start is random, or the ranks of a host would all work through the same ports.
    start = secrets.randbelow(len(ports))
    for step in range(len(ports)):
        try:
            return attempt(ports[start - step])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    widen = "net.ipv4.ip_local_port_range"
    if ports != ANY_PORT:
        widen = f"UCCL_PY_PORT_RANGE, which is {ports[0]}-{ports[-1]}"
    raise OSError(errno.EADDRINUSE, f"there is no free TCP port; widen {widen}")


def listen(host: str, port: int) -> socket.socket:
    """Listens on TCP. The host "" means every interface, in both address families."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=dual
    )


def listen_within(host: str, ports: range) -> socket.socket:
    return on_free_port(ports, lambda port: listen(host, port))


class Connection:
    """A stream socket that carries JSON objects, one to a line.

    Every failure is an OSError, including bytes from a program that is not uccl-py.
    """

    def __init__(self, stream: socket.socket, message_bytes_max: int) -> None:
        self.socket = stream
        self.message_bytes_max = message_bytes_max
        self._pending = bytearray()
        if stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, **fields: Any) -> None:
        self.send_line(encode(**fields))

    def send_line(self, line: bytes) -> None:
        """Sends an encoded message. A lost connection is left for the next `read` to report."""
        with suppress(OSError):
            self.socket.settimeout(_SEND_TIMEOUT_SECONDS)
            self.socket.sendall(line, socket.MSG_NOSIGNAL)

    def read(self, timeout: float) -> Message | None:
        """Reads at most once, and returns the next message if it is complete."""
        if b"\n" not in self._pending:
            self.socket.settimeout(timeout)
            try:
                data = self.socket.recv(_RECV_BYTES)
            except (TimeoutError, BlockingIOError) as error:
                if timeout and error.errno is not None:  # The kernel gave up on the connection.
                    raise
                return None
            if not data:
                raise ConnectionError("the connection was closed")
            self._pending += data
        if not _MESSAGE_START.startswith(self._pending[: len(_MESSAGE_START)]):
            raise ConnectionError("the program there is not uccl-py")
        line, complete, rest = self._pending.partition(b"\n")
        if len(line) > self.message_bytes_max:
            raise ConnectionError("its message is too long")
        if not complete:
            return None
        self._pending = rest
        try:
            message: Message = json.loads(line)
        except (ValueError, RecursionError):
            raise ConnectionError("its message is damaged") from None
        message["version"] = message.pop(_VERSION_KEY)
        return message

    def close(self) -> None:
        self.socket.close()


def encode(**fields: Any) -> bytes:
    return json.dumps({_VERSION_KEY: _VERSION, **fields}).encode() + b"\n"
