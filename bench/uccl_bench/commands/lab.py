"""`uccl-bench lab`."""

import os
import shutil
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uccl_bench import config, flags, transports
from uccl_bench.commands import scenarios
from uccl_bench.errors import BenchError, UsageError

if TYPE_CHECKING:
    from uccl_bench.results.model import Results

_OTHERS = transports.PEERS | transports.STORES

app = typer.Typer(
    cls=scenarios.RunByDefault,
    no_args_is_help=True,
    help="Run a scenario on a leaf-spine ECMP fabric, built on this machine without root.\n\n"
    "`uccl-bench lab SCENARIO` is short for `uccl-bench lab run SCENARIO`; try "
    "`uccl-bench lab allreduce --compare`.",
)


def _timeout_flag(text: str) -> Any:
    return flags.seconds("--timeout", "-T", least=1, most=1e9, help=text)


@app.command()
def run(
    context: typer.Context,
    scenario: scenarios.Name,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run the plugin and every installed peer.")
    ] = False,
    ablate: scenarios.Ablate = False,
    transport: Annotated[
        list[str] | None,
        typer.Option(
            "--transport",
            "-t",
            metavar="NAME",
            help=f"Run these, not {transports.OURS} alone: {', '.join(transports.KINDS)}.",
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
    spines: scenarios.Spines = None,
    rate: scenarios.Rate = None,
    mtu: scenarios.Mtu = None,
    buffer: scenarios.Buffer = None,
    nics: scenarios.Nics = None,
    stripe: scenarios.Stripe = None,
    rails: scenarios.Rails = None,
    timeout: Annotated[float, _timeout_flag("Fail a run that stalls this long.")] = 10,
    json: scenarios.Json = None,
    report: scenarios.Report = None,
) -> None:
    """Run a scenario, check the data, and compare the time with the ideal."""
    _prepare()
    from uccl_bench.lab import session
    from uccl_bench.results import publish
    from uccl_bench.results.model import Results
    from uccl_bench.scenario import load

    topology = _topology(hosts, leaves, spines, rate, mtu, buffer, nics, rails, stripe)
    workload = {"size": size, "algorithm": algorithm, "trainers": trainers, "tensors": tensors}
    results = Results("lab", load.load(load.find(scenario), {**topology, "workload": workload}))
    publish.check_destinations(json, report or [])
    wanted = [*(transport or [transports.OURS]), *([transports.NO_STAGGER] if no_stagger else [])]
    names = _transports(wanted, compare, ablate, results)
    if not any(transports.KINDS[name].module == "engine" for name in names):
        reason = "is for the Python API, which is not among the transports"
        flags.refuse(context, ["algorithm"], reason)
    others = [name for _, name in results.scenario.other_jobs(names[0])]
    for name in others:
        _check_available(name)
    if all(name in _OTHERS | transports.NEIGHBOURS for name in names + others):
        config.refuse(config.values(), f"{transports.OURS} is not among the transports")
    try:
        session.run_all(results, names, range(seed, seed + seeds), timeout)
    finally:
        if results.runs:  # After a Ctrl-C, the finished runs are still published.
            publish.publish(results, json, report or [])
    _check_runs(results)


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    scenario: Annotated[
        str, typer.Option(metavar="NAME", help="Whose fabric and faults to use.")
    ] = "permutation",
    seed: scenarios.Seed = 1,
    hosts: scenarios.Hosts = None,
    leaves: scenarios.Leaves = None,
    spines: scenarios.Spines = None,
    rate: scenarios.Rate = None,
    mtu: scenarios.Mtu = None,
    buffer: scenarios.Buffer = None,
    nics: scenarios.Nics = None,
    rails: scenarios.Rails = None,
) -> None:
    """Run your own job on the fabric, one rank per host."""
    _prepare()
    from uccl_bench.lab import session
    from uccl_bench.scenario import load

    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]} is not a program that can be run; check its name and PATH")
    topology = _topology(hosts, leaves, spines, rate, mtu, buffer, nics, rails, None)
    loaded = load.load(load.find(scenario), topology)
    raise typer.Exit(session.execute(loaded, seed, command))


