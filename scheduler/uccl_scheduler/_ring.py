"""Pipelined rings.

An array is cut into rounds, each round into one segment per rank, and each segment into slices,
which are the ring's pieces. A slice goes round the ring once to be reduced and once more to be
shared, and leaves a rank as soon as it has arrived there. A round is finished before the next
begins, so a slice is still in cache when it is sent on, while the other slices of its segment keep
the link busy.

No receive of an AllReduce waits for anything, even in place: the message that overwrites a range
can only exist once this rank's earlier send of that range has been received.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from math import gcd

from uccl_scheduler._builder import After, PlanBuilder, ScratchSlots, Span, divide_up
from uccl_scheduler._cluster import Cluster, bytes_in_latencies
from uccl_scheduler._plan import DEFAULT_PRIORITY, QUEUE_DEPTH, Action, Area, Step

# The usual slices of a segment, so that a link has the next to send while one is on its way.
SLICES = 4
# A segment must last until its first slice has crossed a loaded hop, which takes so many latencies.
_HOP_LATENCIES = 4
# Each further ring adds steps and flows, but no bandwidth.
_RINGS_MAX = 4
# The partitions of a hierarchical AllReduce: enough to give each NIC of a large host a leader.
_PARTITIONS_MAX = 8
# A plan has four steps for each ring and rank, so more ranks than this use only two rings.
_FOUR_RINGS_RANKS_MAX = 1024


class Ring:
    """An AllReduce of one span among two or more members, seen from the one at `position`.

    `weights` is how many ranks each member stands for, if that is not one.
    """

    def __init__(
        self,
        builder: PlanBuilder,
        members: Sequence[int],
        position: int,
        span: Span,
        weights: Sequence[int] = (),
    ) -> None:
        self._builder = builder
        self._size = size = len(members)
        weights = weights or [1] * size
        behind = accumulate(weights[position - hop] for hop in range(1, size))
        self._ranks = [(weights[position], ranks) for ranks in behind] + [(1, 1)] * (size - 1)
        self._position = position
        self._following = members[(position + 1) % size]
        self._preceding = members[position - 1]
        wanted = builder.count_pieces(divide_up(span[1] - span[0], size))
        hop_bytes = bytes_in_latencies(builder.cluster, _HOP_LATENCIES)
        slices = min(max(SLICES, hop_bytes // builder.piece_bytes), QUEUE_DEPTH)
        rounds = divide_up(wanted, slices)
        self._slices = divide_up(wanted, rounds)
        self.pieces = builder.cut(span, rounds * size * self._slices)

    def order(self, first: int) -> list[int]:
        """The pieces, each round starting with the segment `first` places ahead and going back."""
        size, slices = self._size, self._slices
        return [
            base + (self._position + first - hop) % size * slices + i
            for base in range(0, len(self.pieces), size * slices)
            for hop in range(size)
            for i in range(slices)
        ]

    def add_steps(
        self, channel: int, ready: Mapping[int, After] | None = None, favoured: bool = False
    ) -> dict[int, After]:
        """Adds the steps, and returns those that complete each piece.

        This rank contributes its input or, with `ready`, what those steps leave in the output.
        If `favoured`, its first hop has a higher priority than those of other rings.
        """
        fields, pieces, slices, size = self._builder.fields, self.pieces, self._slices, self._size
        following, preceding = self._following, self._preceding
        arrivals = [Action.REDUCE] * (size - 2) + [Action.REDUCE_LAST]
        arrivals += [Action.RECEIVE] * (size - 1)
        send, result = Action.SEND, Area.OUTPUT
        last = len(self._builder) - 1
        own = Area.INPUT if ready is None else result
        done: dict[int, After] = {}
        for base in range(0, len(pieces), size * slices):
            for hop, (arrival, ranks) in enumerate(zip(arrivals, self._ranks, strict=True)):
                leaving = base + (self._position - hop) % size * slices
                coming = base + (self._position - hop - 1) % size * slices
                source = result if hop else own
                rest = DEFAULT_PRIORITY - (favoured and not base and not hop), channel, None, ranks
                for i in range(slices):
                    after = done[leaving + i] if hop else ready[leaving + i] if ready else ()
                    needed = ready[coming + i] if ready and hop < size - 1 else ()
                    (a, b), (c, d) = pieces[leaving + i], pieces[coming + i]
                    # Among thousands of ranks, making each Step would take most of the time.
                    fields += (send, following, a, b, source, result, after, *rest)
                    fields += (arrival, preceding, c, d, own, result, needed, *rest)
                    last += 2
                    done[coming + i] = (last,)
        return done


def all_reduce(builder: PlanBuilder) -> None:
    order = builder.cluster.order
    Ring(builder, order, order.index(builder.rank), (0, builder.call.count)).add_steps(0)


def strides(cluster: Cluster) -> list[int]:
    """The distance between neighbours in each of several rings.

    Only 1 and -1 enter each rack and host once, so others are used only where there are neither.
    """
    size = cluster.size
    flat = len(cluster.nest) == 1 and len(cluster.host_groups) in (1, size)
    flat = flat and size <= _FOUR_RINGS_RANKS_MAX
    lengths = (n for n in range(1, size // 2 + 1 if flat else 2) if gcd(n, size) == 1)
    return [n * way for n in islice(lengths, _RINGS_MAX // 2) for way in (1, -1)][: size - 1] or [1]


def multi_ring_all_reduce(builder: PlanBuilder) -> None:
    """Rings with different neighbours, each for a part of the array.

    With staggering, every other ring has its first hop served first, and so runs half a hop ahead.
    """
    order, size = builder.cluster.order, builder.size
    steps = strides(builder.cluster)
    for channel, span in enumerate(builder.cut((0, builder.call.count), len(steps))):
        members = [order[i * steps[channel] % size] for i in range(size)]
        ring = Ring(builder, members, members.index(builder.rank), span)
        ring.add_steps(channel, favoured=builder.stagger and channel % 2 == 0)


def partition_count(cluster: Cluster) -> int:
    return min(_PARTITIONS_MAX, *map(len, cluster.groups))


def hierarchical_all_reduce(builder: PlanBuilder) -> None:
    """Each group reduces to a leader, the leaders run a ring, and each leader shares the result.

    The array is cut into partitions with different leaders, so that all the NICs of a host carry
    some of what leaves it. Each partition has three channels: the ring's, inward and outward.
    """
    groups = builder.cluster.groups
    if len(groups) == 1:
        all_reduce(builder)
        return
    position, group = next((i, g) for i, g in enumerate(groups) if builder.rank in g)
    weights = [len(members) for members in groups]
    spans = builder.cut((0, builder.call.count), partition_count(builder.cluster))
    for partition, span in enumerate(spans):
        ring = Ring(builder, [members[partition] for members in groups], position, span, weights)
        if len(group) == 1:
            ring.add_steps(3 * partition)
        else:
            _through_leader(builder, ring, group, partition)


def _through_leader(builder: PlanBuilder, ring: Ring, group: list[int], partition: int) -> None:
    # Pieces go round the group to end at its leader, in the order in which the ring needs them,
    # and results go round from the leader in the order in which it has them.
    place = group.index(builder.rank)
    following, preceding = group[(place + 1) % len(group)], group[place - 1]
    hops = (place - partition) % len(group)
    inward, outward = 3 * partition + 1, 3 * partition + 2
    ranks = 1, (hops - 1) % len(group)
    held: dict[int, After] = {}
    for piece in ring.order(0):
        a, b = ring.pieces[piece]
        if hops != 1:
            held[piece] = builder.add(
                Step(Action.REDUCE, preceding, a, b, Area.INPUT, channel=inward, ranks=ranks)
            )
        if hops != 0:
            source, after = (Area.INPUT, ()) if hops == 1 else (Area.OUTPUT, held[piece])
            builder.add(Step(Action.SEND, following, a, b, source, after=after, channel=inward))
    if hops == 0:
        held = ring.add_steps(3 * partition, held)
    for piece in ring.order(1):
        a, b = ring.pieces[piece]
        if hops != 0:
            held[piece] = builder.add(Step(Action.RECEIVE, preceding, a, b, channel=outward))
        if hops != len(group) - 1:
            builder.add(Step(Action.SEND, following, a, b, after=held[piece], channel=outward))


def _rounds(builder: PlanBuilder) -> list[list[Span]]:
    """The slices of one rank's block, by round."""
    pieces = builder.pieces((0, builder.call.count))
    return [pieces[first : first + SLICES] for first in range(0, len(pieces), SLICES)]


