"""`uccl-bench lab ddp`."""

import pytest

from bench.command import bench_json, result_lines
from formats.kept import assert_same_fields, kept

SCENARIO = """
version: 1
topology: {hosts: 2, spines: 2}
workload: {pattern: permutation, size: 256 KiB}
faults: [{kind: blackhole, spine: 0}]
"""


@pytest.mark.slow
def test_ddp__matches_gloo_and_carries_on_past_a_dead_spine(tmp_path):
    (tmp_path / "dead.yaml").write_text(SCENARIO)
    options = "--scenario", tmp_path / "dead.yaml", "--seeds", 1, "--steps", 2, "-T", 4
    results, done = bench_json(tmp_path, "lab", "ddp", *options)
    ours, gloo = results["runs"]
    assert [line[0] for line in result_lines(done)] == ["uccl-py", "gloo"]
    assert (ours["error"], ours["wrong"], len(ours["faulted_step_seconds"])) == (None, 0, 2)
    assert ours["losses"] == sorted(set(ours["losses"]), reverse=True)
    assert len(gloo["step_seconds"]) == 2
    assert results["speed_up"] > 0
    assert_same_fields(kept("results/lab-ddp.json"), results | {"runs": [ours]}, {"format"})
