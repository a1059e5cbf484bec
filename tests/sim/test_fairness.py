"""The fields of a scenario that put every transport under the same conditions."""

import re

import pytest

from sim.simulated import MIB, pairs, scenario
from uccl_bench.errors import UsageError
from uccl_bench.results import table
from uccl_bench.results.model import Results
from uccl_bench.scenario import load, traffic
from uccl_bench.sim.run import simulate

EVERY = pytest.mark.parametrize("transport", ["uccl-py", "uccl-py-plugin", "nccl-1qp-2ch"])


def test_a_vendors_name_sets_where_marking_starts():
    def marks(vendor):
        # Two senders of 512 KiB build a queue of 512 KiB.
        incast = scenario(pairs(MIB // 2, (1, 0), (3, 0)), ecn=vendor)
        return simulate(incast, "nccl-1qp", 1, warm_up=False).tiers["leaf down"].marks

    assert marks("NVIDIA") > marks("cisco") >= marks("sonic") == 0


def test_rack_order_crosses_each_tier_as_seldom_as_it_can():
    ring = {"pattern": "permutation", "size": MIB, "placement": "racks"}
    placed = scenario(ring, hosts=16, leaves=4, pods=2, cores=4)
    assert traffic.groups(placed) == [[0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15]]
    thin = {"spines": 1, "pfc": {}}
    assert simulate(scenario(ring, **thin), "nccl-1qp", 1).fraction_of_ideal > 0.85
    apart = scenario(ring | {"placement": None}, **thin)
    assert simulate(apart, "nccl-1qp", 1).fraction_of_ideal < 0.25


def test_a_rail_takes_one_nic_of_each_node():
    rails = scenario({"pattern": "allreduce", "size": MIB, "placement": "rails", "groups": 2})
    assert traffic.groups(rails) == [[0, 4, 1, 5], [2, 6, 3, 7]]


def test_shuffle_is_random_placement():
    ring = {"pattern": "allreduce", "size": MIB}
    old, new = scenario(ring | {"shuffle": True}), scenario(ring | {"placement": "random"})
    assert traffic.groups(old, 3) == traffic.groups(new, 3) != traffic.groups(new, 4)


@pytest.mark.parametrize(
    ("warm_ups", "flag", "rounds"), [(3, None, 4), (3, True, 4), (3, False, 1), (0, True, 2)]
)
def test_the_work_runs_once_more_than_its_warm_ups(warm_ups, flag, rounds):
    seen, work = [], scenario(pairs(MIB) | {"warm_ups": warm_ups})
    simulate(work, "nccl-1qp", 1, warm_up=flag, on_sample=lambda cluster, _: seen.append(cluster))
    assert seen[-1].received([{}, {0: 0}, *[{}] * 6], 1) == [rounds * MIB]


@pytest.mark.parametrize(
    ("topology", "workload", "message"),
    [
        ("ecn: arista", "", "topology.ecn: expected nvidia, cisco, sonic or {min"),
        ("", "placement: rails", "rails needs groups"),
        ("", "placement: racks, shuffle: true", "shuffle means placement: random"),
        ("", "warm_ups: -1", "workload.warm_ups"),
        ("dcqcn: {gain: 1/16}", "", "it needs ecn"),
        ("ecn: cisco, dcqcn: {alpha_timer: 0}", "", "topology.dcqcn.alpha_timer"),
        ("host_pause: {length: 1ms, every: 1ms}", "", "never runs"),
        ("host_pause: {length: 1ms, hosts: [8]}", "", "the hosts are 0 to 7"),
    ],
)
def test_bad_fields_are_refused(tmp_path, topology, workload, message):
    path = tmp_path / "bad.yaml"
    workload = f"workload: {{pattern: allreduce, size: 1M, {workload}}}"
    path.write_text(f"version: 1\ntopology: {{{topology}}}\n{workload}\n")
    with pytest.raises(UsageError, match=re.escape(message)):
        load.load(path)


def test_the_lab_is_told_what_it_cannot_honour():
    workload = {"pattern": "allreduce", "size": MIB, "placement": "racks", "warm_ups": 0}
    given = scenario(workload | {"start_together": True}, wire="udp", host_pause={"length": "1ms"})
    names = [field.partition(".")[2] for field in given.simulator_only]
    assert names == ["host_pause", "placement", "warm_ups", "start_together"]


@pytest.mark.parametrize(
    ("constant", "value", "more"),
    [
        ("gain", "1/2", False),
        ("alpha_timer", "100ns", True),
        ("decrease_timer", "100us", False),
        ("increase_timer", "20us", True),
        ("additive_step", "5%", True),
        ("hyper_step", "5%", True),
        ("min_rate", "40%", True),
    ],
)
def test_each_of_dcqcns_constants_moves_the_notifications_its_own_way(constant, value, more):
    def notifications(dcqcn):
        senders = pairs(16 * MIB, *((sender, 0) for sender in range(1, 5)))
        incast = scenario(senders, ecn="nvidia", dcqcn=dcqcn)
        return simulate(incast, "nccl-1qp", 1, warm_up=False).counters["notifications"]

    ratio = notifications({constant: value}) / notifications(None)
    assert ratio > 1.1 if more else ratio < 0.9


@EVERY
@pytest.mark.parametrize("pattern", ["permutation", "allreduce"])
def test_a_pause_at_the_start_delays_every_transport_by_its_length(transport, pattern):
    work = {"pattern": pattern, "size": MIB, "start_together": True}
    pause = {"hosts": [0, 1], "length": "1ms"}
    usual, paused = (
        simulate(scenario(work, hosts=2, host_pause=given), transport, 1) for given in (None, pause)
    )
    assert paused.seconds - usual.seconds == pytest.approx(1e-3, rel=0.01)


@EVERY
@pytest.mark.parametrize("host", [0, 1])
def test_a_process_that_runs_a_tenth_of_the_time_sends_or_receives_only_then(transport, host):
    pause = {"hosts": [host], "at": "200us", "length": "1.8ms", "every": "2ms"}
    run = simulate(scenario(pairs(16 * MIB), host_pause=pause), transport, 1)
    assert (run.error, run.wrong) == (None, 0)
    assert run.rank_seconds[host] > 4e-3
    assert run.rank_seconds[host] % 2e-3 <= 201e-6


@pytest.mark.parametrize(("pattern", "cost"), [("permutation", 4e-6), ("alltoall", 0)])
def test_the_baseline_waits_for_its_cts_if_told_to_and_in_every_collective(pattern, cost):
    work = {"pattern": pattern, "size": 8192 if pattern == "alltoall" else 4096}
    ahead, together = (
        simulate(scenario(work | {"start_together": flag}, hosts=2), "nccl-1qp-2ch", 1).seconds
        for flag in (False, True)
    )
    assert together - ahead == pytest.approx(cost, abs=2e-7)  # a CTS takes four hops of 1 us
    assert together > 12e-6  # the CTS, the message and its acknowledgement


def test_both_sides_pay_alike_for_one_queue_pair():
    work = scenario(pairs(MIB // 16) | {"warm_ups": 2, "start_together": True}, wire="direct")
    ours, theirs = (simulate(work, name, 1) for name in ("uccl-py-no-spraying", "nccl-1qp-2ch"))
    for run in ours, theirs:
        assert max(run.round_seconds) < 50e-6
        assert run.cold_seconds == pytest.approx(0.6e-3 + 1.2e-3 + 0.9e-3, rel=0.1)


@pytest.mark.parametrize(
    ("pattern", "transport", "milliseconds"),
    [
        ("alltoall", "nccl-1qp-2ch", 7 * 2.7),
        ("alltoall", "nccl-4qp", 7 * 4 * 2.7),
        ("allreduce", "nccl-4qp-4ch", 4 * 4 * 2.7),
        ("incast", "nccl-1qp-2ch", 0.6 + 7 * 1.2 + 0.9),
    ],
)
def test_the_baseline_makes_its_queue_pairs_one_at_a_time(pattern, transport, milliseconds):
    run = simulate(scenario({"pattern": pattern, "size": MIB // 16, "warm_ups": 0}), transport, 1)
    assert run.cold_seconds - run.seconds == pytest.approx(milliseconds / 1e3, rel=0.01)


@pytest.mark.parametrize("warm_ups", [None, 1])
def test_the_first_round_is_reported_if_the_scenario_counts_warm_ups(warm_ups):
    work = scenario(pairs(MIB) | {"warm_ups": warm_ups})
    results = Results("simulated", work, [simulate(work, "nccl-1qp", 1)])
    shown = {*table.header(results), *results.to_json()["runs"][0]}
    figures = {"first", "cold", "first_seconds", "cold_seconds", "round_seconds"}
    assert shown & figures == (figures if warm_ups else set())
    if warm_ups:
        (run,) = results.runs
        assert run.round_seconds == [run.first_seconds, run.seconds]


@pytest.mark.parametrize(("transport", "same"), [("uccl-py", False), ("nccl-1qp", True)])
def test_only_the_engine_reads_timestamps(transport, same):
    def seconds(**topology):
        late = scenario(pairs(8 * MIB), wire="direct", host_jitter="100us", **topology)
        return simulate(late, transport, 1).seconds

    assert seconds() == seconds(timestamps=True)
    assert (seconds() == seconds(timestamps=False)) == same


def test_the_python_api_plans_an_all_to_all_that_names_no_algorithm():
    work = {"pattern": "alltoall", "size": MIB}
    unnamed, named = (
        simulate(scenario(w), "uccl-py", 1) for w in (work, work | {"algorithm": "auto"})
    )
    assert unnamed.collective_seconds == named.collective_seconds != []
