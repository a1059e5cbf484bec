"""CuPy arrays and CUDA tensors on a real GPU, over the wire that UCCL_PY_WIRE chooses."""

import subprocess
import sys
from itertools import product

import pytest

from uccl_bench import launch

pytest.importorskip("ml_dtypes", reason="needs ml_dtypes")
from gpu.arrays_rank import CHECKS


@pytest.mark.parametrize(
    ("library", "check"), [*product(["cupy", "torch"], CHECKS), ("numba", "streams")]
)
def test_arrays__three_ranks_on_one_gpu(request, library, check):
    request.getfixturevalue(library)
    command = [sys.executable, "-m", "gpu.arrays_rank", library, check]
    assert launch.run_local(command, 3) == 0


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("test", ["all_reduce", "alltoall", "permutation"])
def test_bench__no_wrong_values(test):
    command = [sys.executable, "-m", "uccl_bench", test, "--device", "cuda"]
    printed = subprocess.check_output([*command, "-b8", "-e64M", "-f8", "-n2"], text=True)
    assert "# Out of bounds values : 0 OK" in printed


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("null_stream", ["0", "1"])
def test_bench__every_type_and_operation(null_stream):
    command = [sys.executable, "-m", "uccl_bench", "all_reduce", "--device", "cuda", "-g", "3"]
    flags = ["-b64K", "-e64K", "-n1", "-w1", "-dall", "-oall", "-R1", "-M1", "-y", null_stream]
    printed = subprocess.check_output([*command, *flags], text=True)
    assert "# Out of bounds values : 0 OK" in printed
    assert "# GPU memory usage" in printed
