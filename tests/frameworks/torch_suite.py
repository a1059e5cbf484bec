"""Runs the `distributed_test` suite that ships with PyTorch, on our backend and on Gloo.

Run it with `make test-torch-suite`. The suite picks its cases by the backend's name, and would
spare a name that it does not know. So it is loaded as if for Gloo, and again as if for MPI, which
has more cases of all-to-all; then both backends run all that it picked. The exit status is 1 if
ours fails a case that is not listed below, or passes one that is.
"""

import argparse
import importlib.util
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "UCCL_PY_IFNAME": "lo"}

import torch
from torch.testing._internal import common_distributed

from support.ranks import fork
from uccl_py.torch import BACKEND as OURS

RANKS = 4  # Some cases want exactly this many.
LOGS = Path("build/torch-suite")
# The cases that our backend cannot pass, by the reason.
OUT_OF_REACH = {}
if torch.__version__ < "2.14":
    OUT_OF_REACH["dist.monitored_barrier refuses any name but gloo"] = [
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_subgroup",
        "test_monitored_barrier_wait_all_ranks",
    ]
EXIT_CODES = {"passed": 0, "skipped": 3}


def load_as(backend, folder):
    """A fresh copy of the suite's module, and its class of cases."""
    os.environ |= {"BACKEND": backend, "WORLD_SIZE": str(RANKS)}
    os.environ["INIT_METHOD"] = f"file://{folder}/store"
    # This would skip the cases of subgroups below 8 ranks, although they use only ranks 0 to 2.
    common_distributed.skip_if_small_worldsize = lambda case: case
    spec = importlib.util.find_spec("torch.testing._internal.distributed.distributed_test")
    suite = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)
    # The cases check the profiler's events only for the backends in these lists.
    suite.PROFILING_SUPPORTED_BACKENDS.append(OURS)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(OURS)

    class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(fork.Process)  # To spawn them would import PyTorch each time.

        def _test_accumulate_gradients_no_sync(self, *arguments, **keywords):
            suite.BACKEND = "gloo"  # It makes a model only for names that it knows.
            super()._test_accumulate_gradients_no_sync(*arguments, **keywords)

    return suite, Cases


def is_picked(cases, name):
    return not getattr(getattr(cases, name), "__unittest_skip__", False)


def run_here(suite, cases, name, backend, log):
    with log.open("w") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    sys.modules[suite.__name__] = suite  # for the cases that pickle its classes
    suite.BACKEND = os.environ["BACKEND"] = backend
    suite.INIT_METHOD = f"file://{tempfile.mkdtemp()}/store"
    result = unittest.TextTestRunner().run(cases(name))
    verdict = "skipped" if result.skipped else "passed"
    sys.exit(EXIT_CODES[verdict] if result.wasSuccessful() else 1)


def run(suite, cases, name, backend):
    """Runs one case in a process of its own, and keeps its output only if it failed."""
    log = LOGS / f"{name}.{backend}.log"
    process = fork.Process(target=run_here, args=(suite, cases, name, backend, log))
    process.start()
    process.join()  # The suite ends a case that takes too long.
    for verdict, code in EXIT_CODES.items():
        if process.exitcode == code:
            log.unlink()
            return verdict
    return "failed"


def compare(pattern, folder):
    """Prints a line for each case, and the counts. Returns the cases that were not as expected."""
    loads = [load_as(backend, folder) for backend in ("gloo", "mpi")]
    names = unittest.defaultTestLoader.getTestCaseNames(loads[0][1])
    reasons = {name: reason for reason, listed in OUT_OF_REACH.items() for name in listed}
    counts, surprises = {OURS: Counter(), "gloo": Counter()}, []
    print(f"{OURS:8} {'gloo':8} PyTorch {torch.__version__}, {RANKS} ranks on loopback", flush=True)
    for name in filter(pattern.search, names):
        load = next((load for load in loads if is_picked(load[1], name)), None)
        gloo = run(*load, name, "gloo") if load else "skipped"
        ours = run(*load, name, OURS) if gloo != "skipped" else gloo  # Most of those need GPUs.
        counts[OURS][ours] += 1
        counts["gloo"][gloo] += 1
        if (ours == "failed") != (name in reasons):
            surprises.append(name)
        if gloo != "skipped":
            note = f": {reasons[name]}" if name in reasons else ""
            print(f"{ours:8} {gloo:8} {name}{note}", flush=True)
    for backend, count in counts.items():
        verdicts = ("passed", "failed", "skipped")
        print(f"# {backend}:", ", ".join(f"{count[verdict]} {verdict}" for verdict in verdicts))
    return surprises if counts[OURS] else [f"no case matches {pattern.pattern}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="of cases' names")
    pattern = parser.parse_args().pattern
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        surprises = compare(pattern, tempfile.tempdir)
    if surprises:
        print(f"# Not as expected: {', '.join(surprises)}. The failures' output is in {LOGS}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
