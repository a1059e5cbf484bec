"""Several jobs on one simulated fabric, each with its own transport."""

import re

import pytest
from pydantic import ValidationError

from bench.command import bench_json
from sim.simulated import MIB, pairs, scenario
from uccl_bench.scenario import traffic
from uccl_bench.sim import memory
from uccl_bench.sim.run import simulate

RING = {"pattern": "allreduce", "size": 4 * MIB}


@pytest.mark.parametrize("ours", ["uccl-py", "nccl-1qp"])
@pytest.mark.parametrize("theirs", ["uccl-py", "uccl-py-plugin", "nccl-4qp-2ch"])
def test_jobs_on_separate_leaves_take_as_long_as_alone(ours, theirs):
    left, right = RING | {"hosts": [0, 2, 4]}, RING | {"hosts": [1, 3, 5, 7]}
    both = simulate(scenario(left, jobs=[{"transport": theirs, "workload": right}]), ours, 1)
    alone = simulate(scenario(left), ours, 1), simulate(scenario(right), theirs, 1)
    assert [both.seconds, *both.job_seconds] == pytest.approx([r.seconds for r in alone], rel=0.05)
    assert both.wrong == 0


@pytest.mark.parametrize("wire", ["ud", "direct"])
@pytest.mark.parametrize("theirs", [None, "NCCL-1qp"])
def test_jobs_on_the_same_hosts_share_their_link(wire, theirs):
    flow = pairs(8 * MIB, (0, 2))
    alone = simulate(scenario(flow, wire=wire), "uccl-py", 1)
    jobs = [{"transport": theirs, "workload": flow}]
    both = simulate(scenario(flow, jobs=jobs, wire=wire), "uccl-py", 1)
    assert max(both.seconds, *both.job_seconds) == pytest.approx(2 * alone.seconds, rel=0.05)
    assert both.wrong == 0


def test_a_share_counts_until_the_first_job_is_done():
    # A NIC serves its QPs in turn, and these jobs have four and twelve, once for each channel.
    jobs = [{"transport": "nccl-3qp-split", "workload": pairs(64 * MIB, (0, 2))}]
    run = simulate(scenario(pairs(64 * MIB, (0, 2)), jobs=jobs, rate="400G"), "nccl-1qp", 1)
    assert run.job_shares == pytest.approx([1 / 4, 3 / 4], abs=0.02)


def test_each_job_keeps_its_own_retry_timeout():
    hole = {"kind": "blackhole", "at": "1us", "until": "1ms"}
    jobs = [{"transport": "nccl-1qp", "workload": pairs(MIB, (2, 3))}]
    run = simulate(scenario(pairs(MIB), [hole], jobs, wire="direct"), "uccl-py", 1)
    assert run.seconds < 0.2
    assert run.job_seconds == [pytest.approx(4.096e-6 * 2**20, rel=0.01)]


def test_another_job_may_go_on_long_after_ours():
    jobs = [{"workload": pairs(16 * MIB, (2, 3))}]
    run = simulate(scenario(pairs(4096), jobs=jobs, rate="1 Mbit/s"), "nccl-1qp", 1)
    assert run.seconds < 1
    assert run.job_seconds[0] > 120


def test_only_the_named_hosts_send():
    some = scenario({"pattern": "permutation", "size": MIB, "hosts": [5, 1, 2]})
    assert [each[:2] for each in traffic.transfers(some)] == [(5, 1), (1, 2), (2, 5)]


def test_other_jobs_count_towards_memory():
    def needed(workload, jobs=()):
        return memory.needed(scenario(workload, jobs=jobs, hosts=512), "uccl-py")

    wide = {"pattern": "alltoall", "size": MIB}
    apart = needed(RING) + needed(wide)
    assert needed(RING, [{"workload": wide}]) == pytest.approx(apart, rel=0.02)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (pairs(MIB, (0, 8)), "jobs[0].workload.pairs: the hosts are 0 to 7"),
        (RING | {"hosts": [0, 8]}, "jobs[0].workload.hosts: the hosts are 0 to 7"),
        (RING | {"hosts": [1, 1]}, "must appear once"),
        (RING | {"hosts": [1]}, "two or more"),
        (RING | {"warm_ups": 0}, "belong in the scenario's own workload"),
    ],
)
def test_an_impossible_job_is_refused(workload, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        scenario(RING, jobs=[{"workload": workload}])


def test_the_command_reports_other_jobs(tmp_path):
    path = tmp_path / "shared.yaml"
    workload = "workload: {pattern: permutation, size: 64K}"
    path.write_text(f"version: 1\n{workload}\njobs: [{{transport: nccl-1qp, {workload}}}]\n")
    result, printed = bench_json(tmp_path, "sim", path, "--seeds", 1)
    assert len(result["runs"][0]["job_seconds"]) == 1
    assert all(text in printed.stdout for text in ("others", "others-share", "64 KiB, on nccl-1qp"))
