"""PyTorch's NCCL backend on a real GPU, through the plugin."""

import re
import sys
from pathlib import Path

import pytest

import uccl_py
from nccl.real.job import plugin_environment, run_ranks

pytestmark = pytest.mark.usefixtures("torch")


def run(folder, **variables):
    # Each rank has its own NCCL_HOSTID, so NCCL takes them for two hosts and uses the network.
    script = Path(__file__).with_name("all_reduce_rank.py")
    commands = [[sys.executable, script, str(rank), folder / "store"] for rank in range(2)]
    outcomes = run_ranks(commands, plugin_environment("udp") | variables, folder)
    for _, log in outcomes:
        assert set(re.findall(r"via NET/(\w+)/", log)) == {"UCCLpy"}
    return outcomes


@pytest.mark.parametrize("protocol", ["Simple", "LL"])
def test_all_reduce__two_processes_on_one_gpu(tmp_path, protocol):
    assert [status for status, _ in run(tmp_path, NCCL_PROTO=protocol)] == [0, 0]


def test_all_reduce__ll128_through_the_host_is_warned_of(tmp_path):
    """Its values may be wrong, since nothing makes the GPU read 128 bytes at one instant."""
    for _, log in run(tmp_path, NCCL_PROTO="LL128"):
        assert re.search("WARN.*LL128", log)


def test_all_reduce__follows_the_tuner(tmp_path):
    policy = tmp_path / "policy"
    policy.write_text("version 1\nallreduce 0-4K 2 2 tree simple 1\n")
    outcomes = run(
        tmp_path,
        NCCL_TUNER_PLUGIN=uccl_py.tuner_path(),
        UCCL_PY_TUNER_POLICY=str(policy),
        NCCL_DEBUG_SUBSYS="INIT,NET,TUNING",
    )
    assert [status for status, _ in outcomes] == [0, 0]
    assert re.search("4000 Bytes -> Algo TREE proto SIMPLE", outcomes[0][1], re.IGNORECASE)
