"""`uccl-bench doctor`."""

import os
from typing import Annotated

import typer

from uccl_bench import config, flags, launch, output
from uccl_bench.commands.sweeps import OutputFile, Wire


def doctor(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
    output_file: OutputFile = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    wire: Wire = None,
    paths: Annotated[
        int, typer.Option(min=0, max=256, metavar="N", help="Paths to sample on each rail.")
    ] = 16,
    wait: Annotated[
        float,
        flags.seconds(least=0.05, most=60, help="How long an answer may take."),
    ] = 3,
    timeout: Annotated[
        float,
        flags.seconds("--timeout", "-T", least=0.1, most=1e6, help="Wait for other ranks."),
    ] = 120,
) -> None:
    """Check this host and, under a launcher, the network between hosts."""
    from uccl_bench.doctor import main

    if not launch.is_rank():
        unused = ["paths", "timeout"] if paths else ["timeout"]
        flags.refuse(context, unused, "is about the other ranks, and needs a launcher")
    if wire is not None:  # It goes in the environment, so that the plugin sees it too.
        os.environ["UCCL_PY_WIRE"] = config.applied["UCCL_PY_WIRE"] = wire
    report = main.examine(paths, wait, timeout, lambda: output.check_writable(output_file))
    if report.is_printed:
        print(report.to_json() if as_json else report.to_text(), flush=True)
        if output_file is not None:
            output_file.write_text(report.to_json() + "\n")
    raise typer.Exit(report.exit_status(strict))
