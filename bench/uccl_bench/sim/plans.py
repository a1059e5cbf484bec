"""Collectives as simulated work: for the real executor, or as a script for the baseline."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import uccl_scheduler
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.traffic import Transfer
from uccl_bench.sim._cluster import Cluster
from uccl_bench.sim.fabric import nanoseconds, round_trip_seconds
from uccl_bench.sim.work import Script
from uccl_scheduler import Action, Call, Plan

_PRIORITIES = ("normal", "high", "low")  # in the order of the executor's numbers
_SIGNATURE_BYTES = 40  # for a call with no element type


class Collective(NamedTuple):
    ranks: Sequence[int]
    plans: Sequence[Plan]  # one for each rank
    start: float = 0.0
    priority: str = "normal"


def planned(scenario: Scenario, seed: int, stagger: bool, racks: bool) -> list[Collective]:
    """The scenario's collective for each of its groups, and then the urgent one for each."""
    workload, topology = scenario.workload, scenario.topology

    def collective(ranks: list[int], size: int) -> Collective:
        cluster = uccl_scheduler.Cluster(
            ranks,
            [topology.leaf_of(host) if racks and workload.racks else 0 for host in ranks],
            topology.host_rate,
            uplink=topology.rate * topology.spines,
            latency=round_trip_seconds(topology) / 2,
        )
        itemsize = 4 if workload.pattern == "allreduce" else 1
        count = size // itemsize // (len(ranks) if workload.pattern == "alltoall" else 1)
        call = Call(workload.collective, count, itemsize, algorithm=workload.planned_by)
        plans = [uccl_scheduler.plan(call, rank, cluster, stagger) for rank in range(len(ranks))]
        return Collective(ranks, plans)

    groups = traffic.groups(scenario, seed)
    work = [collective(ranks, workload.size) for ranks in groups]
    if urgent := workload.urgent:
        priority = "high" if stagger else "normal"
        alone = [collective(ranks, urgent.size) for ranks in groups]
        work += [each._replace(start=urgent.at, priority=priority) for each in alone]
    return work


def _signature_distances(plan: Plan) -> list[int]:
    """How far ahead a rank sends its signature in each round of cext/collective/agreement.pxd."""
    name = plan.call.collective
    one_round = name in ("barrier", "all_reduce", "reduce_scatter") or (
        name in ("all_gather", "all_to_all") and len(plan.destinations) == plan.world_size - 1
    )
    return [2**level for level in range(1 if one_round else (plan.world_size - 1).bit_length())]


class ExecutedCollectives(Script):
    """Collectives for the executor. The script is only their connections."""

    def __init__(self, collectives: Sequence[Collective]) -> None:
        super().__init__()
        self._collectives = collectives
        self._connections: list[dict[tuple[int, int], int]] = []
        for collective in collectives:
            ranks, size = collective.ranks, len(collective.ranks)
            distances = _signature_distances(collective.plans[0])
            signed = {(rank, (rank + ahead) % size) for rank in range(size) for ahead in distances}
            used = {(plan.rank, peer) for plan in collective.plans for peer in plan.destinations}
            self._connections.append(
                {(a, b): self.connect(ranks[a], ranks[b]) for a, b in sorted(used | signed)}
            )
            for a, b in signed:
                self.overhead[ranks[a], ranks[b]] += _SIGNATURE_BYTES

    def add_calls(self, cluster: Cluster) -> None:
        for collective, connections in zip(self._collectives, self._connections, strict=True):
            outgoing: list[dict[int, int]] = [{} for _ in collective.ranks]
            incoming: list[dict[int, int]] = [{} for _ in collective.ranks]
            for (sender, receiver), connection in connections.items():
                outgoing[sender][receiver] = incoming[receiver][sender] = connection
            for plan in collective.plans:
                cluster.add_call(
                    collective.ranks[plan.rank],
                    plan,
                    outgoing[plan.rank],
                    incoming[plan.rank],
                    priority=_PRIORITIES.index(collective.priority),
                    delay_ns=nanoseconds(collective.start),
                )

    def transfers(self) -> list[Transfer]:
        totals: Counter[tuple[int, int]] = Counter()
        for collective in self._collectives:
            for plan in collective.plans:
                for step in plan.steps:
                    if step.action == Action.SEND:
                        ends = collective.ranks[plan.rank], collective.ranks[step.peer]
                        totals[ends] += (step.stop - step.start) * plan.call.itemsize
        return [Transfer(*ends, size) for ends, size in totals.items() if size]

    def collectives_finished_ns(self, cluster: Cluster) -> list[int]:
        times = iter(cluster.calls_finished_ns())
        return [max(next(times) for _ in collective.plans) for collective in self._collectives]


class ScriptedCollectives(Script):
    """The plans' steps in their own order, on connections that any transport can carry."""

    def __init__(self, collectives: Sequence[Collective]) -> None:
        super().__init__()
        self._spans: list[slice] = []
        for collective in collectives:
            first = len(self.ends)
            connections: dict[tuple[int, int, int], int] = {}
            for plan in collective.plans:
                self._add(collective, plan, connections)
            self._spans.append(slice(first, len(self.ends)))

    def _add(
        self, collective: Collective, plan: Plan, connections: dict[tuple[int, int, int], int]
    ) -> None:
        ranks, first = collective.ranks, len(self.steps)
        for step in plan.steps:
            peer = plan.rank if step.action >= Action.COPY else step.peer
            sending = step.action == Action.SEND or peer == plan.rank
            ends = (ranks[plan.rank], ranks[peer])[:: 1 if sending else -1]
            key = ends[0], ends[1], step.channel
            if key not in connections:
                connections[key] = self.connect(ends[0], ends[1], plan.queue_depth)
            (self.send if sending else self.receive)(
                connections[key],
                (step.stop - step.start) * plan.call.itemsize,
                [first + index for index in step.after],
                step.priority,
                0.0 if step.after else collective.start,
            )

    def collectives_finished_ns(self, cluster: Cluster) -> list[int]:
        times = cluster.ends_finished_ns()
        return [max(times[span], default=0) for span in self._spans]
