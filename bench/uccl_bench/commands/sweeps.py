"""`uccl-bench all_reduce` and the other sweeps, with nccl-tests' flags."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from uccl_bench import flags, launch, output
from uccl_bench.errors import UsageError
from uccl_bench.sweep import conventions
from uccl_bench.sweep.options import EVERY_ROOT, REDUCTIONS, ROOTED, Options, read_ops, read_types
from uccl_scheduler import read_topology

DEFAULT_RANKS = 2
_LOCAL_RANKS_MAX = 1024
# With -g or -t, a launcher's task starts several ranks. This variable numbers them within it.
_INDEX = "UCCL_BENCH_INDEX"
_WITHOUT_PLANS = ("sendrecv", "hypercube", "permutation", "incast")
TESTS = {
    "all_reduce": "Every rank gets the reduction of all ranks' arrays.",
    "all_gather": "Every rank gets every rank's part of the size.",
    "reduce_scatter": "Every rank gets its part of the reduction.",
    "broadcast": "Every rank gets the root's array.",
    "reduce": "The root gets the reduction.",
    "gather": "The root gets every rank's part of the size.",
    "scatter": "Every rank gets its part of the root's array.",
    "alltoall": "Every rank sends an equal part of the size to every rank.",
    "alltoallv": "Every rank sends an unequal part to every rank.",
    "sendrecv": "Every rank sends the size to the next, by send and recv.",
    "hypercube": "An all_gather made of sends, on a power of two of ranks.",
    "barrier": "Every rank waits for all the others.",
    "permutation": "Every rank sends the size to the next rank, all at once.",
    "incast": "Every other rank sends the size to the root, all at once.",
}


class _Sweep(TyperCommand):
    """Takes the long flags of nccl-tests abbreviated, as nccl-tests does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        exact = {flag for parameter in self.params for flag in parameter.opts}
        # The flags of nccl-tests are those that have a short form too.
        nccl_flags = ["--help", *(p.opts[-1] for p in self.params if len(p.opts) == 2)]
        words = [
            word if word.partition("=")[0] in exact else conventions.spell_out(word, nccl_flags)
            for word in args
        ]
        return super().parse_args(ctx, words)


def add_commands(app: typer.Typer, heading: str) -> None:
    for name, summary in TESTS.items():
        app.command(name, cls=_Sweep, help=summary, rich_help_panel=heading)(sweep)
        app.command(f"{name}_perf", cls=_Sweep, help=summary, hidden=True)(sweep)


def _flag(short: str, name: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(short, f"--{name}", metavar=metavar, help=text, **limits)


def _count(short: str, name: str, text: str, least: int = 0, most: int = 2**31 - 1) -> Any:
    def parse(given: object) -> int:
        with suppress(ValueError):
            if least <= (number := conventions.read_integer(str(given))) <= most:
                return number
        raise UsageError(f"{short} {given}: give a whole number from {least} to {most}")

    return _flag(short, name, "0|1" if (least, most) == (0, 1) else "N", text, parser=parse)


def _root(given: object) -> int:
    with suppress(ValueError):
        if (root := conventions.read_integer(str(given).replace("all", "-1"))) >= EVERY_ROOT:
            return root
    raise UsageError(f"-r {given}: give a rank, or all")


Wire = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="auto, direct, ud or udp. [default: UCCL_PY_WIRE]"),
]
Ranks = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=_LOCAL_RANKS_MAX,
        metavar="N",
        help="Local ranks to start, without a launcher. [default: 2]",
    ),
]
NoStagger = Annotated[
    bool, typer.Option("--no-stagger", help="Give every transfer an equal share.")
]
TopologyFile = Annotated[
    Path | None,
    typer.Option(
        "--topology", metavar="FILE", help="Racks to plan by, in YAML or Slurm's topology.conf."
    ),
]
OutputFile = Annotated[Path | None, _flag("-J", "output_file", "FILE", "Also write JSON.")]