@app.command()
def ddp(
    scenario: Annotated[
        str,
        typer.Option(metavar="NAME", help="Whose fabric, faults and size (of gradients) to use."),
    ] = "dead-spine",
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Timed steps of each phase.")] = 3,
    seeds: scenarios.Seeds = 3,
    seed: scenarios.Seed = 1,
    size: scenarios.Size = None,
    hosts: scenarios.Hosts = None,
    rate: scenarios.Rate = None,
    timeout: Annotated[float, _timeout_flag("Fail a step this long.")] = 20,
    json: scenarios.Json = None,
) -> None:
    """Time PyTorch's DDP on uccl-py and on Gloo, before and after the scenario's faults."""
    _prepare()
    if fix := transports.KINDS["gloo"].missing():
        raise BenchError(f"this needs PyTorch; {fix}")
    # Each rank would warn that the lab has no name server.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from uccl_bench.lab import training
    from uccl_bench.scenario import load

    topology = {"hosts": hosts, "rate": rate}
    loaded = load.load(load.find(scenario), {"topology": topology, "workload": {"size": size}})
    training.compare(loaded, range(seed, seed + seeds), steps, timeout, json)


@app.command("list")
def list_scenarios() -> None:
    """List the built-in scenarios."""
    from uccl_bench.scenario import load

    scenarios.print_list(load.BUILTIN)


@app.command()
def show(scenario: scenarios.Name) -> None:
    """Print a scenario's file, as a start for your own."""
    from uccl_bench.scenario import load

    typer.echo(load.find(scenario).read_bytes(), nl=False)


def _prepare() -> None:
    """Turns thread pools off, and refuses a config file that chooses a wire or a device."""
    # The lab forks, so NumPy and PyTorch must not start threads when they are imported later.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    settings = config.values()
    if settings.get("wire") in ("auto", "udp"):
        del settings["wire"]
    own = [name for name in ("wire", "ifname", "hca") if name in settings]
    config.refuse(own, "the lab's hosts have only the udp wire, on an interface of their own")


def _topology(*values: object) -> dict[str, dict[str, object]]:
    names = ("hosts", "leaves", "spines", "rate", "mtu", "buffer", "nics", "rails", "stripe")
    return {"topology": dict(zip(names, values, strict=True))}


def _check_available(name: str) -> None:
    if name not in transports.KINDS:
        raise UsageError(f"no transport is called {name}; try {', '.join(transports.KINDS)}")
    if fix := transports.KINDS[name].missing():
        raise BenchError(f"{name} is not installed; {fix}")


def _transports(wanted: list[str], compare: bool, ablate: bool, results: "Results") -> list[str]:
    names = scenarios.split_names(wanted)
    for name in names:
        _check_available(name)
    weights = results.scenario.workload.pattern == "weights"
    if compare and not weights:
        names.append(transports.PLUGIN)
    if ablate:
        names += transports.ABLATIONS
    peers = transports.WEIGHT_PEERS if weights else transports.PEERS
    for name in peers if compare else ():
        if fix := transports.KINDS[name].missing():
            results.skipped[name] = fix
        else:
            names.append(name)
    return list(dict.fromkeys(names))


def _check_runs(results: "Results") -> None:
    """Fails on any wrong data, and on an unfinished run unless it is a peer's or an ablation's."""
    for run in results.runs:
        if run.wrong:
            raise BenchError(f"{run.transport} delivered {run.wrong} wrong bytes (seed {run.seed})")
        if run.error and run.transport not in _OTHERS | transports.ABLATIONS:
            raise BenchError(f"{run.transport} failed (seed {run.seed}): {run.error}")
