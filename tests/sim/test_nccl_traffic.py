"""NCCL's own messages, through the simulated plugin and through the baseline."""

import pytest

from sim.simulated import pairs, scenario
from uccl_bench.errors import UsageError
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.sim import nccl_traffic, transports
from uccl_bench.sim.run import simulate
from uccl_bench.sim.work import Script

MIB = 1 << 20
SCENARIO = Scenario.model_validate(
    {
        "name": "test",
        "topology": {"hosts": 4, "rate": "100G", "buffer": "1M", "wire": "direct"},
        "workload": {"pattern": "allreduce", "size": 4 * MIB},
    }
)


@pytest.mark.parametrize("tree", [False, True])
def test_all_reduce__moves_the_buffer_out_and_back(tree):
    script = nccl_traffic.all_reduce(SCENARIO, 1, tree, 2)
    assert sum(transfer.size for transfer in script.transfers()) == 2 * 3 * 4 * MIB
    run = simulate(SCENARIO, "uccl-py-plugin" + "-tree" * tree + "-4ch-stagger", 1)
    assert (run.error, run.wrong) == (None, 0)


def test_stagger__children_take_turns_at_their_parent():
    script = Script(sliced=True)
    for child in (1, 3):
        connection = script.connect(child, 0)
        script.send(connection, 4 * MIB)
        script.receive(connection, 4 * MIB)
    together, in_turn = (
        simulate(SCENARIO, name, 1, script).rank_seconds
        for name in ("uccl-py-plugin-tree", "uccl-py-plugin-tree-stagger")
    )
    assert together[1] > 0.9 * together[3]
    assert in_turn[1] < 0.8 * in_turn[3]


@pytest.mark.parametrize("transport", ["uccl-py-plugin", "nccl-1qp-2ch", "nccl-16qp-split-4ch"])
@pytest.mark.parametrize("pattern", ["allreduce", "alltoall", "broadcast", "permutation", "incast"])
def test_every_pattern_sends_what_the_scenario_says(transport, pattern):
    work = scenario({"pattern": pattern, "size": 1_200_000}, hosts=4, wire="direct")
    script = nccl_traffic.script_of(work, 1, transports.named(transport))
    assert sorted(script.transfers()) == [
        pytest.approx(each, rel=0.001) for each in sorted(traffic.transfers(work))
    ]
    run = simulate(work, transport, 1)
    assert (run.error, run.wrong) == (None, 0)


@pytest.mark.parametrize(
    ("pattern", "hosts", "size", "channels", "slice_kib"),
    [
        ("permutation", 8, MIB // 16, 1, 32),
        ("permutation", 8, MIB // 2, 4, 64),
        ("permutation", 8, MIB, 4, 128),
        ("alltoall", 16, 2 * MIB, 1, 64),
        ("alltoall", 16, 4 * MIB, 2, 64),
        ("alltoall", 64, 64 * MIB, 2, 128),
    ],
)
def test_sends_are_cut_as_in_nccl(pattern, hosts, size, channels, slice_kib):
    work = scenario({"pattern": pattern, "size": size}, hosts=hosts, rate="400G")
    script = nccl_traffic.script_of(work, 1, transports.named("nccl-1qp-2ch"))
    assert len(script.ends) == 2 * channels * len(traffic.transfers(work))
    assert {step.size for step in script.steps} == {slice_kib << 10}


def test_its_own_ring_keeps_the_baseline_at_line_rate():
    ring = {"pattern": "allreduce", "size": 32 * MIB, "placement": "racks"}
    clear = scenario(ring, hosts=4, rate="400G", host_delay="5us")
    own, planned = (simulate(clear, name, 1) for name in ("nccl-1qp-2ch", "nccl-1qp"))
    assert own.fraction_of_ideal > max(0.97, planned.fraction_of_ideal)


def test_a_tree_is_only_for_an_allreduce():
    with pytest.raises(UsageError, match="remove -tree"):
        simulate(scenario(pairs(MIB)), "nccl-1qp-tree-2ch", 1)


def test_its_own_all_to_all_makes_no_incast():
    work = {"pattern": "alltoall", "size": 8 * MIB, "start_together": True}
    wide = scenario(work, hosts=32, leaves=8, spines=8, rate="400G", host_delay="5us")
    # No host's port ever holds a whole slice. In ascending order of peers, one holds two.
    assert simulate(wide, "nccl-1qp-2ch", 1).tiers["leaf down"].queue_bytes < 64 << 10


def test_the_plugin_and_the_baseline_are_given_the_same_script():
    ours, theirs = (
        nccl_traffic.script_of(SCENARIO, 1, transports.named(name))
        for name in ("uccl-py-plugin-4ch", "nccl-1qp-4ch")
    )
    assert (ours.ends, ours.steps) == (theirs.ends, theirs.steps)