def _blocks_behind(builder: PlanBuilder) -> list[int]:
    """This rank, the one before it in the ring, and so on."""
    order = builder.cluster.order
    position = order.index(builder.rank)
    return [order[position - hop] for hop in range(builder.size)]


def all_gather(builder: PlanBuilder) -> None:
    count, behind = builder.call.count, _blocks_behind(builder)
    following, preceding, own = behind[-1], behind[1], builder.rank * count
    for slices in _rounds(builder):
        for a, b in slices:
            sent = builder.add(Step(Action.SEND, following, a, b, Area.INPUT))
            builder.copy((own + a, own + b), a, sent if len(slices) > 1 else ())
        for owner in behind[1:]:
            for a, b in slices:
                span = (owner * count + a, owner * count + b)
                arrived = builder.add(Step(Action.RECEIVE, preceding, *span))
                if owner != following:
                    builder.add(Step(Action.SEND, following, *span, after=arrived))


def reduce_scatter(builder: PlanBuilder) -> None:
    count, behind = builder.call.count, _blocks_behind(builder)
    following, preceding = behind[-1], behind[1]
    rounds = _rounds(builder)
    pieces = [span for slices in rounds for span in slices]
    # One hop's slices are received while those of the hop before are still being sent.
    uses = len(pieces) * (builder.size - 2)
    slots = ScratchSlots(builder, pieces, uses, builder.slot_count(least=2 * SLICES))
    reduce, last, given, scratch = Action.REDUCE, Action.REDUCE_LAST, Area.INPUT, Area.SCRATCH
    for slices in rounds:
        for a, b in slices:
            first = preceding * count
            builder.add(Step(Action.SEND, following, first + a, first + b, given))
        for hops, owner in enumerate(behind[2:], 1):
            for span in slices:
                slot, free = slots.take(span)
                origin, ranks = owner * count + span[0], (1, hops)
                reduced = builder.add(
                    Step(reduce, preceding, *slot, given, scratch, free, origin=origin, ranks=ranks)
                )
                slots.free(
                    slot, builder.add(Step(Action.SEND, following, *slot, scratch, after=reduced))
                )
        for a, b in slices:
            origin, ranks = builder.rank * count + a, (1, builder.size - 1)
            builder.add(Step(last, preceding, a, b, given, origin=origin, ranks=ranks))
