"""The trainer's half: the calls, and the server behind them."""

import asyncio
import itertools
import operator
import weakref
from functools import partial

from uccl_py._closing import Closing
from uccl_py._endpoint import Endpoint
from uccl_py._errors import UsageError, VersionError, WaitTimeoutError
from uccl_py._settings import DeviceChoice, Setting, check_timeout
from uccl_py._weights.channel import Channel, Note
from uccl_py._weights.node import Node, Signal, run_together, stop
from uccl_py._weights.publication import Publication, Tensors, collect

HANDLE_PREFIX = b"UCPW\x01"  # The last byte is the version of the notes.


def check_version(version: int) -> int:
    if (version := operator.index(version)) < 0:
        raise UsageError(f"a version is a whole number from 0 up, not {version}")
    return version


class _Server:
    """Answers workers, on the node's thread. A channel serves one pull, with these notes.

    - `open` a version or any later one. It waits for that, and is answered with the layout.
    - `route` asks whom to take the stripe from.
    - `send` asks for the stripe, from some piece on. A note comes back only if that fails.
    - `done` says that the whole pull has succeeded.
    """

    def __init__(self) -> None:
        self.latest: Publication | None = None
        self._previous: Publication | None = None  # kept for the pulls that had begun
        self._changed = Signal()
        self._workers = itertools.count()

    def require_newer(self, version: int) -> None:
        if self.latest is not None and version <= self.latest.version:
            raise UsageError(
                f"version {version} is not later than {self.latest.version}, which was published "
                "already; workers tell weights apart by their version, so use a higher one"
            )

    def forget(self) -> None:
        """Lets go of the tensors, once the node has closed."""
        self.latest = self._previous = None

    async def install(self, publication: Publication) -> None:
        self.require_newer(publication.version)
        oldest, old, self.latest = self._previous, self.latest, publication
        if old is not None:
            publication.follow(old)
        self._previous = old if old is not None and old.guarded and old.pulling else None
        self._changed.notify()
        reason = f"version {publication.version} has replaced it"
        ending = [each for each in (oldest, old) if each not in (None, self._previous)]
        await run_together(*(each.end(reason) for each in ending if each))

    async def withdraw(self, timeout: float | None) -> int:
        live = [each for each in (self._previous, self.latest) if each is not None]
        try:
            idle = self._changed.until(lambda: not any(each.pulling for each in live))
            await run_together(idle, timeout=timeout)
            return sum(each.pulling for each in live)
        finally:
            await run_together(*(each.end("its trainer has withdrawn it") for each in live))
            self._changed.notify()

    async def wait(self, pulls: int, timeout: float | None) -> None:
        if (latest := self.latest) is None:
            raise UsageError("nothing has been published, so there is no pull to wait for")

        def settled() -> bool:
            return latest.pulled >= pulls or (latest.ended is not None and not latest.pulling)

        await run_together(self._changed.until(settled), timeout=timeout)
        if latest.pulled < pulls:
            count = f"{latest.pulled} of {pulls} pulls of version {latest.version} have finished"
            if latest.ended is not None:
                raise VersionError(f"{count}, and {latest.ended}")
            raise WaitTimeoutError(f"{count} within {timeout} s")

    async def serve(self, channel: Channel) -> None:
        note, _ = await channel.hear()
        while note["do"] == "open":
            wanted = operator.index(note["version"])
            heard = asyncio.create_task(channel.hear())  # This ends if the worker goes.
            heard.add_done_callback(lambda _: self._changed.notify())
            try:
                await self._changed.until(partial(self._can_answer, wanted, heard))
                if heard.done() or (publication := self.latest) is None:
                    return
                note = await self._serve_version(channel, publication, note, heard)
            finally:
                await stop([heard])

    def _can_answer(self, version: int, heard: "asyncio.Task[tuple[Note, bytes]]") -> bool:
        return heard.done() or (self.latest is not None and self.latest.version >= version)

    async def _serve_version(
        self,
        channel: Channel,
        publication: Publication,
        opening: Note,
        heard: "asyncio.Task[tuple[Note, bytes]]",
    ) -> Note:
        """Returns the first note that is not about this version's stripe."""
        answer = {"version": publication.version, "digest": publication.digest}
        if publication.ended is not None:
            channel.tell({**answer, "ended": publication.ended})
            return (await heard)[0]
        channel.tell(answer, b"" if opening["known"] == publication.digest else publication.layout)
        worker = next(self._workers)
        senders: list[asyncio.Task[None]] = []
        publication.pulling += 1
        try:
            note, order = await heard
            while note["do"] in ("route", "send") and not senders:
                if note["do"] == "route":
                    channel.tell(publication.route(worker, note))
                else:
                    senders.append(publication.start_sending(channel, order, note["first"]))
                note, order = await channel.hear()
            publication.pulled += note["do"] == "done"
            return note
        finally:
            publication.pulling -= 1
            publication.unseat(worker)
            self._changed.notify()
            await stop(senders)
            if publication is self._previous and not publication.pulling:
                self._previous = None


