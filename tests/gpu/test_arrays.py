"""CuPy arrays and CUDA tensors on a real GPU, over the wire that UCCL_PY_WIRE chooses."""

import sys
from pathlib import Path

import pytest

from bench.command import bench
from gpu.arrays_rank import CHECKS
from uccl_bench import launch


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays__three_ranks_on_one_gpu(request, library, check):
    request.getfixturevalue(library)
    command = [sys.executable, "-m", "gpu.arrays_rank", library, check]
    assert launch.run_local(command, 3, {"PYTHONPATH": str(Path(__file__).parents[1])}) == 0


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("test", ["all_reduce", "alltoall", "permutation"])
def test_bench__no_wrong_values(test):
    done = bench(test, "--device", "cuda", "-b", 8, "-e", "64M", "-f", 8, "-n", 2)
    assert "# Out of bounds values : 0 OK" in done.stdout
