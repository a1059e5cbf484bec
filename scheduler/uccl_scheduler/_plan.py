"""What a plan is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import repeat
from typing import Any, NamedTuple, overload

# The core's priorities run from 0, the highest, to 7. Plans use 3 to 5, and the executor shifts the
# steps of a call with a high or low priority beyond that range.
DEFAULT_PRIORITY = 4

# The fewest steps of one queue that may be inflight. Plans with small pieces allow more.
QUEUE_DEPTH = 16

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")


class Action(IntEnum):
    """What a step does with its range of elements."""

    SEND = 0
    """Sends `source` to the peer."""
    RECEIVE = 1
    """target = the peer's message."""
    REDUCE = 2
    """target = `source` combined with the peer's message."""
    REDUCE_LAST = 3
    """REDUCE, after which the range holds every rank's contribution; an average divides here."""
    COPY = 4
    """target = `source`, within this rank."""
    COMBINE = 5
    """target = target combined with `source`, within this rank."""
    COMBINE_LAST = 6
    """COMBINE, after which the range holds every rank's contribution."""
    WIDEN = 7
    """target = `source`, from the input to scratch memory, whose elements are wider."""
    NARROW = 8
    """target = `source` divided by the number of ranks, from that scratch memory to the output."""


class Area(IntEnum):
    """The memory a step uses. INPUT is never a target, but may share memory with OUTPUT."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Step(NamedTuple):
    """One action on the elements from `start` up to `stop` of `target`, and as many of `source`.

    The elements of `source` begin at `origin`, which is `start` unless given. On each channel, the
    k-th send from one rank to another is matched with the k-th step there that receives from it.
    A step starts once the steps at the positions in `after`, all earlier, have finished, and the
    earlier steps of its queue have started. A send reads its range at any time until it has been
    received; a receive writes at any time after both it and its send have started. A send finishes
    only after its receive has started, but perhaps before that has written anything.

    A step that combines gives in `ranks` how many ranks have contributed to each operand, in the
    order in which its action names them. An average weighs the operands by that.
    """

    action: Action
    peer: int
    start: int
    stop: int
    source: Area = Area.OUTPUT
    target: Area = Area.OUTPUT
    after: tuple[int, ...] = ()
    priority: int = DEFAULT_PRIORITY
    channel: int = 0
    origin: int | None = None
    ranks: tuple[int, int] = (1, 1)

    @property
    def queue(self) -> tuple[int, int, int]:
        """0 for a local step, 1 for a receive or 2 for a send; the peer; and the channel."""
        kind = 0 if self.action >= Action.COPY else 2 if self.action == Action.SEND else 1
        return kind, self.peer, self.channel


STEP_FIELDS = len(Step._fields)


@dataclass(frozen=True)
class Steps(Sequence[Step]):
    """Steps, kept as their fields end to end.

    Making thousands of long-lived Step objects would trigger full garbage collections.
    """

    fields: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.fields) // STEP_FIELDS

    def __iter__(self) -> Iterator[Step]:
        rows = zip(*[iter(self.fields)] * STEP_FIELDS, strict=True)
        return map(tuple.__new__, repeat(Step), rows)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Step, ...]: ...
    def __getitem__(self, index: int | slice) -> Step | tuple[Step, ...]:
        if isinstance(index, slice):
            return tuple(self[each] for each in range(len(self))[index])
        first = range(len(self))[index] * STEP_FIELDS
        return Step._make(self.fields[first : first + STEP_FIELDS])


class Call(NamedTuple):
    """A collective to plan.

    `count` is the elements of the array, or of one rank's block where there is a block for each.
    An uneven all_to_all has `send_counts` and `recv_counts` instead, which differ between ranks.
    A reduction with a `wide_itemsize` is an average that is summed in elements of that many bytes.
    """

    collective: str
    count: int = 0  # type: ignore[assignment]
    itemsize: int = 1
    root: int = 0
    algorithm: str = "auto"
    send_counts: tuple[int, ...] | None = None
    recv_counts: tuple[int, ...] | None = None
    wide_itemsize: int = 0

    def sizes(self, rank: int, world_size: int) -> tuple[int, int]:
        """The elements of a rank's input and of its output."""
        one, every = self.count, self.count * world_size
        is_root = rank == self.root
        if self.send_counts is not None and self.recv_counts is not None:
            return sum(self.send_counts), sum(self.recv_counts)
        return {
            "barrier": (0, 0),
            "all_reduce": (one, one),
            "reduce": (one, one * is_root),
            "broadcast": (one * is_root, one * (not is_root)),
            "all_gather": (one, every),
            "reduce_scatter": (every, one),
            "all_to_all": (every, every),
            "gather": (one, every * is_root),
            "scatter": (every * is_root, one),
        }[self.collective]


@dataclass(frozen=True)
class Plan:
    """One rank's part in a call, whose `algorithm` is never "auto".

    `scratch` is in elements. A step starts only once the step `queue_depth` places before it in its
    queue has finished.
    """

    call: Call
    rank: int
    world_size: int
    steps: Sequence[Step]
    scratch: int = 0
    queue_depth: int = QUEUE_DEPTH

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The elements in each area."""
        return (*self.call.sizes(self.rank, self.world_size), self.scratch)

    @property
    def itemsizes(self) -> tuple[int, int, int]:
        """The bytes of an element in each area. Messages have the size of scratch elements."""
        itemsize = self.call.itemsize
        return itemsize, itemsize, self.call.wide_itemsize or itemsize

    @property
    def destinations(self) -> list[int]:
        """The ranks that this one sends to."""
        return sorted({step.peer for step in self.steps if step.action == Action.SEND})

    @property
    def sources(self) -> list[int]:
        """The ranks that this one receives from."""
        return sorted({step.peer for step in self.steps if Action.SEND < step.action < Action.COPY})
