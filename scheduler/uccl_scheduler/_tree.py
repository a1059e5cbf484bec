"""Pipelined trees, of which a chain is one kind.

Each host has a binary tree of its ranks, each rack one of its hosts' roots, and the racks' roots
have a last one. So a tree has no more edges between hosts, or between racks, than it must.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from uccl_scheduler._cluster import Nest, flatten
from uccl_scheduler._draft import After, Draft, Slots, Span
from uccl_scheduler._plan import DEFAULT_PRIORITY, Action, Area, Step

_Member = TypeVar("_Member")


class Node(NamedTuple):
    """A rank's place in a tree. Children with less below them, so ready sooner, are first."""

    parent: int | None
    children: list[int]
    below: Mapping[int, int]  # how many ranks each child's subtree has


def _subtree(position: int) -> slice:
    """The positions at or below one that is not the root."""
    span = position & -position
    return slice(position - span + 1, position + span)


def _binary(position: int, size: int) -> tuple[int | None, list[int]]:
    """A position's parent and children.

    Its height is its trailing zeros: odd ones are leaves, and 0 is over the rest.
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


def _arrange(members: Sequence[_Member], second: bool) -> Sequence[_Member]:
    """In the second tree the leaves of the first have the even positions."""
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


def _rooted_node(draft: Draft) -> Node:
    nest = draft.cluster.nest_from(draft.call.root)
    if draft.call.algorithm == "tree":
        return tree_node(nest, draft.rank)
    chain = flatten(nest)
    position = chain.index(draft.rank)
    below = dict.fromkeys(chain[position + 1 : position + 2], len(chain) - position - 1)
    return Node(chain[position - 1] if position else None, list(below), below)


def _level(draft: Draft, leaf: bool) -> int:
    """In a staggered AllReduce, a leaf's transfers give way to those between inner nodes."""
    return DEFAULT_PRIORITY + (leaf and draft.stagger and draft.call.collective == "all_reduce")


class _Climb:
    """Reduces pieces towards the root, always in the order of the children.

    Receives are posted ahead for all, and what the later ones send waits in scratch memory. But in
    a staggered tree-turns, a piece is asked of one child once it has come from the one before.
    """

    def __init__(
        self, draft: Draft, node: Node, pieces: list[Span], channel: int, keeps: bool
    ) -> None:
        self._draft = draft
        self._node = node
        self._channel = channel
        slots = draft.slots(least=4)
        self._sums = (
            None if keeps or not node.children else Slots(draft, pieces, len(pieces), slots)
        )
        turns = draft.stagger and draft.call.algorithm == "tree-turns"
        self._waiting = {
            child: Slots(draft, pieces, len(pieces), slots)
            for child in node.children[1:]
            if not turns
        }

    def write(self, span: Span) -> After:
        """Returns the last step: the send to the parent, or the one that completes the piece."""
        draft, channel, (parent, children, below) = self._draft, self._channel, self._node
        room, after = self._sums.take(span) if self._sums else (span, ())
        target = Area.SCRATCH if self._sums else Area.OUTPUT
        source, origin, summed = Area.INPUT, span[0], 1
        for child in children:
            last = parent is None and child == children[-1]
            slots, level = self._waiting.get(child), _level(draft, below[child] == 1)
            ranks = summed, below[child]
            summed += below[child]
            if slots is None:
                action = Action.REDUCE_LAST if last else Action.REDUCE
                step = Step(
                    action, child, *room, source, target, after, level, channel, origin, ranks
                )
            else:
                held, free = slots.take(span)
                after += draft.add(
                    Step(Action.RECEIVE, child, *held, source, Area.SCRATCH, free, level, channel)
                )
                action = Action.COMBINE_LAST if last else Action.COMBINE
                step = Step(
                    action,
                    draft.rank,
                    *room,
                    Area.SCRATCH,
                    target,
                    after,
                    channel=channel,
                    origin=held[0],
                    ranks=ranks,
                )
            after = draft.add(step)
            if slots is not None:
                slots.free(held, after)
            source, origin = target, room[0]
        if parent is not None:
            level = _level(draft, not children)
            after = draft.add(
                Step(Action.SEND, parent, *room, source, Area.OUTPUT, after, level, channel)
            )
        if self._sums:
            self._sums.free(room, after)
        return after


def _descend(draft: Draft, node: Node, span: Span, channel: int, area: Area, after: After) -> None:
    """Passes a piece down. The root has it in `area` once `after` has finished."""
    if node.parent is not None:
        area = Area.OUTPUT
        level = _level(draft, not node.children)
        after = draft.add(Step(Action.RECEIVE, node.parent, *span, priority=level, channel=channel))
    for child in reversed(node.children):
        level = _level(draft, node.below[child] == 1)
        draft.add(
            Step(Action.SEND, child, *span, area, after=after, priority=level, channel=channel)
        )


def all_reduce(draft: Draft) -> None:
    """Two trees, each for half of the array; the leaves of one are the inner nodes of the other."""
    count = draft.call.count
    for channel, half in enumerate(draft.cut((0, count), min(2, draft.chunks_in(count)))):
        node = tree_node(draft.cluster.nest, draft.rank, second=channel == 1)
        pieces = draft.pieces(half)
        climb = _Climb(draft, node, pieces, channel, keeps=True)
        for span in pieces:
            _descend(draft, node, span, channel, Area.OUTPUT, climb.write(span))


def broadcast(draft: Draft) -> None:
    node = _rooted_node(draft)
    for span in draft.pieces((0, draft.call.count)):
        _descend(draft, node, span, 0, Area.INPUT, ())


def reduce(draft: Draft) -> None:
    node = _rooted_node(draft)
    pieces = draft.pieces((0, draft.call.count))
    climb = _Climb(draft, node, pieces, 0, keeps=node.parent is None)
    for span in pieces:
        climb.write(span)
