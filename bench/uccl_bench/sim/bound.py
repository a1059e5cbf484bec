"""A time that no transport can beat, which says how much there is to gain in a scenario."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.traffic import Transfer


def least_seconds(scenario: Scenario, seed: int) -> float:
    """A lower bound on a round of the workload, on RoCE.

    An AllReduce or a broadcast follows its ring, one way or both ways. The bound grants a transport
    every favour: perfect spraying, the headers of plain UDP, no wait for a buffer or an
    acknowledgement, no jitter, and switches that forward a packet as it arrives.
    """
    workload, groups = scenario.workload, traffic.groups(scenario, seed)
    if workload.pattern == "broadcast":
        size = scenario.group_size
        carrying = min(
            _carrying_seconds(scenario, _arms(groups, forwards, workload.size))
            for forwards in (size - 1, size // 2, (size - 1) // 2)
        )
        # The last byte to leave the root must still reach the farthest rank.
        farthest = max(_farthest_seconds(scenario, group) for group in groups)
        return max(carrying, workload.size / scenario.topology.payload_rate + farthest)
    carrying = _carrying_seconds(scenario, traffic.transfers(scenario, seed))
    if workload.pattern != "allreduce":
        return carrying
    # Each rank owns a segment, which must hear from the farthest rank and then reach it. Other
    # segments keep the links busy meanwhile, so this time does not add to theirs.
    rings = (group[owner:] + group[:owner] for group in groups for owner in range(len(group)))
    return max(carrying, 2 * max(_farthest_seconds(scenario, ring) for ring in rings))


def _carrying_seconds(scenario: Scenario, transfers: Sequence[Transfer]) -> float:
    """The time for the links to carry these, and for the last byte to arrive."""
    hosts, rate = traffic.placement(scenario), scenario.topology.payload_rate
    latencies = [_latency(scenario, hosts[t.sender], hosts[t.receiver]) for t in transfers]
    # This is the busiest link, or the busiest bundle of links between a leaf or pod and the rest.
    busiest = traffic.ideal_seconds(scenario, transfers) / traffic.capacity(scenario, 0, transfers)
    alone = (t.size / rate + latency for t, latency in zip(transfers, latencies, strict=True))
    return max(busiest + min(latencies), *alone)


def _latency(scenario: Scenario, a: int, b: int) -> float:
    """From when a byte leaves one host until the other can act on it."""
    topology = scenario.topology
    return topology.hops(a, b) * topology.delay + topology.host_delay


def _farthest_seconds(scenario: Scenario, ring: list[int]) -> float:
    """The latency from the first of a ring to the member that is farthest by its shorter way."""
    *along, whole = accumulate(_latency(scenario, *pair) for pair in pairwise([*ring, ring[0]]))
    return max(min(forwards, whole - forwards) for forwards in along)


def _arms(groups: list[list[int]], forwards: int, size: int) -> list[Transfer]:
    """A broadcast that takes so many hops forwards round each ring, and the rest backwards."""
    arms = [arm for g in groups for arm in (g[: forwards + 1], [g[0], *g[:forwards:-1]])]
    return [Transfer(*pair, size) for arm in arms for pair in pairwise(arm)]
