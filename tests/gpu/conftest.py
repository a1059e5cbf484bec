import os
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available() or not torch.distributed.is_nccl_available():
        pytest.skip(f"needs a CUDA build of PyTorch that sees the GPU, not {torch.__version__}")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def numba(cupy):
    if not find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda")