class Publisher(Closing):
    """Offers a trainer's tensors to any number of workers, which pull them with a `Subscriber`.

    Args:
        wire, device, **settings: those of `Endpoint`.
        endpoint: an endpoint to use instead, which closing the publisher leaves open.
        beside: a publisher whose endpoint and thread to share, for when a process needs many.
            Closing that one closes this one.
        check: whether to keep checksums of the tensors, so that a change to one fails the
            pulls that would have read it. Without that, only `withdraw` makes a change safe.
    """

    def __init__(
        self,
        wire: str | None = None,
        device: DeviceChoice = None,
        *,
        endpoint: Endpoint | None = None,
        beside: "Publisher | None" = None,
        check: bool = True,
        **settings: Setting,
    ) -> None:
        self._check, self._server, self._beside = check, _Server(), beside
        host = None
        if beside is not None:
            if (wire, device, endpoint) != (None, None, None) or settings:
                raise UsageError("`beside` brings its own endpoint; pass no other, and no settings")
            host, endpoint = beside._node, beside.endpoint
        self._node: Node = Node(
            "publisher", self._server.serve, endpoint, wire, device, settings, host
        )
        weakref.finalize(self, self._node.close)

    @property
    def handle(self) -> bytes:
        """What workers pass to `Subscriber`. It serves for every version."""
        return HANDLE_PREFIX + self._node.handle

    @property
    def endpoint(self) -> Endpoint:
        return self._node.endpoint

    @property
    def version(self) -> int | None:
        """The last version that was published."""
        return None if self._server.latest is None else self._server.latest.version

    def publish(
        self, tensors: Tensors, version: int, *, share: tuple[int, int] | None = None
    ) -> None:
        """Lends tensors to workers until `withdraw`, without copying them or waiting for anybody.

        Args:
            tensors: a mapping of names, or (name, tensor) pairs. Each is a whole NumPy, PyTorch or
                CuPy array, a DTensor or a `Shard`. What several trainers publish must be equal.
            version: the same on every trainer, and higher than the last.
            share: (rank, number of trainers), for when each trainer is handed every tensor, one
                after another. It then keeps a copy of its own share, and borrows nothing.
        """
        version = self._check_next(version)
        publication = Publication(version, collect(tensors, share), bool(share), self._check)
        self._node.call(partial(self._server.install, publication))

    async def publish_async(
        self, tensors: Tensors, version: int, *, share: tuple[int, int] | None = None
    ) -> None:
        """`publish` for asyncio. It goes through `tensors` on the caller's thread."""
        version = self._check_next(version)
        held = collect(tensors, share)
        publication = await asyncio.to_thread(Publication, version, held, bool(share), self._check)
        await self._node.call_async(partial(self._server.install, publication))

    def _check_next(self, version: int) -> int:
        self._node.require_open()
        self._server.require_newer(version := check_version(version))
        return version

    def withdraw(self, timeout: float | None = 0) -> int:
        """Takes the tensors back, so that the trainer may change or free them.

        It first gives the pulls that are under way `timeout` seconds to finish, and returns how
        many had not. Those raise, unless other workers already have all that they need.
        """
        check_timeout(timeout)
        return self._node.call(partial(self._server.withdraw, timeout))

    async def withdraw_async(self, timeout: float | None = 0) -> int:
        check_timeout(timeout)
        return await self._node.call_async(partial(self._server.withdraw, timeout))

    def wait(self, pulls: int, timeout: float | None = None) -> None:
        """Waits until that many pulls of the last version have succeeded.

        A worker that has died never counts, so give a `timeout` unless something else sees to that.
        """
        check_timeout(timeout)
        self._node.call(partial(self._server.wait, operator.index(pulls), timeout))

    async def wait_async(self, pulls: int, timeout: float | None = None) -> None:
        check_timeout(timeout)
        await self._node.call_async(partial(self._server.wait, operator.index(pulls), timeout))

    def close(self) -> None:
        """Takes the tensors back at once, and stops serving."""
        self._node.close()
        self._server.forget()
