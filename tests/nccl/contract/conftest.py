"""Runs each test that takes `rig` in a process of its own, inside a private network namespace.

A plugin under test may crash, hang or keep state, and a sanitizer must be loaded before Python is.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import uccl_py
from nccl.contract import sanitizers
from nccl.contract.worker import Case
from support import fake_verbs

TESTS = Path(__file__).parents[2]
UNSHARE = ["unshare", "--map-root-user", "--net"]


class Workers(dict):
    """A worker process for each kind of setup. It forks for a test, so Python starts only once."""

    def __missing__(self, key):
        sanitizer, rdma, stand_in = key
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("NCCL_", "UCCL_PY_"))
        }
        environment |= {"PYTHONPATH": str(TESTS), "OPENBLAS_NUM_THREADS": "1"}
        if stand_in:
            environment["LD_PRELOAD"] = str(fake_verbs.library())
        # Soft-RoCE's guest is private already, and its device belongs to its first namespace.
        command = [] if rdma else list(UNSHARE)
        if command and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("needs unprivileged user namespaces: `unshare -rn true` fails")
        if sanitizer:
            prefix, plugin, emulator = sanitizers.build(sanitizer)
            command += [*prefix, sys.executable, "-m", "nccl.contract.worker", plugin, emulator]
        else:
            command += [sys.executable, "-m", "nccl.contract.worker", uccl_py.plugin_path()]
        self[key] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=TESTS
        )
        return self[key]


@pytest.fixture(scope="session")
def workers():
    started = Workers()
    yield started
    for worker in started.values():
        worker.communicate()


@pytest.fixture(autouse=True)
def _for_pyfunc_call(workers, tmp_path):
    """Requests these fixtures for every test, so that the hook below can find them."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "rig" not in pyfuncitem.funcargs:
        return None
    arguments = dict(pyfuncitem.callspec.params)
    setup = arguments.pop("rig")
    folder = pyfuncitem.funcargs["tmp_path"]
    worker = pyfuncitem.funcargs["workers"][setup.sanitizer, setup.rdma, setup.stand_in]
    module = ".".join(pyfuncitem.path.relative_to(TESTS).with_suffix("").parts)
    case = Case(module, pyfuncitem.originalname, arguments, setup, folder)
    pickle.dump(case, worker.stdin)
    worker.stdin.flush()
    status = pickle.load(worker.stdout)
    output = case.output.read_text(errors="replace")
    if status == Case.SKIPPED:
        pytest.skip(output)
    if status:
        pytest.fail(f"{output}\nexit status {status}", pytrace=False)
    return True
