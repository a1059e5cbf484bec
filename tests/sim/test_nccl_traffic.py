"""NCCL's AllReduce through the simulated plugin."""

import pytest

from uccl_bench.scenario.model import Scenario
from uccl_bench.sim import nccl_traffic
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
