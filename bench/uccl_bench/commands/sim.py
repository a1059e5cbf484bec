"""`uccl-bench sim`."""

from typing import Annotated

import typer

from uccl_bench import config, flags
from uccl_bench.commands import scenarios
from uccl_bench.commands.scenarios import override
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.sim import transports
from uccl_bench.transports import ABLATIONS, NO_STAGGER, OURS, PLUGIN

app = typer.Typer(
    cls=scenarios.RunByDefault,
    no_args_is_help=True,
    help="Simulate a scenario, packet by packet, with the real engine in virtual time.\n\n"
    "`uccl-bench sim SCENARIO` is short for `uccl-bench sim run SCENARIO`; try "
    "`uccl-bench sim permutation --compare`.",
)

_Tune = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="Change one of the engine's tuning constants, like window.start_chunks=4.",
    ),
]
_Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Runs at once. [default: one a core]"),
]


@app.command()
def run(
    context: typer.Context,
    scenario: scenarios.Name,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run NCCL's transport with 1, 4 and 16 QPs.")
    ] = False,
    ablate: scenarios.Ablate = False,
    transport: Annotated[
        list[str] | None,
        typer.Option(
            "--transport",
            "-t",
            metavar="NAME",
            help=f"Run these, not {OURS} alone: {', '.join(transports.NAMES)}.",
        ),
    ] = None,
    seeds: scenarios.Seeds = 5,
    seed: scenarios.Seed = 1,
    size: scenarios.Size = None,
    algorithm: scenarios.Algorithm = None,
    no_stagger: scenarios.NoStagger = False,
    trainers: scenarios.Trainers = None,
    tensors: scenarios.Tensors = None,
    hosts: scenarios.Hosts = None,
    leaves: scenarios.Leaves = None,
    spines: Annotated[int | None, override("N", "Spine switches in each pod.")] = None,
    pods: Annotated[int | None, override("N", "Pods; more than one makes three tiers.")] = None,
    cores: Annotated[int | None, override("N", "Core switches, which join the pods.")] = None,
    rate: scenarios.Rate = None,
    mtu: scenarios.Mtu = None,
    buffer: scenarios.Buffer = None,
    nics: scenarios.Nics = None,
    stripe: scenarios.Stripe = None,
    rails: scenarios.Rails = None,
    delay: Annotated[str | None, override("TIME", "Delay of each hop, like 1us.")] = None,
    host_delay: Annotated[str | None, override("TIME", "Each host's time to react.")] = None,
    host_jitter: Annotated[str | None, override("TIME", "Up to this much more.")] = None,
    wire: Annotated[str | None, override("NAME", "The engine's: udp, ud or direct.")] = None,
    warm_up: Annotated[
        bool | None,
        typer.Option(
            "--warm-up/--no-warm-up",
            help="Run the workload once before timing it. [default: with RC queue pairs]",
            show_default=False,
        ),
    ] = None,
    tune: _Tune = None,
    tiers: Annotated[
        bool, typer.Option("--tiers", help="Also show queues, marks and pauses by tier.")
    ] = False,
    jobs: _Jobs = None,
    json: scenarios.Json = None,
    report: scenarios.Report = None,
) -> None:
    """Simulate a scenario, and compare the time with the ideal."""
    from uccl_bench.results import publish, terminal
    from uccl_bench.results.model import Results
    from uccl_bench.scenario import load
    from uccl_bench.sim import session, tuning

    topology: dict[str, object] = {
        "hosts": hosts,
        "leaves": leaves,
        "spines": spines,
        "pods": pods,
        "cores": cores,
        "rate": rate,
        "mtu": mtu,
        "buffer": buffer,
        "nics": nics,
        "stripe": stripe,
        "rails": rails,
        "delay": delay,
        "host_delay": host_delay,
        "host_jitter": host_jitter,
        "wire": wire,
    }
    workload: dict[str, object] = {"size": size, "algorithm": algorithm}
    workload |= {"trainers": trainers, "tensors": tensors}
    overrides = {"topology": topology, "workload": workload}
    path = load.find(scenario, load.SIMULATED)
    results = Results("simulated", load.load(path, overrides), tuning=tuning.parse(tune or []))
    publish.check_destinations(json, report or [])
    names = scenarios.split_names(transport or [OURS])
    names += [*(ABLATIONS if ablate else ()), *(transports.BASELINES if compare else ())]
    names += [NO_STAGGER] if no_stagger else []
    _refuse_unused(context, names, results.scenario.topology.pfc is not None)
    if wire and not any(isinstance(transports.named(name), transports.Engine) for name in names):
        # For a baseline the wire only sizes the frames, which ud and direct do alike.
        as_written = load.load(path, overrides | {"topology": topology | {"wire": None}})
        if "udp" not in (as_written.topology.wire, results.scenario.topology.wire):
            flags.refuse(context, ["wire"], "changes nothing for these transports")
    try:
        session.run_all(results, [*dict.fromkeys(names)], range(seed, seed + seeds), jobs, warm_up)
    finally:
        if results.runs:  # also those that finished before a Ctrl-C
            publish.publish(results, json, report or [])
    if tiers:
        terminal.print_tiers(results)
    for done in results.runs:
        ours = done.transport == OURS or done.transport.startswith(PLUGIN)
        if done.wrong or (done.error and ours):
            why = done.error or f"{done.wrong} bytes too many or too few arrived"
            raise BenchError(f"{done.transport} failed (simulated, seed {done.seed}): {why}")


