"""Pipelined rings.

An array is cut into rounds, each round into one segment per rank, and each segment into slices.
A slice goes round the ring once to be reduced and once more to be shared, and leaves a rank as soon
as it has arrived there. A round is finished before the next begins, so a slice is still in cache
when it is sent on, while the other slices of its segment keep the link busy.

No receive of an AllReduce waits for anything, even in place: the message that overwrites a range
can only exist once this rank's earlier send of that range has been received.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from math import gcd

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._draft import SLOTS, After, Draft, Slots, Span, divide_up
from uccl_scheduler._plan import DEFAULT_PRIORITY, Action, Area, Step

SLICES = 4
RINGS_MAX = 4
LANES_MAX = 8
# Each ring takes four steps a rank, so more ranks than this make do with two.
_FOUR_RINGS_RANKS_MAX = 1024


class Ring:
    """An AllReduce of one span among two or more members, seen from the one at `position`.

    `shares` is how many ranks each member stands for, if that is not one.
    """

    def __init__(
        self,
        draft: Draft,
        members: Sequence[int],
        position: int,
        span: Span,
        shares: Sequence[int] = (),
    ) -> None:
        self._draft = draft
        self._size = size = len(members)
        shares = shares or [1] * size
        behind = accumulate(shares[position - hop] for hop in range(1, size))
        self._ranks = [(shares[position], ranks) for ranks in behind] + [(1, 1)] * (size - 1)
        self._position = position
        self._following = members[(position + 1) % size]
        self._preceding = members[position - 1]
        wanted = draft.chunks_in(divide_up(span[1] - span[0], size))
        # A segment must last until its first slice has crossed a loaded hop.
        slices = min(max(SLICES, draft.covering(4) // draft.chunk), SLOTS)
        rounds = divide_up(wanted, slices)
        self._slices = divide_up(wanted, rounds)
        self.pieces = draft.cut(span, rounds * size * self._slices)

    def order(self, first: int) -> list[int]:
        """The pieces, each round starting with the segment `first` places ahead and going back."""
        size, slices = self._size, self._slices
        return [
            base + (self._position + first - hop) % size * slices + i
            for base in range(0, len(self.pieces), size * slices)
            for hop in range(size)
            for i in range(slices)
        ]

    def write(
        self, channel: int, ready: Mapping[int, After] | None = None, lead: bool = False
    ) -> dict[int, After]:
        """Adds the steps, and returns those that complete each piece.

        This rank's share is its input or, with `ready`, what those steps leave in the output.
        With `lead`, its first hop goes before those of other rings.
        """
        fields, pieces, slices, size = self._draft.fields, self.pieces, self._slices, self._size
        following, preceding = self._following, self._preceding
        arrivals = [Action.REDUCE] * (size - 2) + [Action.REDUCE_LAST]
        arrivals += [Action.RECEIVE] * (size - 1)
        send, result = Action.SEND, Area.OUTPUT
        last = len(self._draft) - 1
        own = Area.INPUT if ready is None else result
        done: dict[int, After] = {}
        for base in range(0, len(pieces), size * slices):
            for hop, (arrival, ranks) in enumerate(zip(arrivals, self._ranks, strict=True)):
                leaving = base + (self._position - hop) % size * slices
                coming = base + (self._position - hop - 1) % size * slices
                source = result if hop else own
                rest = DEFAULT_PRIORITY - (lead and not base and not hop), channel, None, ranks
                for i in range(slices):
                    after = done[leaving + i] if hop else ready[leaving + i] if ready else ()
                    needed = ready[coming + i] if ready and hop < size - 1 else ()
                    (a, b), (c, d) = pieces[leaving + i], pieces[coming + i]
                    # Among thousands of ranks, making each Step would be most of the time.
                    fields += (send, following, a, b, source, result, after, *rest)
                    fields += (arrival, preceding, c, d, own, result, needed, *rest)
                    last += 2
                    done[coming + i] = (last,)
        return done


def all_reduce(draft: Draft) -> None:
    order = draft.cluster.order
    Ring(draft, order, order.index(draft.rank), (0, draft.call.count)).write(0)


def strides(cluster: Cluster) -> list[int]:
    """How far each of several rings steps. Only 1 and -1 keep within racks and hosts."""
    size = cluster.size
    flat = len(cluster.nest) == 1 and len(cluster.host_groups) in (1, size)
    flat = flat and size <= _FOUR_RINGS_RANKS_MAX
    lengths = (n for n in range(1, size // 2 + 1 if flat else 2) if gcd(n, size) == 1)
    return [n * way for n in islice(lengths, RINGS_MAX // 2) for way in (1, -1)][: size - 1] or [1]


def multi_ring_all_reduce(draft: Draft) -> None:
    """Rings with different neighbours, each for a part of the array.

    Staggered, every other ring has its first hop served first, and so runs half a hop ahead.
    """
    order, size = draft.cluster.order, draft.size
    steps = strides(draft.cluster)
    for channel, span in enumerate(draft.cut((0, draft.call.count), len(steps))):
        members = [order[i * steps[channel] % size] for i in range(size)]
        ring = Ring(draft, members, members.index(draft.rank), span)
        ring.write(channel, lead=draft.stagger and channel % 2 == 0)


def lanes(cluster: Cluster) -> int:
    return min(LANES_MAX, *map(len, cluster.groups))


def hierarchical_all_reduce(draft: Draft) -> None:
    """Each group reduces a part of the array to a leader, the leaders ring, and each group shares.

    Every part has other leaders, so that all the NICs of a host carry some of what leaves it.
    """
    groups = draft.cluster.groups
    if len(groups) == 1:
        all_reduce(draft)
        return
    position, group = next((i, g) for i, g in enumerate(groups) if draft.rank in g)
    shares = [len(members) for members in groups]
    for lane, span in enumerate(draft.cut((0, draft.call.count), lanes(draft.cluster))):
        ring = Ring(draft, [members[lane] for members in groups], position, span, shares)
        if len(group) == 1:
            ring.write(3 * lane)
        else:
            _through_leader(draft, ring, group, lane)


def _through_leader(draft: Draft, ring: Ring, group: list[int], lane: int) -> None:
    # Pieces go round the group to end at its leader, in the order in which the ring needs them,
    # and results go round from the leader in the order in which it has them.
    place = group.index(draft.rank)
    following, preceding = group[(place + 1) % len(group)], group[place - 1]
    hops = (place - lane) % len(group)
    inward, outward = 3 * lane + 1, 3 * lane + 2
    ranks = 1, (hops - 1) % len(group)
    held: dict[int, After] = {}
    for piece in ring.order(0):
        a, b = ring.pieces[piece]
        if hops != 1:
            held[piece] = draft.add(
                Step(Action.REDUCE, preceding, a, b, Area.INPUT, channel=inward, ranks=ranks)
            )
        if hops != 0:
            source, after = (Area.INPUT, ()) if hops == 1 else (Area.OUTPUT, held[piece])
            draft.add(Step(Action.SEND, following, a, b, source, after=after, channel=inward))
    if hops == 0:
        held = ring.write(3 * lane, held)
    for piece in ring.order(1):
        a, b = ring.pieces[piece]
        if hops != 0:
            held[piece] = draft.add(Step(Action.RECEIVE, preceding, a, b, channel=outward))
        if hops != len(group) - 1:
            draft.add(Step(Action.SEND, following, a, b, after=held[piece], channel=outward))


def _rounds(draft: Draft) -> list[list[Span]]:
    """The slices of one rank's block, by round."""
    pieces = draft.pieces((0, draft.call.count))
    return [pieces[first : first + SLICES] for first in range(0, len(pieces), SLICES)]


