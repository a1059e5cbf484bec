"""The sweep that nccl-tests does: each size out of place, then in place."""

from collections.abc import Iterator
from typing import Any

from uccl_bench.sweep.measure import Meter, figures, labels, wrong_cell
from uccl_bench.transports.engine import Engine

ITERATIONS = 20

_LEFT = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>10}  {:>7}  {:>7}  {:>6}"
_HEADER = (
    _LEFT.format(*[""] * 5) + f"{'out-of-place':^42}{'in-place':^34}",
    _LEFT.format("size", "count", "type", "redop", "root")
    + 2 * _HALF.format("time", "algbw", "busbw", "#wrong"),
    _LEFT.format("(B)", "(elements)", "", "", "")
    + 2 * _HALF.format("(us)", "(GB/s)", "(GB/s)", ""),
)


def sweep(meter: Meter, engine: Engine) -> Iterator[dict[str, Any]]:
    job, options = meter.job, meter.options
    job.say(*(f"#{line[1:]}".rstrip() for line in _HEADER))
    for case in meter.cases():
        row = labels(case)
        line = _LEFT.format(*row.values())
        with meter.deadline(case):
            for name, in_place in (("out_of_place", False), ("in_place", True)):
                operation = case.operation(engine, in_place)
                for _ in range(options.warmup_iters):
                    operation()
                job.communicator.barrier()
                seconds = meter.time(operation, options.iters or ITERATIONS)
                half = row[name] = figures(case, seconds, meter.check(case, operation, in_place))
                cells = f"{half['time']:.2f}", f"{half['algbw']:.3f}", f"{half['busbw']:.3f}"
                line += _HALF.format(*cells, wrong_cell(half["wrong"]))
        job.say(line)
        yield row
