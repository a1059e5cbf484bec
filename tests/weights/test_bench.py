"""The pattern `weights`, in the lab and in the simulator."""

import pytest

from bench.command import bench_json
from uccl_bench.errors import UsageError
from uccl_bench.scenario import load
from uccl_bench.sim.run import simulate
from uccl_py._weights.chains import Chains


def scenario(**workload):
    topology = {"hosts": 16, "leaves": 4, "pods": 2}
    workload = {"size": "8 MiB", "trainers": 4, **workload}
    path = load.find("weights", load.SIMULATED)
    return load.load(path, {"topology": topology, "workload": workload})


def test_lab__a_gather_and_broadcast_delivers(tmp_path):
    small = "--seeds", 1, "--size", "1M", "--hosts", 5, "--trainers", 3, "--tensors", 7, "-T", 60
    (run,) = bench_json(tmp_path, "lab", "weights", *small, "-t", "tcp-1")[0]["runs"]
    assert (run["error"], run["wrong"]) == (None, 0)


def test_sim__follows_the_rules_of_the_library(monkeypatch):
    relayed = simulate(scenario(), "uccl-py", 1)
    monkeypatch.setattr(Chains, "join", lambda chains, worker: None)
    direct = simulate(scenario(), "uccl-py", 1)
    assert (relayed.wrong, direct.wrong) == (0, 0)
    one_transfer = 8 * 2**20 * 8 / 100e9
    assert 1 < relayed.seconds / one_transfer < 1.5
    assert direct.seconds / one_transfer > 3  # Each trainer sends its quarter twelve times.


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"trainers": 16}, "leaves no worker"),
        ({"pattern": "incast"}, "only to the pattern weights"),
    ],
)
def test_scenario__bad_fields_are_refused(workload, message):
    with pytest.raises(UsageError, match=message):
        scenario(**workload)
