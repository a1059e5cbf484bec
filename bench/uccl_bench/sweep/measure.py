"""Timing and checking one case."""

import itertools
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from uccl_bench.errors import BenchError
from uccl_bench.payload import Array
from uccl_bench.sweep import memory
from uccl_bench.sweep.cases import CASES, Case
from uccl_bench.sweep.cuda import OnGpu
from uccl_bench.sweep.job import Job
from uccl_bench.sweep.options import EVERY_ROOT, ROOTED, Options
from uccl_bench.transports.base import Call


class Timing(NamedTuple):
    """Seconds for each call."""

    seconds: float  # the rank's that -a chooses, or the mean
    on_rank_0: float
    iterations: list[float]  # with -I, the slowest rank's time in each iteration


class Meter:
    """Times and checks cases. Every rank calls the same methods, and gets the same results."""

    def __init__(self, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self._seeds = itertools.count()
        self.buffer_bytes = self.grown_bytes = 0  # for -M

    def cases(self) -> Iterator[Case]:
        """Yields every case, in the order of nccl-tests."""
        options = self.options
        roots = range(self.job.size) if options.root == EVERY_ROOT else [options.root]
        for kind in itertools.product(
            options.types, options.ops, roots if options.test in ROOTED else [-1]
        ):
            for _ in range(options.run_cycles) if options.run_cycles else itertools.count():
                for size in options.sizes():
                    case = CASES[options.test](self.job, options, size, *kind)
                    case = OnGpu(case) if options.device == "cuda" else case
                    with self._holding(list(case.buffers.values())):
                        yield case

    @contextmanager
    def _holding(self, buffers: list[Array]) -> Iterator[None]:
        """While a case runs, registers its buffers for -R, and tracks the memory used for -M."""
        options = self.options
        self.buffer_bytes = max(self.buffer_bytes, sum(buffer.nbytes for buffer in buffers))
        before = memory.in_use(options.device) if options.memory else None
        with ExitStack() as registrations:
            for buffer in buffers if options.register else []:
                registrations.enter_context(self.job.communicator.endpoint.register(buffer))
            yield
        if before is not None:
            self.grown_bytes += memory.in_use(options.device) - before

    def time(self, call: Call, iterations: int) -> Timing:
        options, communicator = self.options, self.job.communicator
        total, laps, aggregated = 0.0, [], range(options.agg_iters)
        # Every call blocks, so -z decides only how often there is a barrier too.
        for _ in range(iterations):
            start = time.perf_counter()
            for _ in aggregated:
                call()
                if options.blocking == 1:
                    communicator.barrier()
            lap = (time.perf_counter() - start) / options.agg_iters
            total += lap
            if options.per_iteration:
                laps.append(lap)
            if options.blocking == 3:
                communicator.barrier()
        everyone = self.job.all_gather_number(total / iterations)
        seconds = (everyone[0], fmean(everyone), min(everyone), max(everyone))[options.average]
        slowest = communicator.all_reduce(np.array(laps), "max").tolist() if laps else []
        return Timing(seconds, everyone[0], slowest)

    def check(self, case: Case, call: Call, in_place: bool) -> int | None:
        """Counts the wrong elements on all ranks, with fresh data for each of the -c rounds."""
        wrong = 0
        for seed in itertools.islice(self._seeds, self.options.check):
            case.fill(seed, in_place)
            call()
            wrong += case.count_wrong(seed)
        return round(sum(self.job.all_gather_number(wrong))) if self.options.check else None

    @contextmanager
    def deadline(self, case: Case) -> Iterator[None]:
        """Enforces -T."""

        def expire(*_: object) -> None:
            raise BenchError(f"size {case.size} took more than -T {self.options.timeout:g} s")

        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, self.options.timeout)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def figures(case: Case, seconds: float, wrong: int | None) -> dict[str, Any]:
    """A measurement in nccl-tests' units: microseconds, and 10^9 bytes per second."""
    algbw = case.size * case.algbw_factor / seconds / 1e9
    return {"time": seconds * 1e6, "algbw": algbw, "busbw": algbw * case.bus_factor, "wrong": wrong}


def labels(case: Case) -> dict[str, Any]:
    return {
        "size": case.size,
        "count": case.count,
        "type": case.type_name,
        "redop": case.op,
        "root": case.root,
    }


def wrong_cell(*measurements: dict[str, Any]) -> str:
    """The #wrong column for these measurements together."""
    counts = [measurement["wrong"] for measurement in measurements]
    return "N/A" if None in counts else str(sum(counts))
