"""Proves plans right, however their steps interleave.

The steps run once, on symbols rather than numbers, in some order that their waits allow. Any two
that touch the same memory, one of them writing, must be ordered by those waits; so every other
order gives the same result.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from uccl_scheduler._graph import Graph, PlanError
from uccl_scheduler._plan import REDUCTIONS, Action, Area, Plan


class _Value(NamedTuple):
    """A range of elements, which combines these ranks' inputs from `origin` on."""

    ranks: int  # a bit for each; none if it was never written
    origin: int
    form: int = 0  # equal for sums that are bracketed alike
    final: bool = False  # an average has been divided

    def skip(self, count: int) -> "_Value":
        return _Value(self.ranks, self.origin + count, self.form, self.final) if count else self


_Ranges = list[tuple[int, _Value]]  # each value with its length


class _Memory:
    """One area. Each range has a value, its last writer and its later readers, as bit masks."""

    def __init__(self, size: int) -> None:
        self._edges = [0, size]
        self._cells = [(_Value(0, 0), 0, 0)]

    def read(self, start: int, stop: int, bit: int, done: int) -> _Ranges:
        ranges = []
        for i in self._split(start, stop):
            value, writer, readers = self._cells[i]
            if writer & done != writer:
                raise PlanError("may read memory while another step writes it")
            self._cells[i] = value, writer, readers | bit
            ranges.append((self._edges[i + 1] - self._edges[i], value))
        return ranges

    def write(self, start: int, ranges: _Ranges, bit: int, done: int) -> None:
        for length, value in ranges:
            for i in self._split(start, start + length):
                users = self._cells[i][1] | self._cells[i][2]
                if users & (done | bit) != users:
                    raise PlanError("may write memory while another step uses it")
                self._cells[i] = value.skip(self._edges[i] - start), bit, 0
            start += length

    def _split(self, start: int, stop: int) -> range:
        return range(self._cut(start), self._cut(stop)) if start < stop else range(0)

    def _cut(self, place: int) -> int:
        i = bisect_right(self._edges, place) - 1
        if self._edges[i] == place:
            return i
        value, writer, readers = self._cells[i]
        self._cells.insert(i + 1, (value.skip(place - self._edges[i]), writer, readers))
        self._edges.insert(i + 1, place)
        return i + 1


def _aligned(ours: _Ranges, theirs: _Ranges) -> Iterator[tuple[int, _Value, _Value]]:
    ours, theirs = ours[::-1], theirs[::-1]
    while ours:
        (m, a), (n, b) = ours.pop(), theirs.pop()
        length = min(m, n)
        yield length, a, b
        ours += [(m - length, a.skip(length))] if m > length else []
        theirs += [(n - length, b.skip(length))] if n > length else []


def _combine(a: _Value, b: _Value, last: bool) -> _Value:
    if not a.ranks or not b.ranks:
        raise PlanError("combines memory that nothing has written")
    if a.ranks & b.ranks:
        raise PlanError(f"counts rank {(a.ranks & b.ranks).bit_length() - 1} twice")
    if a.origin != b.origin or a.final or b.final:
        raise PlanError("combines elements that do not belong together")
    return _Value(a.ranks | b.ranks, a.origin, hash(frozenset((a.form, b.form))), last)


def _expected(plans: Sequence[Plan], rank: int) -> _Ranges:
    call, size = plans[rank].call, len(plans)
    count, name = call.count, call.collective
    if not plans[rank].sizes[Area.OUTPUT]:
        return []
    if name in REDUCTIONS:
        origin = rank * count if name == "reduce_scatter" else 0
        return [(count, _Value(2**size - 1, origin, final=size > 1))]
    if name in ("broadcast", "scatter"):
        return [(count, _Value(1 << call.root, rank * count if name == "scatter" else 0))]
    if name != "all_to_all":
        return [(count, _Value(1 << peer, 0)) for peer in range(size)]
    blocks = [plan.call.send_counts or (count,) * size for plan in plans]
    return [(b[rank], _Value(1 << p, sum(b[:rank]))) for p, b in enumerate(blocks) if b[rank]]


