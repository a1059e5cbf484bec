"""The real libnccl with the tuner. It plans each collective and logs its choice; none is run."""

import re

import pytest

import uccl_py
from nccl.real.job import needs_x86, plugin_environment, run_job
from uccl_bench.nccl.perf import checks, parser

pytestmark = needs_x86

INVALID_USAGE = 5
POLICY = """version 1
allreduce  0-4K   2  2  tree  simple  *
allreduce  1M     2  2  tree  ll      1
allreduce  2M     2  2  ring  ll128   1  # NCCL_PROTO rules it out
allreduce  4M     3- *  tree  ll      1  # for other jobs
allgather  *      *  *  ring  ll      *
"""
OPERATIONS = [f"AllReduce:{size}" for size in (1024, 1 << 20, 2 << 20, 4 << 20)]
OPERATIONS.append(f"AllGather:{4 << 20}")
PLAIN = {"NCCL_DEBUG_SUBSYS": "INIT,NET,TUNING", "NCCL_PROTO": "^LL128"}


def tuned(path, text):
    path.write_text(text)
    tuner = {"NCCL_TUNER_PLUGIN": uccl_py.tuner_path(), "UCCL_PY_TUNER_POLICY": str(path)}
    return plugin_environment("udp") | PLAIN | tuner


def choices(environment):
    outcomes = run_job(2, environment, "--enqueue", *OPERATIONS)
    assert [(outcome.status, outcome.report["result"]) for outcome in outcomes] == [(0, 0)] * 2
    found = re.findall(r"Bytes -> Algo (\w+) proto (\w+) .*=\{(\d+)\.\.(\d+)\}", outcomes[0].log)
    chosen = [(a.lower(), p.lower(), int(hi) - int(lo) + 1) for a, p, lo, hi in found]
    return chosen, outcomes[0].log


def read_as_compare_and_tune_do(log, path):
    path.write_text(log)
    (run,) = parser.read(path)
    assert run.shape == (2, 2)
    assert run.logged(r"TUNER/UCCLpy: line (\d+) applies") == ["2", "3", "6"]
    asked = {"NCCL_NET": "UCCLpy", "UCCL_PY_TUNER_POLICY": str(path.with_name("a"))}
    assert checks.contradiction(run, asked) is None
    assert "shows the network UCCLpy, not IB" in checks.contradiction(run, {"NCCL_NET": "IB"})


def test_policy__is_followed_where_it_applies_and_nowhere_else(tmp_path):
    default, _ = choices(plugin_environment("udp") | PLAIN)
    # The second rank's copy is spelt differently.
    spelt = "\ufeff" + POLICY.upper().replace("1M", "1024 KiB").replace("\n", "\r\n")
    chosen, log = choices([tuned(tmp_path / "a", POLICY), tuned(tmp_path / "b", spelt)])
    assert "Using UCCLpy (v6)" in log
    read_as_compare_and_tune_do(log, tmp_path / "log")
    assert "4 of 5 rules are for 2 ranks on 2 nodes" in log
    assert "line 4 is skipped" in log
    assert chosen[0][:2] == ("tree", "simple") != default[0][:2]
    assert chosen[1] == ("tree", "ll", 1)
    assert default[1][2] > 1
    assert chosen[2:4] == default[2:4]
    assert chosen[4][:2] == ("ring", "ll") != default[4][:2]


@pytest.mark.parametrize("difference", ["rules", "library"])
def test_policy__ranks_that_differ_fail_at_connect(tmp_path, difference):
    second = tuned(tmp_path / "b", POLICY.replace("4K", "8K") if difference == "rules" else POLICY)
    if difference == "library":
        second["NCCL_TUNER_PLUGIN"] = str(tmp_path / "not-on-this-node.so")
    outcomes = run_job(2, [tuned(tmp_path / "a", POLICY), second])
    assert all(outcome.report["result"] != 0 for outcome in outcomes)
    log = "".join(each.log for each in outcomes if each.report["result"] == INVALID_USAGE)
    assert re.search(r"this rank has .*tuner policy.*, and the job would hang", log)
    assert ("has no tuner policy" in log) == (difference == "library")


def test_policy__malformed_is_refused_by_line_without_the_net_plugin(tmp_path):
    socket = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
    (outcome,) = run_job(1, tuned(tmp_path / "a", POLICY.replace("tree  ll ", "oak ll")) | socket)
    assert outcome.report["result"] == INVALID_USAGE
    assert "line 3: algorithm is 'oak'" in outcome.log
