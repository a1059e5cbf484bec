"""Estimates of time, which choose the algorithm and the size of its pieces.

Ranks must choose alike on any CPU, so this uses only the arithmetic that IEEE 754 defines exactly,
and no measurement.
"""

from math import isqrt
from typing import NamedTuple

from uccl_scheduler._builder import divide_up, usual_piece_bytes
from uccl_scheduler._cluster import Cluster, bytes_in_latencies
from uccl_scheduler._plan import QUEUE_DEPTH, Call
from uccl_scheduler._ring import SLICES, arms_of, partition_count, strides
from uccl_scheduler._tree import chain_goes_both_ways

# The CPU time that a message takes at each end, as a share of the latency.
_CPU_SHARE = 0.125
# The bytes that a message adds on the wire, for its headers and control packets.
_HEADER_BYTES = 256
# The latency within a rack, through one switch, as a share of that through three.
_NEAR_SHARE = 0.5
# A smaller piece would cost more for being a message than for its bytes.
_PIECE_BYTES_MIN = 8 << 10
# A piece lasts at least this many latencies: twice the CPU's time for it, so that the CPU keeps up.
_PIECE_LATENCIES = 2 * _CPU_SHARE
# On one machine the links are software, and share the cores with the ranks. There a ring's slice,
# or the shortest queue of a pipeline's pieces, lasts at least this many latencies.
_ONE_MACHINE_LATENCIES = 8
# Beyond this many pieces they grow instead, so that a plan's size is bounded. Pieces that need
# scratch memory do not grow.
_PIECES_MAX = 4096
# The pieces of a tree AllReduce take more steps, so they grow sooner. They need scratch memory, so
# they grow only up to a limit.
_TREE_PIECES_MAX = 1024
_TREE_PIECE_BYTES_MAX = 1 << 20
# On a GPU each piece costs a launch, so an array has at most this many until they are of the usual
# size.
_GPU_PIECES_MAX = 128
# The longest that a large piece of recursive doubling waits for credit: one round trip.
_CREDIT_LATENCIES = 2


class Traffic(NamedTuple):
    """What an algorithm asks of the network. A load is how many arrays or blocks pass one way."""

    hops: int  # the longest chain of messages
    stream: float  # the part of the array that goes along such a chain
    rank_load: float  # of the busiest rank
    host_load: float  # of the busiest NIC
    rack_load: float  # of the busiest rack's uplinks
    fan: float = 1  # how many pieces share a link with one that is on the longest chain
    pipelined: bool = True  # whether the array is cut into pieces
    near: int = 0  # how many of the hops stay within a rack, if there are several racks


def _levels(count: int) -> int:
    return (count - 1).bit_length()


def _tree_depth(cluster: Cluster) -> int:
    ranks, hosts = max(map(len, cluster.host_groups)), max(map(len, cluster.nest))
    return _levels(ranks) + _levels(hosts) + _levels(len(cluster.nest))


def _branches(count: int) -> int:
    """The most edges that a node has in a binary tree of this many."""
    return min(count - 1, 3)


def _ring_hops(members: int, total: int) -> tuple[int, int]:
    """The hops that reduce or share so many bytes in a ring, and how many ways they go."""
    arms = arms_of(members, divide_up(total, members))
    return arms[0].hops, len(arms)