class _Rank:
    """A rank's areas. In place, its input and output share memory as `Communicator` allows."""

    def __init__(self, plan: Plan, in_place: bool) -> None:
        self._sizes = inputs, outputs, _ = plan.sizes
        self._areas = [(_Memory(size), 0) for size in self._sizes]
        if in_place and inputs and outputs:
            shared, offset = _Memory(max(inputs, outputs)), plan.rank * plan.call.count
            self._areas[Area.INPUT] = shared, offset * (inputs < outputs)
            self._areas[Area.OUTPUT] = shared, offset * (outputs < inputs)
        self.write(Area.INPUT, 0, [(inputs, _Value(1 << plan.rank, 0, plan.rank))], 0, 0)

    def read(self, area: Area, start: int, length: int, bit: int, done: int) -> _Ranges:
        memory, start = self._locate(area, start, length)
        return memory.read(start, start + length, bit, done)

    def write(self, area: Area, start: int, ranges: _Ranges, bit: int, done: int) -> None:
        memory, start = self._locate(area, start, sum(length for length, _ in ranges))
        memory.write(start, ranges, bit, done)

    def aliases(self, origin: int, start: int) -> bool:
        """Whether these places of the input and the output are the same memory."""
        return self._locate(Area.INPUT, origin, 0) == self._locate(Area.OUTPUT, start, 0)

    def _locate(self, area: Area, start: int, length: int) -> tuple[_Memory, int]:
        if not 0 <= start <= start + length <= self._sizes[area]:
            raise PlanError(f"leaves the bounds of its {area.name.lower()}")
        memory, offset = self._areas[area]
        return memory, offset + start


class _Execution:
    def __init__(self, plans: Sequence[Plan], graph: Graph, in_place: bool) -> None:
        self._graph = graph
        self.ranks = [_Rank(plan, in_place) for plan in plans]
        # A move is a message or a local step. It has one bit for reading its source, and the next
        # for writing its target. For each step, these are the bits of what is surely over when it
        # starts and when it ends. A send may end before its receiver has written anything.
        self._started = [0] * len(graph.steps)
        self._ended = [0] * len(graph.steps)
        self._move_count = 0
        # These are reported last, since a lost contribution makes every later weight wrong too.
        self.misweighed: list[int] = []

    def on_event(self, event: int) -> None:
        graph, number = self._graph, event // 2
        if event % 2 == 0:
            previous = graph.previous[number]
            done = 0 if previous is None else self._started[previous]
            for earlier in graph.after(number):
                done |= self._ended[earlier]
            self._started[number] = done
        elif not self._ended[number]:
            other = graph.partner.get(number, number)
            sends = graph.steps[number].action == Action.SEND
            self._move(*((number, other) if sends else (other, number)))

    def _move(self, sender: int, receiver: int) -> None:
        graph, read = self._graph, 1 << 2 * self._move_count
        bit = read << 1
        self._move_count += 1
        done = self._started[sender] | self._started[receiver]
        self._ended[sender] = done | read
        self._ended[receiver] = done | read | bit
        step, rank, at_fault = graph.steps[receiver], self.ranks[graph.ranks[receiver]], sender
        last = step.action in (Action.REDUCE_LAST, Action.COMBINE_LAST)
        origin = step.start if step.origin is None else step.origin
        copies_input = (step.action, step.source) == (Action.COPY, Area.INPUT)
        try:
            if copies_input and step.target == Area.OUTPUT and rank.aliases(origin, step.start):
                return
            ranges = self._source(sender, read, self._started[sender])
            at_fault = receiver
            if step.target == Area.INPUT:
                raise PlanError("writes the input")
            if step.action not in (Action.RECEIVE, Action.COPY, Action.WIDEN, Action.NARROW):
                place = (step.target, step.start) if sender == receiver else (step.source, origin)
                own = rank.read(*place, step.stop - step.start, bit, done)
                pairs = list(_aligned(own, ranges))
                ranges = [(n, _combine(a, b, last)) for n, a, b in pairs]
                if any(
                    (a.ranks.bit_count(), b.ranks.bit_count()) != step.ranks for _, a, b in pairs
                ):
                    self.misweighed.append(receiver)
            rank.write(step.target, step.start, ranges, bit, done | read)
        except PlanError as error:
            raise PlanError(f"{graph.name(at_fault)} {error}") from None

    def _source(self, number: int, bit: int, done: int) -> _Ranges:
        step, rank = self._graph.steps[number], self.ranks[self._graph.ranks[number]]
        origin = step.start if step.origin is None else step.origin
        return rank.read(step.source, origin, step.stop - step.start, bit, done)


