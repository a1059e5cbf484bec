"""Who sends what in a scenario, and how fast that could possibly go."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from uccl_bench.scenario.model import Link, Scenario


class Transfer(NamedTuple):
    sender: int  # ranks
    receiver: int
    size: int


def placement(scenario: Scenario) -> list[int]:
    """The host of each rank. An incast's further receivers join rank 0, and come last."""
    return [*range(scenario.topology.hosts)] + [0] * (scenario.workload.receivers - 1)


def groups(scenario: Scenario, seed: int = 1) -> list[list[int]]:
    """The ranks that run a permutation or a collective together, in their order within it."""
    topology, workload = scenario.topology, scenario.workload
    ranks = list(workload.hosts or range(topology.hosts))
    if workload.order == "random":
        rng = random.Random(seed)
        ranks.sort(key=lambda _: rng.random())  # unlike shuffle, the same in every Python
    elif workload.order:
        ranks.sort(key=lambda host: (topology.pod_of(host), topology.leaf_of(host)))
    if workload.order == "rails":  # Consecutive hosts are one node's NICs, one for each group.
        return [ranks[rail :: workload.groups] for rail in range(workload.groups)]
    size = len(ranks) // workload.groups
    return [ranks[first : first + size] for first in range(0, len(ranks), size)]


def transfers(scenario: Scenario, seed: int = 1) -> list[Transfer]:
    """What crosses the network. An AllReduce counts as a ring, which no algorithm undercuts."""
    hosts, workload = scenario.topology.hosts, scenario.workload
    size = workload.size
    if workload.pattern == "pairs":
        return [Transfer(sender, receiver, size) for sender, receiver in workload.pairs]
    if workload.pattern == "weights":  # One chain from each trainer loads every host equally.
        trainers = scenario.trainers
        return [Transfer(host - trainers, host, size) for host in range(trainers, hosts)]
    if workload.pattern == "incast":
        receivers = [rank for rank, host in enumerate(placement(scenario)) if host == 0]
        senders = [host for host in range(1, hosts) if host not in (workload.victim or ())]
        victims = [Transfer(*workload.victim, size)] if workload.victim else []
        return [
            Transfer(s, r, size // len(receivers)) for s in senders for r in receivers
        ] + victims
    all_groups = groups(scenario, seed)
    hosts = len(all_groups[0])
    if workload.pattern == "alltoall":
        size //= hosts
        return [
            Transfer(s, r, size) for group in all_groups for s in group for r in group if s != r
        ]
    if workload.pattern == "broadcast":
        return [Transfer(*pair, size) for group in all_groups for pair in pairwise(group)]
    if workload.pattern == "allreduce":
        size += workload.urgent.size if workload.urgent else 0
        size = 2 * (hosts - 1) * size // hosts
    return [
        Transfer(group[i], group[(i + 1) % hosts], size)
        for group in all_groups
        for i in range(hosts)
    ]


def ideal_seconds(scenario: Scenario, traffic: Sequence[Transfer] | None = None) -> float:
    """The time for the busiest host, at the rate of the NICs that it stripes over."""
    return max(_host_loads(scenario, traffic).values()) / scenario.topology.payload_rate


def _host_loads(scenario: Scenario, traffic: Sequence[Transfer] | None) -> Counter[tuple[str, int]]:
    hosts = placement(scenario)
    load: Counter[tuple[str, int]] = Counter()
    for transfer in transfers(scenario) if traffic is None else traffic:
        load["out", hosts[transfer.sender]] += transfer.size
        load["in", hosts[transfer.receiver]] += transfer.size
    return load


def capacity(
    scenario: Scenario, start: float = 0.0, traffic: Sequence[Transfer] | None = None
) -> float:
    """The fraction of ideal that the switches allow, faults included, for work begun at `start`."""
    topology, hosts = scenario.topology, placement(scenario)
    traffic = transfers(scenario) if traffic is None else traffic
    slowest = ideal = ideal_seconds(scenario, traffic)
    tiers = (topology.leaf_of, topology.links_of_leaf), (topology.pod_of, topology.links_of_pod)
    for place_of, links_of in tiers:
        crossing: defaultdict[tuple[int, str], Counter[int]] = defaultdict(Counter)
        for sender, receiver, size in traffic:
            if place_of(hosts[sender]) != place_of(hosts[receiver]):
                for direction, host in ("up", hosts[sender]), ("down", hosts[receiver]):
                    crossing[place_of(host), direction][host] += size
        for bundle, load in crossing.items():
            rate_at = partial(_bundle_rate, scenario, links_of(*bundle), len(load))
            slowest = max(slowest, _drain_seconds(scenario, rate_at, load.total(), start))
    cut_hosts = scenario.cut_hosts
    for (_, host), size in _host_loads(scenario, traffic).items() if cut_hosts else ():
        if host in cut_hosts:
            rate_at = partial(_host_rate, scenario, host)
            slowest = max(slowest, _drain_seconds(scenario, rate_at, size, start))
    return ideal / slowest


def first_late_fault(scenario: Scenario) -> float | None:
    """When the first fault strikes a workload that is already under way."""
    return min((fault.at for fault in scenario.faults if fault.at > 0), default=None)


def outage(scenario: Scenario) -> tuple[float, float] | None:
    """When the first NIC is cut, and the last returns. None unless all work before and after."""
    spans = [span for cut in scenario.cuts for span in cut.spans]
    if not spans:
        return None
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    return (first, last) if first > 0 and last < math.inf else None


def _bundle_rate(scenario: Scenario, links: list[Link], hosts: int, time: float) -> float:
    """The payload rate between so many hosts of one leaf or pod and the tier above."""
    topology = scenario.topology
    working = sum(math.prod(scenario.link_state(link, time)) for link in links)
    return min(working * topology.payload_at(topology.rate), hosts * topology.payload_rate)


def _host_rate(scenario: Scenario, host: int, time: float) -> float:
    topology, cut = scenario.topology, scenario.cut_nics(time)
    rates = [rate for nic, rate in enumerate(topology.nic_rates) if (host, nic) not in cut]
    return topology.payload_at(sum(rates[: topology.striped_nics]))


def _drain_seconds(
    scenario: Scenario, rate_at: Callable[[float], float], size: float, start: float
) -> float:
    """Seconds to move `size` bytes, at a rate that changes when the fabric does."""
    now = start
    for change in [time for time in scenario.changes if time > start] + [math.inf]:
        rate = rate_at(now)
        if rate * (change - now) >= size:
            break
        size -= rate * (change - now)
        now = change
    return now + size / rate - start
