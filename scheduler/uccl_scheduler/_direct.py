"""Plans in which each block goes straight to the rank that wants it, as one message."""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from math import gcd

from uccl_scheduler._builder import QUEUE_BYTES, After, PlanBuilder, Span
from uccl_scheduler._plan import Action, Area, Step

# A stride of this part of the ranks, the golden ratio, spreads successive peers most evenly.
_STRIDE_PER_MILLE = 618
# However large the blocks, this many sends may be inflight, so that a slow peer leaves no gap.
_SENDS_INFLIGHT_MIN = 8


def _blocks(builder: PlanBuilder, counts: Sequence[int] | None = None) -> list[Span]:
    return list(pairwise(accumulate(counts or [builder.call.count] * builder.size, initial=0)))


def _distances(size: int) -> list[int]:
    """How far ahead each successive peer is. Near and far ones mix, however ranks are placed."""
    stride = next(n for n in count(size * _STRIDE_PER_MILLE // 1000) if gcd(n, size) == 1)
    return [index * stride % size for index in range(1, size)]


def _sends_inflight(builder: PlanBuilder, sends: Sequence[Span]) -> int:
    """How many sends may be inflight. One that is staged from a GPU pins its whole block."""
    elements = [stop - start for peer, (start, stop) in enumerate(sends) if peer != builder.rank]
    itemsize = builder.call.itemsize
    if not builder.cluster.gpus or sum(elements) * itemsize <= QUEUE_BYTES:
        return builder.size
    return max(_SENDS_INFLIGHT_MIN, QUEUE_BYTES // (max(elements) * itemsize))


def _exchange(builder: PlanBuilder, sends: Sequence[Span], receives: Sequence[Span]) -> None:
    """All ranks take their peers at the same distances, so that no rank is everyone's first.

    The blocks share the links equally, since turns by priority only leave the last ones idle.
    """
    rank, size = builder.rank, builder.size
    inflight = _sends_inflight(builder, sends)
    sent: list[After] = []
    for index, distance in enumerate(_distances(size)):
        ahead, behind = (rank + distance) % size, (rank - distance) % size
        after = sent[index - inflight] if index >= inflight else ()
        sent.append(builder.add(Step(Action.SEND, ahead, *sends[ahead], Area.INPUT, after=after)))
        builder.add(Step(Action.RECEIVE, behind, *receives[behind]))
    builder.copy(receives[rank], sends[rank][0])


def all_to_all(builder: PlanBuilder) -> None:
    """Empty blocks are sent too, so that ranks which disagree about a size find out."""
    call = builder.call
    _exchange(builder, _blocks(builder, call.send_counts), _blocks(builder, call.recv_counts))


def all_gather(builder: PlanBuilder) -> None:
    _exchange(builder, [(0, builder.call.count)] * builder.size, _blocks(builder))


def gather(builder: PlanBuilder) -> None:
    if builder.rank != builder.call.root:
        builder.add(Step(Action.SEND, builder.call.root, 0, builder.call.count, Area.INPUT))
        return
    for peer, block in enumerate(_blocks(builder)):
        if peer == builder.rank:
            builder.copy(block, 0)
        else:
            builder.add(Step(Action.RECEIVE, peer, *block))


def scatter(builder: PlanBuilder) -> None:
    if builder.rank != builder.call.root:
        builder.add(Step(Action.RECEIVE, builder.call.root, 0, builder.call.count))
        return
    for peer, block in enumerate(_blocks(builder)):
        if peer == builder.rank:
            builder.copy((0, builder.call.count), block[0])
        else:
            builder.add(Step(Action.SEND, peer, *block, Area.INPUT))
