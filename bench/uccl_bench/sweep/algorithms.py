"""A sweep in which a collective's algorithms take turns, to judge the automatic choice."""

from collections.abc import Iterator
from typing import Any

import uccl_scheduler
from uccl_bench.sweep import compare
from uccl_bench.sweep.measure import Meter, labels, wrong_cell
from uccl_bench.sweep.options import collective_of
from uccl_bench.transports.engine import Engine

# How long one turn, and all of an algorithm's turns at one size, should take by the cost model.
_TURN_SECONDS = 0.03
_TOTAL_SECONDS = 1.5
_CALL_SECONDS_MIN = _TURN_SECONDS / compare.ITERATIONS_MAX


def sweep(meter: Meter) -> Iterator[dict[str, Any]]:
    job, collective = meter.job, collective_of(meter.options.test)
    cluster = job.communicator.cluster
    names = uccl_scheduler.ALGORITHMS[collective]
    compared = {name: Engine(job, job.communicator, name) for name in names}
    line = "{:>12}" + "  {:>12}" * (len(names) + 1) + "  {:>9}  {:>6}"
    job.print(
        f"# Microseconds, the median of up to {compare.ROUNDS} interleaved rounds.",
        "#" + line.format("size", *names, "auto", "over-best", "#wrong")[1:],
    )
    for case in meter.cases():
        call = uccl_scheduler.Call(collective, case.count, case.dtype.itemsize, max(0, case.root))
        seconds = max(uccl_scheduler.estimate(call, cluster), _CALL_SECONDS_MIN)
        iterations = meter.options.iters or max(1, int(_TURN_SECONDS / seconds))
        turns = min(compare.ROUNDS, max(1, int(_TOTAL_SECONDS / seconds)))
        with meter.deadline(case):
            results = compare.interleave(meter, case, compared, iterations, turns)
        times = {name: result["time"] for name, result in results.items()}
        chosen = uccl_scheduler.choose(call, cluster).algorithm
        ratio = times[chosen] / min(times.values())
        wrong = wrong_cell(*results.values())
        cells = (f"{time:.2f}" for time in times.values())
        job.print(line.format(case.size, *cells, chosen, f"{ratio:.3f}", wrong))
        yield labels(case) | results | {"auto": chosen, "auto_over_best": ratio}