def _check_results(plans: Sequence[Plan], ranks: Sequence[_Rank]) -> None:
    results = [r.read(Area.OUTPUT, 0, plans[i].sizes[1], 0, -1) for i, r in enumerate(ranks)]
    for rank, result in enumerate(results):
        expected, place = _expected(plans, rank), 0
        if sum(length for length, _ in expected) != plans[rank].sizes[Area.OUTPUT]:
            raise PlanError(f"rank {rank} expects other counts than its peers send")
        for length, got, wanted in _aligned(result, expected):
            where = f"element {place} of rank {rank}'s output"
            if lacking := wanted.ranks & ~got.ranks:
                raise PlanError(f"{where} lacks the share of rank {lacking.bit_length() - 1}")
            if (got.ranks, got.origin) != (wanted.ranks, wanted.origin):
                raise PlanError(f"{where} holds the wrong element")
            if got.final != wanted.final:
                raise PlanError(f"{where} is not finished by exactly one last step")
            place += length
        if plans[0].call.collective == "all_reduce" and any(
            a.form != b.form for _, a, b in _aligned(result, results[0])
        ):
            raise PlanError(f"ranks 0 and {rank} add in different orders, so their bits may differ")


def _check_widths(plans: Sequence[Plan], graph: Graph) -> None:
    """Where scratch memory is wider, only WIDEN enters it and only NARROW leaves it."""
    widens = plans[0].call.wide_itemsize and len(plans) > 1
    ways = {Action.WIDEN: (Area.INPUT, Area.SCRATCH), Action.NARROW: (Area.SCRATCH, Area.OUTPUT)}
    for number, step in enumerate(graph.steps):
        allowed = ways.get(step.action, (Area.SCRATCH, Area.SCRATCH))
        if (step.source, step.target) != allowed if widens else step.action in ways:
            raise PlanError(f"{graph.name(number)} mixes elements of different widths")


def _check_barrier(graph: Graph, order: Sequence[int], size: int) -> None:
    started = [1 << rank for rank in graph.ranks]
    ended = started.copy()
    known = [1 << rank for rank in range(size)]
    for event in order:
        step = event // 2
        if event % 2 == 0:
            for earlier in graph.after(step):
                started[step] |= ended[earlier]
        else:
            ended[step] = started[step] | started[graph.partner.get(step, step)]
            known[graph.ranks[step]] |= ended[step]
    for rank, others in enumerate(known):
        if others != 2**size - 1:
            raise PlanError(f"rank {rank} may leave the barrier before every rank has entered it")


def verify(plans: Sequence[Plan]) -> None:
    """Raises PlanError unless these plans, one for each rank, are right.

    That is: they cannot deadlock, no steps race, every rank gets each contribution exactly once,
    and all ranks get the same bits. This holds both in place and out of place.
    """
    if not plans or any((p.rank, p.world_size) != (r, len(plans)) for r, p in enumerate(plans)):
        raise PlanError("there must be one plan for each rank, in order")
    graph = Graph(plans)
    order = graph.order()
    _check_widths(plans, graph)
    collective = plans[0].call.collective
    if collective == "barrier":
        _check_barrier(graph, order, len(plans))
    for in_place in (False,) if collective in ("all_to_all", "broadcast") else (False, True):
        execution = _Execution(plans, graph, in_place)
        for event in order:
            execution.on_event(event)
        _check_results(plans, execution.ranks)
        if execution.misweighed:
            name = graph.name(execution.misweighed[0])
            raise PlanError(f"{name} weighs its operands by other numbers of ranks than they hold")
