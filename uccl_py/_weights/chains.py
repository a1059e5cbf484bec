"""Who takes a stripe from whom. Its publisher keeps one `Chains` for each stripe's key.

A worker receives and sends at the same speed, so it feeds one other worker for each stripe. A
source is always a worker that joined earlier, which rules out circles.
"""


class Chains:
    """Workers are known by numbers, and None stands for the publisher."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._sources: dict[int, int | None] = {}  # in the order of joining
        self._retired: set[int] = set()

    def join(self, worker: int) -> int | None:
        """Starts a new chain if there is room, or adds to the shortest. Returns the source."""
        depths: dict[int | None, int] = {None: 0}
        for each, source in self._sources.items():
            depths[each] = depths[source] + 1
        taken = {*self._sources.values(), *self._retired}
        tails = [each for each in self._sources if each not in taken]
        full = list(self._sources.values()).count(None) >= self._width
        self._sources[worker] = min(tails, key=depths.__getitem__) if full and tails else None
        return self._sources[worker]

    def reroute(self, worker: int, failed: int) -> int | None:
        """The source for a worker whose own has failed it: the next one up the chain."""
        if self._sources[worker] == failed:
            self._bypass(failed)
            self._retired.add(failed)
        return self._sources[worker]

    def leave(self, worker: int) -> None:
        """Forgets a worker. Whoever it fed has its place, before any newcomer can take that."""
        self._bypass(worker)
        del self._sources[worker]
        self._retired.discard(worker)

    def _bypass(self, worker: int) -> None:
        for each, source in self._sources.items():
            if source == worker:
                self._sources[each] = self._sources[worker]
