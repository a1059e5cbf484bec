"""`uccl-bench --device cuda`, with a stand-in for CuPy whose arrays the CPU cannot touch."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from bench.command import bench, bench_json, result_lines
from support import fake_cuda

ON_GPU = ("--device", "cuda", "--wire", "udp", "-n", 1, "-w", 0)


# What the sweeps need beyond the arrays. The arrays have one stream, which stands for any.
CUPY = """
import sys
from types import SimpleNamespace
from support.fake_cupy import Array, cuda, empty
__version__ = "{}"
cuda.Stream = lambda non_blocking: SimpleNamespace(use=lambda: print("own stream", file=sys.stderr))
cuda.runtime.memGetInfo = lambda: (1 << 30, 1 << 31)
def apply(self, function, method, array, scalar, out):
    out[0].set(function(array.synchronize().peek(), scalar))
Array.__array_ufunc__ = apply
"""


def with_cupy(folder, source):
    (folder / "cupy.py").write_text(source)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}


@pytest.mark.parametrize("test", ["all_reduce", "all_gather", "permutation"])
def test_sweeps__no_wrong_values(tmp_path, test):
    environment = with_cupy(tmp_path, CUPY.format("14.2.0"))
    environment["FAKE_CUDA"] = str(fake_cuda.build(tmp_path))
    sizes = "-b", 0, "-e", "64K", "-f", 256, "-u", 1
    document, done = bench_json(tmp_path, test, *ON_GPU, *sizes, env=environment)
    assert [(line[8], line[12]) for line in result_lines(done)] == [("0", "0")] * 4
    assert document["device"] == "cuda"
    assert "own stream" in done.stderr


def test_types__are_those_that_cupy_has(tmp_path):
    environment = with_cupy(tmp_path, CUPY.format("14.2.0"))
    environment["FAKE_CUDA"] = str(fake_cuda.build(tmp_path))
    flags = *ON_GPU, "-b", 64, "-e", 64, "-o", "mulsum", "-y", 1, "-M", 1
    done = bench("all_reduce", *flags, "-d", "all", env=environment)
    assert [line[2] for line in result_lines(done)][-2:] == ["double", "bfloat16"]
    assert "CuPy 14.2.0 has no arrays of f8e4m3, f8e5m2" in done.stdout
    assert "# GPU memory usage" in done.stdout
    assert "own stream" not in done.stderr
    with_cupy(tmp_path, CUPY.format("13.6"))
    done = bench("all_reduce", *flags, "-d", "bfloat16", "--np", 1, status=2, env=environment)
    assert "try -d half or CuPy 14" in done.stderr


def test_errors__name_the_fix(tmp_path):
    environment = with_cupy(tmp_path, "raise ImportError('libcudart is missing')")
    done = bench("all_reduce", *ON_GPU, "--np", 1, status=1, env=environment)
    assert "no usable GPU: libcudart is missing" in done.stderr
    for arguments, text in [
        (["--device", "gpu"], "try cpu or cuda"),
        ([*ON_GPU, "--compare"], "host memory"),
    ]:
        assert text in bench("all_reduce", *arguments, status=2, env=environment).stderr
    if not find_spec("cupy"):
        assert "uccl-py[cupy]" in bench("all_reduce", *ON_GPU, status=1).stderr
