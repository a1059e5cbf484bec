"""All ranks' plans as one graph, and an order in which its steps can happen."""

from collections import defaultdict, deque
from collections.abc import Sequence

from uccl_scheduler._plan import Action, Plan, Step


class PlanError(ValueError):
    """Plans that would give a wrong result, or never finish."""


class Graph:
    """Steps are numbered across ranks. Step s starts at event 2s and ends at event 2s + 1."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.steps: list[Step] = []
        self.ranks: list[int] = []
        self.firsts: list[int] = []  # by rank, the number of its first step
        self.previous: list[int | None] = []  # the step before each in its queue
        self._makes_room: list[int | None] = []  # the one that is the queue's depth before it
        self.partner: dict[int, int] = {}  # the receive of each send, and the send of each receive
        queues: defaultdict[tuple[int, int, int, int], list[int]] = defaultdict(list)
        for rank, plan in enumerate(plans):
            if (depth := plan.queue_depth) < 1:
                raise PlanError(f"deadlock: rank {rank} has a queue_depth of {depth}")
            self.firsts.append(len(self.steps))
            for index, step in enumerate(plan.steps):
                queue = queues[(rank, *step.queue)]
                self.previous.append(queue[-1] if queue else None)
                self._makes_room.append(queue[-depth] if len(queue) >= depth else None)
                queue.append(len(self.steps))
                self.steps.append(step)
                self.ranks.append(rank)
                if not all(0 <= earlier < index for earlier in step.after):
                    raise PlanError(f"{self.name(queue[-1])} waits for a step that is not earlier")
        for (rank, kind, peer, channel), queue in queues.items():
            if kind:
                self._pair(queue, queues.get((peer, 3 - kind, rank, channel), []))

    def name(self, step: int) -> str:
        rank = self.ranks[step]
        return f"step {step - self.firsts[rank]} of rank {rank} ({self.steps[step].action.name})"

    def after(self, step: int) -> list[int]:
        first = self.firsts[self.ranks[step]]
        return [first + earlier for earlier in self.steps[step].after]

    def waits(self) -> tuple[list[int], list[list[int]]]:
        """For each event, how many events it waits for, and the events that wait for it."""
        missing = [0] * (2 * len(self.steps))
        waiters: list[list[int]] = [[] for _ in missing]
        for step, (previous, room) in enumerate(zip(self.previous, self._makes_room, strict=True)):
            before_start = [2 * other + 1 for other in self.after(step)]
            before_start += [] if previous is None else [2 * previous]
            before_start += [] if room is None else [2 * room + 1]
            before_end = [2 * other for other in {step, self.partner.get(step, step)}]
            for event, causes in (2 * step, before_start), (2 * step + 1, before_end):
                missing[event] = len(causes)
                for cause in causes:
                    waiters[cause].append(event)
        return missing, waiters

    def order(self) -> list[int]:
        """The events in a topological order. If there is none, the plans deadlock."""
        missing, waiters = self.waits()
        ready = deque(event for event, count in enumerate(missing) if not count)
        order = []
        while ready:
            order.append(ready.popleft())
            for waiter in waiters[order[-1]]:
                missing[waiter] -= 1
                if not missing[waiter]:
                    ready.append(waiter)
        if len(order) < len(missing):
            stuck = next(event for event, count in enumerate(missing) if count) // 2
            raise PlanError(f"deadlock: {self.name(stuck)} can never finish")
        return order

    def _pair(self, ours: list[int], theirs: list[int]) -> None:
        if len(ours) > len(theirs):
            raise PlanError(f"deadlock: {self.name(ours[len(theirs)])} meets no step of its peer")
        for step, other in zip(ours, theirs, strict=False):
            a, b = self.steps[step], self.steps[other]
            if a.action == Action.SEND and a.stop - a.start != b.stop - b.start:
                raise PlanError(f"{self.name(step)} and {self.name(other)} differ in length")
            self.partner[step] = other