def _all_reduce(algorithm: str, total: int, cluster: Cluster) -> Traffic:
    size, hosts, racks = cluster.size, len(cluster.host_groups), len(cluster.nest)
    per_host = max(map(len, cluster.host_groups))
    ring = 2 * (size - 1) / size
    if algorithm == "doubling":
        rounds = size.bit_length() - 1
        folds = size != 2**rounds
        host_load: float = (_levels(hosts) + folds) * divide_up(per_host, cluster.nics)
        rack_load = _levels(racks) * size / racks
        return Traffic(rounds + 2 * folds, 1, rounds + folds, host_load, rack_load)
    if algorithm.startswith("tree"):
        # The root of a host's or a rack's tree has a child there, and is a node of the tree above.
        levels = [n for n in (per_host, max(map(len, cluster.nest)), racks) if n > 1]
        load = (_branches(size) + 1 + (max(levels[1:], default=0) > 3)) / 2
        edges = (_branches(hosts) + 1) / 2, (_branches(racks) + 1) / 2
        return Traffic(2 * _tree_depth(cluster), 0.5, load, *edges, fan=2)
    if algorithm == "multi-ring":
        rings = len(strides(cluster))
        spread = min(rings, per_host, cluster.nics)
        hops, ways = _ring_hops(size, total // rings)
        return Traffic(2 * hops, 1 / size / rings, ring, ring / spread, ring, fan=rings * ways)
    if algorithm == "hierarchical" and 1 < len(cluster.groups) < size:
        groups, widest = len(cluster.groups), max(map(len, cluster.groups))
        parts = partition_count(cluster)
        across = 2 * (groups - 1) / groups
        load = 2 * (widest - 1) / widest if parts == widest else 2
        rank_load = load + across / parts
        host_load = across / min(parts, cluster.nics) if per_host > 1 else rank_load
        hops = 2 * (widest - 1 + _ring_hops(groups, total // parts)[0])
        return Traffic(hops, 1 / parts / groups, rank_load, host_load, across, fan=parts)
    hops, ways = _ring_hops(size, total)
    return Traffic(2 * hops, 1 / size, ring, ring, ring, fan=ways)


def _far_hops(call: Call, cluster: Cluster, hops: int) -> int:
    """How many hops of an AllReduce's longest chain are between racks."""
    racks = len(cluster.nest)
    if call.algorithm.startswith("tree"):
        return 2 * _levels(racks)
    if _is_hierarchical(call, cluster):
        return min(2 * (racks - 1), hops - 2 * (max(map(len, cluster.groups)) - 1))
    return divide_up(racks * hops, cluster.size - 1)


def _local_hops(call: Call, cluster: Cluster, hops: int) -> int:
    """How many hops of the longest chain go through shared memory."""
    hosts, per_host = len(cluster.host_groups), max(map(len, cluster.host_groups))
    if cluster.local_latency is None or per_host == 1:
        return 0
    if call.algorithm.startswith("tree"):
        return hops * _levels(per_host) // _tree_depth(cluster)
    if call.algorithm == "doubling":
        return max(0, hops - _levels(hosts)) if call.collective == "all_reduce" else 0
    if _is_hierarchical(call, cluster):
        return 2 * (per_host - 1)
    return hops - divide_up(hops * hosts, cluster.size)


def traffic_of(call: Call, cluster: Cluster) -> Traffic:
    others = cluster.size - 1
    if call.collective == "all_reduce":
        traffic = _all_reduce(call.algorithm, call.count * call.itemsize, cluster)
        # Doubling has a new partner at each hop, so it waits for credit as long as short hops save.
        if len(cluster.nest) == 1 or call.algorithm == "doubling":
            return traffic
        return traffic._replace(near=max(0, traffic.hops - _far_hops(call, cluster, traffic.hops)))
    if call.algorithm == "doubling":
        return Traffic(_levels(cluster.size), 0, 0, 0, 0)
    if call.algorithm == "tree":
        children = min(2, max(1, cluster.size - 2))
        racks = min(2, max(1, len(cluster.nest) - 2))
        return Traffic(_tree_depth(cluster), 1, children, children, racks, fan=children)
    if call.algorithm == "ring" and _fills_pipeline(call):
        ways = 1 + chain_goes_both_ways(call, cluster)
        return Traffic(divide_up(others, ways), 1, ways, ways, ways)
    if call.algorithm == "ring":
        hops, ways = _ring_hops(cluster.size, call.count * call.itemsize * cluster.size)
        return Traffic(hops, 1, others, others, others, fan=ways)
    per_host = max(map(len, cluster.host_groups))
    per_rack = max(sum(map(len, rack)) for rack in cluster.nest)
    senders = (1, 1)
    if call.collective in ("all_to_all", "all_gather"):
        senders = (divide_up(per_host, cluster.nics), per_rack)
    outside = cluster.size - per_host, cluster.size - per_rack
    return Traffic(1, 1, others, senders[0] * outside[0], senders[1] * outside[1], others, False)


def _overhead(cluster: Cluster) -> float:
    """The seconds that one message costs beyond its payload."""
    return cluster.latency * _CPU_SHARE + 8 * _HEADER_BYTES / cluster.rate


def _fills_pipeline(call: Call) -> bool:
    """Whether links wait for the first piece to come along a chain."""
    return call.collective in ("broadcast", "reduce") or call.algorithm.startswith("tree")


def _is_hierarchical(call: Call, cluster: Cluster) -> bool:
    return call.algorithm == "hierarchical" and 1 < len(cluster.groups) < cluster.size


def _least_piece_bytes(cluster: Cluster, queued: int) -> int:
    latencies = _ONE_MACHINE_LATENCIES / queued if cluster.cores else _PIECE_LATENCIES
    return max(_PIECE_BYTES_MIN, bytes_in_latencies(cluster, latencies))


def piece_bytes(call: Call, cluster: Cluster) -> int:
    """Chooses the size of pieces. Small ones fill a pipeline sooner, but take more messages."""
    total, traffic = call.count * call.itemsize, traffic_of(call, cluster)
    piece = usual = usual_piece_bytes(cluster)
    if (_is_hierarchical(call, cluster) or _fills_pipeline(call)) and traffic.hops > 1:
        overhead = _overhead(cluster) * cluster.rate / 8
        best = isqrt(int(total * traffic.rank_load * overhead / (traffic.hops * traffic.fan)))
        piece = min(piece, 1 << _levels(max(best, _least_piece_bytes(cluster, QUEUE_DEPTH))))
    elif call.algorithm in ("ring", "multi-ring", "hierarchical") and traffic.hops > 1:
        # A ring has no pipeline to fill, since every rank starts with a segment of its own.
        least = _least_piece_bytes(cluster, 1)
        # Where several rings share a link, each has the others' slices to fill its gaps.
        slices = SLICES // 2 if call.algorithm == "multi-ring" else SLICES
        piece = min(piece, max(least, divide_up(int(total * traffic.stream), slices)))
    if cluster.gpus:
        piece = max(piece, min(usual, divide_up(total, _GPU_PIECES_MAX)))
    if call.collective == "all_reduce" and _fills_pipeline(call):
        grown = 1 << _levels(max(1, divide_up(total, _TREE_PIECES_MAX)))
        return max(piece, min(grown, _TREE_PIECE_BYTES_MAX))
    if call.collective in ("reduce", "reduce_scatter") or call.algorithm == "doubling":
        return piece
    blocks = cluster.size if call.collective == "all_gather" else 1
    return max(piece, divide_up(total * blocks, _PIECES_MAX))


def _local_rate(cluster: Cluster) -> int:
    """A rank's bits a second, over all its links."""
    shared = len(cluster.host_groups) < cluster.size
    return max(cluster.local_rate or 0, cluster.rate) if shared else cluster.rate


def _wire_seconds(traffic: Traffic, cluster: Cluster) -> float:
    """The time that the busiest link takes for each bit of the array."""
    limits = [traffic.rank_load / _local_rate(cluster)]
    if len(cluster.host_groups) > 1:
        limits.append(traffic.host_load / cluster.rate)
    if len(cluster.nest) > 1 and cluster.uplink:
        limits.append(traffic.rack_load / cluster.uplink)
    return max(limits)


def _shared_cores_seconds(call: Call, cluster: Cluster, cores: int, piece: float) -> float:
    """An AllReduce's CPU time, where ranks take turns on the cores of one machine.

    Its links are software, so the messages of all ranks count, and not the length of their chains.
    """
    size, total = cluster.size, call.count * call.itemsize
    arrays = 2 * (size - 1)
    if call.algorithm == "doubling":
        rounds = size.bit_length() - 1
        arrays = rounds * 2**rounds + 2 * (size - 2**rounds)
    messages = arrays * (total / piece if piece else 1)
    return max(traffic_of(call, cluster).hops, messages / cores) * 2 * cluster.latency * _CPU_SHARE


def _message_bytes(call: Call, cluster: Cluster, traffic: Traffic) -> float:
    total, largest = call.count * call.itemsize, piece_bytes(call, cluster)
    if call.algorithm.startswith("tree") and total <= largest:
        return total  # one tree takes it all
    return min(total * traffic.stream, largest) if traffic.pipelined else total * traffic.stream


def _network_seconds(
    call: Call, cluster: Cluster, traffic: Traffic, piece: float, busy: float
) -> float:
    """The time of a call if the CPUs keep up. `busy` is the time of the busiest link."""
    stream = call.count * call.itemsize * traffic.stream
    local = _local_hops(call, cluster, traffic.hops)
    near = max(0, traffic.near - local)
    waits = (traffic.hops - local - near * (1 - _NEAR_SHARE)) * cluster.latency
    passing = 8 * piece / cluster.rate
    if local:
        waits += local * (cluster.local_latency or 0)
        passing *= 1 - local / traffic.hops * (1 - cluster.rate / _local_rate(cluster))
    chain = waits + traffic.hops * traffic.fan * passing
    if _fills_pipeline(call):
        return busy + chain - traffic.fan * passing
    if _is_hierarchical(call, cluster):
        return busy + waits + traffic.hops * passing / 2
    if call.algorithm == "doubling":
        # Speculative credit is shared among all the partners, so a larger piece waits for more.
        chain += traffic.hops * min(passing / 2, _CREDIT_LATENCIES * cluster.latency)
        if len(cluster.nest) > 1 and cluster.uplink:
            # A piece crosses the spines in rounds of their own, along with its rack's others.
            rounds = _levels(len(cluster.nest))
            chain += 8 * piece * max(0, traffic.rack_load / cluster.uplink - rounds / cluster.rate)
    return max(busy + (waits if piece == stream else cluster.latency), chain)


def seconds(call: Call, cluster: Cluster) -> float:
    """How long a call should take; its `algorithm` is not "auto"."""
    if cluster.size == 1:
        return 0.0
    traffic, total = traffic_of(call, cluster), call.count * call.itemsize
    piece = _message_bytes(call, cluster, traffic)
    usual = usual_piece_bytes(cluster)
    messages = total * traffic.rank_load / min(piece, usual) if piece else traffic.fan
    busy = 8 * (total * _wire_seconds(traffic, cluster) + messages * _HEADER_BYTES / cluster.rate)
    cpu = messages * _overhead(cluster)
    if call.collective == "all_reduce" and cluster.cores and cluster.cores < cluster.size:
        return max(busy, cpu, _shared_cores_seconds(call, cluster, cluster.cores, piece))
    return max(cpu, _network_seconds(call, cluster, traffic, piece, busy))
