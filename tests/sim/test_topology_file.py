"""The file that plans follow also gives a scenario its fabric."""

from collections import Counter

import pytest

from bench.command import bench, bench_json
from uccl_bench.errors import UsageError
from uccl_bench.scenario import load
from uccl_bench.sim.run import simulate

UNEVEN = "SwitchName=a Nodes=n[1-3]\nSwitchName=b Nodes=n4\nSwitchName=c Nodes=n[5-6]\n"
PODS = UNEVEN + "SwitchName=p Switches=a,b\nSwitchName=q Switches=c\nSwitchName=t Switches=p,q"
RATES = (
    "{version: 1, rate: 100G, uplink: 200G, nics: 2, racks: [{hosts: a b c d}, {hosts: e f g h}]}"
)


def with_file(folder, text, name="all_reduce", **flags):
    (folder / "racks").write_text(text)
    overrides = {"topology": {"file": folder / "racks", **flags}}
    return load.load(load.find(name, load.SIMULATED), overrides)


def test_racks__may_differ_and_lie_in_pods(tmp_path):
    topology = with_file(tmp_path, PODS).topology
    places = Counter((topology.pod_of(host), topology.leaf_of(host)) for host in range(6))
    assert places == {(0, 0): 3, (0, 2): 1, (1, 1): 2}
    assert (topology.hosts, topology.spines, topology.cores, topology.rate) == (6, 3, 6, 400e9)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, (100e9, 2, 2)), ({"rate": "50M"}, (50e6, 2, 2)), ({"spines": 5}, (100e9, 2, 5))],
)
def test_flags__come_before_the_file_and_that_before_the_scenario(tmp_path, flags, expected):
    topology = with_file(tmp_path, RATES, **flags).topology
    assert (topology.rate, topology.nics, topology.spines, topology.pods) == (*expected, 1)


def test_flags__cannot_change_the_racks(tmp_path):
    with pytest.raises(UsageError, match="leave out hosts"):
        with_file(tmp_path, RATES, hosts=4)


@pytest.mark.parametrize(("pair", "crosses"), [("[3, 5]", False), ("[2, 5]", True)])
def test_simulator__puts_hosts_in_their_racks(tmp_path, pair, crosses):
    """Dealt in turn, the hosts are under the leaves 0, 1, 2, 0, 2 and 0."""
    (tmp_path / "topology.conf").write_text(UNEVEN)
    workload = f"{{pattern: pairs, size: 64K, pairs: [{pair}]}}"
    (tmp_path / "s.yaml").write_text(f"version: 1\ntopology: topology.conf\nworkload: {workload}")
    run = simulate(load.load(tmp_path / "s.yaml"), "uccl-py", 1)
    assert run.wrong == 0
    assert any(series[-1] for series in run.timeline.spine_bytes) == crosses


def test_one_file__serves_plan_and_sim(tmp_path):
    (path := tmp_path / "topology.conf").write_text(UNEVEN)
    assert "hosts 6, racks 3" in bench("plan", "--topology", path).stdout
    flags = "--topology", path, "--size", "64K", "--seeds", 1
    results, _ = bench_json(tmp_path, "sim", "racks", *flags)
    assert results["scenario"]["topology"]["racks"] == [3, 1, 2]
