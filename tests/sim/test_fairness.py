"""The fields of a scenario that put every transport under the same conditions."""

import re

import pytest

from sim.simulated import MIB, pairs, scenario
from uccl_bench.errors import UsageError
from uccl_bench.scenario import load, traffic
from uccl_bench.sim.run import simulate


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
    fields = scenario(workload, wire="udp").simulator_only
    assert fields == ["workload.placement", "workload.warm_ups"]
