"""Who sends what in a scenario, and how fast that could possibly go."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from uccl_bench.scenario.model import Scenario


class Transfer(NamedTuple):
    sender: int  # ranks
    receiver: int
    size: int


def placement(scenario: Scenario) -> list[int]:
    """The host of each rank. An incast's further receivers join rank 0, and come last."""
    return [*range(scenario.topology.hosts)] + [0] * (scenario.workload.receivers - 1)


def transfers(scenario: Scenario) -> list[Transfer]:
    """What crosses the network. An AllReduce counts as a ring, which no algorithm undercuts."""
    hosts, workload = scenario.topology.hosts, scenario.workload
    size = workload.size
    if workload.pattern == "pairs":
        return [Transfer(sender, receiver, size) for sender, receiver in workload.pairs]
    if workload.pattern == "incast":
        receivers = [rank for rank, host in enumerate(placement(scenario)) if host == 0]
        size //= len(receivers)
        return [Transfer(s, r, size) for s in range(1, hosts) for r in receivers]
    if workload.pattern == "alltoall":
        size //= hosts
        return [Transfer(s, r, size) for s in range(hosts) for r in range(hosts) if s != r]
    if workload.pattern == "allreduce":
        size = 2 * (hosts - 1) * size // hosts
    return [Transfer(rank, (rank + 1) % hosts, size) for rank in range(hosts)]


def ideal_seconds(scenario: Scenario, traffic: Sequence[Transfer] | None = None) -> float:
    """The time at link rate for the busiest host."""
    hosts = placement(scenario)
    load: Counter[tuple[str, int]] = Counter()
    for transfer in transfers(scenario) if traffic is None else traffic:
        load["out", hosts[transfer.sender]] += transfer.size
        load["in", hosts[transfer.receiver]] += transfer.size
    return max(load.values()) / scenario.topology.payload_rate


def capacity(scenario: Scenario, start: float = 0.0) -> float:
    """The fraction of ideal that the spines allow, faults included, for work begun at `start`."""
    topology, hosts = scenario.topology, placement(scenario)
    crossing: dict[tuple[str, int], Counter[int]] = {}
    for sender, receiver, size in transfers(scenario):
        ends = {"up": hosts[sender], "down": hosts[receiver]}
        if len({topology.leaf_of(host) for host in ends.values()}) == 2:
            for direction, host in ends.items():
                crossing.setdefault((direction, topology.leaf_of(host)), Counter())[host] += size
    ideal = ideal_seconds(scenario)
    leaves = (_drain(scenario, load.total(), len(load), start) for load in crossing.values())
    return ideal / max([ideal, *leaves])


def first_late_fault(scenario: Scenario) -> float | None:
    """When the first fault strikes a workload that is already under way."""
    return min((fault.at for fault in scenario.faults if fault.at > 0), default=None)


def _drain(scenario: Scenario, size: float, hosts: int, start: float) -> float:
    """Seconds to move `size` bytes between one leaf's `hosts` and the spines."""
    topology, now = scenario.topology, start
    for change in [time for time in scenario.changes if time > start] + [math.inf]:
        links = sum(math.prod(scenario.spine_state(s, now)) for s in range(topology.spines))
        rate = min(links, hosts) * topology.payload_rate
        if rate * (change - now) >= size:
            break
        size -= rate * (change - now)
        now = change
    return now + size / rate - start
