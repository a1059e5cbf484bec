"""The sweep that nccl-tests does: each size out of place, then in place."""

import math
import time
from collections.abc import Iterator
from statistics import fmean, pstdev
from typing import Any

from uccl_bench.sweep.cases import Case
from uccl_bench.sweep.measure import Meter, figures, labels, wrong_cell
from uccl_bench.sweep.options import ITERATIONS, Options
from uccl_bench.transports.engine import Engine

# A row has the case's labels, and then a half each for out of place and in place.
_LEFT = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>10}  {:>7}  {:>7}  {:>6}"
_PER_ITERATION = "  {:>10}  {:>10}  {:>10}  {:>7}"


def _header(options: Options) -> list[str]:
    titles = _HALF.format("cputime" if options.cputime else "time", "algbw", "busbw", "#wrong")
    units = _HALF.format("(us)", "(GB/s)", "(GB/s)", "")
    if options.per_iteration:
        titles += _PER_ITERATION.format("i_min", "i_max", "i_p99", "i_cv%")
        units += _PER_ITERATION.format("(us)", "(us)", "(us)", "(%)")
    lines = (
        _LEFT.format(*[""] * 5)
        + "out-of-place".center(len(titles))
        + "in-place".center(len(titles)),
        _LEFT.format("size", "count", "type", "redop", "root")
        + 2 * titles
        + "timestamp".rjust(21) * options.timestamps,
        _LEFT.format("(B)", "(elements)", "", "", "") + 2 * units,
    )
    return [f"#{line[1:]}".rstrip() for line in lines]


def iteration_statistics(seconds: list[float], skipped: int) -> dict[str, Any]:
    times = [each * 1e6 for each in seconds]
    kept = sorted(times[skipped:])
    return {
        "min_us": kept[0],
        "max_us": kept[-1],
        "p99_us": kept[math.ceil(99 * len(kept) / 100) - 1],
        "cv_pct": 100 * pstdev(kept) / fmean(kept),
        "skipped_iterations": skipped,
        "times_us": times,
    }


def _measure(meter: Meter, engine: Engine, case: Case, in_place: bool) -> dict[str, Any]:
    options, call = meter.options, case.prepare(engine, in_place)
    # Even with -w 0, nccl-tests makes one call before it starts the clock.
    for _ in range(1 + options.warmup_iters):
        call()
    meter.job.communicator.barrier()
    timing = meter.time(call, options.iters or ITERATIONS)
    half = figures(case, timing.seconds, meter.check(case, call, in_place))
    if options.cputime:
        half["cpu_time"] = timing.on_rank_0 * 1e6
    if options.per_iteration:
        half["per_iter"] = iteration_statistics(timing.iterations, options.skipped_iters)
    return half


def _cells(half: dict[str, Any]) -> str:
    shown = half.get("cpu_time", half["time"])
    cells = f"{shown:.2f}", f"{half['algbw']:.3f}", f"{half['busbw']:.3f}"
    text = _HALF.format(*cells, wrong_cell(half))
    if about := half.get("per_iter"):
        names = "min_us", "max_us", "p99_us", "cv_pct"
        text += _PER_ITERATION.format(*(f"{about[name]:.2f}" for name in names))
    return text


def sweep(meter: Meter, engine: Engine) -> Iterator[dict[str, Any]]:
    meter.job.print(*_header(meter.options))
    for case in meter.cases():
        row = labels(case)
        line = _LEFT.format(*row.values())
        for name, in_place in (("out_of_place", False), ("in_place", True)):
            with meter.deadline(case):
                row[name] = _measure(meter, engine, case, in_place)
            line += _cells(row[name])
        if meter.options.timestamps:
            row["timestamp"] = time.strftime("%Y-%m-%d %H:%M:%S")
            line += f"  {row['timestamp']}"
        meter.job.print(line)
        yield row
