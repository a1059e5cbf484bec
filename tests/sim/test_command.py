"""`uccl-bench sim`, and the scenarios that only it can run."""

import signal

import pytest

from bench.command import bench, bench_json, eventually, result_lines, running, with_patch
from sim.simulated import MIB, built_in, scenario
from uccl_bench.errors import UsageError
from uccl_bench.scenario import load, traffic
from uccl_bench.scenario.model import Topology
from uccl_bench.sim import transports
from uccl_bench.sim.run import simulate

SMALL = ("--hosts", 16, "--leaves", 4, "--pods", 2, "--size", "256K")


def test_a_seed_fixes_the_output_however_runs_are_shared_out(tmp_path):
    options = ("sim", "permutation-400g", *SMALL, "--host-jitter", "3us", "--compare", "--seeds", 2)
    report = tmp_path / "report.html"
    first, printed = bench_json(tmp_path, *options, "-j", 3, "--tiers", "--report", report)
    second, again = bench_json(tmp_path, *options, "-j", 1, "--tiers")
    assert (first["runs"], printed.stdout) == (second["runs"], again.stdout)
    assert (first["format"], first["evidence"]) == (1, "simulated")
    assert "(simulated)" in printed.stdout.splitlines()[0]
    assert all(word in report.read_text() for word in ("simulated", "pause-us", "queue-kB"))
    assert {line[0] for line in result_lines(printed)} == {"uccl-py", *transports.BASELINES}
    assert len({run["seconds"] for run in first["runs"]}) == len(first["runs"]) == 12
    for run in first["runs"]:
        assert 0 < run["fraction_of_ideal"] < 1
        assert (run["wrong"], run["pause_seconds"]) == (0, 0)
        assert run["queue_bytes"] > 0


@pytest.mark.parametrize("name", load.builtin_names(load.SIMULATED))
def test_every_built_in_runs(name):
    topology = built_in(name).topology
    assert (topology.ecn, topology.control_class) == (Topology(ecn="nvidia").ecn, False)
    small = {"hosts": 16, "leaves": 4, "pods": min(topology.pods, 2)}
    shape = small if topology.hosts > 32 else {}
    run = simulate(built_in(name, {"size": "1200 kB"}, **shape), "uccl-py", 1)
    assert (run.error, run.wrong) == (None, 0)
    assert run.slowdown > 0.99


def test_a_training_step_sends_what_it_says():
    sent = [t.size for t in traffic.transfers(built_in("training-step")) if t.sender % 3 == 0]
    assert (len(sent), sum(sent)) == (8, 6.7e9)


def test_a_collision_halves_one_path_and_spares_many():
    collision = built_in("collision", {"size": 16 * MIB})
    assert simulate(collision, "nccl-1qp", 1).fraction_of_ideal < 0.55
    assert simulate(collision, "uccl-py", 1).fraction_of_ideal > 0.85


def test_each_seed_has_its_own_permutation():
    first, second = (traffic.transfers(built_in("permutation"), seed) for seed in (1, 2))
    assert first != second
    assert sorted(t.receiver for t in first) == sorted(t.sender for t in first) == [*range(128)]


def test_an_engine_keeps_only_the_peers_that_it_uses():
    seen = []
    wide = scenario({"pattern": "permutation", "size": 8192}, hosts=1024, leaves=32, spines=32)
    simulate(wide, "uccl-py", 1, on_sample=lambda cluster, _: seen.append(cluster))
    assert sorted(seen[-1].peers(7)) == [6, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sim", "incast", "-t", "gloo"), "nccl-4qp"),
        (("sim", "incast", "--pods", 5), "32 leaves cannot be shared equally by 5 pods"),
        (("sim", "allreduce", "--delay", "1ms"), "topology.pfc.buffer"),
        (("lab", load.SIMULATED / "victim.yaml"), "topology.pfc, topology.wire"),
    ],
)
def test_what_cannot_run_is_a_usage_error(arguments, message):
    assert message in bench(*arguments, status=2).stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("topology: {cores: 4}", "one pod takes none"),
        ("topology: {pods: 2, cores: 6}", "a multiple of the 4 spines"),
        ("topology: {ecn: {min: 2K, max: 1K}}", "min must not be above max"),
        ("faults: [{kind: blackhole, spine: 0, core: 0}]", "no such link"),
        ("faults: [{kind: slow, speed: 1%, direction: up}]", "needs a leaf or a core"),
        ("faults: [{kind: pause, spine: 0}]", "needs an at"),
        (
            "topology: {spines: 1}\nfaults: [{kind: blackhole, spine: 0, leaf: 1}]",
            "nothing could finish",
        ),
    ],
)
def test_an_impossible_fabric_is_refused(tmp_path, fields, message):
    path = tmp_path / "bad.yaml"
    path.write_text(f"version: 1\nworkload: {{pattern: incast, size: 1M}}\n{fields}\n")
    with pytest.raises(UsageError, match=message):
        load.load(path)


def test_an_interrupt_ends_every_run():
    with running("sim", "incast", "--size", "1G", "-j", 2) as (process, family):
        eventually(lambda: len(family()) == 3)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == 130
        eventually(lambda: not family())


def test_an_interrupt_during_a_fork_is_not_lost(tmp_path):
    hook = "import os; os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), 2))"
    bench("sim", "incast", "--size", "1G", env=with_patch(tmp_path, hook), status=130, timeout=60)