def _refuse_unused(context: typer.Context, names: list[str], pfc: bool) -> None:
    kinds = [transports.named(name) for name in names]
    others = [name for name in config.values() if name not in transports.SETTINGS]
    config.refuse(others, f"the simulator takes only {', '.join(transports.SETTINGS)}")
    if not any(isinstance(kind, transports.Engine) for kind in kinds):
        config.refuse(config.values(), f"{OURS} is not among the transports")
        flags.refuse(context, ["tune"], "changes nothing for these transports")
    if all(isinstance(kind, transports.Plugin) for kind in kinds):
        reason = f"does not reach the plugin, which carries NCCL's ring or, as {PLUGIN}-tree, tree"
        flags.refuse(context, ["algorithm"], reason)
    if pfc:
        reason = "does not apply with PFC, where the scenario's topology.pfc.buffer is shared"
        flags.refuse(context, ["buffer"], reason)


@app.command()
def family(
    context: typer.Context,
    seeds: Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="Seeds to run.")] = 20,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The first seed.")] = 1,
    transport: Annotated[
        str,
        typer.Option("--transport", "-t", metavar="NAME", help=f"Ours, such as {PLUGIN}-4ch."),
    ] = OURS,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="List this many seeds.")] = 10,
    show: Annotated[
        int | None,
        typer.Option(min=0, metavar="SEED", help="Only print this seed's scenario, as a file."),
    ] = None,
    tune: _Tune = None,
    jobs: _Jobs = None,
    json: scenarios.Json = None,
) -> None:
    """Run a random scenario for each seed beside NCCL, and list the worst ratios of their times.

    NCCL sends its own messages with 1 QP, 4, and 16 with split data, and also follows our plan with
    1 QP. Scenarios have 8 to 256 hosts at 10G to 800G, and sizes from 64 KiB to 256 MiB. Hosts send
    at most 16 GiB in a run, warm-ups included, so large fabrics get only the smaller sizes.
    """
    from uccl_bench import output
    from uccl_bench.scenario.family import as_file
    from uccl_bench.sim import tuning
    from uccl_bench.sim.comparison import Comparison

    comparison = Comparison(transport.strip().lower(), tuning.parse(tune or []))
    if not isinstance(transports.named(comparison.transport), transports.Engine):
        raise UsageError(f"--transport names what to compare with NCCL, such as {OURS}")
    _refuse_unused(context, [comparison.transport], pfc=True)
    if show is not None:
        unused = ["seeds", "seed", "worst", "tune", "jobs", "json"]
        flags.refuse(context, unused, "does not apply with --show")
        config.refuse(config.values(), "--show runs nothing")
        print(f"# uccl-bench sim FILE --seed {show} --seeds 1 -t {','.join(comparison.names)}")
        print(as_file(show), end="")
        return
    output.check_writable(json)
    try:
        comparison.run(range(seed, seed + seeds), jobs)
    finally:
        if comparison.outcomes():  # also those that finished before a Ctrl-C
            if json is not None:
                output.write_json(json, "simulated", comparison.to_json())
            print(comparison.describe(worst))
    failed = [str(o.seed) for o in comparison.outcomes() if comparison.transport in o.failures]
    if failed:
        raise BenchError(f"{comparison.transport} failed on these seeds: {', '.join(failed)}")


@app.command("list")
def list_scenarios() -> None:
    """List the built-in scenarios."""
    from uccl_bench.scenario import load

    scenarios.print_list(load.SIMULATED)


@app.command()
def show(scenario: scenarios.Name) -> None:
    """Print a scenario's file, as a start for your own."""
    from uccl_bench.scenario import load

    typer.echo(load.find(scenario, load.SIMULATED).read_bytes(), nl=False)
