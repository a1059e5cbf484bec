"""Chooses the plan for each collective. Every rank makes the same choice from the same numbers."""

from functools import lru_cache

from uccl_scheduler._plan import Action, Area, Plan, Step
from uccl_scheduler._ring import ring_all_reduce

# Up to here, copying an array costs less than the second hop of a two-rank ring.
EXCHANGE_BYTES_MAX = 64 * 1024


@lru_cache(maxsize=16)
def all_reduce(rank: int, world_size: int, count: int, itemsize: int) -> Plan:
    """The plan of `rank` for reducing `count` elements of `itemsize` bytes."""
    _check_rank(rank, world_size)
    if count < 0 or itemsize < 1:
        raise ValueError(f"cannot reduce {count} elements of {itemsize} bytes")
    if world_size == 1:
        return Plan(rank, 1, count, (Step(Action.COPY, rank, 0, count, Area.INPUT),))
    if world_size == 2 and count * itemsize <= EXCHANGE_BYTES_MAX:
        return _exchange(rank, count)
    return ring_all_reduce(rank, world_size, count, itemsize)


@lru_cache(maxsize=16)
def barrier(rank: int, world_size: int) -> Plan:
    """A dissemination barrier: in round k a rank tells the one 2**k ahead all that it has heard."""
    _check_rank(rank, world_size)
    steps: list[Step] = []
    for level in range((world_size - 1).bit_length()):
        heard = tuple(range(1, len(steps), 2))
        steps += (
            Step(Action.SEND, (rank + 2**level) % world_size, 0, 0, after=heard),
            Step(Action.RECEIVE, (rank - 2**level) % world_size, 0, 0),
        )
    return Plan(rank, world_size, 0, tuple(steps))


def _exchange(rank: int, count: int) -> Plan:
    """Two ranks swap arrays and both reduce, which needs a reduction that commutes bit for bit."""
    peer = 1 - rank
    steps = (
        Step(Action.COPY, rank, 0, count, Area.INPUT, Area.SCRATCH),
        Step(Action.SEND, peer, 0, count, Area.SCRATCH, after=(0,)),
        Step(Action.REDUCE_LAST, peer, 0, count, Area.INPUT, after=(0,)),
    )
    return Plan(rank, 2, count, steps, scratch=count)


def _check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} among {world_size} ranks")
