"""The torch.distributed backend with CUDA tensors, against Gloo with the same values."""

import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, because the ranks cannot be forked from one that has used CUDA.
SCRIPT = """
import pathlib, sys
from frameworks import torch_calls, torch_job
body = lambda store: torch_calls.match_gloo(store, "cuda")
print(min(torch_job.run(body, 3, pathlib.Path(sys.argv[1]))))
"""


@pytest.mark.usefixtures("torch")
def test_calls__each_gives_what_gloo_gives(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    assert int(subprocess.check_output(command, cwd=Path(__file__).parents[1])) > 200
