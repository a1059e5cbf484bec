"""Fetches one stripe, from a relay or its publisher, and relays it to the next worker."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from uccl_py._endpoint import Request
from uccl_py._errors import PeerError, VersionError
from uccl_py._weights.channel import MALFORMED, Channel, Note
from uccl_py._weights.landing import Landing
from uccl_py._weights.node import Node, run_together
from uccl_py._weights.plan import StripePlan

# A relay that is itself waiting says so at every beat. One that is silent for this many has
# stopped. Beats are counted, so that a pause of this process is not blamed on the relay.
_BEAT_SECONDS = 0.25
_SILENT_BEATS_MAX = 6


class Stripe:
    """`is_advancing` tells whether the pull is waiting for the network, and not for its caller."""

    def __init__(
        self,
        node: Node,
        publisher: Channel,
        plan: StripePlan,
        landing: Landing,
        is_advancing: Callable[[], bool],
    ) -> None:
        self._node, self._publisher, self._plan = node, publisher, plan
        self.landing, self._is_advancing = landing, is_advancing
        self.ticket = secrets.token_hex(12)  # by which other workers ask for it
        self.relays: dict[Channel, asyncio.Task[None]] = {}
        self._silent_beats = 0
        self._needs_source = True

    async def fetch(self) -> None:
        plan, publisher = self._plan, self._publisher
        note: Note = {"key": plan.key, "width": plan.width, "ticket": self.ticket}
        note["handle"] = self._node.handle.hex()
        while self.landing.arrived < len(plan.pieces):
            publisher.tell({"do": "route", **note})
            route, _ = await publisher.hear()
            if route["source"] is None:
                publisher.tell({"do": "send", "first": self.landing.arrived}, plan.order)
                await self._take(publisher)
                return
            note = {"failed": route["source"]}
            self._silent_beats, self._needs_source = 0, True
            with suppress(PeerError, *MALFORMED):
                await run_together(
                    self._follow(route), self._until_silent(), until=asyncio.FIRST_COMPLETED
                )

    async def _follow(self, route: Note) -> None:
        with await Channel.dial(self._node.endpoint, bytes.fromhex(route["handle"])) as relay:
            relay.tell({"ticket": route["ticket"], "first": self.landing.arrived})
            await self._take(relay)

    async def _until_silent(self) -> None:
        while self._silent_beats < _SILENT_BEATS_MAX:
            await asyncio.sleep(_BEAT_SECONDS)
            self._silent_beats += self._needs_source

    async def _take(self, source: Channel) -> None:
        try:
            await run_together(
                self._listen(source), self._receive(source), until=asyncio.FIRST_COMPLETED
            )
        except PeerError:
            # A source that leaves just after its last piece has failed nobody.
            if self.landing.arrived < len(self._plan.pieces):
                raise
        finally:
            if self.landing.arrived < len(self._plan.pieces):
                source.close()  # Nothing may land in the buffers later.

    async def _listen(self, source: Channel) -> None:
        while source is not self._publisher:
            await source.hear()
            self._silent_beats = 0
        note, _ = await source.hear()
        raise VersionError(f"{source.peer} no longer has it, because {note['ended']}")

    async def _receive(self, source: Channel) -> None:
        landing, pieces = self.landing, self._plan.pieces
        posted: deque[tuple[Request[int], Any]] = deque()

        def post() -> None:
            number = landing.arrived + len(posted)
            buffer = landing.buffer_for(number)
            posted.append((source.receive_piece(number, buffer), buffer))

        while landing.arrived < len(pieces):
            if not posted:
                self._needs_source = False
                await landing.make_room(landing.arrived)
                self._needs_source = True
                post()
            end = min(landing.arrived + self._plan.depth, len(pieces))
            while (number := landing.arrived + len(posted)) < end and landing.has_room(number):
                post()
            if await posted[0][0] != pieces[landing.arrived].size:
                raise ValueError("a piece is too short")
            landing.keep(landing.arrived, posted.popleft()[1])
            landing.arrived += 1
            landing.changed.notify()
            self._silent_beats = 0

    async def relay(self, follower: Channel, first: int) -> None:
        landing = self.landing
        numbers = range(len(landing.pieces))[first:]

        async def buffer_of(number: int) -> object:
            await landing.changed.until(lambda: landing.arrived > number)
            buffer = landing.relayed(number)
            landing.followers[follower] = number + 1
            landing.changed.notify()
            return buffer

        async def beat() -> None:
            while True:
                await asyncio.sleep(_BEAT_SECONDS)
                if self._is_advancing() or landing.followers[follower] < landing.arrived:
                    await follower.tell({})

        self.relays[follower] = cast("asyncio.Task[None]", asyncio.current_task())
        landing.followers[follower] = numbers.start
        try:
            sending = follower.send_pieces(numbers, self._plan.depth, buffer_of)
            await run_together(sending, beat(), follower.hear(), until=asyncio.FIRST_COMPLETED)
        finally:
            follower.close()
            del self.relays[follower], landing.followers[follower]
            landing.changed.notify()
