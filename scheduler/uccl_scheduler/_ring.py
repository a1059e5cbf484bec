"""The pipelined ring AllReduce.

The array is cut into rounds, each round into one segment per rank, and each segment into slices.
A slice goes round the ring once to be reduced and once more to be shared, and leaves a rank as soon
as it has arrived there. A round is finished before the next begins, so a slice is still in cache
when it is sent on, while the other slices of its segment keep the link busy.

No receive waits for anything, even in place: the message that overwrites a range can only exist
once this rank's earlier send of that range has been received.
"""

from uccl_scheduler._plan import Action, Area, Plan, Step

SLICE_BYTES = 256 * 1024
SLICES_MAX = 4
# Beyond this the slices grow instead, so that the size of a plan is bounded.
ROUNDS_MAX = 512
# Slices start on cache lines of the array.
_GRAIN_BYTES = 128


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def ring_all_reduce(rank: int, size: int, count: int, itemsize: int) -> Plan:
    """For two ranks or more. Empty slices are sent too, so that every rank depends on all."""
    wanted = max(1, _divide_up(count * itemsize, size * SLICE_BYTES))
    rounds = min(_divide_up(wanted, SLICES_MAX), ROUNDS_MAX)
    slices = min(_divide_up(wanted, rounds), SLICES_MAX)
    pieces = rounds * size * slices
    grain = max(1, _GRAIN_BYTES // itemsize)
    grains = _divide_up(count, grain)
    edges = [min(count, grains * piece // pieces * grain) for piece in range(pieces + 1)]

    following, preceding = (rank + 1) % size, (rank - 1) % size
    arrivals = [Action.REDUCE] * (size - 2) + [Action.REDUCE_LAST] + [Action.RECEIVE] * (size - 1)
    send, original, result = Action.SEND, Area.INPUT, Area.OUTPUT
    steps: list[Step] = []
    for first in range(0, pieces, size * slices):
        for hop, arrival in enumerate(arrivals):
            leaving = first + (rank - hop) % size * slices
            coming = first + (rank - hop - 1) % size * slices
            source = result if hop else original
            for i in range(slices):
                out, into = leaving + i, coming + i
                after = (len(steps) - 2 * slices + 1,) if hop else ()
                steps += (
                    Step(send, following, edges[out], edges[out + 1], source, result, after),
                    Step(arrival, preceding, edges[into], edges[into + 1], original),
                )
    return Plan(rank, size, count, tuple(steps))
