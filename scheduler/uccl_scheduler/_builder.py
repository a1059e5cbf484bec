"""A plan being written, and the cutting of arrays into pieces."""

from itertools import pairwise

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._plan import STEP_FIELDS, Action, Area, Call, Step

Span = tuple[int, int]
After = tuple[int, ...]

# Pieces of scratch memory for one stream: as many as the executor keeps in flight.
SLOTS = 16
# The usual piece, which is still in cache when it is sent on.
_CHUNK_BYTES = 256 << 10
# On a GPU, a piece must last much longer on the wire than a kernel takes to launch.
_GPU_CHUNK_BYTES = 4 << 20
# Pieces start on cache lines of the array.
_GRAIN_BYTES = 128


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def usual_chunk_bytes(cluster: Cluster) -> int:
    return _GPU_CHUNK_BYTES if cluster.gpus else _CHUNK_BYTES


class Draft:
    """One rank's steps so far. `chunk` is the bytes that a piece should have."""

    def __init__(self, call: Call, rank: int, cluster: Cluster, chunk: int, stagger: bool) -> None:
        self.call = call
        self.rank = rank
        self.cluster = cluster
        self.size = cluster.size
        self.chunk = chunk
        self.stagger = stagger
        self.fields: list[object] = []  # of the steps, end to end
        self.scratch = 0
        self._grain = max(1, _GRAIN_BYTES // call.itemsize)

    def __len__(self) -> int:
        return len(self.fields) // STEP_FIELDS

    def add(self, step: Step) -> After:
        """Returns what a step that must wait for this one adds to its `after`."""
        self.fields += step
        return (len(self) - 1,)

    def cut(self, span: Span, parts: int) -> list[Span]:
        """Nearly equal parts, some perhaps empty."""
        start, stop = span
        grain = self._grain
        grains = divide_up(stop - start, grain)
        edges = [min(stop, start + grains * part // parts * grain) for part in range(parts + 1)]
        return list(pairwise(edges))

    def covering(self, latencies: int) -> int:
        """The bytes that a NIC sends in this many times the latency."""
        return int(latencies * self.cluster.latency * self.cluster.rate / 8)

    def slots(self, least: int) -> int:
        """For one stream. Larger pieces get fewer, and so the same memory, down to `least`."""
        return max(least, SLOTS * _CHUNK_BYTES // max(self.chunk, _CHUNK_BYTES))

    def chunks_in(self, count: int) -> int:
        return max(1, divide_up(count * self.call.itemsize, self.chunk))

    def pieces(self, span: Span) -> list[Span]:
        """Parts of about a chunk. An empty span has one, so that ranks wait for each other."""
        return self.cut(span, self.chunks_in(span[1] - span[0]))

    def copy(self, span: Span, origin: int, after: After = ()) -> None:
        """From the input to the output."""
        self.add(Step(Action.COPY, self.rank, *span, Area.INPUT, after=after, origin=origin))


class Slots:
    """Scratch memory that a stream's pieces use in turn, so that it is the same for any array."""

    def __init__(self, draft: Draft, pieces: list[Span], uses: int, slots: int) -> None:
        self._width = max(stop - start for start, stop in pieces)
        self._first = draft.scratch
        self._busy: list[After] = [()] * min(uses, slots)
        self._taken = 0
        draft.scratch += self._width * len(self._busy)

    def take(self, span: Span) -> tuple[Span, After]:
        """Room for a piece, and what must finish before it is written."""
        slot = self._taken % len(self._busy)
        self._taken += 1
        start = self._first + slot * self._width
        return (start, start + span[1] - span[0]), self._busy[slot]

    def free(self, room: Span, after: After) -> None:
        """These steps are the last to use it."""
        if self._width:
            self._busy[(room[0] - self._first) // self._width] = after
