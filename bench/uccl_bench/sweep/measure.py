"""Timing and checking one case."""

import itertools
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from uccl_bench.errors import BenchError
from uccl_bench.sweep.cases import CASES, Case
from uccl_bench.sweep.cuda import OnGpu
from uccl_bench.sweep.job import Job
from uccl_bench.sweep.options import Options
from uccl_bench.transports.base import Operation


class Meter:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(self, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self._seeds = itertools.count()

    def cases(self) -> Iterator[Case]:
        options = self.options
        cycles = range(options.run_cycles) if options.run_cycles else itertools.count()
        for _ in cycles:
            for type_name, op in itertools.product(options.types, options.ops):
                for size in options.sizes():
                    case = CASES[options.test](self.job, options, size, type_name, op)
                    yield OnGpu(case) if options.device == "cuda" else case

    def time(self, operation: Operation, iterations: int) -> float:
        """Seconds per operation, on the rank or the mean of ranks that -a chooses."""
        count = iterations * self.options.agg_iters
        # Every operation blocks, so -z decides only how often the ranks also meet.
        between_barriers = {1: 1, 3: self.options.agg_iters}.get(self.options.blocking)
        start = time.perf_counter()
        for done in range(1, count + 1):
            operation()
            if between_barriers and done % between_barriers == 0:
                self.job.communicator.barrier()
        everyone = self.job.gather_number((time.perf_counter() - start) / count)
        return (everyone[0], fmean(everyone), min(everyone), max(everyone))[self.options.average]

    def check(self, case: Case, operation: Operation, in_place: bool) -> int | None:
        """Wrong elements on all ranks, with fresh data for each of the -c rounds."""
        wrong = 0
        for seed in itertools.islice(self._seeds, self.options.check):
            case.fill(seed, in_place)
            operation()
            wrong += case.count_wrong(seed)
        return round(sum(self.job.gather_number(wrong))) if self.options.check else None

    @contextmanager
    def deadline(self, case: Case) -> Iterator[None]:
        """Enforces -T on one size."""

        def expire(*_: object) -> None:
            raise BenchError(f"size {case.size} took more than -T {self.options.timeout:g} s")

        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, self.options.timeout)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def figures(case: Case, seconds: float, wrong: int | None) -> dict[str, Any]:
    """In nccl-tests' units: microseconds, and 10^9 bytes per second."""
    algbw = case.size / seconds / 1e9
    return {"time": seconds * 1e6, "algbw": algbw, "busbw": algbw * case.bus_factor, "wrong": wrong}


def labels(case: Case) -> dict[str, Any]:
    return {
        "size": case.size,
        "count": case.count,
        "type": case.type_name,
        "redop": case.op,
        "root": case.root,
    }


def wrong_cell(wrong: int | None) -> str:
    return "N/A" if wrong is None else str(wrong)
