"""Estimates of time, which choose the algorithm and the size of its pieces.

Ranks must choose alike on any CPU, so this uses only the arithmetic that IEEE 754 defines exactly,
and no measurement.
"""

from math import isqrt
from typing import NamedTuple

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._draft import divide_up, usual_chunk_bytes
from uccl_scheduler._plan import Call
from uccl_scheduler._ring import SLICES, lanes, strides

# What a message costs beyond its bytes: CPU time, as a share of the latency, and headers.
_CPU_SHARE = 0.125
_MESSAGE_BYTES = 256
# The latency within a rack, through one switch, as a share of that through three.
_NEAR_SHARE = 0.5
_CHUNK_BYTES_MIN = 8 << 10
# Beyond this the pieces grow instead, so that a plan's size is bounded, unless they need scratch.
_PIECES_MAX = 4096
# A tree's pieces take more steps, and need scratch, so they grow sooner but only so far.
_TREE_PIECES_MAX = 1024
_TREE_CHUNK_BYTES_MAX = 1 << 20
# Where there are GPUs, an array has no more pieces than this until they reach the usual size.
_GPU_PIECES_MAX = 128


class Shape(NamedTuple):
    """What an algorithm asks of the network. Loads are in arrays, or blocks, one way."""

    hops: int  # the longest chain of messages
    stream: float  # the part of the array that goes along such a chain
    rank_load: float  # of the busiest rank
    host_load: float  # of the busiest NIC
    rack_load: float  # of the busiest rack's uplinks
    fan: float = 1  # how many pieces share a link with one that is on the longest chain
    pipelined: bool = True
    near: int = 0  # of the hops, those that stay in one of several racks


def _levels(count: int) -> int:
    return (count - 1).bit_length()


def _tree_depth(cluster: Cluster) -> int:
    ranks, hosts = max(map(len, cluster.host_groups)), max(map(len, cluster.nest))
    return _levels(ranks) + _levels(hosts) + _levels(len(cluster.nest))


def _branches(count: int) -> int:
    """The most edges that a node has in a binary tree of this many."""
    return 0 if count < 2 else 1 if count == 2 else 2 if count == 3 else 3


def _all_reduce(algorithm: str, cluster: Cluster) -> Shape:
    size, hosts, racks = cluster.size, len(cluster.host_groups), len(cluster.nest)
    per_host = max(map(len, cluster.host_groups))
    ring = 2 * (size - 1) / size
    if algorithm == "doubling":
        rounds = size.bit_length() - 1
        folds = size != 2**rounds
        load = rounds + folds
        return Shape(
            rounds + 2 * folds,
            1,
            load,
            (_levels(hosts) + folds) * divide_up(per_host, cluster.nics),
            _levels(racks) * size / racks,
        )
    if algorithm.startswith("tree"):
        # Where trees are stacked, the root of one has a child there and a whole node above it.
        levels = [n for n in (per_host, max(map(len, cluster.nest)), racks) if n > 1]
        load = (_branches(size) + 1 + (max(levels[1:], default=0) > 3)) / 2
        edges = (_branches(hosts) + 1) / 2, (_branches(racks) + 1) / 2
        return Shape(2 * _tree_depth(cluster), 0.5, load, *edges, fan=2)
    if algorithm == "multi-ring":
        rings = len(strides(cluster))
        spread = min(rings, per_host, cluster.nics)
        return Shape(2 * (size - 1), 1 / size / rings, ring, ring / spread, ring, fan=rings)
    if algorithm == "hierarchical" and 1 < len(cluster.groups) < size:
        groups, widest, parts = len(cluster.groups), max(map(len, cluster.groups)), lanes(cluster)
        across = 2 * (groups - 1) / groups
        load = 2 * (widest - 1) / widest if parts == widest else 2
        host_load = across / min(parts, cluster.nics) if per_host > 1 else load + across / parts
        return Shape(
            2 * (widest + groups - 2),
            1 / parts / groups,
            load + across / parts,
            host_load,
            across,
            fan=parts,
        )
    return Shape(2 * (size - 1), 1 / size, ring, ring, ring)


def _far_hops(call: Call, cluster: Cluster) -> int:
    """Of an AllReduce's longest chain, those between racks."""
    racks = len(cluster.nest)
    if call.algorithm.startswith("tree"):
        return 2 * _levels(racks)
    return 2 * (racks - 1) if _is_nested(call, cluster) else 2 * racks


def shape(call: Call, cluster: Cluster) -> Shape:
    others = cluster.size - 1
    if call.collective == "all_reduce":
        form = _all_reduce(call.algorithm, cluster)
        # With a new partner at each hop, waits for credit take what short hops would save.
        if len(cluster.nest) == 1 or call.algorithm == "doubling":
            return form
        return form._replace(near=max(0, form.hops - _far_hops(call, cluster)))
    if call.algorithm == "doubling":
        return Shape(_levels(cluster.size), 0, 0, 0, 0)
    if call.algorithm == "tree":
        children = min(2, max(1, cluster.size - 2))
        racks = min(2, max(1, len(cluster.nest) - 2))
        return Shape(_tree_depth(cluster), 1, children, children, racks, fan=children)
    if call.algorithm == "ring":
        load = 1 if call.collective in ("broadcast", "reduce") else others
        return Shape(others, 1, load, load, load)
    per_host = max(map(len, cluster.host_groups))
    per_rack = max(sum(map(len, rack)) for rack in cluster.nest)
    senders = (1, 1)
    if call.collective in ("all_to_all", "all_gather"):
        senders = (divide_up(per_host, cluster.nics), per_rack)
    outside = cluster.size - per_host, cluster.size - per_rack
    return Shape(1, 1, others, senders[0] * outside[0], senders[1] * outside[1], others, False)


