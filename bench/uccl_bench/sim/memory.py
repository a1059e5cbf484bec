"""What a run will need, worked out from its scenario before anything is built."""

import math
import os
from collections.abc import Sequence
from statistics import fmean

import uccl_scheduler
from uccl_bench import machine
from uccl_bench.errors import UsageError
from uccl_bench.nccl.proxy_emulator import traffic as nccl
from uccl_bench.scenario.model import Scenario
from uccl_bench.sim import transports

# The bytes that each of these takes, fitted to the peak memory of runs of every pattern. They
# include what Python keeps of the work and its progress, and an engine's first slab of each kind of
# record.
_LINK, _STEP = 500, 280
_ENGINE, _ENGINE_PAIR = 125_000, 12_000
_BASELINE_PAIR, _BASELINE_QUEUE_PAIR = 3500, 230
_PROCESS = 30 << 20
_PIECE_SCALE = 1000  # a piece of weights is about the geometric mean of this and its stripe


def runs_at_once(scenario: Scenario, names: Sequence[str], jobs: int | None, runs: int) -> int:
    """How many runs to make at once: `jobs`, or one for each core if memory allows."""
    each, name = max((needed(scenario, name), name) for name in names)
    room = machine.memory_bytes()
    need = f"needs about {each / 2**30:,.1f} GiB of memory, but {room / 2**30:,.1f} is available"
    if each > room:
        raise UsageError(f"simulating {name} {need}; lower --hosts or --size")
    if jobs and min(jobs, runs) > room // each:
        raise UsageError(f"each run of {name} {need}; lower --jobs to {room // each}")
    return jobs or min(len(os.sched_getaffinity(0)), room // each)


def needed(scenario: Scenario, transport: str) -> int:
    topology = scenario.topology
    nics = topology.hosts * topology.nic_count
    links = 2 * (nics + topology.leaves * topology.spines + topology.pods * topology.cores)
    jobs = (scenario, transport), *scenario.other_jobs(transport)
    return round(_PROCESS + links * _LINK + sum(_of_job(*job) for job in jobs))


def _of_job(scenario: Scenario, transport: str) -> float:
    kind, topology, workload = transports.named(transport), scenario.topology, scenario.workload
    hosts, group_size = scenario.group_size * workload.groups, scenario.group_size
    peers, steps = 1.0, 0.0  # of one rank
    if workload.is_planned and (workload.pattern == "allreduce" or not kind.channels):
        peers, steps = _peers_and_steps(scenario, kind, group_size)
    elif workload.pattern in ("alltoall", "incast"):
        peers = group_size - 1 if workload.pattern == "alltoall" else workload.receivers
    elif workload.pattern == "weights":
        peers = min(4 * scenario.trainers, group_size)
        steps = 2 * math.sqrt(workload.size * scenario.trainers / _PIECE_SCALE) + 14 * peers
    if kind.channels and workload.pattern != "allreduce":
        senders = len(workload.pairs) / hosts or 1
        steps = 2 * senders * (peers + workload.size / nccl.POOL_BLOCK_BYTES)
    pairs = len(workload.pairs) or hosts * peers
    if isinstance(kind, transports.Baseline):
        own = pairs * (_BASELINE_PAIR + _BASELINE_QUEUE_PAIR * kind.per_peer(scenario))
    else:
        routes = pairs * topology.striped_nics
        own = routes * _ENGINE_PAIR + (topology.hosts + workload.receivers - 1) * _ENGINE
    return hosts * steps * _STEP + own


def _peers_and_steps(
    scenario: Scenario, kind: transports.Engine | transports.Baseline, group_size: int
) -> tuple[float, float]:
    """The peers that a typical rank of a collective sends to, and its steps."""
    workload = scenario.workload
    whole = workload.size + (workload.urgent.size if workload.urgent else 0)
    # Beyond this, steps grow in proportion to the size, so there is no need to plan them all.
    size = min(whole, max(group_size, 256) << 20)
    ranks = group_size // 2, group_size - 1
    if kind.channels:
        make = nccl.tree if kind.tree else nccl.ring
        transfers = [
            make(rank, group_size, size, nccl.Protocol.SIMPLE, kind.channels) for rank in ranks
        ]
        peers = [len({each.peer for each in one if each.sending}) for one in transfers]
        steps = [sum(len(each.sizes) for each in one) for one in transfers]
    else:
        cluster = uccl_scheduler.Cluster(
            range(group_size), [0] * group_size, scenario.topology.host_rate
        )
        elements = size // (group_size if workload.pattern == "alltoall" else 1)
        call = uccl_scheduler.Call(workload.collective, elements, 1, algorithm=workload.planned_by)
        plans = [uccl_scheduler.plan(call, rank, cluster, kind.stagger) for rank in ranks]
        peers = [len(plan.destinations) for plan in plans]
        steps = [len(plan.steps) for plan in plans]
    return max(1.0, fmean(peers)), fmean(steps) * whole / size
