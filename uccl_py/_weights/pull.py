"""One pull, on the subscriber's thread: agreeing on a version, fetching it, and leaving."""

import asyncio
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from uccl_py._errors import Error, PeerError, VersionError, WaitTimeoutError
from uccl_py._weights import layout, plan
from uccl_py._weights.arrays import Part
from uccl_py._weights.channel import MALFORMED, Channel
from uccl_py._weights.landing import InPlace, Landing, Window
from uccl_py._weights.layout import Layout
from uccl_py._weights.node import Node, outwait, run_together, stop
from uccl_py._weights.plan import StripePlan
from uccl_py._weights.stripe import Stripe
from uccl_py._weights.wish import Wish

# A worker that has all its tensors lets its followers finish for at most this long, and this share
# of the time that it took. Any that are further behind then take its place in their chains.
_GRACE_SECONDS, _GRACE_SHARE = 0.05, 0.05
_GOODBYE_SECONDS = 0.25  # how long it waits for a publisher to hear that it has succeeded

_Known = tuple[str, Layout]  # a publisher's layout, after its digest


class Shared:
    """What a subscriber's pulls have in common."""

    def __init__(self, handles: Sequence[bytes]) -> None:
        self.handles = handles
        self.offers: dict[str, Stripe] = {}  # by ticket
        # Two pulls into the same tensors at once would relay each other's bytes.
        self.writing = asyncio.Lock()
        # Layouts seldom change, so the last of each publisher is kept, and the last plan.
        self.layouts: list[_Known] = [("", {}) for _ in handles]
        self._catalogue: tuple[Sequence[str], Layout] = (), {}
        self._plan: tuple[object, dict[int, StripePlan]] = None, {}

    def plan(self, known: list[_Known], wish: Wish) -> dict[int, StripePlan]:
        # Digests tell layouts apart, because mappings are equal even if their order differs.
        digests, layouts = zip(*known, strict=True)
        if self._catalogue[0] != digests:
            self._catalogue = digests, plan.catalogue(layouts)
        wish.match(self._catalogue[1])
        question = (digests, wish.wanted, wish.in_order, ties := wish.ties())
        if self._plan[0] != question:
            self._plan = question, plan.plan(layouts, wish.wanted, ties, wish.in_order)
        return self._plan[1]

    async def serve(self, follower: Channel) -> None:
        note, _ = await follower.hear()
        await self.offers[note["ticket"]].relay(follower, note["first"])


