"""PyTorch's NCCL backend on a real GPU, through the plugin."""

import re
import sys
from pathlib import Path

import pytest

from nccl.real.job import plugin_environment, run_ranks


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("protocol", ["Simple", "LL", "LL128"])
def test_all_reduce__two_processes_on_one_gpu(tmp_path, protocol):
    # Each rank has its own NCCL_HOSTID, so NCCL takes them for two hosts and uses the network.
    script = Path(__file__).with_name("all_reduce_rank.py")
    commands = [[sys.executable, script, str(rank), tmp_path / "store"] for rank in range(2)]
    environment = plugin_environment("udp") | {"NCCL_PROTO": protocol}
    for status, log in run_ranks(commands, environment, tmp_path):
        assert status == 0
        assert set(re.findall(r"via NET/(\w+)/", log)) == {"UCCLpy"}
