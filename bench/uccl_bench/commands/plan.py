"""`uccl-bench plan`."""

from pathlib import Path
from typing import Annotated

import typer

from uccl_bench import config, flags, names
from uccl_bench.commands.sweeps import NoStagger, TopologyFile
from uccl_bench.errors import UsageError

_RANKS_MAX = 1 << 16
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_SETTINGS = ("topology", "link_rate", "stagger")


def plan(
    context: typer.Context,
    collective: Annotated[
        str, typer.Argument(metavar="[COLLECTIVE]", help="Such as all_reduce or alltoall.")
    ] = "all_reduce",
    ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks",
            "--np",
            min=1,
            max=_RANKS_MAX,
            metavar="N",
            help="Ranks in all. [default: 8, or enough to fill the topology]",
        ),
    ] = None,
    size: Annotated[
        str, typer.Option(metavar="BYTES", help="As in the benchmark of that name, in floats.")
    ] = "16M",
    algorithm: Annotated[
        str, typer.Option("--algo", metavar="NAME", help="auto, or one of the collective's.")
    ] = "auto",
    no_stagger: NoStagger = False,
    topology: TopologyFile = None,
    per_host: Annotated[int, typer.Option(min=1, metavar="N", help="Ranks on each host.")] = 1,
    rate: Annotated[
        str | None,
        typer.Option(metavar="BITS/S", help="Of a NIC. [default: the topology's, or 100Gbit]"),
    ] = None,
    latency: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Of a small message. [default: the topology's, or 5us]"),
    ] = None,
    root: Annotated[
        int, typer.Option("--root", "-r", min=0, metavar="RANK", help="If it has one.")
    ] = 0,
    rank: Annotated[int, typer.Option(min=0, metavar="RANK", help="Whose steps to print.")] = 0,
    steps: Annotated[int, typer.Option(min=0, metavar="N", help="How many of them.")] = 12,
    picture: Annotated[
        Path | None,
        typer.Option("--timeline", metavar="FILE", help="Also draw into a .svg or .png."),
    ] = None,
) -> None:
    """Print a collective's plan, its predicted time and fan-in, and its timeline."""
    from uccl_bench.plan import describe, request

    request.check_picture(picture)
    settings = config.values()
    if settings and not {*settings} & {*_SETTINGS}:
        config.refuse(settings, f"a plan follows only {', '.join(_SETTINGS)}")
    path = topology or settings.get("topology")
    cluster = request.cluster(ranks, per_host, rate, latency, path, settings.get("link_rate"))
    call = request.call(collective, size, algorithm, root, cluster.size)
    if call.collective not in _ROOTED:
        reason = f"does not apply to {names.shown(call.collective)}, which has no root"
        flags.refuse(context, ["root"], reason)
    if call.collective == "barrier":
        flags.refuse(context, ["size"], "does not apply to a barrier, which moves no data")
    if rank >= cluster.size:
        raise UsageError(f"--rank {rank}: the ranks are 0 to {cluster.size - 1}")
    stagger = not no_stagger and settings.get("stagger", True)
    describe.show(call, cluster, rank, stagger, steps, picture)
