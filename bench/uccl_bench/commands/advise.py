"""`uccl-bench advise`."""

from pathlib import Path
from typing import Annotated

import typer

from uccl_bench import config, flags
from uccl_bench.commands import scenarios
from uccl_bench.errors import BenchError, UsageError

_TOPOLOGY = "Slurm's topology.conf, or a topology in YAML."


def advise(
    context: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="TOPOLOGY", help=f"{_TOPOLOGY} [default: UCCL_PY_TOPOLOGY]"),
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, as other commands take it.")
    ] = None,
    hosts: Annotated[
        str | None,
        typer.Option(
            "--hosts",
            "--nodes",
            "-N",
            metavar="N|LIST",
            help="The job's hosts: a count, or names like gpu[01-16]. [default: all, up to 128]",
        ),
    ] = None,
    placement: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="How ranks lie: random, racks (neighbours together) or both."
        ),
    ] = "both",
    ecn: Annotated[
        str,
        typer.Option(
            metavar="PROFILE", help="nvidia, cisco, sonic, none, or MIN,MAX,SHARE like 1M,2M,5%."
        ),
    ] = "nvidia",
    rate: Annotated[
        str | None,
        typer.Option(metavar="BITS/S", help="Of a NIC. [default: the topology's, or 400Gbit]"),
    ] = None,
    uplink: Annotated[
        str | None,
        typer.Option(
            metavar="BITS/S",
            help="From a rack to the spines, in all. [default: the topology's, or all its NICs']",
        ),
    ] = None,
    nics: Annotated[
        int | None,
        typer.Option(
            min=1, max=16, metavar="N", help="A host's, one a GPU. [default: the topology's, or 1]"
        ),
    ] = None,
    rail_optimized: Annotated[
        bool,
        typer.Option("--rail-optimized", help="Each NIC of a host has a leaf switch of its own."),
    ] = False,
    collective: Annotated[
        str, typer.Option(metavar="NAME", help="all_reduce, alltoall or both.")
    ] = "both",
    minbytes: Annotated[
        str | None,
        typer.Option("--minbytes", "-b", metavar="BYTES", help="First size. [default: 64K]"),
    ] = None,
    maxbytes: Annotated[
        str | None,
        typer.Option(
            "--maxbytes",
            "-e",
            metavar="BYTES",
            help="Last size. [default: 256M, or for a large alltoall less]",
        ),
    ] = None,
    stepfactor: Annotated[
        int, typer.Option("--stepfactor", "-f", min=2, metavar="N", help="Factor between sizes.")
    ] = 16,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1000,
            metavar="N",
            help="Runs of each, with other hashes. [default: 3 up to 32 NICs, and then 1]",
        ),
    ] = None,
    seed: scenarios.Seed = 1,
    jobs: scenarios.Jobs = None,
    print_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of text.")
    ] = False,
    json: scenarios.Json = None,
    report: scenarios.Report = None,
) -> None:
    """Say whether the plugin would help a job on your cluster.

    It simulates all_reduce and alltoall over a range of sizes: with the plugin, with stock NCCL,
    and with NCCL's best setting. For 128 hosts that takes a minute or two on two cores.
    """
    from uccl_bench import internals, output
    from uccl_bench.advice import question, timing, words
    from uccl_bench.advice.verdict import Advice
    from uccl_bench.results import publish
    from uccl_bench.sim import transports

    taken = ("topology", *transports.SETTINGS)
    others = [name for name in config.values() if name not in taken]
    config.refuse(others, f"advise takes only {', '.join(taken)}")
    if file is not None:
        flags.refuse(context, ["topology"], f"would name another file than {file}")
    path = file or topology or internals.settings([])["topology"]
    if not path:
        raise UsageError("name your cluster's topology: uccl-bench advise /etc/slurm/topology.conf")
    job = question.Job.read(Path(path), hosts, ecn, rate, uplink, nics, rail_optimized)
    if job.nics == 1:
        flags.refuse(context, ["rail_optimized"], "needs hosts with several --nics")
    cases = job.cases(placement, collective, minbytes, maxbytes, stepfactor)
    publish.check_destinations(json, report or [])
    used = range(seed, seed + (seeds or job.default_seeds))
    advice = Advice(job, used, timing.run_all(job, cases, used, jobs))
    if json is not None:
        output.write_json(json, "simulated", words.to_json(advice))
    if print_json:
        print(output.json_text("simulated", words.to_json(advice)), end="")
    else:
        words.print_all(advice)
    for destination in report or []:
        from uccl_bench.advice import page

        page.write(advice, destination)
    if advice.failures:
        raise BenchError(f"a simulated run failed: {advice.failures[0]}")
