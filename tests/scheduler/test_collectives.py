"""Every algorithm, as the verifier and the cost model see it."""

import gc
import os
import random
from dataclasses import replace

import pytest

import uccl_scheduler
from uccl_scheduler import (
    ALGORITHMS,
    Action,
    Area,
    Call,
    Cluster,
    Plan,
    PlanError,
    Step,
    timeline,
    verify,
)

EVERY = [(name, algorithm) for name, names in ALGORITHMS.items() for algorithm in names]
# `make test-plans` takes every size, which needs a minute or two.
SIZES = range(1, 65) if "UCCL_TEST_EVERY_SIZE" in os.environ else [*range(1, 10), 12, 17, 22]
LAB = Cluster.flat(8, 200_000_000, 50e-6)


def plans(call, cluster, stagger=True):
    return [uccl_scheduler.plan(call, rank, cluster, stagger) for rank in range(cluster.size)]


def scattered(size, seed):
    """Unequal hosts in unequal racks, with ranks in no order."""
    rng = random.Random(seed)
    hosts = [rng.randrange(max(1, size // rng.choice((1, 2, 4)))) for _ in range(size)]
    racks = rng.randint(1, 4)
    return Cluster(hosts, [host % racks for host in hosts], 200_000_000)


def crossings(made, places):
    return {
        (p.rank, peer) for p in made for peer in p.destinations if places[p.rank] != places[peer]
    }


@pytest.mark.parametrize(("collective", "algorithm"), EVERY)
def test_verify__every_algorithm_for_any_number_of_ranks(collective, algorithm):
    for size in SIZES:
        # Several rings among many ranks take seconds, so beyond 16 they get two and not four.
        rings = algorithm == "multi-ring" and size > 16
        cluster = scattered(size, size) if size % 2 or rings else Cluster.flat(size)
        call = Call(collective, 0 if collective == "barrier" else 999, 4, size // 3, algorithm)
        verify(plans(call, cluster, stagger=size % 4 < 2))


@pytest.mark.parametrize(("collective", "algorithm"), EVERY)
def test_verify__more_pieces_than_are_inflight(collective, algorithm):
    call = Call(collective, 0 if collective == "barrier" else 2_700_001, 4, 1, algorithm)
    for made in (
        plans(call, Cluster.flat(2, 10**9)),
        plans(call, Cluster.flat(5), stagger=False),
        plans(call, Cluster([0, 1, 0, 1, 2, 0, 2], [0] * 7, 10**9)),
    ):
        verify([replace(plan, queue_depth=Plan.queue_depth) for plan in made])


@pytest.mark.parametrize(("collective", "algorithm"), [e for e in EVERY if "reduce" in e[0]])
def test_verify__averages_that_are_widened(collective, algorithm):
    for count, cluster in (0, LAB), (999, scattered(11, 3)), (1_100_001, scattered(3, 1)):
        verify(plans(Call(collective, count, 4, 1, algorithm, wide_itemsize=8), cluster))
    huge = uccl_scheduler.plan(Call(collective, 1 << 25, 1, 1, algorithm, wide_itemsize=4), 2, LAB)
    assert huge.scratch * 4 <= 32 << 20


def test_verify__rejects_a_sum_that_was_not_widened():
    made = plans(Call("all_reduce", 96, 4, algorithm="ring", wide_itemsize=8), Cluster.flat(3))
    made[1] = replace(made[1], steps=tuple(change(0, action=Action.COPY)(made[1].steps)))
    with pytest.raises(PlanError, match="mixes elements of different widths"):
        verify(made)


def test_verify__a_tree_with_larger_pieces_and_fewer_slots():
    made = plans(Call("all_reduce", 1 << 28, 4, algorithm="tree"), Cluster.flat(4))
    assert max(plan.scratch for plan in made) == 1 << 20
    verify(made)


def test_verify__uneven_all_to_all():
    rng = random.Random(1)
    counts = [[rng.choice((0, 1, 77, 900_000)) for _ in range(12)] for _ in range(12)]
    cluster = Cluster.flat(12)
    calls = [
        Call("all_to_all", send_counts=tuple(counts[r]), recv_counts=tuple(c[r] for c in counts))
        for r in range(12)
    ]
    verify([uccl_scheduler.plan(call, rank, cluster) for rank, call in enumerate(calls)])


def change(index, **fields):
    return lambda steps: [s._replace(**fields) if i == index else s for i, s in enumerate(steps)]


BREAKAGES = {
    "meets no step": lambda steps: steps[:-1],
    "lacks the share": change(1, action=Action.RECEIVE),
    "weighs its operands": change(4, ranks=(1, 1)),
    "twice": change(6, action=Action.REDUCE, source=Area.INPUT),
    "exactly one last step": change(4, action=Action.COMBINE),
    "may read memory while|may write memory while|nothing has written": change(5, after=()),
    "do not belong together": change(1, origin=32),
    "differ in length": change(0, stop=33),
    "leaves the bounds": change(0, origin=90),
    "writes the input": change(1, target=Area.INPUT),
    "not earlier": change(0, after=(4,)),
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_verify__rejects_a_broken_ring(message):
    made = plans(Call("all_reduce", 96, 4, algorithm="ring"), Cluster.flat(3))
    broken = BREAKAGES[message](made[1].steps)
    made[1] = replace(made[1], steps=tuple(broken))
    with pytest.raises(PlanError, match=message):
        verify(made)


def test_verify__rejects_ranks_that_all_receive_after_sending():
    made = plans(Call("all_reduce", 96, 4, algorithm="ring"), Cluster.flat(3))
    with pytest.raises(PlanError, match=r"deadlock: .* can never finish"):
        verify([replace(p, steps=tuple(change(1, after=(0,))(p.steps))) for p in made])


def test_verify__rejects_scratch_that_is_reused_too_soon():
    made = plans(Call("reduce_scatter", 2_000_000, 4), Cluster.flat(3))
    hasty = [s._replace(after=()) if s.action == Action.REDUCE else s for s in made[0].steps]
    with pytest.raises(PlanError, match="memory while another step"):
        verify([replace(made[0], steps=tuple(hasty)), *made[1:]])


def test_verify__a_finished_send_does_not_show_that_its_receiver_has_written():
    send, receive, call = Action.SEND, Action.RECEIVE, Call("broadcast", 4)
    root = [Step(send, 1, 0, 4, Area.INPUT), Step(send, 1, 0, 0, after=(0,), channel=1)]
    relay = [Step(receive, 0, 0, 4), Step(receive, 0, 0, 0, channel=1)]

    def passed_on_after(step):
        steps = root, [*relay, Step(send, 2, 0, 4, after=(step,))], [Step(receive, 1, 0, 4)]
        return [Plan(call, rank, 3, own) for rank, own in enumerate(steps)]

    verify(passed_on_after(0))
    with pytest.raises(PlanError, match="may read memory while another step writes it"):
        verify(passed_on_after(1))


def test_verify__rejects_a_barrier_with_a_round_missing():
    made = plans(Call("barrier"), Cluster.flat(8))
    with pytest.raises(PlanError, match="may leave the barrier"):
        verify([replace(plan, steps=plan.steps[:-2]) for plan in made])


@pytest.mark.parametrize(("collective", "algorithm"), EVERY)
def test_plan__scratch_does_not_grow_with_the_buffer(collective, algorithm):
    for stagger in (True, False):
        small, large = (
            uccl_scheduler.plan(
                Call(collective, count, 4, 0, algorithm), 2, Cluster.flat(4), stagger
            )
            for count in (1 << 24, 1 << 26)
        )
        assert large.scratch == small.scratch <= 4 << 20


def test_plan__is_cached_and_bounded_among_4096_ranks():
    cluster, call = Cluster.flat(4096), Call("all_reduce", 1 << 28, 4)
    assert uccl_scheduler.plan(call, 77, cluster) is uccl_scheduler.plan(call, 77, cluster)
    assert len(uccl_scheduler.plan(call, 77, cluster).steps) <= 33_000


def test_plan__leaves_the_garbage_collector_alone(monkeypatch):
    for name in ("disable", "enable", "freeze", "set_threshold", "collect"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: pytest.fail(f"it called gc.{name}"))
    cluster, call = Cluster.flat(4096), Call("all_reduce", 1 << 28, 4, algorithm="ring")
    uccl_scheduler.plan(call, 0, cluster)
    tracked = len(gc.get_objects())
    assert len(uccl_scheduler.plan(call, 1, cluster).steps) > 16_000
    assert len(gc.get_objects()) < tracked + 4000, "it gives the collector work for ever after"


@pytest.mark.parametrize("rate", [10**10, 4 * 10**11])
@pytest.mark.parametrize("hosts", [1, 2, 8])
def test_plan__has_large_pieces_where_there_are_gpus(hosts, rate):
    cluster = Cluster([r % hosts for r in range(8)], [0] * 8, rate, latency=30e-6, gpus=True)
    combining = Action.REDUCE, Action.REDUCE_LAST, Action.COMBINE, Action.COMBINE_LAST
    for algorithm in {"auto", *ALGORITHMS["all_reduce"]} - {"doubling"}:
        for plan in plans(Call("all_reduce", 1 << 27, 4, algorithm=algorithm), cluster):
            sizes = [4 * (s.stop - s.start) for s in plan.steps if s.action in combining]
            assert len(sizes) <= 224, algorithm
            assert 2 << 20 <= min(sizes) <= max(sizes) <= 4 << 20, algorithm


@pytest.mark.parametrize("collective", ["all_to_all", "all_gather"])
@pytest.mark.parametrize(
    ("gpus", "mebibytes", "inflight"),
    [(False, 32, 23), (True, 2, 23), (True, 4, 16), (True, 32, 8)],
)
def test_plan__bounds_the_blocks_that_a_gpu_stages_at_once(collective, gpus, mebibytes, inflight):
    call = Call(collective, mebibytes << 18, 4, algorithm="direct")
    made = plans(call, replace(Cluster.flat(24), gpus=gpus))
    verify(made)
    sends = {place: step for place, step in enumerate(made[0].steps) if step.action == Action.SEND}
    waits = [()] * inflight + [(place,) for place in sends]
    assert [step.after for step in sends.values()] == waits[:23]


@pytest.mark.parametrize(("collective", "algorithm"), [e for e in EVERY if "reduce" in e[0]])
def test_verify__large_pieces_in_few_slots(collective, algorithm):
    cluster = replace(scattered(5, 2), rate=4 * 10**11, latency=30e-6, gpus=True)
    made = plans(Call(collective, 30_000_001, 4, 1, algorithm), cluster)
    verify(made)
    assert max(plan.scratch for plan in made) * 4 <= 80 << 20


@pytest.mark.parametrize(
    ("collective", "algorithm", "edges"),
    [
        ("all_reduce", "ring", 4),
        ("all_reduce", "tree", 12),
        ("broadcast", "tree", 3),
        ("reduce", "ring", 3),
    ],
)
def test_plan__crosses_between_four_racks_as_little_as_it_can(collective, algorithm, edges):
    racks = [rank % 4 for rank in range(24)]
    made = plans(Call(collective, 1 << 22, 4, 5, algorithm), Cluster(range(24), racks))
    assert len(crossings(made, racks)) == edges


def longest_chain(made):
    """The hops of the longest chain of messages, as latencies on links that take no time."""
    return round(timeline(made, Cluster.flat(len(made), 10**18, 1.0)).seconds)


def sent_elements(plan):
    return sum(s.stop - s.start for s in plan.steps if s.action == Action.SEND)


@pytest.mark.parametrize("size", [4, 9])
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter"])
def test_plan__a_ring_of_small_segments_halves_its_hops_with_the_same_bytes(collective, size):
    phases = 1 + (collective == "all_reduce")
    for segment, hops in (1 << 17, size // 2), (1 + (1 << 17), size - 1):
        call = Call(collective, segment * (size if phases == 2 else 1), 4, algorithm="ring")
        made = plans(call, Cluster.flat(size, latency=1e-3))
        assert sum(map(sent_elements, made)) == phases * size * (size - 1) * segment
        assert longest_chain(made) == phases * hops


def test_plan__a_ring_broadcast_goes_both_ways_only_while_that_is_faster():
    for count, hops, copies in (1000, 5, 2), (1 << 21, 9, 1):
        made = plans(Call("broadcast", count, root=3, algorithm="ring"), Cluster.flat(10))
        assert (longest_chain(made), sent_elements(made[3])) == (hops, copies * count)


@pytest.mark.parametrize("count", [5000, 300_001, 40_000_003])
def test_plan__a_ring_adds_in_one_order_whatever_the_links(count):
    def owned(cluster):
        made = uccl_scheduler.plan(Call("all_reduce", count, 4, algorithm="ring"), 1, cluster)
        last = [s for s in made.steps if s.action in (Action.REDUCE_LAST, Action.COMBINE_LAST)]
        elements = sum(s.stop - s.start for s in last)
        return last[0].start, last[-1].stop, elements, made.sources

    fast = Cluster.flat(5, 8 * 10**11, 2e-6)
    others = Cluster.flat(5, 10**9, 1e-4), replace(fast, gpus=True), replace(fast, cores=2)
    assert {repr(owned(cluster)) for cluster in others} == {repr(owned(fast))}


def test_plan__covers_a_peer_that_is_a_millisecond_late():
    cluster = Cluster.flat(4, 10**11, 5e-6)
    late = replace(cluster, latency=1e-3)
    for call, arrays in (Call("all_reduce", 1 << 27, 1), 1.5), (Call("broadcast", 1 << 27), 1):
        made = plans(call._replace(algorithm="ring"), cluster)
        assert timeline(made, late).seconds < 1.02 * (arrays * 8 * call.count / late.rate + 3e-3)


def test_plan__the_two_trees_share_the_load():
    for size in (7, 8, 33):
        for plan in plans(Call("all_reduce", 1 << 18, 4, algorithm="tree"), Cluster.flat(size)):
            assert sent_elements(plan) <= 2 << 18


@pytest.mark.parametrize(("size", "block"), [(31, 1 << 22), (9, 1 << 22), (31, 1 << 16)])
def test_all_to_all__gives_equal_shares_and_holds_no_send_back(size, block):
    made = plans(Call("all_to_all", block), Cluster.flat(size))
    sends = [step for step in made[0].steps if step.action == Action.SEND]
    assert sorted(step.peer for step in sends) == list(range(1, size))
    assert {(step.after, step.priority) for step in sends} == {((), 4)}


def test_timeline__a_ring_and_a_broadcast_fill_their_links():
    for call, arrays in (Call("all_reduce", 1 << 21, 4), 14 / 8), (Call("broadcast", 1 << 23), 1):
        ideal = arrays * 8 * (1 << 23) / LAB.rate
        assert ideal <= timeline(plans(call, LAB), LAB).seconds < 1.1 * ideal


def test_timeline__follows_the_queue_depth_of_the_plans():
    made = plans(Call("broadcast", 1 << 20, algorithm="ring"), Cluster.flat(3))
    usual = timeline(made, Cluster.flat(3)).seconds
    assert timeline([replace(p, queue_depth=1) for p in made], Cluster.flat(3)).seconds > usual
    with pytest.raises(PlanError, match="rank 0 has a queue_depth of 0"):
        verify([replace(plan, queue_depth=0) for plan in made])


def test_choose__few_hops_when_small_and_few_bytes_when_large():
    cluster = Cluster.flat(64)
    assert uccl_scheduler.choose(Call("all_reduce", 2, 4), cluster).algorithm == "doubling"
    assert uccl_scheduler.choose(Call("all_reduce", 1 << 28, 4), cluster).algorithm == "ring"
    assert uccl_scheduler.choose(Call("broadcast", 8), cluster).algorithm == "tree"
    servers = Cluster([r // 8 for r in range(64)], [0] * 64, nics=8, local_rate=10**12)
    assert (
        uccl_scheduler.choose(Call("all_reduce", 1 << 28, 4), servers).algorithm == "hierarchical"
    )


@pytest.mark.parametrize(("cores", "small"), [(None, "doubling"), (8, "doubling"), (2, "tree")])
def test_choose__fewest_messages_where_ranks_share_cores(cores, small):
    cluster = replace(LAB, cores=cores)
    calls = Call("all_reduce", 256, 4), Call("all_reduce", 1 << 22, 4)
    assert [uccl_scheduler.choose(call, cluster).algorithm for call in calls] == [small, "ring"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("allreduce"), "the collectives are all_reduce"),
        (Call("reduce", algorithm="doubling"), "algorithms of reduce are auto, ring, tree"),
        (Call("reduce", root=8), "root must be a rank from 0 to 7"),
        (Call("reduce", -1), "cannot plan"),
        (Call("all_to_all", send_counts=(1,) * 8), "needs send_counts and recv_counts"),
    ],
)
def test_plan__refuses_a_bad_call(call, message):
    with pytest.raises(ValueError, match=message):
        uccl_scheduler.plan(call, 0, LAB)
