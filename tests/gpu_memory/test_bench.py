"""`uccl-bench --device cuda`, with a stand-in for CuPy whose arrays the CPU cannot touch."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from bench.command import bench, bench_json, result_lines
from support import fake_cuda

ON_GPU = ("--device", "cuda", "--wire", "udp", "-n", 1, "-w", 0)


def with_cupy(folder, source):
    (folder / "cupy.py").write_text(source)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}


@pytest.mark.parametrize("test", ["all_reduce", "all_gather", "permutation"])
def test_sweeps__no_wrong_values(tmp_path, test):
    environment = with_cupy(tmp_path, "from support.fake_cupy import cuda, empty")
    environment["FAKE_CUDA"] = str(fake_cuda.build(tmp_path))
    sizes = "-b", 0, "-e", "64K", "-f", 256, "-u", 1
    document, done = bench_json(tmp_path, test, *ON_GPU, *sizes, env=environment)
    assert [(line[8], line[12]) for line in result_lines(done)] == [("0", "0")] * 4
    assert document["device"] == "cuda"


def test_errors__name_the_fix(tmp_path):
    environment = with_cupy(tmp_path, "raise ImportError('libcudart is missing')")
    done = bench("all_reduce", *ON_GPU, "--np", 1, status=1, env=environment)
    assert "no usable GPU: libcudart is missing" in done.stderr
    for arguments, text in [
        (["--device", "gpu"], "try cpu or cuda"),
        ([*ON_GPU, "--compare"], "host memory"),
        ([*ON_GPU, "-d", "bfloat16"], "try -d half"),
    ]:
        assert text in bench("all_reduce", *arguments, status=2, env=environment).stderr
    if not find_spec("cupy"):
        assert "uccl-py[cupy]" in bench("all_reduce", *ON_GPU, status=1).stderr
