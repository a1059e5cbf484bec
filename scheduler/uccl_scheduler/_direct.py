"""Plans in which each block goes straight to the rank that wants it, as one message."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from uccl_scheduler._draft import After, Draft, Span
from uccl_scheduler._plan import Action, Area, Step

# Staggered, a rank has blocks on their way to this many peers, and to more while they add up to
# less than a long message. With fewer, its link idles each time that one of them ends.
_PEERS_AHEAD = 8
# A long message takes this many latencies.
_LONG_LATENCIES = 32


def _blocks(draft: Draft, counts: Sequence[int] | None = None) -> list[Span]:
    return list(pairwise(accumulate(counts or [draft.call.count] * draft.size, initial=0)))


def _exchange(draft: Draft, sends: Sequence[Span], receives: Sequence[Span]) -> None:
    """Staggered, rank r sends to r + 1, then to r + 2 and so on, so that each has few senders."""
    rank, size = draft.rank, draft.size
    long = draft.covering(_LONG_LATENCIES) / draft.call.itemsize
    flying: list[tuple[After, int]] = []
    first = ahead = 0
    gate: After = ()
    for turn in range(1, size):
        peer, other = (rank + turn) % size, (rank - turn) % size
        after: After = ()
        while draft.stagger and ahead > long and len(flying) - first >= _PEERS_AHEAD:
            after += flying[first][0]
            ahead -= flying[first][1]
            first += 1
        gate = after or gate
        start, stop = sends[peer]
        sent = draft.add(Step(Action.SEND, peer, start, stop, Area.INPUT, after=gate))
        flying.append((sent, stop - start))
        ahead += stop - start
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
