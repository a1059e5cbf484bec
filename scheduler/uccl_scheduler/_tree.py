"""Pipelined trees, of which a chain is one kind.

Each host has a binary tree of its ranks, each rack one of its hosts' roots, and the racks' roots
have a last one. So a tree has no more edges between hosts, or between racks, than it must.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uccl_scheduler._builder import After, PlanBuilder, ScratchSlots, Span
from uccl_scheduler._cluster import Cluster, Nest, bytes_in_latencies, flatten
from uccl_scheduler._plan import Action, Area, Call, Step

# Scratch holds at least this many pieces, however large, so that receiving overlaps sending.
_SLOTS_MIN = 4


class Node(NamedTuple):
    """A rank's place in a tree. Children with smaller subtrees are ready sooner, so come first."""

    parent: int | None
    children: list[int]
    below: Mapping[int, int]  # how many ranks each child's subtree has


def _subtree(position: int) -> slice:
    """The positions at or below one that is not the root."""
    span = position & -position
    return slice(position - span + 1, position + span)


def _binary(position: int, size: int) -> tuple[int | None, list[int]]:
    """A position's parent and children.

    A position's height is the number of its trailing zero bits, so odd ones are leaves. Position 0
    is the root.
    """
    span = position & -position or 1 << (size - 1).bit_length()
    children = [position - span // 2] if position and span > 1 else []
    step = span // 2
    while position + step >= size:
        step //= 2
    if step:
        children.insert(0, position + step)
    if position == 0:
        return None, children
    above = position - span if position & 2 * span else position + span
    return above if above < size else position - span, children


def _arrange(members: Sequence[int], second: bool) -> Sequence[int]:
    """Orders the members by position. In the second tree, the first's leaves are inner nodes."""
    if not second:
        return members
    return [*members[1:], members[0]] if len(members) % 2 else members[::-1]


def tree_node(nest: Nest, rank: int, second: bool = False) -> Node:
    def root(members: Sequence[int]) -> int:
        return _arrange(members, second)[0]

    rack = next(rack for rack in nest if any(rank in host for host in rack))
    # The members of each level, with how many ranks each stands for.
    levels = (
        dict.fromkeys(next(host for host in rack if rank in host), 1),
        {root(host): len(host) for host in rack},
        {root([root(host) for host in hosts]): sum(map(len, hosts)) for hosts in nest},
    )
    below: dict[int, int] = {}
    for level in levels:
        members = _arrange(list(level), second)
        above, children = _binary(members.index(rank), len(members))
        for position in children:
            below[members[position]] = sum(level[member] for member in members[_subtree(position)])
        if above is not None:
            return Node(members[above], list(below), below)
    return Node(None, list(below), below)


def chain_goes_both_ways(call: Call, cluster: Cluster) -> bool:
    """Whether a ring's root should send everything twice, so that it has half as far to go."""
    saved_bytes = bytes_in_latencies(cluster, (cluster.size - 1) // 2)
    return call.collective == "broadcast" and call.count * call.itemsize < saved_bytes


def _rooted_node(builder: PlanBuilder) -> Node:
    nest = builder.cluster.nest_from(builder.call.root)
    if builder.call.algorithm == "tree":
        return tree_node(nest, builder.rank)
    root, *others = flatten(nest)
    forwards = builder.size // 2 if chain_goes_both_ways(builder.call, builder.cluster) else None
    arms = [others[: forwards - 1 : -1], others[:forwards]] if forwards else [others]
    if builder.rank == root:
        return Node(None, [arm[0] for arm in arms], {arm[0]: len(arm) for arm in arms})
    chain = [root, *next(arm for arm in arms if builder.rank in arm)]
    position = chain.index(builder.rank)
    below = dict.fromkeys(chain[position + 1 : position + 2], len(chain) - position - 1)
    return Node(chain[position - 1], list(below), below)


class _Reducer:
    """Reduces pieces towards the root, always in the order of the children.

    Receives are posted ahead for all children, and what the later ones send waits in scratch. But a
    staggered tree-turns posts a child's receive only once the piece has come from the child before.
    The sums are made in the output if `into_output` is set, and otherwise in scratch.
    """

    def __init__(
        self, builder: PlanBuilder, node: Node, pieces: list[Span], channel: int, into_output: bool
    ) -> None:
        self._builder = builder
        self._node = node
        self._channel = channel
        slots = builder.slot_count(least=_SLOTS_MIN)
        needs_scratch = node.children and not into_output
        self._sums = ScratchSlots(builder, pieces, len(pieces), slots) if needs_scratch else None
        turns = builder.stagger and builder.call.algorithm == "tree-turns"
        self._waiting = {
            child: ScratchSlots(builder, pieces, len(pieces), slots)
            for child in node.children[1:]
            if not turns
        }

    def add_piece(self, span: Span) -> After:
        """Adds a piece's steps, and returns the last: its send upwards, or its final reduction."""
        builder, channel, (parent, children, below) = self._builder, self._channel, self._node
        slot, after = self._sums.take(span) if self._sums else (span, ())
        scratch = Area.SCRATCH
        target = scratch if self._sums else Area.OUTPUT
        source, origin, summed = Area.INPUT, span[0], 1
        for child in children:
            last = parent is None and child == children[-1]
            slots = self._waiting.get(child)
            ranks = summed, below[child]
            summed += below[child]
            if slots is None:
                action = Action.REDUCE_LAST if last else Action.REDUCE
                step = Step(action, child, *slot, source, target, after, origin=origin)
            else:
                held, free = slots.take(span)
                after += builder.add(
                    Step(Action.RECEIVE, child, *held, source, scratch, free, channel=channel)
                )
                action = Action.COMBINE_LAST if last else Action.COMBINE
                step = Step(action, builder.rank, *slot, scratch, target, after, origin=held[0])
            after = builder.add(step._replace(channel=channel, ranks=ranks))
            if slots is not None:
                slots.free(held, after)
            source, origin = target, slot[0]
        if parent is not None:
            after = builder.add(
                Step(Action.SEND, parent, *slot, source, after=after, channel=channel)
            )
        if self._sums:
            self._sums.free(slot, after)
        return after


def _pass_down(
    builder: PlanBuilder, node: Node, span: Span, channel: int, area: Area, after: After
) -> None:
    """Passes a piece down. The root has it in `area` once `after` has finished."""
    if node.parent is not None:
        area = Area.OUTPUT
        after = builder.add(Step(Action.RECEIVE, node.parent, *span, channel=channel))
    for child in reversed(node.children):
        builder.add(Step(Action.SEND, child, *span, area, after=after, channel=channel))


def all_reduce(builder: PlanBuilder) -> None:
    """Two trees, each for half of the array; the leaves of one are the inner nodes of the other."""
    count = builder.call.count
    for channel, half in enumerate(builder.cut((0, count), min(2, builder.count_pieces(count)))):
        node = tree_node(builder.cluster.nest, builder.rank, second=channel == 1)
        pieces = builder.pieces(half)
        reducer = _Reducer(builder, node, pieces, channel, into_output=True)
        for span in pieces:
            _pass_down(builder, node, span, channel, Area.OUTPUT, reducer.add_piece(span))


def broadcast(builder: PlanBuilder) -> None:
    node = _rooted_node(builder)
    for span in builder.pieces((0, builder.call.count)):
        _pass_down(builder, node, span, 0, Area.INPUT, ())


def reduce(builder: PlanBuilder) -> None:
    node = _rooted_node(builder)
    pieces = builder.pieces((0, builder.call.count))
    reducer = _Reducer(builder, node, pieces, 0, into_output=node.parent is None)
    for span in pieces:
        reducer.add_piece(span)
