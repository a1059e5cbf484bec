"""Whether `top` finds late ranks and slow spines in the lab, and what its counting costs.

Run it with `make bench-stragglers`, on an idle machine. The exit status is 1 if any figure misses.
"""

import multiprocessing
import os
import pickle
import random
import re
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

from nics import Figure, built_in, main  # before NumPy, which it keeps from starting threads

# isort: split
import numpy as np

import uccl_py
from uccl_bench.errors import BenchError
from uccl_bench.lab import fabric, ranks, sandbox
from uccl_bench.lab.faults import Faults
from uccl_bench.monitor import reports, screen
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.replay import Options
from uccl_bench.transports import KINDS, OURS, PLUGIN

JOBS = 20
SLOW_SPINE_JOBS = 3
JOBS_AT_ONCE = 4  # They mostly sleep.
JOB_SECONDS, SLOW_SPINE_SECONDS = 6.5, 10  # from a job's first step until `top` looks
SET_UP_SECONDS = 120
JITTER = 0.05  # of each rank's time to compute, from step to step
LONGEST_JOB_SECONDS = 300
NAP_SECONDS = 0.0005  # The emulated proxies and GPUs share cores, so they do not spin.
COST_ROUNDS, COST_SECONDS = 15, 2.0
WATCHED = sandbox.SCRATCH / "watched"
FORK = multiprocessing.get_context("fork")


class Job(NamedTuple):
    """A loop in which every rank computes, and then calls a collective."""

    transport: str
    seed: int
    hosts: int
    pattern: str  # ring, tree or all_to_all
    size: int
    compute_seconds: float
    on_gpu: bool  # Receives are posted before the computing, as by NCCL when its CPU runs ahead.
    late: int | None  # the rank that computes for a third of a step longer
    scenario: str = "allreduce"
    seconds: float = JOB_SECONDS


def random_job(transport: str, seed: int, has_late_rank: bool) -> Job:
    draw = random.Random(seed)
    hosts, pattern = draw.choice([2, 4, 6, 8]), draw.choice(["ring", "tree", "all_to_all"])
    size, compute = hosts * 2 ** draw.randint(11, 16), draw.uniform(0.03, 0.3)
    on_gpu = transport == PLUGIN and seed % 2 == 0
    late = draw.randrange(hosts) if has_late_rank else None
    return Job(transport, seed, hosts, pattern, size, compute, on_gpu, late)


# ---- A rank


class World(NamedTuple):
    rank: int
    size: int
    barrier: Barrier

    def all_gather(self, value: Any) -> list[Any]:
        files = [sandbox.SCRATCH / f"gathered{rank}" for rank in range(self.size)]
        files[self.rank].write_bytes(pickle.dumps(value))
        self.barrier.wait()
        values = [pickle.loads(file.read_bytes()) for file in files]
        self.barrier.wait()
        return values


