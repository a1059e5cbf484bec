"""Chooses and makes the plan for a call. Every rank makes the same choice from the same numbers."""

from collections.abc import Callable
from functools import lru_cache

from uccl_scheduler import _cost, _direct, _doubling, _ring, _tree, _widening
from uccl_scheduler._builder import PlanBuilder
from uccl_scheduler._cluster import Cluster
from uccl_scheduler._plan import REDUCTIONS, Call, Plan, Steps

# The function that adds each algorithm's steps. Of two that cost the same, the first is chosen.
_ALGORITHM_STEPS: dict[str, dict[str, Callable[[PlanBuilder], None]]] = {
    "all_reduce": {
        "ring": _ring.all_reduce,
        "multi-ring": _ring.multi_ring_all_reduce,
        "tree": _tree.all_reduce,
        "tree-turns": _tree.all_reduce,
        "hierarchical": _ring.hierarchical_all_reduce,
        "doubling": _doubling.all_reduce,
    },
    "all_gather": {"ring": _ring.all_gather, "direct": _direct.all_gather},
    "reduce_scatter": {"ring": _ring.reduce_scatter},
    "broadcast": {"ring": _tree.broadcast, "tree": _tree.broadcast},
    "reduce": {"ring": _tree.reduce, "tree": _tree.reduce},
    "all_to_all": {"direct": _direct.all_to_all},
    "gather": {"direct": _direct.gather},
    "scatter": {"direct": _direct.scatter},
    "barrier": {"doubling": _doubling.barrier},
}

ALGORITHMS = {collective: tuple(names) for collective, names in _ALGORITHM_STEPS.items()}


def choose(call: Call, cluster: Cluster) -> Call:
    """The call with "auto" replaced by the algorithm that should be fastest."""
    _check(call, cluster.size)
    if call.algorithm != "auto":
        return call
    choices = [call._replace(algorithm=name) for name in ALGORITHMS[call.collective]]
    return min(choices, key=lambda choice: _seconds(choice, cluster))


def estimate(call: Call, cluster: Cluster) -> float:
    """The seconds that the cost model expects a call to take."""
    return _seconds(choose(call, cluster), cluster)


def _seconds(call: Call, cluster: Cluster) -> float:
    cluster = cluster.as_used
    if not call.wide_itemsize:
        return _cost.seconds(call, cluster)
    part = _widening.part_of(call, cluster)
    return _cost.seconds(part, cluster) * (call.count / part.count if part.count else 1)


@lru_cache(maxsize=16)
def plan(call: Call, rank: int, cluster: Cluster, stagger: bool = True) -> Plan:
    """One rank's plan. Without `stagger`, messages start as early as they can, at one priority."""
    if not 0 <= rank < cluster.size:
        raise ValueError(f"there is no rank {rank} among {cluster.size} ranks")
    call = choose(call, cluster)
    if call.send_counts and call.recv_counts and call.send_counts[rank] != call.recv_counts[rank]:
        raise ValueError(
            f"rank {rank} sends itself {call.send_counts[rank]} elements but expects "
            f"{call.recv_counts[rank]}; send_counts and recv_counts must agree"
        )
    return _build(call, rank, cluster.as_used, stagger)


def _build(call: Call, rank: int, cluster: Cluster, stagger: bool) -> Plan:
    builder = PlanBuilder(call, rank, cluster, _cost.piece_bytes(call, cluster), stagger)
    if cluster.size == 1:
        builder.copy((0, call.sizes(0, 1)[1]), 0)
    elif call.wide_itemsize:
        _widening.add_steps(builder, lambda part: _build(part, rank, cluster, stagger))
    else:
        _ALGORITHM_STEPS[call.collective][call.algorithm](builder)
    steps = Steps(tuple(builder.fields))
    return Plan(call, rank, cluster.size, steps, builder.scratch, builder.queue_depth)


def _check(call: Call, size: int) -> None:
    names = ALGORITHMS.get(call.collective)
    if names is None:
        raise ValueError(f"the collectives are {', '.join(ALGORITHMS)}, not {call.collective!r}")
    if call.algorithm not in ("auto", *names):
        raise ValueError(
            f"the algorithms of {call.collective} are auto, {', '.join(names)}, "
            f"not {call.algorithm!r}"
        )
    if call.count < 0 or call.itemsize < 1:
        raise ValueError(f"cannot plan for {call.count} elements of {call.itemsize} bytes")
    if call.wide_itemsize and (
        call.collective not in REDUCTIONS or call.wide_itemsize <= call.itemsize
    ):
        raise ValueError("wide_itemsize is for reductions, and must be more than itemsize")
    if not 0 <= call.root < size:
        raise ValueError(f"root must be a rank from 0 to {size - 1}, not {call.root}")
    if call.send_counts is not None or call.recv_counts is not None:
        both = call.send_counts, call.recv_counts
        valid = all(counts and len(counts) == size and min(counts) >= 0 for counts in both)
        if call.collective != "all_to_all" or not valid:
            raise ValueError(
                f"an uneven all_to_all needs send_counts and recv_counts of {size} numbers "
                "from 0 up"
            )
