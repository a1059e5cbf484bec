"""What a plan is."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

# From 0, the most urgent, to 7.
DEFAULT_PRIORITY = 4


class Action(IntEnum):
    """What a step does with its range of elements."""

    SEND = 0
    """Sends `source` to the peer."""
    RECEIVE = 1
    """target = the peer's message."""
    REDUCE = 2
    """target = `source` combined with the peer's message."""
    REDUCE_LAST = 3
    """REDUCE, after which the range holds every rank's share; an average divides here."""
    COPY = 4
    """target = `source`, within this rank."""


class Area(IntEnum):
    """The memory a step uses. INPUT is never a target, but may be the same memory as OUTPUT."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Step(NamedTuple):
    """One action on the elements from `start` up to `stop`, of both `source` and `target`.

    The k-th send from one rank to another meets the k-th step there that receives from it. A step
    starts once the steps at the positions in `after`, all earlier, have finished, and the earlier
    steps with the same peer and direction have started. A send reads its range at any time until it
    has been received; a receive writes at any time after both it and its send have started.
    """

    action: Action
    peer: int
    start: int
    stop: int
    source: Area = Area.OUTPUT
    target: Area = Area.OUTPUT
    after: tuple[int, ...] = ()
    priority: int = DEFAULT_PRIORITY


@dataclass(frozen=True)
class Plan:
    """One rank's part in a collective on `count` elements, with `scratch` more to work in."""

    rank: int
    world_size: int
    count: int
    steps: tuple[Step, ...]
    scratch: int = 0

    @property
    def destinations(self) -> list[int]:
        """The ranks that this one sends to."""
        return sorted({step.peer for step in self.steps if step.action == Action.SEND})

    @property
    def sources(self) -> list[int]:
        """The ranks that this one receives from."""
        others = (Action.SEND, Action.COPY)
        return sorted({step.peer for step in self.steps if step.action not in others})
