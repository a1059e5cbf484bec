"""The messages by which ranks meet: JSON objects, one to a line, over a stream socket."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

VERSION = 2
_MARK = "uccl-py"
_OPENING = b'{"uccl-py":'
# Bounds each blocking call, so that a signal taken by another thread is still noticed.
SLICE = 0.2

Message = dict[str, Any]


class Deadline:
    """A time limit that several waits share. None is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._end = float("inf") if seconds is None else time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def slice(self) -> float:
        """How long the next blocking call may take."""
        return min(SLICE, max(self.left(), 0.001))

    def polls(self) -> Iterator[None]:
        """Yields at once, and then after ever longer pauses until the time is up."""
        pause = 0.001
        yield
        while left := self.left():
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, SLICE)
            yield

    def shorten(self, seconds: float) -> None:
        self._end = min(self._end, time.monotonic() + seconds)


class Channel:
    """One connection. Whatever is wrong with it, foreign bytes included, is an OSError."""

    def __init__(self, connection: socket.socket, limit: int) -> None:
        self.socket = connection
        self.limit = limit
        self._pending = bytearray()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, **fields: Any) -> None:
        self.send_line(encode(**fields))

    def send_line(self, line: bytes) -> None:
        """Gives up quietly on a lost connection, which the next read reports."""
        with suppress(OSError):
            self.socket.settimeout(30)
            self.socket.sendall(line, socket.MSG_NOSIGNAL)

    def read(self, timeout: float) -> Message | None:
        """Reads at most once, and returns the next message if it is complete."""
        if b"\n" not in self._pending:
            self.socket.settimeout(timeout)
            try:
                data = self.socket.recv(1 << 16)
            except (TimeoutError, BlockingIOError) as error:
                if timeout and error.errno is not None:  # The kernel gave up on the connection.
                    raise
                return None
            if not data:
                raise ConnectionError("the connection was closed")
            self._pending += data
        if not _OPENING.startswith(self._pending[: len(_OPENING)]):
            raise ConnectionError("the program there is not uccl-py")
        line, complete, rest = self._pending.partition(b"\n")
        if len(line) > self.limit:
            raise ConnectionError("its message is too long")
        if not complete:
            return None
        self._pending = rest
        try:
            message: Message = json.loads(line)
        except (ValueError, RecursionError):
            raise ConnectionError("its message is damaged") from None
        message["version"] = message.pop(_MARK)
        return message

    def close(self) -> None:
        self.socket.close()


def encode(**fields: Any) -> bytes:
    return json.dumps({_MARK: VERSION, **fields}).encode() + b"\n"
