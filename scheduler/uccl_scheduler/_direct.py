"""Plans in which each block goes straight to the rank that wants it, as one message."""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from math import gcd, inf

from uccl_scheduler._draft import Draft, Span
from uccl_scheduler._plan import DEFAULT_PRIORITY, Action, Area, Step

# Staggered, a rank has blocks on their way to this many peers, and to more while they add up to
# less than a long message. With fewer, its link idles each time that one of them ends.
_PEERS_AHEAD = 8
# A long message takes this many latencies.
_LONG_LATENCIES = 32
# Towards the end, this many sends start for each that finishes.
_TAPER = 4


def _blocks(draft: Draft, counts: Sequence[int] | None = None) -> list[Span]:
    return list(pairwise(accumulate(counts or [draft.call.count] * draft.size, initial=0)))


def _turns(size: int) -> list[int]:
    """How far ahead each peer is. Golden steps mix near ones with far, however ranks are placed."""
    stride = next(n for n in count(size * 618 // 1000) if gcd(n, size) == 1)
    return [turn * stride % size for turn in range(1, size)]


def _gates(lengths: Sequence[int], long: float) -> list[range]:
    """The earlier sends that each must wait for."""
    gates, gate = [], range(0)
    first = ahead = 0
    for index, length in enumerate(lengths):
        while ahead > long and index - first >= _PEERS_AHEAD:
            ahead -= lengths[first]
            first += 1
        if first != gate.stop:
            gate = range(gate.stop, first)
        gates.append(gate)
        ahead += length
    # The last would be too few to fill the link, so they start ever earlier.
    knee = max(0, 2 * first - len(gates))
    return [gates[min(index, knee + (index - knee) // _TAPER)] for index in range(len(gates))]


def _exchange(draft: Draft, sends: Sequence[Span], receives: Sequence[Span]) -> None:
    """Staggered, ranks send to the peer n ahead at the same time, so that each has few senders."""
    rank, size, turns = draft.rank, draft.size, _turns(draft.size)
    spans = [sends[(rank + turn) % size] for turn in turns]
    long = draft.covering(_LONG_LATENCIES) / draft.call.itemsize if draft.stagger else inf
    gates = _gates([stop - start for start, stop in spans], long)
    # If all that start together also ended together, the link would idle until the next began.
    leaders = gates.count(range(0)) // 2 if any(gates) else 0
    sent: list[int] = []
    for index, (turn, span, gate) in enumerate(zip(turns, spans, gates, strict=True)):
        after = tuple(sent[earlier] for earlier in gate)
        level = DEFAULT_PRIORITY - (index < leaders)
        sent += draft.add(
            Step(Action.SEND, (rank + turn) % size, *span, Area.INPUT, after=after, priority=level)
        )
        other = (rank - turn) % size
        draft.add(Step(Action.RECEIVE, other, *receives[other]))
    draft.copy(receives[rank], sends[rank][0])


def all_to_all(draft: Draft) -> None:
    """Empty blocks are sent too, so that ranks which disagree about a size find out."""
    call = draft.call
    _exchange(draft, _blocks(draft, call.send_counts), _blocks(draft, call.recv_counts))


def all_gather(draft: Draft) -> None:
    _exchange(draft, [(0, draft.call.count)] * draft.size, _blocks(draft))


def gather(draft: Draft) -> None:
    if draft.rank != draft.call.root:
        draft.add(Step(Action.SEND, draft.call.root, 0, draft.call.count, Area.INPUT))
        return
    for peer, block in enumerate(_blocks(draft)):
        if peer == draft.rank:
            draft.copy(block, 0)
        else:
            draft.add(Step(Action.RECEIVE, peer, *block))


def scatter(draft: Draft) -> None:
    if draft.rank != draft.call.root:
        draft.add(Step(Action.RECEIVE, draft.call.root, 0, draft.call.count))
        return
    for peer, block in enumerate(_blocks(draft)):
        if peer == draft.rank:
            draft.copy((0, draft.call.count), block[0])
        else:
            draft.add(Step(Action.SEND, peer, *block, Area.INPUT))
