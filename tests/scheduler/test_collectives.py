import random
from collections import defaultdict

import numpy as np
import pytest

import uccl_scheduler
from uccl_scheduler import Action, Area, _ring


class Interpreter:
    """Runs the plans of all ranks in a random order that they allow, reading data when it moves."""

    def __init__(self, plans, inputs, in_place, seed):
        self.plans = plans
        self.random = random.Random(seed)
        self.areas = [
            {
                Area.INPUT: array,
                Area.OUTPUT: array if in_place else np.full_like(array, -1),
                Area.SCRATCH: np.full(plan.scratch, -1),
            }
            for plan, array in zip(plans, inputs, strict=True)
        ]
        self.finished = set()
        self.heard = {}  # step: the ranks that must have started for it to finish
        self.queues = defaultdict(list)
        for plan in plans:
            for index, step in enumerate(plan.steps):
                kind = step.action if step.action in (Action.SEND, Action.COPY) else Action.RECEIVE
                self.queues[plan.rank, step.peer, kind].append((plan.rank, index))

    def step(self, name):
        return self.plans[name[0]].steps[name[1]]

    def waits(self, name):
        return [(name[0], index) for index in self.step(name).after]

    def started(self, key):
        for name in self.queues.get(key, []):
            if not self.finished.issuperset(self.waits(name)):
                return
            yield name

    def possible(self):
        for rank, peer, kind in self.queues:
            mine = self.started((rank, peer, kind))
            if kind == Action.COPY:
                yield from ((name, name) for name in mine)
            elif kind == Action.SEND:
                yield from zip(mine, self.started((peer, rank, Action.RECEIVE)), strict=False)

    def view(self, name, area):
        step = self.step(name)
        return self.areas[name[0]][getattr(step, area)][step.start : step.stop]

    def run(self):
        while moves := [move for move in self.possible() if move[0] not in self.finished]:
            for sender, receiver in self.random.sample(moves, self.random.randint(1, len(moves))):
                data = self.view(sender, "source").copy()
                assert data.shape == self.view(receiver, "target").shape
                if self.step(receiver).action in (Action.REDUCE, Action.REDUCE_LAST):
                    data += self.view(receiver, "source")
                if self.step(receiver).action == Action.REDUCE_LAST:
                    data = -data  # Stands for an average's division, which must happen once.
                self.view(receiver, "target")[:] = data
                self.finished |= {sender, receiver}
                earlier = (self.heard.get(name, ()) for name in self.waits(sender))
                self.heard[receiver] = {sender[0]}.union(*earlier)
        assert len(self.finished) == sum(len(plan.steps) for plan in self.plans), "deadlock"
        return [areas[Area.OUTPUT] for areas in self.areas]

    def heard_by(self, rank):
        return {rank}.union(*(ranks for name, ranks in self.heard.items() if name[0] == rank))


def check_all_reduce(plans, count, in_place):
    size = len(plans)
    inputs = [np.random.default_rng(rank).integers(1 << 40, size=count) for rank in range(size)]
    expected = sum(inputs) * (-1 if size > 1 else 1)
    originals = [array.copy() for array in inputs]
    interpreter = Interpreter(plans, inputs, in_place, seed=count)
    for output in interpreter.run():
        np.testing.assert_array_equal(output, expected)
    if not in_place:
        np.testing.assert_array_equal(inputs, originals)
    assert all(interpreter.heard_by(rank) == set(range(size)) for rank in range(size))


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_all_reduce__matches_numpy(size, in_place):
    for count in (0, 1, size - 1, 17, 1000, 8193, 100_003):
        plans = [uccl_scheduler.all_reduce(rank, size, count, 8) for rank in range(size)]
        check_all_reduce(plans, count, in_place)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_ring__many_rounds_and_slices(size, in_place, monkeypatch):
    monkeypatch.setattr(_ring, "SLICE_BYTES", 256)
    monkeypatch.setattr(_ring, "ROUNDS_MAX", 3)
    for count in (97, 333, 801, 5000):
        plans = [_ring.ring_all_reduce(rank, size, count, 8) for rank in range(size)]
        check_all_reduce(plans, count, in_place)


def test_ring__sends_the_least_possible_in_bounded_slices():
    size, count = 8, 16 << 20
    plan = uccl_scheduler.all_reduce(3, size, count, 4)
    lengths = [step.stop - step.start for step in plan.steps if step.action == Action.SEND]
    assert sum(lengths) == count * 2 * (size - 1) // size
    assert max(lengths) * 4 == _ring.SLICE_BYTES
    assert (plan.sources, plan.destinations, plan.scratch) == ([2], [4], 0)


def test_ring__plan_stops_growing():
    assert len(uccl_scheduler.all_reduce(0, 2, 1 << 40, 4).steps) == len(
        uccl_scheduler.all_reduce(0, 2, 1 << 30, 4).steps
    )


@pytest.mark.parametrize("size", [*range(1, 10), 16, 17, 33])
def test_barrier__everyone_hears_from_everyone(size):
    plans = [uccl_scheduler.barrier(rank, size) for rank in range(size)]
    interpreter = Interpreter(plans, [np.zeros(0, int)] * size, True, seed=size)
    interpreter.run()
    assert all(interpreter.heard_by(rank) == set(range(size)) for rank in range(size))
    assert len(plans[0].destinations) == np.ceil(np.log2(size))


def test_plans__are_cached():
    assert uccl_scheduler.all_reduce(1, 4, 99, 4) is uccl_scheduler.all_reduce(1, 4, 99, 4)


@pytest.mark.parametrize("arguments", [(2, 2, 1, 1), (-1, 2, 1, 1), (0, 2, -1, 1), (0, 2, 1, 0)])
def test_all_reduce__bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"no rank|cannot reduce"):
        uccl_scheduler.all_reduce(*arguments)
