"""Pipelined rings.

An array is cut into one segment for each rank, its owner, and each segment into slices, which are
the ring's pieces. A slice travels to its owner to be reduced and back to be shared, and leaves a
rank as soon as it has arrived there. A long segment goes in rounds of some slices each.

Large segments go one way round the ring. Small ones spend their time waiting for hops, so they are
reduced along two arms, which meet at the owner, and shared along both. That sends the same bytes in
half as many hops.

No receive of an AllReduce waits for anything, even in place: the message that overwrites a range
can only exist once this rank's earlier send of that range has been received.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice
from math import gcd
from typing import NamedTuple

from uccl_scheduler._builder import After, PlanBuilder, ScratchSlots, Span, divide_up
from uccl_scheduler._cluster import Cluster
from uccl_scheduler._plan import DEFAULT_PRIORITY, Action, Area, Step

# The usual slices of a segment, so that a link has the next to send while one is on its way.
SLICES = 4
# A round keeps a link busy for this long, which covers a hop to a host that is a millisecond late.
_ROUND_SECONDS = 2e-3
# Segments up to this size go both ways; at 400 Gbit/s one lasts less than a hop across a fabric. It
# sets the order of sums, so it must not depend on the links.
_BOTH_WAYS_BYTES_MAX = 512 << 10
# Each further ring adds steps and flows, but no bandwidth.
_RINGS_MAX = 4
# The partitions of a hierarchical AllReduce: enough to give each NIC of a large host a leader.
_PARTITIONS_MAX = 8
# A plan has four steps for each ring and rank, so more ranks than this use only two rings.
_FOUR_RINGS_RANKS_MAX = 1024


class Arm(NamedTuple):
    """The way that slices take to their owner, or from it."""

    way: int  # 1 is forwards round the ring, and -1 backwards
    hops: int


def arms_of(size: int, segment_bytes: int) -> list[Arm]:
    """The arms of a ring of this many members. The first is the longest."""
    if size < 3 or segment_bytes > _BOTH_WAYS_BYTES_MAX:
        return [Arm(1, size - 1)]
    return [Arm(1, size // 2), Arm(-1, (size - 1) // 2)]


def _hops(arms: Sequence[Arm]) -> Iterator[tuple[int, Arm]]:
    """Each hop of each arm, counted from 0, in the order in which they happen."""
    return ((hop, arm) for hop in range(arms[0].hops) for arm in arms if hop < arm.hops)


def _round_slices(builder: PlanBuilder) -> int:
    """The most slices of a segment that go in one round."""
    if builder.cluster.cores:  # On one machine it matters more that a slice stays in the cache.
        return SLICES
    wanted = int(builder.cluster.rate / 8 * _ROUND_SECONDS) // builder.piece_bytes
    return min(max(SLICES, wanted), builder.queue_depth)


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
        self._position = position
        self._neighbours = {way: members[(position + way) % size] for way in (1, -1)}
        segment = divide_up(span[1] - span[0], size)
        self._arms = arms_of(size, segment * builder.call.itemsize)
        weights = weights or [1] * size
        self._weight = weights[position]
        # For each way, how many ranks are in the sum that arrives at each hop.
        self._summed = {
            way: [*accumulate(weights[(position - way * (1 + hop)) % size] for hop in range(hops))]
            for way, hops in self._arms
        }
        wanted = builder.count_pieces(segment)
        self._rounds = divide_up(wanted, _round_slices(builder))
        self._slices = divide_up(wanted, self._rounds)
        self.pieces = builder.cut(span, size * self._rounds * self._slices)

    def _slices_of(self, ahead: int, number: int) -> range:
        """The pieces, in the round of this number, of the owner that is so many places ahead."""
        first = ((self._position + ahead + 1) % self._size * self._rounds + number) * self._slices
        return range(first, first + self._slices)

    def _in_order(self, owners: Sequence[int]) -> list[int]:
        rounds = range(self._rounds)
        return [piece for n in rounds for ahead in owners for piece in self._slices_of(ahead, n)]

    def needed_order(self) -> list[int]:
        """The pieces, in the order in which this member contributes to them."""
        return self._in_order([arm.way * (arm.hops - hop) for hop, arm in _hops(self._arms)] + [0])

    def done_order(self) -> list[int]:
        """The pieces, in the order in which this member gets their results."""
        return self._in_order([0] + [-arm.way * (hop + 1) for hop, arm in _hops(self._arms)])

    def add_steps(self, channel: int, ready: Mapping[int, After] | None = None) -> dict[int, After]:
        """Adds the steps, and returns those that complete each piece.

        This rank contributes its input or, with `ready`, what those steps leave in the output.
        """
        done: dict[int, After] = {}
        for number in range(self._rounds):
            self._reduce(number, channel, ready, done)
            self._share(number, channel, done)
        return done

    def _reduce(
        self, number: int, channel: int, ready: Mapping[int, After] | None, done: dict[int, After]
    ) -> None:
        fields, pieces, last = self._builder.fields, self.pieces, len(self._builder) - 1
        send, result = Action.SEND, Area.OUTPUT
        own = Area.INPUT if ready is None else result
        for hop, (way, hops) in _hops(self._arms):
            to, origin = self._neighbours[way], self._neighbours[-way]
            source, ends = result if hop else own, hop == hops - 1
            arrival = Action.REDUCE_LAST if ends and len(self._arms) == 1 else Action.REDUCE
            rest = DEFAULT_PRIORITY, channel, None, (self._weight, self._summed[way][hop])
            outgoing = self._slices_of(way * (hops - hop), number)
            incoming = self._slices_of(way * (hops - hop - 1), number)
            for leaving, coming in zip(outgoing, incoming, strict=True):
                after = done[leaving] if hop else ready[leaving] if ready else ()
                # Among thousands of ranks, making each Step would take most of the time.
                fields += (send, to, *pieces[leaving], source, result, after, *rest)
                last += 1
                if way == 1 or not ends:
                    needed = ready[coming] if ready else ()
                    fields += (arrival, origin, *pieces[coming], own, result, needed, *rest)
                    last += 1
                    done[coming] = (last,)
        if len(self._arms) == 2:
            ranks = self._weight + self._summed[1][-1], self._summed[-1][-1]
            for piece in self._slices_of(0, number):
                done[piece] = _join_arms(
                    self._builder, self._neighbours[1], pieces[piece], done[piece], ranks, channel
                )

    def _share(self, number: int, channel: int, done: dict[int, After]) -> None:
        fields, pieces, last = self._builder.fields, self.pieces, len(self._builder) - 1
        send, receive, result = Action.SEND, Action.RECEIVE, Area.OUTPUT
        rest = DEFAULT_PRIORITY, channel, None, (1, 1)
        for hop, (way, _) in _hops(self._arms):
            to, origin = self._neighbours[way], self._neighbours[-way]
            outgoing = self._slices_of(-way * hop, number)
            incoming = self._slices_of(-way * (hop + 1), number)
            for leaving, coming in zip(outgoing, incoming, strict=True):
                fields += (send, to, *pieces[leaving], result, result, done[leaving], *rest)
                fields += (receive, origin, *pieces[coming], result, result, (), *rest)
                last += 2
                done[coming] = (last,)


def _join_arms(
    builder: PlanBuilder, peer: int, span: Span, after: After, ranks: tuple[int, int], channel: int
) -> After:
    """Adds the second arm's sum, from `peer`, to the first's, which `after` leaves in the output.

    It waits in scratch memory, so that its buffer can be posted ahead whichever arm is faster.
    """
    scratch, first = Area.SCRATCH, builder.scratch
    builder.scratch += span[1] - span[0]
    after += builder.add(
        Step(Action.RECEIVE, peer, first, builder.scratch, scratch, scratch, channel=channel)
    )
    step = Step(Action.COMBINE_LAST, builder.rank, *span, scratch, after=after, channel=channel)
    return builder.add(step._replace(origin=first, ranks=ranks))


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
    """Rings with different neighbours, each for a part of the array."""
    order, size = builder.cluster.order, builder.size
    steps = strides(builder.cluster)
    for channel, span in enumerate(builder.cut((0, builder.call.count), len(steps))):
        members = [order[i * steps[channel] % size] for i in range(size)]
        Ring(builder, members, members.index(builder.rank), span).add_steps(channel)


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
    for piece in ring.needed_order():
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
    for piece in ring.done_order():
        a, b = ring.pieces[piece]
        if hops != 0:
            held[piece] = builder.add(Step(Action.RECEIVE, preceding, a, b, channel=outward))
        if hops != len(group) - 1:
            builder.add(Step(Action.SEND, following, a, b, after=held[piece], channel=outward))


def _rounds(builder: PlanBuilder, slices: int) -> list[list[Span]]:
    """The slices of one rank's block, by round."""
    pieces = builder.pieces((0, builder.call.count))
    return [pieces[first : first + slices] for first in range(0, len(pieces), slices)]


