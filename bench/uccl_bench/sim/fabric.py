"""A scenario's topology and faults, as the simulator takes them."""

from collections.abc import Iterable

from uccl_bench.errors import UsageError
from uccl_bench.results.model import Tier
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import NICS_MAX, Dcqcn, Link, Scenario, Topology, combine
from uccl_bench.sim._cluster import Cluster

TIERS = ("host up", "leaf down", "leaf up", "spine down", "spine up", "core down")
_ROCE_HEADER_BYTES = 64  # IP, UDP, the longest transport headers, and the invariant CRC
_ACK_BYTES = 64


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def verbs_mtu(topology: Topology) -> int:
    return max(size for size in (1024, 2048, 4096) if size + _ROCE_HEADER_BYTES <= topology.mtu)


def frame_bytes(topology: Topology) -> int:
    """The largest frame that the scenario's wire sends."""
    if topology.wire == "udp":
        return topology.frame_bytes
    return verbs_mtu(topology) + _ROCE_HEADER_BYTES + topology.frame_bytes - topology.mtu


def round_trip_seconds(topology: Topology, transfers: Iterable[tuple[int, int]] = ()) -> float:
    """The time of a full frame and its ACK on an idle fabric, between the farthest pair."""
    hops = max(topology.hops(a, b) for a, b in transfers or [(0, 1)])
    waited = 0 if topology.wire == "udp" else frame_bytes(topology) + _ACK_BYTES
    return hops * (2 * topology.delay + 8 * waited / topology.rate) + 2 * topology.host_delay


def switch_ports(topology: Topology) -> int:
    """The ports of the largest switch."""
    hosts = max(topology.racks, default=-(-topology.hosts // topology.leaves))
    return max(
        hosts * topology.nic_count + topology.spines,
        topology.leaves // topology.pods + topology.cores // topology.spines,
        topology.pods,
    )


def check_pfc_headroom(topology: Topology) -> None:
    if topology.pfc is None:
        return
    ports = switch_ports(topology)
    # cext/sim/cluster/clos.pyx sets this much aside for each port.
    rate = max(topology.rate, *topology.nic_rates)
    headroom = round(ports * (3 * rate / 8 * topology.delay + 2 * topology.frame_bytes))
    if topology.pfc.buffer <= headroom:
        raise UsageError(
            f"topology.pfc.buffer: a switch with {ports} ports needs {headroom} bytes for what "
            "arrives after a pause; raise the buffer beyond that, or lower the delay"
        )


def build(scenario: Scenario, seed: int) -> Cluster:
    topology = scenario.topology
    ecn, pfc, dcqcn = topology.ecn, topology.pfc, topology.dcqcn or Dcqcn()
    check_pfc_headroom(topology)
    config = {
        "hosts": topology.hosts,
        "leaves": topology.leaves,
        "spines": topology.spines,
        "pods": topology.pods,
        "cores": topology.cores,
        "ports": topology.nic_count,
        "isolated": topology.rails == "isolated",
        "port_bits_per_second": [*topology.nic_rates, *[0] * (NICS_MAX - topology.nic_count)],
        "bits_per_second": topology.rate,
        "delay_ns": nanoseconds(topology.delay),
        "frame_bytes": topology.frame_bytes,
        "burst_bytes": topology.burst_bytes if topology.wire == "udp" else 0,
        "buffer_bytes": topology.buffer,
        "ecn_min_bytes": ecn.min if ecn else 0,
        "ecn_max_bytes": ecn.max if ecn else 0,
        "ecn_probability": ecn.probability if ecn else 0,
        "shared_bytes": pfc.buffer if pfc else 0,
        "pause_share": pfc.share if pfc else 0,
    }
    return Cluster(
        config,
        host_leaves=[topology.leaf_of(host) for host in range(topology.hosts)],
        seed=seed % 2**64,
        verbs_mtu=verbs_mtu(topology),
        dcqcn={
            "gain": dcqcn.gain,
            "alpha_ns": nanoseconds(dcqcn.alpha_timer),
            "decrease_ns": nanoseconds(dcqcn.decrease_timer),
            "increase_ns": nanoseconds(dcqcn.increase_timer),
            "additive_step": dcqcn.additive_step,
            "hyper_step": dcqcn.hyper_step,
            "rate_min": dcqcn.min_rate,
        },
    )


def set_pauses(cluster: Cluster, scenario: Scenario, on: bool) -> None:
    """Starts the scenario's pauses of processes, counting from now, or ends them."""
    if pause := scenario.topology.host_pause:
        from_ns, period_ns = cluster.now_ns + nanoseconds(pause.at), nanoseconds(pause.every or 0)
        for rank, host in enumerate(traffic.placement(scenario)):
            if host in pause.hosts:
                cluster.pause(rank, from_ns, nanoseconds(pause.length) if on else 0, period_ns)


def apply_faults(cluster: Cluster, scenario: Scenario, time: float) -> None:
    """Puts every link in its state for this time. A spine loses a packet once, as it leaves."""
    for link in scenario.links if scenario.faults else ():
        faults = [fault for fault in scenario.faults if fault.touches(link, time)]
        speed, _ = combine(faults)
        _, passed = combine(f for f in faults if link.leaves_spine or not f.is_of_switch)
        cluster.impair(*_locate(scenario.topology, link), speed, 1 - passed)
    cut = scenario.cut_nics(time)
    for host, nic in {(host, each.nic) for each in scenario.cuts for host in each.hosts}:
        for tier in map(TIERS.index, ("host up", "leaf down")):
            cluster.impair(tier, nic * scenario.topology.hosts + host, 1, (host, nic) in cut)


def _locate(topology: Topology, link: Link) -> tuple[int, int]:
    down = link.direction == "down"
    if link.kind == "leaf":
        index = link.other * topology.spines + link.spine % topology.spines
        return TIERS.index("leaf up") + down, index
    fan = topology.cores // topology.spines
    return TIERS.index("spine up") + down, link.spine * fan + link.other // topology.spines


def nic_bytes(cluster: Cluster, topology: Topology) -> list[list[int]] | None:
    """What each NIC of each host has sent, if hosts have several."""
    if topology.nic_count == 1:
        return None
    sent = [link["bytes"] for link in cluster.link_counters(TIERS.index("host up"))]
    return [sent[host :: topology.hosts] for host in range(topology.hosts)]


def measure(cluster: Cluster) -> tuple[dict[str, Tier], float]:
    """Each tier's figures, and the seconds for which the link paused longest was paused."""
    tiers, longest_ns = {}, 0
    for index, name in enumerate(TIERS):
        if links := cluster.link_counters(index):
            totals = {key: sum(link[key] for link in links) for key in links[0]}
            longest_ns = max(longest_ns, *(link["paused_ns"] for link in links))
            tiers[name] = Tier(
                queue_bytes=max(link["queued_max"] for link in links),
                mean_queue_bytes=totals["queued_sum"] / max(totals["packets"], 1),
                drops=totals["drops"],
                losses=totals["losses"],
                marks=totals["marks"],
                pauses=totals["pauses"],
                pause_seconds=totals["paused_ns"] / 1e9,
            )
    return tiers, longest_ns / 1e9
