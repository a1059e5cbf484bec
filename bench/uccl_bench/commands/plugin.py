"""`uccl-bench plugin`."""

from typing import Annotated

import typer

from uccl_bench import config, flags, launch, names, output
from uccl_bench.commands.sweeps import DEFAULT_RANKS, OutputFile, Ranks, Wire
from uccl_bench.errors import UsageError
from uccl_bench.sweep.conventions import read_bytes

PATTERNS = ("latency", "bandwidth", "ring", "tree", "alltoall")
_MEANS = {"all_reduce": ["ring", "tree"]}
PROTOCOLS = ("auto", "ll", "ll128", "simple")
BYTES_MAX = 16 << 30
# The flags that only some patterns use.
_USED_BY = {
    ("minbytes", "maxbytes", "stepfactor", "channels"): ("ring", "tree", "alltoall"),
    ("protocol",): ("ring", "tree"),
}


def _choose(flag: str, given: str, choices: tuple[str, ...]) -> str:
    if (name := names.find(given, choices)) is None:
        raise UsageError(f"{flag} {given!r} is unknown; choose from {', '.join(choices)}")
    return name


def _sizes(minbytes: str, maxbytes: str, factor: int) -> list[int]:
    sizes, last = [read_bytes("-b", minbytes)], read_bytes("-e", maxbytes)
    if not 1 <= sizes[0] <= last <= BYTES_MAX:
        raise UsageError(
            f"-b {minbytes} and -e {maxbytes} must lie between 1 and 16G, the smaller one first"
        )
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
    return sizes


def plugin(
    context: typer.Context,
    library: Annotated[
        str | None,
        typer.Argument(
            metavar="[LIBRARY]",
            help="A plugin, as in NCCL_NET_PLUGIN; or socket or ib for NCCL's own. [default: ours]",
        ),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Take turns with NCCL's Socket transport.")
    ] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="LIBRARY", help="Take turns with this instead.")
    ] = None,
    pattern: Annotated[
        list[str] | None,
        typer.Option(
            "--pattern",
            "-p",
            metavar="NAME",
            help=f"Any of {', '.join(PATTERNS)}; all_reduce is ring and tree. [default: all]",
        ),
    ] = None,
    minbytes: Annotated[
        str, typer.Option("--minbytes", "-b", metavar="BYTES", help="A collective's first size.")
    ] = "1K",
    maxbytes: Annotated[
        str, typer.Option("--maxbytes", "-e", metavar="BYTES", help="Its last size.")
    ] = "32M",
    stepfactor: Annotated[
        int, typer.Option("--stepfactor", "-f", min=2, metavar="N", help="Factor between sizes.")
    ] = 32,
    iters: Annotated[
        int | None,
        typer.Option(
            "--iters",
            "-n",
            min=1,
            max=10**7,
            metavar="N",
            help="Rounds in a trial. [default: as many as fill 0.1 s]",
        ),
    ] = None,
    trials: Annotated[
        int, typer.Option(min=1, metavar="N", help="Trials of each row; it shows their median.")
    ] = 5,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="For ring and tree: auto, LL, LL128 or Simple.")
    ] = "auto",
    channels: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="Connections to each peer.")
    ] = 2,
    table: Annotated[
        int | None,
        typer.Option(min=8, max=12, metavar="N", help="LIBRARY's table. [default: its newest]"),
    ] = None,
    device: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Its device. [default: by local rank]")
    ] = None,
    timeout: Annotated[
        float,
        flags.seconds("--timeout", "-T", least=0.1, most=1e6, help="Fail after such a stall."),
    ] = 60,
    output_file: OutputFile = None,
    wire: Wire = None,
    np: Ranks = None,
) -> None:
    """Time and check an NCCL net plugin, calling it as NCCL does. Needs no GPU."""
    from uccl_bench.nccl.proxy_emulator import job

    typed = [name for given in pattern or PATTERNS for name in given.split(",")]
    chosen = [_choose("--pattern", name, (*PATTERNS, *_MEANS)) for name in typed]
    args = job.Arguments(
        library=library,
        baseline=baseline or ("socket" if compare else None),
        patterns=list(dict.fromkeys(each for name in chosen for each in _MEANS.get(name, [name]))),
        sizes=_sizes(minbytes, maxbytes, stepfactor),
        protocol=_choose("--protocol", protocol, PROTOCOLS),
        channels=channels,
        rounds=iters,
        trials=trials,
        table=table,
        device=device,
        timeout=timeout,
        wire=wire,
        ranks=np,
        output_file=output_file,
    )
    if (baseline or "socket").lower() != "socket":
        flags.refuse(context, ["compare"], "would choose another baseline than --baseline does")
    for parameters, patterns in _USED_BY.items():
        if not {*patterns} & {*args.patterns}:
            flags.refuse(context, parameters, f"applies only to the patterns {', '.join(patterns)}")
    if (wire or config.applied) and all(x.name != "UCCLpy" for x in job.open_libraries(args)):
        config.refuse(config.values(), "uccl-py's plugin is not being run")
        flags.refuse(context, ["wire"], "is for uccl-py's plugin, which is not being run")
    if launch.is_rank(np):
        raise typer.Exit(job.run_rank(args))
    # Mistakes are reported once, here, rather than by every rank.
    output.check_writable(output_file)
    job.check_ranks(np or DEFAULT_RANKS)
    job.open_libraries(args)
    raise typer.Exit(launch.relaunch(np or DEFAULT_RANKS))
