"""When each message of a collective would travel, if links lost nothing and obeyed priorities."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._graph import Graph
from uccl_scheduler._plan import Action, Area, Plan

# What is left of a link, as a part of its rate, is taken for a rounding error up to this.
_SHARE_MIN = 1e-6


class Message(NamedTuple):
    sender: int
    receiver: int
    size: int
    start: float
    stop: float


class Timeline(NamedTuple):
    """`fan_in` is the most ranks that send to one at the same moment."""

    seconds: float
    fan_in: int
    messages: list[Message]


def _links(cluster: Cluster, sender: int, receiver: int) -> dict[Hashable, float]:
    """What a message crosses, and the bytes a second of each."""
    hosts, racks = cluster.hosts, cluster.racks
    if hosts[sender] == hosts[receiver]:
        rate = (cluster.local_rate or cluster.rate) / 8
        return {("local out", sender): rate, ("local in", receiver): rate}
    rate = cluster.rate / 8
    links: dict[Hashable, float] = {("out", sender): rate, ("in", receiver): rate}
    links["host out", hosts[sender]] = links["host in", hosts[receiver]] = rate * cluster.nics
    if racks[sender] != racks[receiver] and cluster.uplink:
        links["up", racks[sender]] = links["down", racks[receiver]] = cluster.uplink / 8
    return links


class _Flow:
    """The matched messages from one rank to another, which travel one after the other."""

    def __init__(self, links: dict[Hashable, float]) -> None:
        self.links = links
        self.sends: list[int] = []
        self.left = 0.0  # bytes of the first message
        self.since: float | None = None  # when the first message began to move


class _Simulation:
    def __init__(self, plans: Sequence[Plan], cluster: Cluster) -> None:
        self._graph = Graph(plans)
        self._graph.order()
        self._missing, self._waiters = self._graph.waits()
        self._cluster = cluster
        self._itemsize = plans[0].itemsizes[Area.SCRATCH]
        self._now = 0.0
        self._events = [(0.0, event) for event, count in enumerate(self._missing) if not count]
        self._flows: dict[tuple[int, int], _Flow] = {}
        self._messages: list[Message] = []

    def run(self) -> Timeline:
        fan_in = 0
        while self._events or self._flows:
            while self._events and self._events[0][0] <= self._now:
                self._on_event(heapq.heappop(self._events)[1])
            rates = self._rates()
            fan_in = max([fan_in, *Counter(receiver for _, receiver in rates).values()])
            self._advance(rates)
        return Timeline(self._now, fan_in, self._messages)

    def _on_event(self, event: int) -> None:
        for waiter in self._waiters[event]:
            self._missing[waiter] -= 1
            if self._missing[waiter]:
                continue
            number = waiter // 2
            step = self._graph.steps[number]
            if waiter % 2 == 0 or step.action >= Action.COPY:
                heapq.heappush(self._events, (self._now, waiter))
            elif step.action == Action.SEND:
                ends = self._graph.ranks[number], step.peer
                if ends not in self._flows:
                    self._flows[ends] = flow = _Flow(_links(self._cluster, *ends))
                    flow.left = self._size(number)
                self._flows[ends].sends.append(number)

    def _rates(self) -> dict[tuple[int, int], float]:
        """The rates of moving flows. Each priority shares what higher ones leave of a link."""
        levels: dict[int, dict[tuple[int, int], _Flow]] = {}
        for ends, flow in self._flows.items():
            levels.setdefault(self._graph.steps[flow.sends[0]].priority, {})[ends] = flow
        rates: dict[tuple[int, int], float] = {}
        used: defaultdict[Hashable, float] = defaultdict(float)
        for _, flows in sorted(levels.items()):
            users = Counter(link for flow in flows.values() for link in flow.links)
            shares = {
                ends: min((rate - used[link]) / users[link] for link, rate in flow.links.items())
                for ends, flow in flows.items()
            }
            for ends, share in shares.items():
                if share > _SHARE_MIN * min(flows[ends].links.values()):
                    rates[ends] = share
                    for link in flows[ends].links:
                        used[link] += share
        return rates

    def _advance(self, rates: dict[tuple[int, int], float]) -> None:
        stops = {ends: self._now + self._flows[ends].left / rate for ends, rate in rates.items()}
        until = min([*stops.values(), *(time for time, _ in self._events[:1])], default=self._now)
        for ends, rate in rates.items():
            flow = self._flows[ends]
            flow.since = self._now if flow.since is None else flow.since
            flow.left -= rate * (until - self._now)
            if stops[ends] > until and flow.left >= 1:
                continue
            send = flow.sends.pop(0)
            self._messages.append(Message(*ends, self._size(send), flow.since, until))
            heapq.heappush(self._events, (until + self._cluster.latency, 2 * send + 1))
            arrival = 2 * self._graph.partner[send] + 1
            heapq.heappush(self._events, (until + self._cluster.latency, arrival))
            if flow.sends:
                flow.left, flow.since = self._size(flow.sends[0]), None
            else:
                del self._flows[ends]
        self._now = until

    def _size(self, number: int) -> int:
        step = self._graph.steps[number]
        return (step.stop - step.start) * self._itemsize


def timeline(plans: Sequence[Plan], cluster: Cluster) -> Timeline:
    """Simulates every rank's plan. It takes time in proportion to their steps times the ranks."""
    return _Simulation(plans, cluster).run()
