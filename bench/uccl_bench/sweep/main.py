"""One rank of a sweep, from its header to its footer."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from uccl_bench import internals, output
from uccl_bench.errors import FAILED, UsageError
from uccl_bench.sweep import algorithms, compare, conventions, cuda, memory, standard
from uccl_bench.sweep.job import Job
from uccl_bench.sweep.measure import Meter
from uccl_bench.sweep.options import ITERATIONS, ROOTED, Options
from uccl_bench.transports import OURS, PEERS
from uccl_bench.transports.engine import Engine

# nccl-tests lets the average fall to this share of NCCL_TESTS_MIN_BW.
_MIN_BW_SHARE = 0.9


def run_rank(options: Options, index: int) -> int:
    """Runs one of the ranks of the launcher's task, and returns the exit status."""
    task, count = internals.detect_job(), options.ranks_per_task
    own = replace(
        task,
        rank=task.rank * count + index,
        world_size=task.world_size * count,
        local_rank=None if task.local_rank is None else task.local_rank * count + index,
    )
    if options.device == "cuda":
        first = conventions.read_variable("DEVICE")
        local = own.rank if own.local_rank is None else own.local_rank
        cuda.select_gpu(
            local if first is None or first < 0 else int(first) + index, options.null_stream
        )
        options = cuda.limit_types(options)
    topology = str(options.topology) if options.topology else None
    before = memory.in_use(options.device) if options.memory else None
    sharing = options.wire and "auto"  # so that a wire which the flag names carries everything
    with internals.communicator_for(
        own, options.wire, stagger=options.stagger, topology=topology, shared_memory=sharing
    ) as communicator:
        startup_bytes = None if before is None else memory.in_use(options.device) - before
        job = Job(communicator, options.np and options.np * count)
        if options.test in ROOTED and options.root >= job.size:
            raise UsageError(f"-r {options.root}: the ranks are 0 to {job.size - 1}")
        if job.rank == 0:
            output.check_writable(options.output_file)
        remarks = [f"# {remark}" for remark in options.remarks]
        if options.register and job.wire != "direct":
            remarks.append(f"# -R has no effect: the {job.wire} wire copies the data")
        job.print(_describe(options, job), *remarks, "#", *job.describe(), "#")
        meter, engine = Meter(job, options), Engine(job, communicator, options.algorithm)
        if options.algorithm == "all":
            rows = algorithms.sweep(meter)
        elif options.compare:
            rows = compare.sweep(meter, {OURS: engine, **compare.connect_peers(job)})
        else:
            rows = standard.sweep(meter, engine)
        results: list[dict[str, Any]] = []
        used: dict[str, int] = {}
        complete = False
        try:
            results.extend(rows)
            if startup_bytes is not None:
                names = "initialization", "user_allocated", "collective"
                amounts = startup_bytes, meter.buffer_bytes, meter.grown_bytes
                for name, amount in zip(names, amounts, strict=True):
                    used[name] = round(max(0, *job.all_gather_number(amount)))
            complete = True
        finally:
            summary = _summarise(results)
            if job.rank == 0 and options.output_file is not None and results:
                facts: dict[str, Any] = {"test": options.test, "wire": job.wire, "ranks": job.ranks}
                facts |= {"device": options.device, "shared_memory": job.shares_memory}
                facts |= {"memory": used} if used else {}
                content = facts | {"complete": complete, **summary, "results": results}
                output.write_json(options.output_file, job.evidence, content)
        wrong, busbw, least = summary["out_of_bounds"], summary["avg_busbw"], options.least_busbw
        slow = least is not None and busbw < _MIN_BW_SHARE * least
        status = "" if least is None else " FAILED" if slow else " OK"
        job.print(
            f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
            f"# Avg bus bandwidth    : {busbw:g}{status}",
            *([memory.describe(options.device, used)] if used else []),
            "#",
        )
        communicator.barrier()  # A failed rank's exit must not cut rank 0's output short.
    return FAILED if wrong or slow else 0


def _describe(options: Options, job: Job) -> str:
    step = f"{options.stepfactor}(factor)"
    if options.stepfactor <= 1:
        step = f"{options.stepbytes}(bytes)"
    iterations = options.iters or ("by size" if options.interleaves else ITERATIONS)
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
