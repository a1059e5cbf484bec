"""A sweep in which the same processes take turns with this engine and its peers."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any

from uccl_bench import internals, launch, transports
from uccl_bench.errors import BenchError
from uccl_bench.sweep.cases import Case
from uccl_bench.sweep.job import Job
from uccl_bench.sweep.measure import Meter, figures, labels, wrong_cell
from uccl_bench.transports import KINDS, OURS
from uccl_bench.transports.base import Transport

_PEERS = ("gloo", "open-mpi")
ROUNDS = 7
# Unless -n is given, a turn moves about this much, in a number of iterations within these bounds.
_TURN_BYTES = 64 << 20
_ITERATIONS_MIN, ITERATIONS_MAX = 4, 200
# A pause in which the last transport's threads fall asleep, before the next is timed.
_QUIET_SECONDS = 0.005


def relaunch(ranks: int) -> int:
    """Starts the local ranks, under mpirun if it can, since only then can they use MPI."""
    if KINDS["open-mpi"].missing():
        return launch.relaunch(ranks)
    command = transports.mpirun_command(ranks, "lo", over_tcp=False)
    command += launch.python_module("uccl_bench", *sys.argv[1:])
    with (
        launch.reserved_port() as port,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        launch.ProcessGroup() as group,
    ):
        shared = launch.job_environment("127.0.0.1", port, "lo")
        group.start(command, shared | {"TMPDIR": scratch, launch.DIE_WITH_PARENT: "1"})
        return group.wait()


def connect_peers(job: Job) -> dict[str, Transport]:
    peers = {}
    for name in _PEERS:
        kind = KINDS[name]
        fix = kind.missing()
        if kind.under_mpirun and not fix and internals.MPIRUN.rank not in os.environ:
            fix = "start the ranks with mpirun"
        if fix := next(filter(None, job.all_gather(fix)), None):
            job.print(f"# {name} was skipped: {fix}")
            continue
        if kind.under_mpirun and job.wire == "udp" and not job.shares_memory:
            os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self")
            job.print(f"# {name} is held to TCP, as {OURS} is to UDP")
        elif kind.under_mpirun:
            job.print(f"# {name} has its default transports, with shared memory within a host")
        peers[name] = kind.connect(job)
    if not peers:
        raise BenchError("--compare found no peer; `pip install torch` provides Gloo")
    return peers


def sweep(meter: Meter, compared: Mapping[str, Transport]) -> Iterator[dict[str, Any]]:
    peers = [name for name in compared if name != OURS]
    line = "{:>12}  {:>12}" + "  {:>11}" * (len(compared) + len(peers)) + "  {:>6}"
    titles = line.format("size", "count", *compared, *(f"vs-{x}" for x in peers), "#wrong")
    units = line.format("(B)", "(elements)", *["(us)"] * len(compared), *[""] * len(peers), "")
    meter.job.print(
        f"# Median of {ROUNDS} interleaved rounds. vs: the time of {OURS} over the peer's.",
        f"#{titles[1:]}",
        f"#{units[1:]}".rstrip(),
    )
    for case in meter.cases():
        with meter.deadline(case):
            results = interleave(meter, case, compared, meter.options.iters)
        ratios = {name: results[OURS]["time"] / results[name]["time"] for name in peers}
        numbers = *(result["time"] for result in results.values()), *ratios.values()
        wrong = wrong_cell(*results.values())
        meter.job.print(line.format(case.size, case.count, *(f"{x:.2f}" for x in numbers), wrong))
        yield labels(case) | results | {"ratios": ratios}


@contextmanager
def _bound_to_core(job: Job) -> Iterator[None]:
    """Binds a local rank as mpirun would. Open MPI spins, and two ranks on one core would crawl."""
    cores = sorted(os.sched_getaffinity(0))
    if launch.DIE_WITH_PARENT in os.environ and job.size <= len(cores):
        os.sched_setaffinity(0, [cores[job.rank]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def interleave(
    meter: Meter,
    case: Case,
    compared: Mapping[str, Transport],
    iterations: int | None,
    turns: int = ROUNDS,
) -> dict[str, Any]:
    """Times the transports by turns, and returns the figures of each one's median turn."""
    in_place = meter.options.test == "all_reduce"  # Gloo's AllReduce is always in place.
    calls = {name: case.prepare(x, in_place) for name, x in compared.items()}
    by_size = max(_ITERATIONS_MIN, _TURN_BYTES // max(1, case.size))
    iterations = iterations or min(ITERATIONS_MAX, by_size)
    names = list(calls)
    rounds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(turns):
        for name in names:
            meter.job.communicator.barrier()
            time.sleep(_QUIET_SECONDS)
            with _bound_to_core(meter.job) if name == "open-mpi" else nullcontext():
                # Warming up also brings the ranks back in step after the pause.
                for _ in range(max(meter.options.warmup_iters, 1, iterations // 10)):
                    calls[name]()
                rounds[name].append(meter.time(calls[name], iterations).seconds)
        names.append(names.pop(0))
    return {
        name: figures(case, median(times), meter.check(case, calls[name], in_place))
        | {"rounds": [seconds * 1e6 for seconds in times]}
        for name, times in rounds.items()
    }
