"""A conversation over a pair of flows: notes, which are JSON, and pieces."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from uccl_py._closing import Closing
from uccl_py._endpoint import Endpoint, Flow, Request
from uccl_py._errors import Error, TruncationError

_NOTE_TAG = 0  # The tag of piece n is n + 1.
_FIRST_BYTES = 512  # A message of up to this size goes at once, without waiting for its buffer.
_LENGTH_BYTES = 4
_NOTE_MAX_BYTES = 1 << 28
# A long wait for a note is normal, but the engine would log it as a stall. So the end that dialled
# sends an empty message this often, or one byte if it is waiting too and wants an empty one back.
_RENEW_SECONDS = 2.0

Note = dict[str, Any]
# What reading a note can raise if its sender does not keep to the protocol.
MALFORMED = (ValueError, TypeError, LookupError, RecursionError, TruncationError)


class Channel(Closing):
    """One task at a time may read notes, and one may write them."""

    def __init__(self, outgoing: Flow, incoming: Flow) -> None:
        self._outgoing, self._incoming = outgoing, incoming
        self.peer = outgoing.peer
        self._hearing = False
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    async def dial(cls, endpoint: Endpoint, handle: bytes) -> Channel:
        with endpoint.listen() as listener:
            outgoing = await endpoint.connect_async(handle)
            try:
                # The second message is taken only once the peer has connected back. Waiting for
                # that fails if the peer dies, as waiting to accept would not.
                await outgoing.isend(listener.handle)
                await outgoing.isend(b"")
                channel = cls(outgoing, await listener.accept_async())
                channel._renew_later()
                return channel
            except BaseException:
                outgoing.close()
                raise

    @classmethod
    async def answer(cls, endpoint: Endpoint, incoming: Flow) -> Channel:
        handle = bytearray(_FIRST_BYTES)
        size = await incoming.irecv(handle)
        channel = cls(await endpoint.connect_async(bytes(handle[:size])), incoming)
        try:
            await incoming.irecv(bytearray())
            return channel
        except BaseException:
            channel.close()
            raise

    def _renew_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_RENEW_SECONDS, self._renew)

    def _renew(self) -> None:
        with suppress(Error):  # Whoever next uses the channel is told.
            self._outgoing.isend(bytes(self._hearing), _NOTE_TAG)
            self._renew_later()

    def tell(self, note: Note, attachment: bytes = b"") -> Request[int]:
        """Starts sending a note. Waiting for the request is optional."""
        data = json.dumps(note, separators=(",", ":")).encode() + b"\n" + attachment
        data = len(data).to_bytes(_LENGTH_BYTES, "little") + data
        request = self._outgoing.isend(data[:_FIRST_BYTES], _NOTE_TAG)
        if len(data) > _FIRST_BYTES:
            request = self._outgoing.isend(memoryview(data)[_FIRST_BYTES:], _NOTE_TAG)
        return request

    async def hear(self) -> tuple[Note, bytes]:
        """The next note, and its attachment."""
        data = bytearray(_FIRST_BYTES)
        self._hearing = True
        try:
            while (size := await self._incoming.irecv(data, _NOTE_TAG)) <= 1:
                if size:
                    self._outgoing.isend(b"", _NOTE_TAG)
        finally:
            self._hearing = False
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if end > _NOTE_MAX_BYTES:
            raise ValueError(f"a note of {end} bytes is too long")
        if end > _FIRST_BYTES:
            rest = bytearray(end - _FIRST_BYTES)
            size += await self._incoming.irecv(rest, _NOTE_TAG)
            data += rest
        if size != end:
            raise ValueError(f"a note of {end} bytes came with {size}")
        note, _, attachment = bytes(data[_LENGTH_BYTES:end]).partition(b"\n")
        return dict(json.loads(note)), attachment

    def receive_piece(self, number: int, buffer: object) -> Request[int]:
        return self._incoming.irecv(buffer, number + 1)

    async def send_pieces(
        self, numbers: range, depth: int, buffer_of: Callable[[int], Awaitable[object]]
    ) -> None:
        """Keeps `depth` pieces in flight. However it ends, their buffers are then free."""
        sending: deque[Request[int]] = deque()
        try:
            for number in numbers:
                sending.append(self._outgoing.isend(await buffer_of(number), number + 1))
                if len(sending) >= depth:
                    await sending[0]
                    sending.popleft()
            while sending:
                await sending[0]
                sending.popleft()
        finally:
            for request in sending:
                request.cancel()

    def close(self) -> None:
        """Every buffer that was posted is free once this returns."""
        if self._timer is not None:
            self._timer.cancel()
        self._incoming.close()
        self._outgoing.close()
