"""Plans in which each block goes straight to the rank that wants it, as one message."""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from math import gcd, inf

from uccl_scheduler._builder import PlanBuilder, Span
from uccl_scheduler._cluster import bytes_in_latencies
from uccl_scheduler._plan import DEFAULT_PRIORITY, Action, Area, Step

# With staggering, a rank has blocks inflight to this many peers, and to more while those add up to
# less than a long message. With fewer, its link would idle each time that one of them ended.
_PEERS_INFLIGHT = 8
# A long message takes this many latencies to send, so that the wait for its credit hardly counts.
_LONG_LATENCIES = 32
# The last sends would be too few to fill the link, so this many start for each that finishes.
_TAPER = 4
# A stride of this part of the ranks, the golden ratio, spreads successive peers most evenly.
_STRIDE_PER_MILLE = 618


def _blocks(builder: PlanBuilder, counts: Sequence[int] | None = None) -> list[Span]:
    return list(pairwise(accumulate(counts or [builder.call.count] * builder.size, initial=0)))


def _distances(size: int) -> list[int]:
    """How far ahead each successive peer is. Near and far ones mix, however ranks are placed."""
    stride = next(n for n in count(size * _STRIDE_PER_MILLE // 1000) if gcd(n, size) == 1)
    return [index * stride % size for index in range(1, size)]


def _send_waits(lengths: Sequence[int], long: float) -> list[range]:
    """For each send, the earlier sends that must finish before it starts."""
    waits, latest = [], range(0)
    first = inflight = 0
    for index, length in enumerate(lengths):
        while inflight > long and index - first >= _PEERS_INFLIGHT:
            inflight -= lengths[first]
            first += 1
        if first != latest.stop:
            latest = range(latest.stop, first)
        waits.append(latest)
        inflight += length
    tail = max(0, 2 * first - len(waits))  # where the taper begins
    return [waits[min(index, tail + (index - tail) // _TAPER)] for index in range(len(waits))]


def _exchange(builder: PlanBuilder, sends: Sequence[Span], receives: Sequence[Span]) -> None:
    """With staggering, all ranks send equally far ahead at once, so that each has few senders."""
    rank, size, distances = builder.rank, builder.size, _distances(builder.size)
    spans = [sends[(rank + distance) % size] for distance in distances]
    long = bytes_in_latencies(builder.cluster, _LONG_LATENCIES) / builder.call.itemsize
    waits = _send_waits([stop - start for start, stop in spans], long if builder.stagger else inf)
    # If the sends that start together also ended together, the link would idle until the next
    # began. So half of them get a higher priority.
    favoured = waits.count(range(0)) // 2 if any(waits) else 0
    sent: list[int] = []
    for index, (distance, span, wait) in enumerate(zip(distances, spans, waits, strict=True)):
        after = tuple(sent[earlier] for earlier in wait)
        priority = DEFAULT_PRIORITY - (index < favoured)
        ahead, behind = (rank + distance) % size, (rank - distance) % size
        sent += builder.add(
            Step(Action.SEND, ahead, *span, Area.INPUT, after=after, priority=priority)
        )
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