def _overhead(cluster: Cluster) -> float:
    return cluster.latency * _CPU_SHARE + 8 * _MESSAGE_BYTES / cluster.rate


def _fills(call: Call) -> bool:
    """Whether links wait for the first piece to come along a chain."""
    return call.collective in ("broadcast", "reduce") or call.algorithm.startswith("tree")


def _is_nested(call: Call, cluster: Cluster) -> bool:
    return call.algorithm == "hierarchical" and 1 < len(cluster.groups) < cluster.size


def chunk_bytes(call: Call, cluster: Cluster) -> int:
    """Small pieces fill a pipeline sooner, and large ones cost fewer messages."""
    total, form = call.count * call.itemsize, shape(call, cluster)
    # A ring needs no filling, since every rank starts with a segment of its own.
    chunk = usual = usual_chunk_bytes(cluster)
    if (_is_nested(call, cluster) or _fills(call)) and form.hops > 1:
        overhead = _overhead(cluster) * cluster.rate / 8
        best = isqrt(int(total * form.rank_load * overhead / (form.hops * form.fan)))
        # The executor's 16 pieces in flight must cover a few round trips.
        least = max(_CHUNK_BYTES_MIN, int(cluster.latency * cluster.rate / 16))
        chunk = min(chunk, 1 << _levels(max(best, least)))
    elif call.algorithm in ("ring", "multi-ring", "hierarchical") and form.hops > 1:
        # With several slices to a segment, a link has the next to send while one is on its way.
        least = max(_CHUNK_BYTES_MIN, int(cluster.latency * cluster.rate))
        chunk = min(chunk, max(least, divide_up(int(total * form.stream), SLICES)))
    if cluster.gpus:
        chunk = max(chunk, min(usual, divide_up(total, _GPU_PIECES_MAX)))
    if call.collective == "all_reduce" and _fills(call):
        grown = 1 << _levels(max(1, divide_up(total, _TREE_PIECES_MAX)))
        return max(chunk, min(grown, _TREE_CHUNK_BYTES_MAX))
    if call.collective in ("reduce", "reduce_scatter") or call.algorithm == "doubling":
        return chunk
    blocks = cluster.size if call.collective == "all_gather" else 1
    return max(chunk, divide_up(total * blocks, _PIECES_MAX))


def _wire_seconds(form: Shape, cluster: Cluster) -> float:
    """Of the busiest link, for each bit of the array."""
    local_rate = cluster.local_rate or cluster.rate
    shared = len(cluster.host_groups) < cluster.size
    limits = [form.rank_load / (max(local_rate, cluster.rate) if shared else cluster.rate)]
    if len(cluster.host_groups) > 1:
        limits.append(form.host_load / cluster.rate)
    if len(cluster.nest) > 1 and cluster.uplink:
        limits.append(form.rack_load / cluster.uplink)
    return max(limits)


def _crowded_seconds(call: Call, cluster: Cluster, cores: int, piece: float) -> float:
    """An AllReduce's CPU time, where ranks take turns on the cores of one machine.

    Its links are software, so the messages of all ranks count, and not the length of their chains.
    """
    size, total = cluster.size, call.count * call.itemsize
    arrays = 2 * (size - 1)
    if call.algorithm == "doubling":
        rounds = size.bit_length() - 1
        arrays = rounds * 2**rounds + 2 * (size - 2**rounds)
    messages = arrays * (total / piece if piece else 1)
    return max(shape(call, cluster).hops, messages / cores) * 2 * cluster.latency * _CPU_SHARE


def _piece_bytes(call: Call, cluster: Cluster, form: Shape) -> float:
    total, chunk = call.count * call.itemsize, chunk_bytes(call, cluster)
    if call.algorithm.startswith("tree") and total <= chunk:
        return total  # one tree takes it all
    return min(total * form.stream, chunk) if form.pipelined else total * form.stream


def _network_seconds(call: Call, cluster: Cluster, form: Shape, piece: float, busy: float) -> float:
    """With CPUs that keep up. `busy` is the time of the busiest link."""
    stream = call.count * call.itemsize * form.stream
    waits = (form.hops - form.near * (1 - _NEAR_SHARE)) * cluster.latency
    passing = 8 * piece / cluster.rate
    chain = waits + form.hops * form.fan * passing
    if _fills(call):
        return busy + chain - form.fan * passing
    if _is_nested(call, cluster):
        return busy + waits + form.hops * passing / 2
    if call.algorithm == "doubling":
        # Credit in advance is shared among all the partners, so a larger piece waits for more.
        chain += form.hops * min(passing / 2, 2 * cluster.latency)
        if len(cluster.nest) > 1 and cluster.uplink:
            # A piece crosses the spines in rounds of their own, along with its rack's others.
            rounds = _levels(len(cluster.nest))
            chain += 8 * piece * max(0, form.rack_load / cluster.uplink - rounds / cluster.rate)
    return max(busy + (waits if piece == stream else cluster.latency), chain)


def seconds(call: Call, cluster: Cluster) -> float:
    """How long a call should take; its `algorithm` is not "auto"."""
    if cluster.size == 1:
        return 0.0
    form, total = shape(call, cluster), call.count * call.itemsize
    piece = _piece_bytes(call, cluster, form)
    usual = usual_chunk_bytes(cluster)
    messages = total * form.rank_load / min(piece, usual) if piece else form.fan
    busy = 8 * (total * _wire_seconds(form, cluster) + messages * _MESSAGE_BYTES / cluster.rate)
    cpu = messages * _overhead(cluster)
    if call.collective == "all_reduce" and cluster.cores and cluster.cores < cluster.size:
        return max(busy, cpu, _crowded_seconds(call, cluster, cluster.cores, piece))
    return max(cpu, _network_seconds(call, cluster, form, piece, busy))
