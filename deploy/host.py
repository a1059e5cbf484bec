"""What ranks on one host must achieve beside Open MPI and NCCL, each figure beside its limit.

Run it with `make bench-host`, on an idle machine. The exit status is 1 if any figure misses.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nics import Figure, main

from uccl_bench import launch, units
from uccl_bench.errors import BenchError
from uccl_bench.scenario import load
from uccl_bench.transports import OURS

KIB, MIB = 1 << 10, 1 << 20
SIZES = ("-b", "8", "-e", "64M", "-f", "2")
LAB_BYTES = 16 * MIB


def bench(*arguments: str, before: tuple[str, ...] = ()) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = launch.python_module("uccl_bench", *before, *arguments, "-J", str(path))
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise BenchError(f"{arguments[0]} failed: {done.stderr[-300:]}")
        return json.loads(path.read_text())


def over_mpi(row: dict[str, Any]) -> float:
    """The median of the rounds' ratios, since this machine's speed may change between rounds."""
    if "open-mpi" not in row:
        raise BenchError("this needs Open MPI and mpi4py")
    rounds = zip(row[OURS]["rounds"], row["open-mpi"]["rounds"], strict=True)
    return float(statistics.median(ours / theirs for ours, theirs in rounds))


def label(row: dict[str, Any]) -> str:
    times = f"{row[OURS]['time']:.1f} and {row['open-mpi']['time']:.1f} us"
    return f"{units.format_bytes(row['size'])}, over Open MPI's time ({times})"


def shared(seed: int) -> Iterator[Figure]:
    rows = bench("all_reduce", "--compare", *SIZES)["results"]
    for row in rows:
        size, ratio = row["size"], over_mpi(row)
        limit = {8: 3, 4 * KIB: 2, 64 * MIB: 0.67}.get(size, 1 if size >= 64 * KIB else None)
        if limit:
            yield Figure(f"AllReduce of {label(row)}", ratio, most=limit)
    for row in rows:
        if row["size"] in (MIB, 64 * MIB):
            source = np.ones(row["size"], np.uint8)
            copy = partial(np.copyto, source.copy(), source)
            micros = statistics.median(timeit.repeat(copy, number=1, repeat=15)) * 1e6
            text = f"AllReduce of {units.format_bytes(row['size'])}, over a memcpy's time"
            yield Figure(text, row[OURS]["time"] / micros)


def others(seed: int) -> Iterator[Figure]:
    cases = (
        ("all_gather", 2),
        ("alltoall", 2),
        ("all_reduce", 4),
        ("all_gather", 4),
        ("alltoall", 4),
    )
    for test, ranks in cases:
        sizes = ("-b", "256", "-e", "16M", "-f", "16", "-n", "20")
        for row in bench(test, "--compare", "--np", str(ranks), *sizes)["results"]:
            ratio = over_mpi(row)
            yield Figure(f"{test}, {ranks} ranks, {label(row)}", ratio)


def udp(seed: int) -> Iterator[Figure]:
    sizes = ("-b", "4K", "-e", "64M", "-f", "4")
    for row in bench("all_reduce", "--compare", "--wire", "udp", *sizes)["results"]:
        ratio = over_mpi(row)
        yield Figure(f"AllReduce of {label(row)}", ratio, most=1)
    plugin = bench("plugin", "--compare", "--wire", "udp", "-p", "bandwidth", "--trials", "31")
    ours, socket = plugin["runs"]
    rates = f"{ours['algbw']:.2f} and {socket['algbw']:.2f} GB/s"
    yield Figure(f"the plugin's bandwidth over Socket's ({rates})", ours["speedup"], least=1.05)


def lab(seed: int) -> Iterator[Figure]:
    job = ("lab", "exec", "--hosts", "2", "--per-host", "4", "--seed", str(seed), "--")
    size = ("-b", str(LAB_BYTES), "-e", str(LAB_BYTES), "-n", "3", "-w", "1")
    inner = (*job, *launch.python_module("uccl_bench"))
    (row,) = bench("all_reduce", *size, before=inner)["results"]
    ideal = LAB_BYTES / load.load(load.find("permutation")).topology.payload_rate
    text = "AllReduce among 2 hosts of 4 ranks, of the ideal for one copy"
    yield Figure(text, ideal / (row["in_place"]["time"] / 1e6), least=0.9)


ROWS = {"shared": shared, "others": others, "udp": udp, "lab": lab}

if __name__ == "__main__":
    sys.exit(main(ROWS, __doc__, " (loopback, and the last in the lab)"))
