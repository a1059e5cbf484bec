"""`uccl-bench all_reduce` and the other sweeps, with nccl-tests' flags."""

from pathlib import Path
from typing import Annotated, Any

import typer

from uccl_bench import launch, output
from uccl_bench.errors import UsageError
from uccl_bench.sweep.options import REDUCTIONS, Options, read_ops, read_size, read_types
from uccl_scheduler import read_topology

DEFAULT_RANKS = 2
TESTS = {
    "all_reduce": "Time and check AllReduce over a range of sizes, as nccl-tests does.",
    "all_gather": "Every rank gets every rank's part of the size.",
    "reduce_scatter": "Every rank gets its part of the reduction.",
    "broadcast": "Every rank gets the root's array.",
    "reduce": "The root gets the reduction.",
    "gather": "The root gets every rank's part of the size.",
    "scatter": "Every rank gets its part of the root's array.",
    "alltoall": "Every rank sends an equal part of the size to every rank.",
    "alltoallv": "The same with unequal parts.",
    "sendrecv": "Every rank sends the size to the next, with Communicator.send and recv.",
    "barrier": "Every rank waits for all the others.",
    "permutation": "Every rank sends the size to the next rank, all at once.",
    "incast": "Every other rank sends the size to the root, all at once.",
}


def _flag(short: str, name: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(short, f"--{name}", metavar=metavar, help=text, **limits)


Wire = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="auto, direct, ud or udp. [default: UCCL_PY_WIRE]"),
]
Ranks = Annotated[
    int | None,
    typer.Option(
        min=1, max=1024, metavar="N", help="Local ranks to start, without a launcher. [default: 2]"
    ),
]
NoStagger = Annotated[
    bool, typer.Option("--no-stagger", help="Post every transfer at once, with equal shares.")
]
TopologyFile = Annotated[
    Path | None,
    typer.Option("--topology", metavar="FILE", help="Racks and link rates to plan by, in YAML."),
]
OutputFile = Annotated[Path | None, _flag("-J", "output_file", "FILE", "Also write JSON.")]


def sweep(
    context: typer.Context,
    minbytes: Annotated[str, _flag("-b", "minbytes", "BYTES", "First size.")] = "32M",
    maxbytes: Annotated[str, _flag("-e", "maxbytes", "BYTES", "Last size.")] = "32M",
    stepbytes: Annotated[str, _flag("-i", "stepbytes", "BYTES", "Step between sizes.")] = "1M",
    stepfactor: Annotated[
        int, _flag("-f", "stepfactor", "N", "Factor between sizes, in place of a step.", min=1)
    ] = 1,
    iters: Annotated[
        int | None, _flag("-n", "iters", "N", "Timed iterations. [default: 20]", min=1)
    ] = None,
    warmup_iters: Annotated[int, _flag("-w", "warmup_iters", "N", "Untimed ones.", min=0)] = 1,
    agg_iters: Annotated[
        int, _flag("-m", "agg_iters", "N", "Operations in each iteration.", min=1)
    ] = 1,
    run_cycles: Annotated[
        int, _flag("-N", "run_cycles", "N", "Repeats of the sweep; 0 is endless.", min=0)
    ] = 1,
    check: Annotated[int, _flag("-c", "check", "N", "Iterations that check the data.", min=0)] = 1,
    datatype: Annotated[str, _flag("-d", "datatype", "TYPE", "Element type, or all.")] = "float",
    op: Annotated[str, _flag("-o", "op", "OP", "sum, prod, max, min, avg or all.")] = "sum",
    root: Annotated[
        int, _flag("-r", "root", "RANK", "The root, or an incast's receiver.", min=0)
    ] = 0,
    average: Annotated[
        int | None,
        _flag(
            "-a",
            "average",
            "N",
            "Whose time: 0 rank 0, 1 mean, 2 fastest, 3 slowest. "
            "[default: 1, but 3 for permutation, incast and --algo all]",
            min=0,
            max=3,
        ),
    ] = None,
    blocking: Annotated[
        int,
        _flag("-z", "blocking", "N", "Barrier after each 1 operation, 3 iteration.", min=0, max=3),
    ] = 0,
    unalign: Annotated[
        int, _flag("-u", "unalign", "N", "Offset the buffers by this many elements.", min=0)
    ] = 0,
    ngpus: Annotated[int, _flag("-g", "ngpus", "1", "Accepted for nccl-tests' scripts.")] = 1,
    nthreads: Annotated[int, _flag("-t", "nthreads", "1", "Likewise.")] = 1,
    timeout: Annotated[
        float, _flag("-T", "timeout", "SECONDS", "Limit for each size; 0 is none.", min=0, max=1e8)
    ] = 0,
    output_file: OutputFile = None,
    wire: Wire = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="Where the buffers are: cpu, or cuda with CuPy.")
    ] = "cpu",
    np: Ranks = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Take turns with Gloo and Open MPI over TCP.")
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
    test = str(context.info_name)
    if (ngpus, nthreads) != (1, 1):
        raise UsageError("each process is one rank, so -g and -t must be 1; use --np or a launcher")
    ops = read_ops(op)
    if average is None:
        average = 3 if test in ("permutation", "incast") or algorithm.lower() == "all" else 1
    options = Options(
        test=test,
        minbytes=read_size("-b", minbytes),
        maxbytes=read_size("-e", maxbytes),
        stepbytes=read_size("-i", stepbytes),
        stepfactor=stepfactor,
        iters=iters,
        warmup_iters=warmup_iters,
        agg_iters=agg_iters,
        run_cycles=run_cycles,
        check=check,
        types=read_types(datatype, device),
        ops=ops if test in REDUCTIONS else ["none"],
        root=root,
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
    )
    if launch.is_rank():
        from uccl_bench.sweep.main import run_rank

        raise typer.Exit(run_rank(options))
    output.check_writable(output_file)
    if topology is not None:
        read_topology(topology)
    if compare:
        from uccl_bench.sweep.compare import relaunch

        raise typer.Exit(relaunch(np or DEFAULT_RANKS))
    raise typer.Exit(launch.relaunch(np or DEFAULT_RANKS))
