"""One rank of a sweep, from its header to its footer."""

from statistics import fmean
from typing import Any

import uccl_py
from uccl_bench import output
from uccl_bench.errors import FAILED, UsageError
from uccl_bench.sweep import algorithms, compare, cuda, standard
from uccl_bench.sweep.job import Job
from uccl_bench.sweep.measure import Meter
from uccl_bench.sweep.options import Options
from uccl_bench.transports import OURS, PEERS
from uccl_bench.transports.engine import Engine


def run_rank(options: Options) -> int:
    """Returns the exit status."""
    if options.device == "cuda":
        cuda.select_gpu()
    topology = str(options.topology) if options.topology else None
    with uccl_py.Communicator.from_env(
        wire=options.wire, stagger=options.stagger, topology=topology
    ) as communicator:
        job = Job(communicator, options.np)
        if options.root >= job.size:
            raise UsageError(f"-r {options.root}: the ranks are 0 to {job.size - 1}")
        if job.rank == 0:
            output.check_writable(options.output_file)
        job.say(_describe(options, job), "#", *job.describe(), "#")
        meter, engine = Meter(job, options), Engine(job, communicator, options.algorithm)
        if options.algorithm == "all":
            rows = algorithms.sweep(meter)
        elif options.compare:
            rows = compare.sweep(meter, {OURS: engine, **compare.connect_peers(job)})
        else:
            rows = standard.sweep(meter, engine)
        results: list[dict[str, Any]] = []
        complete = False
        try:
            results.extend(rows)
            complete = True
        finally:
            summary = _summarise(results)
            if job.rank == 0 and options.output_file is not None and results:
                facts = {"test": options.test, "wire": job.wire, "ranks": job.ranks}
                facts["device"] = options.device
                content = facts | {"complete": complete, **summary, "results": results}
                output.write_json(options.output_file, job.evidence, content)
        wrong = summary["out_of_bounds"]
        job.say(
            f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
            f"# Avg bus bandwidth    : {summary['avg_busbw']:g}",
            "#",
        )
        communicator.barrier()  # a failed rank's exit must not cut rank 0's output short
    return FAILED if wrong else 0


def _describe(options: Options, job: Job) -> str:
    step = f"{options.stepfactor}(factor)"
    if options.stepfactor == 1:
        step = f"{options.stepbytes}(bytes)"
    races = options.compare or options.algorithm == "all"
    iterations = options.iters or ("by size" if races else standard.ITERATIONS)
    return (
        f"# uccl-bench {options.test} nRanks {job.size} minBytes {options.minbytes} "
        f"maxBytes {options.maxbytes} step: {step} warmup iters: {options.warmup_iters} "
        f"iters: {iterations} agg iters: {options.agg_iters} validation: {options.check} "
        f"device: {options.device}"
    )


def _summarise(results: list[dict[str, Any]]) -> dict[str, Any]:
    measurements = [
        (name, value)
        for row in results
        for name, value in row.items()
        if isinstance(value, dict) and "busbw" in value
    ]
    ours = [value["busbw"] for name, value in measurements if name not in PEERS]
    return {
        "out_of_bounds": sum(value["wrong"] or 0 for _, value in measurements),
        "avg_busbw": fmean(ours or [0.0]),
    }