def python_step(job: Job) -> Callable[[float], None]:
    comm = uccl_py.Communicator.from_env()
    array = np.zeros(job.size // 4, np.float32)

    def step(seconds: float) -> None:
        time.sleep(seconds)
        if job.pattern == "all_to_all":
            comm.all_to_all(array)
        else:
            comm.all_reduce(array, algorithm=job.pattern)

    return step


def plugin_step(job: Job, world: World) -> Callable[[float], None]:
    table = KINDS[PLUGIN].preload().preload(ours=True).table
    comm = Communicator(table, world.rank, world.all_gather)
    transfers = getattr(traffic, job.pattern)(world.rank, world.size, job.size)
    comm.connect(transfers)

    def step(seconds: float) -> None:
        on_cpu, on_gpu = (0, seconds) if job.on_gpu else (seconds, 0)
        time.sleep(on_cpu)
        comm.run(transfers, Options(idle_seconds=NAP_SECONDS, gpu_busy_seconds=on_gpu))

    return step


def run_rank(job: Job, world: World, started: Barrier) -> None:
    fabric.move_to_host(world.rank)
    os.environ.update(ranks.environment(world.rank, [*range(job.hosts)], nics=1))
    os.environ["UCCL_PY_WATCH_DIR"] = str(WATCHED)
    step = python_step(job) if job.transport == OURS else plugin_step(job, world)
    times = []
    for _ in range(4):
        start = time.monotonic()
        step(job.compute_seconds)
        times.append(time.monotonic() - start)
    lateness = statistics.median(times[1:]) / 3 if world.rank == job.late else 0
    started.wait()
    jitter = random.Random(f"{job.seed} {world.rank}")
    deadline = time.monotonic() + LONGEST_JOB_SECONDS  # The sandbox ends sooner.
    while time.monotonic() < deadline:
        step(job.compute_seconds * jitter.uniform(1 - JITTER, 1 + JITTER) + lateness)


# ---- A job


def watch_inside(job: Job) -> list[str]:
    scenario = built_in(job.scenario, hosts=job.hosts)
    faults = Faults(scenario, fabric.Fabric(scenario.topology, job.seed))
    faults.advance(0.0)
    faults.confirm()
    barrier, started = FORK.Barrier(job.hosts), FORK.Barrier(job.hosts + 1)
    for rank in range(job.hosts):
        sandbox.fork(partial(run_rank, job, World(rank, job.hosts, barrier), started))
    try:
        started.wait(SET_UP_SECONDS)
    except RuntimeError:
        raise BenchError(f"{job} did not start") from None
    time.sleep(job.seconds)
    found = reports.survey([WATCHED])
    if [report.condition for report in found.reports] != ["running"] * job.hosts:
        raise BenchError(f"{job} is not running")
    return [*screen.lines(found, rows=job.hosts, width=80)]


def watch(job: Job) -> list[str]:
    """What `top` shows while the job runs."""
    return sandbox.call(partial(watch_inside, job))


def is_right(job: Job, lines: list[str]) -> bool:
    findings = re.findall(r"^(?:culprit|also) \((\w+)\): (?:rank (\d+))?", "\n".join(lines), re.M)
    if job.scenario == "slow-spine":
        return findings == [("path", "")]
    return findings == ([] if job.late is None else [("straggler", str(job.late))])


def count_right(label: str, jobs: list[Job], at_once: int = JOBS_AT_ONCE) -> Figure:
    KINDS[jobs[0].transport].preload()
    right = 0
    with ProcessPoolExecutor(at_once, FORK) as pool:
        for job, lines in zip(jobs, pool.map(watch, jobs), strict=True):
            right += is_right(job, lines)
            if not is_right(job, lines):
                print(f"# {job}", *lines[: job.hosts + 6], sep="\n# ", flush=True)
    return Figure(f"lab, {jobs[0].transport}: {label}, of {len(jobs)}", right, least=len(jobs))


# ---- The rows


def late(seed: int) -> Iterator[Figure]:
    for name in OURS, PLUGIN:
        jobs = [random_job(name, JOBS * seed + i, has_late_rank=True) for i in range(JOBS)]
        yield count_right("jobs in which only the late rank is named", jobs)


def healthy(seed: int) -> Iterator[Figure]:
    for name in OURS, PLUGIN:
        jobs = [random_job(name, JOBS * seed + i, has_late_rank=False) for i in range(JOBS)]
        yield count_right("healthy jobs in which nothing is named", jobs)


def spine(seed: int) -> Iterator[Figure]:
    for name in OURS, PLUGIN:
        healthy_job = Job(name, seed, 8, "ring", 4 << 20, 0.05, False, None)
        for scenario, label in ("slow-spine", "slow spines found"), ("allreduce", "not imagined"):
            job = healthy_job._replace(scenario=scenario, seconds=SLOW_SPINE_SECONDS)
            jobs = [job._replace(seed=SLOW_SPINE_JOBS * seed + i) for i in range(SLOW_SPINE_JOBS)]
            yield count_right(f"4 MiB rings, {label}", jobs)


def time_calls(rank: int, port: int, watched: bool) -> tuple[float, float]:
    """The mean and the median time of an 8-byte AllReduce."""
    settings: dict[str, Any] = {} if watched else {"watch": False, "stall_time": 0}
    array = np.zeros(2, np.float32)
    with uccl_py.Communicator(rank, 2, port=port, **settings) as comm:
        calls = 2000
        for _ in "warm-up", "measurement":
            ends = [0] * calls
            for index in range(calls):
                comm.all_reduce(array)
                ends[index] = time.perf_counter_ns()
            times = np.diff(ends)
            calls = int(
                comm.all_reduce(np.array([COST_SECONDS * 1e9 / np.median(times)]), "min")[0]
            )
    return float(times.mean()), float(np.median(times))


def cost(seed: int) -> Iterator[Figure]:
    # The machine's speed drifts by more than 1% between runs. But the monitor only interrupts a few
    # calls, which moves their mean and leaves their median, so each run is its own yardstick.
    def mean_over_median(watched: bool) -> float:
        with ProcessPoolExecutor(2, FORK) as pool:
            run = partial(time_calls, port=free_port(), watched=watched)
            mean, median = next(pool.map(run, range(2)))
        return mean / median

    pairs = [(mean_over_median(True), mean_over_median(False)) for _ in range(COST_ROUNDS)]
    percent = 100 * (statistics.median(on / off for on, off in pairs) - 1)
    yield Figure("loopback: an 8-byte AllReduce, % slower than with no monitor", percent, most=1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


if __name__ == "__main__":
    sys.exit(main({"late": late, "healthy": healthy, "spine": spine, "cost": cost}, __doc__))