def sweep(
    context: typer.Context,
    minbytes: Annotated[str, _flag("-b", "minbytes", "BYTES", "First size.")] = "32M",
    maxbytes: Annotated[str, _flag("-e", "maxbytes", "BYTES", "Last size.")] = "32M",
    stepbytes: Annotated[str, _flag("-i", "stepbytes", "BYTES", "Step between sizes.")] = "1M",
    stepfactor: Annotated[
        int, _count("-f", "stepfactor", "Factor between sizes, in place of a step.")
    ] = 1,
    iters: Annotated[
        int | None, _count("-n", "iters", "Timed iterations. [default: 20]", 1)
    ] = None,
    warmup_iters: Annotated[int, _count("-w", "warmup_iters", "Untimed ones.")] = 1,
    agg_iters: Annotated[int, _count("-m", "agg_iters", "Operations in each iteration.", 1)] = 1,
    run_cycles: Annotated[
        int, _count("-N", "run_cycles", "Repeats of the sizes; 0 is endless.")
    ] = 1,
    check: Annotated[int, _count("-c", "check", "Iterations that check the data.")] = 1,
    datatype: Annotated[str, _flag("-d", "datatype", "TYPE", "Element type, or all.")] = "float",
    op: Annotated[str, _flag("-o", "op", "OP", "sum, prod, max, min, avg, mulsum or all.")] = "sum",
    root: Annotated[
        int, _flag("-r", "root", "RANK", "The root or an incast's receiver, or all.", parser=_root)
    ] = 0,
    average: Annotated[
        int | None,
        _count(
            "-a",
            "average",
            "Whose time: 0 rank 0, 1 mean, 2 fastest, 3 slowest. "
            "[default: 1, but 3 for permutation, incast and --algo all]",
            most=3,
        ),
    ] = None,
    blocking: Annotated[
        int, _count("-z", "blocking", "Barrier after each 1 operation, 3 iteration.", most=3)
    ] = 0,
    unalign: Annotated[int, _count("-u", "unalign", "Offset the buffers by N elements.")] = 0,
    ngpus: Annotated[int, _count("-g", "ngpus", "Ranks for each of -t.", 1, 1024)] = 1,
    nthreads: Annotated[
        int, _count("-t", "nthreads", "Times -g, the ranks of each launched task.", 1, 1024)
    ] = 1,
    parallel_init: Annotated[
        int,
        _count("-p", "parallel_init", "Each rank sets itself up, so both are the same.", most=1),
    ] = 0,
    report_cputime: Annotated[
        int, _count("-C", "report_cputime", "Show the time that rank 0 spends in calls.", most=1)
    ] = 0,
    report_timestamps: Annotated[
        int, _count("-S", "report_timestamps", "End each row with the date and time.", most=1)
    ] = 0,
    per_iter_timing: Annotated[
        int, _count("-I", "per_iter_timing", "Add statistics of single iterations.", most=1)
    ] = 0,
    per_iter_skip: Annotated[
        int, _count("-K", "per_iter_skip", "Leave the first N iterations out of those.")
    ] = 0,
    memory: Annotated[int, _count("-M", "memory", "Report the memory used.", most=1)] = 0,
    local_register: Annotated[
        int, _count("-R", "local_register", "With 1, register the buffers in advance.", most=2)
    ] = 0,
    stream_null: Annotated[
        int, _count("-y", "stream_null", "With --device cuda, use the null stream.", most=1)
    ] = 0,
    cudagraph: Annotated[int, _count("-G", "cudagraph", "Only 0: no CUDA graphs.")] = 0,
    cta_policy: Annotated[int, _count("-x", "cta_policy", "Only 0: no NCCL kernels.", -1)] = 0,
    device_implementation: Annotated[int, _count("-D", "device_implementation", "Likewise.")] = 0,
    device_cta_count: Annotated[int, _count("-V", "device_cta_count", "Only 16.")] = 16,
    timeout: Annotated[
        float,
        flags.seconds("-T", "--timeout", least=0, most=1e8, help="Per measurement; 0 is none."),
    ] = 0,
    output_file: OutputFile = None,
    wire: Wire = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="Where the buffers are: cpu, or cuda with CuPy.")
    ] = "cpu",
    np: Ranks = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Take turns with Gloo and Open MPI.")
    ] = False,
    algorithm: Annotated[
        str,
        typer.Option(
            "--algo", metavar="NAME", help="auto, one of the collective's algorithms, or all."
        ),
    ] = "auto",
    no_stagger: NoStagger = False,
    topology: TopologyFile = None,
) -> None:
    test = str(context.info_name).removesuffix("_perf")
    conventions.check_limited("-G", cudagraph)
    conventions.check_limited("-R", local_register)
    conventions.check_limited("-x", cta_policy)
    conventions.check_limited("-D", device_implementation)
    conventions.check_limited("-V", device_cta_count)
    conventions.check_variables(test)
    if test in _WITHOUT_PLANS:
        reason = f"does not apply to {test}, which follows no plan"
        flags.refuse(context, ["no_stagger", "topology"], reason)
    ops, spread = read_ops(op), conventions.read_variable("ALLTOALLV_SPREAD")
    # Scripts give every test the same flags. So, as in nccl-tests, a flag that means nothing to
    # this test is accepted, but the header says so.
    unused = [
        ("-o", op != "sum" and test not in REDUCTIONS, f"{test} reduces nothing"),
        ("-r", root and test not in ROOTED, f"{test} has no root"),
        ("-i", stepbytes != "1M" and stepfactor > 1, "-f gives the step"),
        ("-K", per_iter_skip and not per_iter_timing, "it is for -I 1"),
        ("-p", parallel_init, "each rank is a process, so they always start in parallel"),
        (
            "Any size, type or offset",
            test == "barrier"
            and (minbytes, maxbytes, datatype, unalign) != ("32M", "32M", "float", 0),
            "barrier moves no data",
        ),
    ]
    if average is None:
        average = 3 if test in ("permutation", "incast") or algorithm.lower() == "all" else 1
    options = Options(
        test=test,
        minbytes=conventions.read_bytes("-b", minbytes),
        maxbytes=conventions.read_bytes("-e", maxbytes),
        stepbytes=conventions.read_bytes("-i", stepbytes),
        stepfactor=stepfactor,
        iters=iters,
        warmup_iters=warmup_iters,
        agg_iters=agg_iters,
        run_cycles=run_cycles,
        check=check,
        types=read_types(datatype),
        ops=ops if test in REDUCTIONS else ["none"],
        root=root,
        cputime=bool(report_cputime),
        timestamps=bool(report_timestamps),
        per_iteration=bool(per_iter_timing),
        skipped_iters=per_iter_skip,
        memory=bool(memory),
        register=bool(local_register),
        null_stream=bool(stream_null),
        spread=1.0 if spread is None else min(max(spread, 0.0), 1.0),
        least_busbw=conventions.read_variable("MIN_BW"),
        ranks_per_task=ngpus * nthreads,
        average=average,
        blocking=blocking,
        unalign=unalign,
        timeout=timeout,
        output_file=output_file,
        wire=wire,
        device=device,
        np=np,
        compare=compare,
        algorithm=algorithm.lower(),
        stagger=False if no_stagger else None,
        topology=topology,
        remarks=[f"{flag} has no effect: {reason}" for flag, given, reason in unused if given],
    )
    launched = _INDEX in os.environ or launch.is_rank(np)
    raise typer.Exit(_as_task(options) if launched else _as_launcher(options))