def _ranks_ahead(builder: PlanBuilder) -> list[int]:
    """This rank, the next in the ring, and so on. Negative indexes give those behind."""
    order = builder.cluster.order
    position = order.index(builder.rank)
    return order[position:] + order[:position]


def all_gather(builder: PlanBuilder) -> None:
    count, ahead = builder.call.count, _ranks_ahead(builder)
    arms, own = arms_of(builder.size, count * builder.call.itemsize), builder.rank * count
    for slices in _rounds(builder, _round_slices(builder)):
        for a, b in slices:
            sent: After = ()
            for arm in arms:
                sent += builder.add(Step(Action.SEND, ahead[arm.way], a, b, Area.INPUT))
            builder.copy((own + a, own + b), a, sent if len(slices) > 1 else ())
        for hop, (way, hops) in _hops(arms):
            first = ahead[-way * (hop + 1)] * count
            for a, b in slices:
                arrived = builder.add(Step(Action.RECEIVE, ahead[-way], first + a, first + b))
                if hop < hops - 1:
                    builder.add(Step(Action.SEND, ahead[way], first + a, first + b, after=arrived))


def reduce_scatter(builder: PlanBuilder) -> None:
    count, ahead = builder.call.count, _ranks_ahead(builder)
    arms = arms_of(builder.size, count * builder.call.itemsize)
    # One hop's slices are received while those of the hop before are still being sent.
    slot_count = builder.slot_count(least=2 * SLICES)
    rounds = _rounds(builder, min(_round_slices(builder), slot_count // 2))
    pieces = [span for slices in rounds for span in slices]
    slots = ScratchSlots(builder, pieces, len(pieces) * (builder.size - 1 - len(arms)), slot_count)
    reduce, given, scratch = Action.REDUCE, Area.INPUT, Area.SCRATCH
    for slices in rounds:
        for hop, (way, hops) in _hops(arms):
            first, ranks = ahead[way * (hops - hop)] * count, (1, hop)
            for a, b in slices:
                if not hop:
                    builder.add(Step(Action.SEND, ahead[way], first + a, first + b, given))
                    continue
                slot, free = slots.take((a, b))
                origin, peer = first + a, ahead[-way]
                after = builder.add(
                    Step(reduce, peer, *slot, given, scratch, free, origin=origin, ranks=ranks)
                )
                sent = builder.add(Step(Action.SEND, ahead[way], *slot, scratch, after=after))
                slots.free(slot, sent)
        action, ranks = Action.REDUCE_LAST if len(arms) == 1 else reduce, (1, arms[0].hops)
        for a, b in slices:
            origin = builder.rank * count + a
            after = builder.add(Step(action, ahead[-1], a, b, given, origin=origin, ranks=ranks))
            if len(arms) == 2:
                _join_arms(builder, ahead[1], (a, b), after, (sum(ranks), arms[1].hops), 0)
