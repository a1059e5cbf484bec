"""Runs rank.py on every rank of a local job."""

import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import uccl_py
from uccl_bench.nccl.env import variables

HERE = Path(__file__).parent
TIMEOUT_SECONDS = 900 if "SOFT_ROCE_DEVICE" in os.environ else 280
RING = {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple"}  # which rank.py needs for --all-reduce

needs_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="NCCL runs without a GPU only on x86-64"
)


@dataclass
class Outcome:
    status: int
    log: str
    report: dict | None


def build_fake_gpu():
    """Kept between runs, because compiling is slow in the emulated Soft-RoCE guest."""
    source = HERE / "fake_gpu.c"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = HERE.parents[2] / "build" / "fake-gpu" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=gnu11", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]
        subprocess.run(["cc", *flags, "-o", unfinished, source, "-ldl"], check=True)
        unfinished.replace(library)
    return library


def base_environment():
    """This process's, without the user's NCCL settings, and with NCCL kept on loopback."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "UCCL_PY_"))} | {
        "NCCL_CONF_FILE": os.devnull,
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_GIN_ENABLE": "0",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET,BOOTSTRAP",
    }


def plugin_environment(wire, by_name=False):
    """What a user gets from `uccl-bench env`, with a choice of wire."""
    chosen = variables(uccl_py.plugin_path(), os.environ.get("LD_LIBRARY_PATH", ""), by_name)
    return chosen | {"UCCL_PY_WIRE": wire}


def run_ranks(commands, environment, folder, enter=None, meanwhile=None):
    """Run each command as if on a host of its own, and return each one's status and log.

    `environment` is that of all ranks, or a list with each one's. A rank's process first calls
    `enter(rank)`, and `meanwhile(folder, processes)` is called once all have started.
    """
    logs = [folder / f"log-{rank}" for rank in range(len(commands))]
    processes = []
    try:
        for rank, command in enumerate(commands):
            given = environment[rank] if isinstance(environment, list) else environment
            own = base_environment() | given | {"NCCL_HOSTID": f"host-{rank}"}
            options = {"env": own, "preexec_fn": enter and partial(enter, rank)}
            with logs[rank].open("w") as log:
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, **options))
        if meanwhile:
            meanwhile(folder, processes)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for process in processes:
            process.wait(deadline - time.monotonic())
    finally:
        for rank, process in enumerate(processes):
            process.kill()
            process.wait()
            print(f"---- rank {rank}\n{logs[rank].read_text()}", flush=True)  # shown on failure
    return [(each.returncode, log.read_text()) for each, log in zip(processes, logs, strict=True)]


def run_job(ranks, environment, *arguments, **hooks):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, HERE / "rank.py", "--fake-gpu", build_fake_gpu()]
        command += ["--folder", folder, "--ranks", str(ranks), *map(str, arguments)]
        commands = [[*command, "--rank", str(rank)] for rank in range(ranks)]
        outcomes = []
        for rank, (status, log) in enumerate(run_ranks(commands, environment, folder, **hooks)):
            path = folder / f"report-{rank}.json"
            report = json.loads(path.read_text()) if path.exists() else None
            outcomes.append(Outcome(status, log, report))
        return outcomes