def _as_launcher(options: Options) -> int:
    """Checks what it can, and then starts the local ranks."""
    output.check_writable(options.output_file)
    if options.topology is not None:
        read_topology(options.topology)
    ranks = options.np or DEFAULT_RANKS
    if options.ranks_per_task > 1:
        ranks = (options.np or 1) * options.ranks_per_task
        if ranks > _LOCAL_RANKS_MAX:
            raise UsageError(
                f"--np, -t and -g make {ranks} local ranks; ask for {_LOCAL_RANKS_MAX} at most"
            )
        # The ranks get this command line, and the last value of a flag counts.
        sys.argv += ["-g", "1", "-t", "1", "--np", str(ranks)]
    if options.compare:
        from uccl_bench.sweep.compare import relaunch

        return relaunch(ranks)
    return launch.relaunch(ranks)


def _as_task(options: Options) -> int:
    """Runs the ranks of one launched task, each as a process, so that they do not share the GIL."""
    if options.ranks_per_task == 1 or _INDEX in os.environ:
        from uccl_bench.sweep.main import run_rank

        return run_rank(options, int(os.environ.get(_INDEX, 0)))
    if options.compare:
        raise UsageError("--compare needs the launcher to start every rank; leave out -g and -t")
    with launch.ProcessGroup() as group:
        for index in range(options.ranks_per_task):
            group.start(launch.python_module("uccl_bench", *sys.argv[1:]), {_INDEX: str(index)})
        return group.wait()
