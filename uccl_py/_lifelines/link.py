"""One lifeline: a TCP connection, and the bytes on it.

The dialler sends a greeting, and the other end answers with one word. Every later word is either a
goodbye or the `death_notice` of an engine.

An engine's id admits packets to it, so none travels in the clear. The greeting and the answer each
prove knowledge of the id of the engine that was dialled, which comes from its handle.
"""

import errno
import hashlib
import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

WORD_BYTES = 8
GOODBYE = b"goodbye\n"
# A random word, the proof, the dialler's masked id, and whether it wants news.
_GREETING = struct.Struct("<8s8sQ?")
GREETING_BYTES = _GREETING.size
# The kernel probes an idle connection this often. That keeps it in the tables of
# firewalls, and frees it if the other host has vanished.
_KEEPALIVE_SECONDS = 60
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Contact(NamedTuple):
    """An engine, and where its endpoint accepts lifelines. The port is 0 if it accepts none."""

    engine: int
    address: str
    port: int


class Greeting(NamedTuple):
    engine: int  # the dialler's
    wants_news: bool
    answer: bytes


def _digest(engine: int, purpose: bytes, nonce: bytes = b"") -> bytes:
    key = engine.to_bytes(WORD_BYTES, "little")
    return hashlib.blake2b(purpose + nonce, key=key, digest_size=WORD_BYTES).digest()


def _mask(engine: int, nonce: bytes) -> int:
    return int.from_bytes(_digest(engine, b"mask", nonce), "little")


def death_notice(engine: int) -> bytes:
    return _digest(engine, b"died")


def write_greeting(own: int, dialled: int, wants_news: bool) -> tuple[bytes, bytes]:
    """Returns the greeting, and the answer to expect."""
    nonce = os.urandom(WORD_BYTES)
    proof, masked = _digest(dialled, b"greeting", nonce), own ^ _mask(dialled, nonce)
    return _GREETING.pack(nonce, proof, masked, wants_news), _digest(dialled, b"answer", nonce)


def read_greeting(own: int, greeting: bytes) -> Greeting | None:
    """Returns None if the sender does not know this engine."""
    nonce, proof, masked, wants_news = _GREETING.unpack(greeting)
    if proof != _digest(own, b"greeting", nonce):
        return None
    return Greeting(masked ^ _mask(own, nonce), wants_news, _digest(own, b"answer", nonce))


def start_dialling(contact: Contact, own_port: int) -> socket.socket:
    stream = socket.socket(socket.AF_INET6 if ":" in contact.address else socket.AF_INET)
    try:
        stream.setblocking(False)
        if own_port:  # Connections share it, and leave it free for a listener.
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            stream.bind(("", own_port))
        with suppress(BlockingIOError):
            stream.connect((contact.address, contact.port))
    except OSError as error:
        stream.close()
        if own_port and error.errno == errno.EADDRNOTAVAIL:
            error.errno = errno.EADDRINUSE  # There is a connection between these very ports.
        raise
    return stream


class Link:
    """A connection. After any `OSError` it must be closed, because a read would then see its end.

    Attributes:
        engine: the id of the engine at the other end, once the greeting has proved it.
        greeted: whether the other end may take the end of the connection for a death.
    """

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        self.engine: int | None = None
        self.greeted = False
        self._pending = b""
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            stream.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)

    def read(self, size: int) -> bytes | None:
        """The next `size` bytes, once all have come. Raises `EOFError` at an orderly end."""
        try:
            data = self.socket.recv(size - len(self._pending))
        except BlockingIOError:
            return None
        if not data:
            raise EOFError
        self._pending += data
        if len(self._pending) < size:
            return None
        whole, self._pending = self._pending, b""
        return whole

    def send(self, data: bytes) -> None:
        if self.socket.send(data, socket.MSG_NOSIGNAL) < len(data):
            raise ConnectionError("the other end has stopped reading")

    def prepare_to_close(self, goodbye: bool) -> None:
        """Keeps the close from looking like a death, by a goodbye or else by making it a reset."""
        if goodbye and self.greeted:
            with suppress(OSError):
                self.send(GOODBYE)
                return
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
