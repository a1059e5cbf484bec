"""Runs each test here in a process of its own, on the stand-ins for verbs and CUDA."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import fake_cuda, fake_verbs

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    """A connection to a process that has the stand-ins loaded, and forks for every test."""
    ours, theirs = multiprocessing.Pipe()
    cuda = fake_cuda.build(tmp_path_factory.mktemp("cuda"))
    environment = os.environ | {
        "LD_PRELOAD": str(fake_verbs.library()),
        "PYTHONPATH": str(TESTS),
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "gpu_memory.machine", str(theirs.fileno()), cuda]
    with subprocess.Popen(command, env=environment, cwd=TESTS, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield ours


@pytest.fixture
def machine(forker, tmp_path):
    """The test itself is given a `Machine` instead."""
    return forker, tmp_path


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "machine" not in pyfuncitem.funcargs:
        return None
    forker, folder = pyfuncitem.funcargs["machine"]
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    forker.send((pyfuncitem.path.stem, pyfuncitem.originalname, arguments, folder))
    if status := forker.recv():
        pytest.fail(f"{(folder / 'log').read_text()}\nexit status {status}", pytrace=False)
    return True
