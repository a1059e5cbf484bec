"""`uccl-bench compare` and `uccl-bench tune`, which run a user's nccl-tests command."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from uccl_bench import flags, output
from uccl_bench.commands.sweeps import OutputFile
from uccl_bench.errors import FAILED, UsageError

_QPS_MAX = 128  # NCCL's limit on NCCL_IB_QPS_PER_CONNECTION

Command = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="-- COMMAND...", help="A launcher, an nccl-tests program and its flags."
    ),
]
Timeout = Annotated[
    float,
    flags.seconds("--timeout", "-T", least=0.1, most=1e6, help="A longer run has hung."),
]
Save = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For each run's output. [default: a new one, here]"),
]


def _listed(flag: str, given: str, choices: Sequence[str], described: str = "") -> list[str]:
    """Parses a flag's list of choices. `described` replaces them in the error, when many."""
    names = [re.sub("[-_]", "", name) for name in re.split(r"[,\s]+", given.strip().lower())]
    for name in names:
        if name not in choices:
            raise UsageError(f"{flag} has {name!r}; list any of {described or ', '.join(choices)}")
    return list(dict.fromkeys(names))


def compare(
    context: typer.Context,
    command: Command = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each transport.")] = 3,
    qps: Annotated[
        str, typer.Option(metavar="N,...", help="Stock NCCL's queue pairs per connection.")
    ] = "1,4,16",
    sockets: Annotated[
        bool, typer.Option("--sockets", help="Compare with NCCL's Socket transport instead.")
    ] = False,
    timeout: Timeout = 600,
    save: Save = None,
    output_file: OutputFile = None,
) -> None:
    """Alternate stock NCCL and the plugin: compare -- srun ... all_reduce_perf ..."""
    from uccl_bench.nccl.perf.compare import make_variants, render, run_rounds, summarise
    from uccl_bench.nccl.perf.runner import Runner

    if sockets:
        flags.refuse(context, ["qps"], "is for IB, and --sockets has no queue pairs")
    counts = _listed("--qps", qps, [str(n + 1) for n in range(_QPS_MAX)], f"1 to {_QPS_MAX}")
    output.check_writable(output_file)
    variants = make_variants("Socket" if sockets else "IB", [int(count) for count in counts])
    runner = Runner(command or [], save, "uccl-compare", timeout)
    run_rounds(runner, variants, rounds)
    summary = summarise(variants)
    print(render(summary))
    if output_file is not None:
        output.write_json(output_file, "hardware", summary)
    if summary["faults"]:
        raise typer.Exit(FAILED)


def tune(
    context: typer.Context,
    command: Command = None,
    policy: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The policy to write.")
    ] = Path("nccl.policy"),
    saved: Annotated[
        bool,
        typer.Option("--saved", help="Run nothing: the arguments are outputs, or their folders."),
    ] = False,
    algorithms: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="To try. [default: all but CollNet]")
    ] = None,
    protocols: Annotated[str, typer.Option(metavar="NAME,...", help="To try.")] = "ll,ll128,simple",
    channels: Annotated[
        str, typer.Option(metavar="N,...", help="To try; auto leaves it to NCCL.")
    ] = "auto,4,16",
    rounds: Annotated[int, typer.Option(min=2, metavar="N", help="Runs of each choice.")] = 3,
    min_gain: Annotated[
        str, typer.Option(metavar="SHARE", help="A smaller gain makes no rule.")
    ] = "3%",
    stock: Annotated[
        bool, typer.Option("--stock", help="Leave the network as it is, without the plugin.")
    ] = False,
    timeout: Timeout = 600,
    save: Save = None,
) -> None:
    """Learn a policy for the NCCL tuner: tune -- srun ... all_reduce_perf ..."""
    from uccl_bench import units
    from uccl_bench.nccl import env
    from uccl_bench.nccl.perf import learning, trials
    from uccl_bench.nccl.perf.runner import Runner

    try:
        gain = units.parse_share(min_gain)
    except ValueError as error:
        raise UsageError(f"--min-gain: {error}") from None
    if gain >= 1 and "%" not in min_gain:
        raise UsageError(f"--min-gain {min_gain} is ambiguous; write it with a %")
    output.check_writable(policy)
    if saved:
        unused = (
            "algorithms",
            "protocols",
            "channels",
            "rounds",
            "stock",
            "timeout",
            "save",
            "config",
        )
        flags.refuse(context, unused, "is for running nccl-tests, which --saved does not do")
        found = trials.saved([Path(name) for name in command or []])
    else:
        if stock:
            flags.refuse(context, ["config"], "is for the plugin, which --stock does not load")
        names = (
            [] if algorithms is None else _listed("--algorithms", algorithms, trials.ALL_ALGORITHMS)
        )
        kinds = _listed("--protocols", protocols, trials.PROTOCOLS)
        counts = _listed("--channels", channels, ["auto", *trials.CHANNELS], "auto and 1 to 64")
        counts = [learning.ANY if count == "auto" else count for count in counts]
        runner = Runner(command or [], save, "uccl-tune", timeout)
        found = trials.sweep(runner, rounds, names, kinds, counts, stock)
    text = learning.policy_text(learning.learn(found, gain))
    env.write_policy(policy, text)
    print(text, end="")
