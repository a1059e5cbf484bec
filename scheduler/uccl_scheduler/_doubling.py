"""Plans that take a logarithm of the ranks in hops, for when latency is all that matters."""

from uccl_scheduler._draft import SLOTS, After, Draft, Slots
from uccl_scheduler._plan import Action, Area, Step


def barrier(draft: Draft) -> None:
    """In round k a rank tells the one 2**k ahead all that it has heard."""
    heard: After = ()
    for level in range((draft.size - 1).bit_length()):
        draft.add(Step(Action.SEND, (draft.rank + 2**level) % draft.size, 0, 0, after=heard))
        heard += draft.add(Step(Action.RECEIVE, (draft.rank - 2**level) % draft.size, 0, 0))


def all_reduce(draft: Draft) -> None:
    """In round k, ranks 2**k apart swap their sums and both add, which commutes bit for bit.

    Ranks beyond a power of two leave their share with a neighbour, and get the result from it.
    """
    order = draft.cluster.order
    position = order.index(draft.rank)
    rounds = draft.size.bit_length() - 1
    extra = draft.size - 2**rounds
    pieces = draft.pieces((0, draft.call.count))
    paired = position < 2 * extra
    if paired and position % 2:
        for span in pieces:
            draft.add(Step(Action.SEND, order[position - 1], *span, Area.INPUT))
            draft.add(Step(Action.RECEIVE, order[position - 1], *span))
        return

    active = [*order[: 2 * extra : 2], *order[2 * extra :]]
    place = active.index(draft.rank)
    partners = [active[place ^ 2**level] for level in range(rounds)]
    # The ranks in each partner's sum, which are those of the active ranks that it has heard from.
    theirs = []
    for level in range(rounds):
        first = (place >> level ^ 1) << level
        theirs.append(2**level + min(max(extra - first, 0), 2**level))
    # Each round's sum has memory of its own, since it is being sent while the next is made.
    sums = [Slots(draft, pieces, len(pieces), SLOTS // 4) for _ in partners]
    scratch = Area.SCRATCH
    for span in pieces:
        room, free = sums[0].take(span)
        action, peer = (Action.REDUCE, order[position + 1]) if paired else (Action.COPY, draft.rank)
        made = draft.add(Step(action, peer, *room, Area.INPUT, scratch, free, origin=span[0]))
        ours = 1 + paired
        for level, partner in enumerate(partners):
            sent = draft.add(Step(Action.SEND, partner, *room, scratch, after=made))
            action, target, into, free = Action.REDUCE_LAST, Area.OUTPUT, span, ()
            if level + 1 < rounds:
                action, target = Action.REDUCE, scratch
                into, free = sums[level + 1].take(span)
            after, ranks = made + free, (ours, theirs[level])
            made = draft.add(
                Step(action, partner, *into, scratch, target, after, origin=room[0], ranks=ranks)
            )
            ours += theirs[level]
            sums[level].free(room, sent + made)
            room = into
        if paired:
            draft.add(Step(Action.SEND, order[position + 1], *span, after=made))
