"""One flow's goodput over the guest's four spines, beside NCCL's own IB transport.

Run it with `make bench-soft-roce`. Every transport is called as NCCL's proxy calls it, by the
proxy emulator of `uccl-bench plugin`. The exit status is 1 if any byte was wrong.
"""

import argparse
import copy
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import uccl_py
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.benchmark import STREAM_MESSAGE_BYTES
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.replay import Options

FABRIC = Path(__file__).with_name("fabric")
TIMEOUT_SECONDS = 120
WARM_UP_MESSAGES = 4
QUEUE_KIB = 8192  # twice what a flow can have in flight, so nothing is dropped, as with PFC
NAP_SECONDS = 0.002  # the guest's kernel needs the CPU to move the packets
SIXTEEN_QPS = {"NCCL_IB_QPS_PER_CONNECTION": "16"}
TRANSPORTS = {
    "direct": {"UCCL_PY_WIRE": "direct"},
    "ud": {"UCCL_PY_WIRE": "ud"},
    "nccl": {},
    "nccl-16": SIXTEEN_QPS,
    "nccl-16-split": SIXTEEN_QPS | {"NCCL_IB_SPLIT_DATA_ON_QPS": "1"},
}


def measure(transport: str, messages: int) -> dict[str, Any]:
    """Times one transport. Call it in a new process, because libraries read their settings once."""
    settings = TRANSPORTS[transport]
    os.environ.update(settings, NCCL_IB_HCA="=rxe_h0,rxe_h1", NCCL_SOCKET_IFNAME="=lo")
    library = Library(str(uccl_py.plugin_path()) if "UCCL_PY_WIRE" in settings else "ib")
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    offered: list[Any] = [None, None]

    def run_rank(rank: int) -> tuple[float, int]:
        def gather(value: Any) -> list[Any]:
            offered[rank] = value
            barrier.wait()
            values = copy.deepcopy(offered)
            barrier.wait()
            return values

        wrong = 0
        with Communicator(
            library.table, rank, gather, device=rank, timeout=TIMEOUT_SECONDS
        ) as communicator:
            for count in (WARM_UP_MESSAGES, messages):
                transfers = traffic.ping_pong(rank, 2, [STREAM_MESSAGE_BYTES] * count, 8)
                communicator.connect(transfers)
                outcome = communicator.run(
                    transfers, Options(gpu_thread=False, idle_seconds=NAP_SECONDS)
                )
                wrong += outcome.wrong
                barrier.wait()
        return outcome.round_seconds[0], wrong

    with ThreadPoolExecutor(2) as ranks:
        (seconds, wrong_here), (_, wrong_there) = ranks.map(run_rank, range(2))
    megabits = messages * STREAM_MESSAGE_BYTES * 8 / 1e6
    return {"seconds": seconds, "mbit_per_s": megabits / seconds, "wrong": wrong_here + wrong_there}


def compare(runs: list[dict[str, Any]]) -> None:
    rates: dict[str, list[float]] = {}
    for run in runs:
        rates.setdefault(run["transport"], []).append(run["mbit_per_s"])
    for ours in (name for name in rates if not name.startswith("nccl")):
        for theirs in (name for name in rates if name.startswith("nccl")):
            ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
            mean = fmean(rates[ours]) / fmean(rates[theirs])
            print(f"{ours} / {theirs}: {mean:.2f} of the means, {min(ratios):.2f} at worst")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="N")
    parser.add_argument("--messages", type=int, default=32, help="of 512 KiB (default: 32)")
    parser.add_argument("--queue", default=str(QUEUE_KIB), metavar="KIB", help="of each link")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    parser.add_argument("-J", type=Path, dest="output", metavar="FILE", help="also write JSON")
    arguments = parser.parse_args()
    if arguments.messages < 1 or min(arguments.seeds) < 1:
        parser.error("--messages and --seeds must be at least 1")
    runs = []
    print(f"# Soft-RoCE, four 10 Mbit/s spines with queues of {arguments.queue} KiB")
    print("# seed transport      Mbit/s  #wrong")
    for seed in arguments.seeds:
        if subprocess.run(
            [FABRIC, "up", "--seed", str(seed), "--queue", arguments.queue]
        ).returncode:
            return 2
        for transport in arguments.transports:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                run = child.submit(measure, transport, arguments.messages).result()
            runs.append({"transport": transport, "seed": seed, **run})
            print(f"{seed:6} {transport:14} {run['mbit_per_s']:6.1f} {run['wrong']:7}", flush=True)
        subprocess.run([FABRIC, "down"], check=True)
    compare(runs)
    if arguments.output:
        report = {"format": 1, "evidence": "Soft-RoCE", "runs": runs}
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")
    return int(any(run["wrong"] for run in runs))


if __name__ == "__main__":
    sys.exit(main())
