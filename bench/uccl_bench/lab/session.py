"""The lab as its commands use it: many runs of a scenario, or a user's own job."""

import sys
import time
from collections.abc import Sequence
from functools import partial

from uccl_bench import launch, machine, transports
from uccl_bench.errors import UsageError
from uccl_bench.lab import fabric, monitor, ranks, sandbox
from uccl_bench.lab.faults import Faults
from uccl_bench.lab.ports import Ports
from uccl_bench.lab.run import run_once
from uccl_bench.results.model import Results
from uccl_bench.results.terminal import progress_bar
from uccl_bench.scenario.model import Scenario


def run_all(results: Results, names: Sequence[str], seeds: Sequence[int], timeout: float) -> None:
    """Adds each run to `results` as it ends. Transports take turns, so that noise hits all."""
    fabric.check_possible(results.scenario)
    _check_memory(results.scenario)
    _check_jobs(results.scenario, names)
    others = [name for name in names if transports.KINDS[name].module != "engine"]
    if results.scenario.workload.urgent and others:
        raise UsageError(f"{others[0]} has no priorities, so it cannot run workload.urgent")
    stores = [name for name in names if name in transports.STORES]
    if stores and results.scenario.workload.pattern != "weights":
        raise UsageError(f"{stores[0]} runs only the pattern weights; try `uccl-bench lab weights`")
    with progress_bar(len(names) * len(seeds)) as bar:
        for name in {*names, *(name for _, name in results.scenario.other_jobs(names[0]))}:
            if not transports.KINDS[name].under_mpirun:
                transports.KINDS[name].preload()
        for seed in seeds:
            for name in names:
                bar.begin(f"{name}, seed {seed}")
                run = partial(run_once, results.scenario, name, seed, timeout)
                results.runs.append(sandbox.call(run, bar.refresh))
                bar.finish()


def execute(scenario: Scenario, seed: int, command: Sequence[str]) -> int:
    """Runs `command` once on each host, and returns the job's exit status."""
    fabric.check_possible(scenario)
    return sandbox.call(partial(_execute, scenario, seed, command))


def _execute(scenario: Scenario, seed: int, command: Sequence[str]) -> int:
    network = fabric.Fabric(scenario.topology, seed)
    ports = Ports(network.leaves + network.spines)
    faults = Faults(scenario, network)
    faults.advance(0.0)
    faults.confirm()
    network.tell_planner(scenario.workload.racks)
    hosts = list(range(scenario.topology.hosts))
    with launch.ProcessGroup() as group:
        for host in hosts:
            environment = ranks.environment(host, hosts, scenario.topology.nic_count)
            group.start(command, environment, partial(fabric.move_to_host, host))
        start = time.monotonic()
        status = group.wait(tick=lambda: faults.advance(time.monotonic() - start))
    faults.confirm()
    reading = ports.read()
    loads = ", ".join(f"{reading.bytes_from(spine) / 1e6:.2f}" for spine in network.spines)
    summary = f"# lab: the spines carried {loads} MB; switches dropped {reading.drops} packets"
    print(summary, file=sys.stderr, flush=True)
    return status


def _check_jobs(scenario: Scenario, names: Sequence[str]) -> None:
    if not scenario.jobs:
        return
    for job, name in [(scenario, name) for name in names] + scenario.other_jobs(names[0]):
        if (pattern := job.workload.pattern) in monitor.SEEN_BY_LINK:
            raise UsageError(
                f"jobs: the lab sees the progress of the pattern {pattern} only on the links, "
                "where jobs mix; use another pattern, or `uccl-bench sim`"
            )
        if transports.KINDS[name].under_mpirun:
            raise UsageError(f"jobs: the lab runs {name} only alone; choose another transport")


def _check_memory(scenario: Scenario) -> None:
    workloads = scenario.workload, *(job.workload for job in scenario.jobs)
    needed = sum(2 * w.size * max(scenario.topology.hosts, len(w.pairs)) for w in workloads)
    if needed > (room := machine.memory_bytes()):
        raise UsageError(
            f"the hosts' buffers need {needed / 2**30:,.1f} GiB, but this machine has "
            f"{room / 2**30:,.1f} GiB available; lower --size"
        )
