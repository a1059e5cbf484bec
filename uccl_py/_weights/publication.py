"""One version of one publisher's tensors, and the workers that are pulling it."""

import asyncio
import hashlib
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from uccl_py._errors import Error, UsageError, VersionError
from uccl_py._weights import arrays, layout, packing, plan, shards
from uccl_py._weights.chains import Chains
from uccl_py._weights.channel import Channel, Note
from uccl_py._weights.checksums import ChangedError, checked
from uccl_py._weights.node import stop
from uccl_py._weights.packing import Readable
from uccl_py._weights.shards import Held

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
_Cut = tuple[list[plan.Piece], int]  # a stripe's pieces, and how many are in flight


def collect(tensors: Tensors, share: tuple[int, int] | None) -> dict[str, Held]:
    """Borrows the tensors, or with `share` copies this trainer's share of each as it goes by."""
    rank, ranks = map(operator.index, share or (0, 1))
    if not 0 <= rank < ranks:
        raise UsageError(f"share is (rank, number of trainers), such as (0, 8), not {share}")
    found: dict[str, Held] = {}
    loads = [0] * ranks
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError("publish takes a mapping of names to tensors, or (name, tensor) pairs")
        name, held = pair[0], shards.hold(pair[0], pair[1], writing=False)
        if name in found:
            raise UsageError(f"{name!r} is given twice; each tensor needs a name of its own")
        if share is not None:
            kept = [(part, part.box) for part in held.parts]
            if kept and not held.sharded:
                dealt = plan.share_out(kept[0][1], held.entry.itemsize, range(ranks), loads)
                kept = [(held.parts[0], box) for holder, box in dealt if holder == rank]
            entry = held.entry._replace(boxes=tuple(box for _, box in kept))
            held = Held(entry, [part.copy(box) for part, box in kept], True)
        found[name] = held
    arrays.finish_queued_work(part for held in found.values() for part in held.parts)
    return found


class Publication:
    """Any thread may make one. After that it belongs to the publisher's."""

    def __init__(self, version: int, tensors: Mapping[str, Held], copied: bool, check: bool):
        self.version = version
        self.layout = layout.encode({name: held.entry for name, held in tensors.items()})
        self.digest = hashlib.sha256(self.layout).hexdigest()
        self._parts: list[Readable] = [
            checked(name, part) if check and not copied else part
            for name, held in tensors.items()
            for part in held.parts
        ]
        self._itemsizes = [held.entry.itemsize for held in tensors.values() for _ in held.parts]
        # Whether it may outlast the next `publish`, because nothing that changed could be sent.
        self.guarded = copied or check
        self.ended: str | None = None  # why it can no longer be read
        self.pulling = 0
        self.pulled = 0
        self._chains: dict[str, Chains] = {}
        self._seats: dict[int, tuple[Chains, Note]] = {}  # with how to reach each worker
        self._cuts: dict[bytes, _Cut] = {}  # by order
        self._earlier_cuts: dict[bytes, _Cut] = {}
        self._senders: set[asyncio.Task[None]] = set()

    def follow(self, earlier: "Publication") -> None:
        """Reuses the last version's work, since workers mostly ask for the same again."""
        if earlier.digest == self.digest:
            self._earlier_cuts = earlier._cuts

    def route(self, worker: int, note: Note) -> Note:
        """Tells a worker whom to take its stripe from, at first or after a source has failed."""
        if worker in self._seats:
            source = self._seats[worker][0].reroute(worker, note["failed"])
        else:
            chains = self._chains.setdefault(note["key"], Chains(operator.index(note["width"])))
            self._seats[worker] = chains, {"handle": note["handle"], "ticket": note["ticket"]}
            source = chains.join(worker)
        return {"source": None} if source is None else {"source": source, **self._seats[source][1]}

    def unseat(self, worker: int) -> None:
        if worker in self._seats:
            self._seats.pop(worker)[0].leave(worker)

    def start_sending(self, channel: Channel, order: bytes, first: int) -> "asyncio.Task[None]":
        """Sends a stripe from its piece `first`, or as much of it as can be, and then why not."""
        pieces: list[plan.Piece] = []
        depth = 0
        if self.ended is None:
            cut = self._cuts.get(order) or self._earlier_cuts.get(order) or self._cut(order)
            pieces, depth = self._cuts[order] = cut
        task = asyncio.create_task(self._send(channel, pieces, range(len(pieces))[first:], depth))
        self._senders.add(task)
        task.add_done_callback(self._senders.discard)
        task.add_done_callback(lambda _: self._explain(channel, task))
        return task

    def _cut(self, order: bytes) -> _Cut:
        lines = layout.read_lines(order)
        limit, depth = next(lines, (0, 0))
        if limit not in range(64, plan.PIECE_MAX_BYTES + 1) or depth > plan.DEPTH_MAX:
            raise ValueError("the pieces are out of bounds")
        regions = (
            (part, layout.decode_box(box, self._parts[part].box), self._itemsizes[part])
            for part, box in lines
        )
        return plan.pack(regions, limit), depth

    async def _send(
        self, channel: Channel, pieces: list[plan.Piece], numbers: range, depth: int
    ) -> None:
        async def buffer_of(number: int) -> object:
            await asyncio.sleep(0)  # Other workers get a turn, even if these sends never wait.
            return packing.gather(pieces[number], self._parts)

        if self.ended is not None:
            raise VersionError(self.ended)
        await channel.send_pieces(numbers, depth, buffer_of)

    def _explain(self, channel: Channel, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ChangedError):
            self.ended = self.ended or (
                f"its trainer changed {error.args[0]!r} after publishing it; call withdraw() "
                "before the optimizer's step"
            )
        if error is not None or (task.cancelled() and self.ended is not None):
            with suppress(Error):  # The worker has gone.
                channel.tell({"ended": self.ended or f"it could not be read: {error}"})

    async def end(self, reason: str) -> None:
        """Once this returns, nothing reads the tensors, and they are no longer held."""
        self.ended = self.ended or reason
        try:
            await stop(self._senders)
        finally:
            self._parts = []