def _blocks_behind(draft: Draft) -> list[int]:
    """This rank, the one before it in the ring, and so on."""
    order = draft.cluster.order
    position = order.index(draft.rank)
    return [order[position - hop] for hop in range(draft.size)]


def all_gather(draft: Draft) -> None:
    count, behind = draft.call.count, _blocks_behind(draft)
    following, preceding, own = behind[-1], behind[1], draft.rank * count
    for slices in _rounds(draft):
        for a, b in slices:
            sent = draft.add(Step(Action.SEND, following, a, b, Area.INPUT))
            draft.copy((own + a, own + b), a, sent if len(slices) > 1 else ())
        for owner in behind[1:]:
            for a, b in slices:
                span = (owner * count + a, owner * count + b)
                arrived = draft.add(Step(Action.RECEIVE, preceding, *span))
                if owner != following:
                    draft.add(Step(Action.SEND, following, *span, after=arrived))


def reduce_scatter(draft: Draft) -> None:
    count, behind = draft.call.count, _blocks_behind(draft)
    following, preceding = behind[-1], behind[1]
    rounds = _rounds(draft)
    pieces = [span for slices in rounds for span in slices]
    # One hop's slices are received while those of the hop before are still being sent.
    slots = Slots(draft, pieces, len(pieces) * (draft.size - 2), draft.slots(least=2 * SLICES))
    reduce, given, scratch = Action.REDUCE, Area.INPUT, Area.SCRATCH
    for slices in rounds:
        for a, b in slices:
            first = preceding * count
            draft.add(Step(Action.SEND, following, first + a, first + b, given))
        for hops, owner in enumerate(behind[2:], 1):
            for span in slices:
                room, free = slots.take(span)
                origin, ranks = owner * count + span[0], (1, hops)
                reduced = draft.add(
                    Step(reduce, preceding, *room, given, scratch, free, origin=origin, ranks=ranks)
                )
                slots.free(
                    room, draft.add(Step(Action.SEND, following, *room, scratch, after=reduced))
                )
        for a, b in slices:
            origin, ranks = draft.rank * count + a, (1, draft.size - 1)
            draft.add(Step(Action.REDUCE_LAST, preceding, a, b, given, origin=origin, ranks=ranks))
