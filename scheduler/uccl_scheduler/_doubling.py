"""Recursive doubling, which takes log2 of the ranks in hops, for when only latency matters."""

from uccl_scheduler._builder import After, PlanBuilder, ScratchSlots
from uccl_scheduler._plan import QUEUE_DEPTH, Action, Area, Step

# The scratch slots of one round. Each round has its own, so each gets only part of the usual.
_ROUND_SLOTS = QUEUE_DEPTH // 4


def barrier(builder: PlanBuilder) -> None:
    """A dissemination barrier. In round k a rank sends 2**k ahead, after its earlier receives."""
    received: After = ()
    rank, size = builder.rank, builder.size
    for level in range((size - 1).bit_length()):
        builder.add(Step(Action.SEND, (rank + 2**level) % size, 0, 0, after=received))
        received += builder.add(Step(Action.RECEIVE, (rank - 2**level) % size, 0, 0))


def all_reduce(builder: PlanBuilder) -> None:
    """In round k, ranks 2**k apart swap their sums and both add, which commutes bit for bit.

    Ranks beyond a power of two send their input to a neighbour, and get the result from it.
    """
    order, rank = builder.cluster.order, builder.rank
    position = order.index(rank)
    rounds = builder.size.bit_length() - 1
    extra = builder.size - 2**rounds
    pieces = builder.pieces((0, builder.call.count))
    paired = position < 2 * extra
    if paired and position % 2:
        for span in pieces:
            builder.add(Step(Action.SEND, order[position - 1], *span, Area.INPUT))
            builder.add(Step(Action.RECEIVE, order[position - 1], *span))
        return

    active = [*order[: 2 * extra : 2], *order[2 * extra :]]
    place = active.index(rank)
    partners = [active[place ^ 2**level] for level in range(rounds)]
    # How many ranks are in each partner's sum: 2**level active ones, and their extra neighbours.
    theirs = []
    for level in range(rounds):
        first = (place >> level ^ 1) << level
        theirs.append(2**level + min(max(extra - first, 0), 2**level))
    # Each round's sum has memory of its own, since it is being sent while the next is made.
    sums = [ScratchSlots(builder, pieces, len(pieces), _ROUND_SLOTS) for _ in partners]
    scratch = Area.SCRATCH
    for span in pieces:
        slot, free = sums[0].take(span)
        action, peer = (Action.REDUCE, order[position + 1]) if paired else (Action.COPY, rank)
        made = builder.add(Step(action, peer, *slot, Area.INPUT, scratch, free, origin=span[0]))
        ours = 1 + paired
        for level, partner in enumerate(partners):
            sent = builder.add(Step(Action.SEND, partner, *slot, scratch, after=made))
            action, target, into, free = Action.REDUCE_LAST, Area.OUTPUT, span, ()
            if level + 1 < rounds:
                action, target = Action.REDUCE, scratch
                into, free = sums[level + 1].take(span)
            after, ranks = made + free, (ours, theirs[level])
            made = builder.add(
                Step(action, partner, *into, scratch, target, after, origin=slot[0], ranks=ranks)
            )
            ours += theirs[level]
            sums[level].free(slot, sent + made)
            slot = into
        if paired:
            builder.add(Step(Action.SEND, order[position + 1], *span, after=made))
