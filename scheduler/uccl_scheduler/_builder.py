"""A plan being built, and the cutting of arrays into pieces.

A piece is the unit of pipelining: it is one message, which a rank passes on as soon as it has
arrived. The core cuts each message further, into chunks.
"""

from itertools import pairwise

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._plan import QUEUE_DEPTH, STEP_FIELDS, Action, Area, Call, Step

# A range of elements, from its start up to its stop.
Span = tuple[int, int]
# The positions in the plan of the steps that another must wait for.
After = tuple[int, ...]

# A piece of this size is still in the CPU's cache when it is sent on.
_HOST_PIECE_BYTES = 256 << 10
# On a GPU, a piece must last much longer on the wire than a kernel takes to launch.
_GPU_PIECE_BYTES = 4 << 20
# A queue has this many bytes of pieces inflight, so that a peer which reacts late finds buffers
# posted and data waiting. It is 1.3 ms at 400 Gbit/s, and the most that a GPU's queue stages.
QUEUE_BYTES = QUEUE_DEPTH * _GPU_PIECE_BYTES
# Each inflight step holds a request at both ends, so small pieces stop at this many.
_QUEUE_DEPTH_MAX = 256
# The scratch memory of one stream of partial sums, unless its pieces are very large.
_SCRATCH_BYTES = 4 << 20
# Pieces start at multiples of this within the array, so that no two share a cache line.
_ALIGNMENT_BYTES = 128


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def usual_piece_bytes(cluster: Cluster) -> int:
    return _GPU_PIECE_BYTES if cluster.gpus else _HOST_PIECE_BYTES


class PlanBuilder:
    """One rank's steps so far. `piece_bytes` is the size that a piece should have."""

    def __init__(
        self, call: Call, rank: int, cluster: Cluster, piece_bytes: int, stagger: bool
    ) -> None:
        self.call = call
        self.rank = rank
        self.cluster = cluster
        self.size = cluster.size
        self.piece_bytes = piece_bytes
        self.stagger = stagger
        self.queue_depth = min(max(QUEUE_DEPTH, QUEUE_BYTES // piece_bytes), _QUEUE_DEPTH_MAX)
        self.fields: list[object] = []  # of the steps, end to end
        self.scratch = 0
        self._alignment = max(1, _ALIGNMENT_BYTES // call.itemsize)

    def __len__(self) -> int:
        return len(self.fields) // STEP_FIELDS

    def add(self, step: Step) -> After:
        """Appends a step, and returns what a step that must wait for it adds to its `after`."""
        self.fields += step
        return (len(self) - 1,)

    def cut(self, span: Span, parts: int) -> list[Span]:
        """Cuts a span into nearly equal parts, of which some may be empty."""
        start, stop = span
        unit = self._alignment
        units = divide_up(stop - start, unit)
        edges = [min(stop, start + units * part // parts * unit) for part in range(parts + 1)]
        return list(pairwise(edges))

    def slot_count(self, least: int) -> int:
        """The scratch slots for one queue: one for each step that it may have inflight.

        Larger pieces get fewer slots, and so the same memory, but never fewer than `least`.
        """
        return min(max(least, _SCRATCH_BYTES // self.piece_bytes), self.queue_depth)

    def count_pieces(self, elements: int) -> int:
        return max(1, divide_up(elements * self.call.itemsize, self.piece_bytes))

    def pieces(self, span: Span) -> list[Span]:
        """Cuts a span into pieces. An empty span has one, so that ranks wait for each other."""
        return self.cut(span, self.count_pieces(span[1] - span[0]))

    def copy(self, span: Span, origin: int, after: After = ()) -> None:
        """Adds a step that copies the input at `origin` to this span of the output."""
        self.add(Step(Action.COPY, self.rank, *span, Area.INPUT, after=after, origin=origin))


class ScratchSlots:
    """Scratch memory that successive pieces use in turn, so it does not grow with the array."""

    def __init__(self, builder: PlanBuilder, pieces: list[Span], uses: int, slots: int) -> None:
        self._width = max(stop - start for start, stop in pieces)
        self._first = builder.scratch
        self._busy: list[After] = [()] * min(uses, slots)
        self._taken = 0
        builder.scratch += self._width * len(self._busy)

    def take(self, span: Span) -> tuple[Span, After]:
        """Returns a slot for a piece, and the steps that must finish before it is written."""
        index = self._taken % len(self._busy)
        self._taken += 1
        start = self._first + index * self._width
        return (start, start + span[1] - span[0]), self._busy[index]

    def free(self, slot: Span, after: After) -> None:
        """Records that the slot can be taken again once these steps have finished."""
        if self._width:
            self._busy[(slot[0] - self._first) // self._width] = after