class Pull:
    """Call `open`, and then `fetch`, or `start_stream` and any `fill` and `finish`. Then `close`.

    Each of those gets what is left of `timeout`. A stream's time starts again at each `fill`.
    """

    def __init__(
        self, node: Node, shared: Shared, wish: Wish, version: int | None, timeout: float | None
    ) -> None:
        self._node, self._shared, self.wish = node, shared, wish
        self._exact, self.version = version is not None, version or 0
        self._timeout, self._since = timeout, time.monotonic()
        self._channels: dict[int, Channel] = {}
        self._layouts: dict[int, _Known] = {}
        self._versions: dict[int, int] = {}  # what each publisher has answered with
        self._plans: dict[int, StripePlan] = {}
        self._stripes: list[Stripe] = []
        self._windows: list[Window] = []
        self._fetching: asyncio.Task[None] | None = None  # a stream's
        self._advancing = False
        self._started = 0.0
        self.has_begun = False

    async def _in_time(self, *jobs: Coroutine[Any, Any, None]) -> bool:
        if self._timeout is None:
            return await run_together(*jobs)
        return await run_together(*jobs, timeout=self._since + self._timeout - time.monotonic())

    @contextmanager
    def _blaming(self, publisher: int) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            raise PeerError(f"publisher {publisher} has gone: {error}") from None
        except MALFORMED as error:
            if isinstance(error, Error):
                raise
            raise PeerError(f"publisher {publisher} sent a malformed message: {error!r}") from None

    async def open(self) -> None:
        """Waits until every publisher has the version, and checks the wish against them."""
        everybody = range(len(self._shared.handles))
        while behind := [n for n in everybody if self._versions.get(n, -1) < self.version]:
            if not await self._in_time(*map(self._ask, behind)):
                late = [n for n in behind if self._versions.get(n, -1) < self.version]
                what = f"version {self.version}" if self._exact else "a version in common"
                raise WaitTimeoutError(
                    f"publishers {late} did not offer {what} within {self._timeout} s"
                )
            self.version = max(self._versions.values())
        self._plans = self._shared.plan([self._layouts[n] for n in everybody], self.wish)

    async def _ask(self, publisher: int) -> None:
        shared, version = self._shared, self.version
        digest, known = shared.layouts[publisher]
        with self._blaming(publisher):
            if publisher not in self._channels:
                handle = shared.handles[publisher]
                self._channels[publisher] = await Channel.dial(self._node.endpoint, handle)
            channel = self._channels[publisher]
            while True:
                channel.tell({"do": "open", "version": version, "known": digest})
                note, attachment = await channel.hear()
                if self._exact and (note["version"] != version or "ended" in note):
                    later = f"it has published version {note['version']}"
                    raise VersionError(
                        f"publisher {publisher} ({channel.peer}) no longer has version {version}, "
                        f"because {note['ended'] if note['version'] == version else later}"
                    )
                if "ended" not in note:
                    break
                version = note["version"] + 1
            if note["digest"] != digest:
                known = layout.decode(attachment)
                shared.layouts[publisher] = note["digest"], known
            self._versions[publisher] = int(note["version"])
            self._layouts[publisher] = note["digest"], known

    async def fetch(self, parts: Mapping[int, Part]) -> None:
        """Fills all the parts. However it ends, nothing reads or writes them afterwards."""

        async def job() -> None:
            async with self._shared.writing if self.wish.has_tensors else nullcontext():
                self._advancing = self.has_begun = True
                try:
                    await self._fetch({n: InPlace(p.pieces, parts) for n, p in self._plans.items()})
                    succeeded.set_result(None)
                    await self._leave()
                finally:
                    await self._stop_relaying()

        succeeded: asyncio.Future[None] = asyncio.Future()
        if not await self._in_time(job()) and not succeeded.done():
            raise self._late()

    def _late(self) -> WaitTimeoutError:
        return WaitTimeoutError(f"version {self.version} did not arrive within {self._timeout} s")

    async def _fetch(self, landings: Mapping[int, Landing]) -> None:
        async def fetch_stripe(publisher: int, landing: Landing) -> None:
            channel, own = self._channels[publisher], self._plans[publisher]
            stripe = Stripe(self._node, channel, own, landing, lambda: self._advancing)
            self._stripes.append(stripe)
            self._shared.offers[stripe.ticket] = stripe
            with self._blaming(publisher):
                await stripe.fetch()

        self._started = time.monotonic()
        await run_together(*map(fetch_stripe, landings, landings.values()))

    async def start_stream(self, buffer_bytes: int) -> None:
        windows = {}
        for publisher, own in self._plans.items():
            largest = max(piece.size for piece in own.pieces)
            reach = max(buffer_bytes // len(self._plans) // largest // 2, 2)
            windows[publisher] = Window(own.pieces, reach)
        self._windows, self.has_begun = list(windows.values()), True
        self._fetching = self._node.spawn(self._fetch(windows))

    async def fill(self, parts: Mapping[int, Part]) -> None:
        """Fills a stream's next parts."""
        if not parts:
            return
        end, fetching = max(parts) + 1, self._fetching
        assert fetching is not None

        async def until_failure() -> None:
            await asyncio.shield(fetching)
            await asyncio.Future()

        async def read() -> None:
            if not await self._in_time(*(each.read_into(parts, end) for each in self._windows)):
                raise self._late()

        self._advancing, self._since = True, time.monotonic()
        try:
            await run_together(read(), until_failure(), until=asyncio.FIRST_COMPLETED)
        finally:
            self._advancing = False

    async def finish(self) -> None:
        """Ends a stream that has been read to its end."""
        assert self._fetching is not None
        await outwait([self._fetching])
        await self._leave()

    async def _leave(self) -> None:
        async def say_done(channel: Channel) -> None:
            with suppress(PeerError):
                await channel.tell({"do": "done"})

        async def until_relayed() -> None:
            while relays := [task for stripe in self._stripes for task in stripe.relays.values()]:
                await asyncio.wait(relays)

        grace = _GRACE_SECONDS + _GRACE_SHARE * (time.monotonic() - self._started)
        await run_together(*map(say_done, self._channels.values()), timeout=_GOODBYE_SECONDS)
        await run_together(until_relayed(), timeout=grace)

    async def _stop_relaying(self) -> None:
        stripes, self._stripes = self._stripes, []
        for stripe in stripes:
            del self._shared.offers[stripe.ticket]
        await stop([task for stripe in stripes for task in stripe.relays.values()])

    async def close(self) -> None:
        try:
            await stop([self._fetching] if self._fetching else [])
            await self._stop_relaying()
        finally:
            for channel in self._channels.values():
                channel.close()
            self._windows = []
