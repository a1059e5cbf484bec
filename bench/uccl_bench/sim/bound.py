"""A time that no transport can beat, which says how much there is to gain in a scenario."""

from itertools import pairwise

from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario


def least_seconds(scenario: Scenario, seed: int) -> float:
    """A lower bound on a round of the workload, on RoCE, where a collective's algorithm is a ring.

    It grants a transport every favour: perfect spraying, the headers of plain UDP, no wait for a
    buffer or an acknowledgement, no jitter, and switches that forward a packet as it arrives.
    """
    topology, workload = scenario.topology, scenario.workload
    hosts, transfers = traffic.placement(scenario), traffic.transfers(scenario, seed)

    def latency(sender: int, receiver: int) -> float:
        """From when a byte leaves one rank until the other can act on it."""
        return topology.hops(hosts[sender], hosts[receiver]) * topology.delay + topology.host_delay

    latencies = [latency(each.sender, each.receiver) for each in transfers]
    # The busiest link, or the busiest bundle of links up from or down to a leaf or a pod, must
    # carry its bytes, and the last of them must then arrive.
    busiest = traffic.ideal_seconds(scenario, transfers) / traffic.capacity(scenario, 0, transfers)
    bounds = [busiest + min(latencies)]
    # Each transfer alone must do the same.
    bounds += [
        each.size / topology.payload_rate + seconds
        for each, seconds in zip(transfers, latencies, strict=True)
    ]
    for group in traffic.groups(scenario, seed):
        if workload.pattern == "broadcast":
            # The last byte to leave the root still has every hop of the chain before it.
            chain = sum(latency(*pair) for pair in pairwise(group))
            bounds.append(workload.size / topology.payload_rate + chain)
        elif workload.pattern == "allreduce":
            # A piece goes twice round the ring, less two hops. Other pieces keep the links busy
            # meanwhile, so this time does not add to theirs.
            ring = [latency(*pair) for pair in pairwise([*group, group[0]])]
            bounds.append(2 * (sum(ring) - max(ring)))
    return max(bounds)
