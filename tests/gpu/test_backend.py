"""The torch.distributed backend with CUDA tensors. The checks are in backend_rank.py."""

import sys

import pytest

from nccl.real.job import plugin_environment, run_ranks

CHECKS = ["calls", "results", "unawaited", "ddp", "fsdp", "barrier"]
CHECKS += ["capture_refused", "capture_unrelated", "nccl_with_subgroups", "nccl_in_progress"]


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("check", CHECKS)
def test_backend(tmp_path, check):
    command = [sys.executable, "-u", "-m", "gpu.backend_rank", check, "cuda"]
    commands = [[*command, str(rank), tmp_path / "store"] for rank in range(3)]
    environment = plugin_environment("udp") | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    assert [status for status, _ in run_ranks(commands, environment, tmp_path)] == [0] * 3
