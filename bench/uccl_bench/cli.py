"""The `uccl-bench` command.

Each subcommand lives in its own module, which imports only Typer at the top and everything heavy
inside the function, so that `--help` and every rank start quickly.
"""

import io
import os
import sys
from typing import Annotated

import typer

from uccl_bench import config, launch, program
from uccl_bench.commands import (
    advise,
    cost,
    doctor,
    idle,
    lab,
    monitor,
    nccl_tests,
    plan,
    plugin,
    sim,
    sweeps,
)
from uccl_bench.errors import reported
from uccl_bench.nccl import env

app = typer.Typer(
    cls=program.Program,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(rich_help_panel=program.PREPARE)(advise.advise)
app.command(rich_help_panel=program.PREPARE)(doctor.doctor)
app.command(rich_help_panel=program.PREPARE)(env.env)
app.command(rich_help_panel=program.PREPARE)(nccl_tests.compare)
app.command(rich_help_panel=program.PREPARE)(nccl_tests.tune)
app.command(rich_help_panel=program.PREPARE)(plan.plan)
app.command(rich_help_panel=program.WATCH)(monitor.top)
app.command(rich_help_panel=program.WATCH)(monitor.metrics)
sweeps.add_commands(app, program.SWEEP)
app.command(rich_help_panel=program.MEASURE)(plugin.plugin)
app.command(rich_help_panel=program.MEASURE)(idle.idle)
app.command(rich_help_panel=program.MEASURE)(cost.cost)
app.add_typer(lab.app, name="lab", rich_help_panel=program.FABRIC)
app.add_typer(sim.app, name="sim", rich_help_panel=program.FABRIC)


def _print_version(wanted: bool) -> None:
    if wanted:
        from uccl_py import __version__

        print(f"uccl-bench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Benchmarks and diagnostics for uccl-py."""


def main() -> None:
    if launch.DIE_WITH_PARENT in os.environ:
        launch.die_with_parent(os.getppid())
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    config.add_option(app)
    with reported():
        app(prog_name="uccl-bench")
