"""One run: one transport, one seed, on a fabric of its own. This executes inside a sandbox."""

import os
import time
from collections import Counter
from pathlib import Path

from uccl_bench.lab import topology_file
from uccl_bench.lab.crew import Crew, RunFailed
from uccl_bench.lab.fabric import Fabric
from uccl_bench.lab.faults import Faults
from uccl_bench.lab.ports import Ports
from uccl_bench.lab.watch import Watch
from uccl_bench.results.model import Run
from uccl_bench.results.progress import describe_run
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.transports import KINDS

_SET_UP_SECONDS = 120.0
_LEAD_SECONDS = 0.03  # for the order to start to reach every rank
_COLLIDED = 0.9


def run_once(scenario: Scenario, transport: str, seed: int, patience: float) -> Run:
    fabric = Fabric(scenario.topology, seed)
    set_up_seconds = _SET_UP_SECONDS + 10 * traffic.ideal_seconds(scenario)
    topology_file.offer(scenario.topology, scenario.workload.racks and KINDS[transport].racks)
    urgent = scenario.workload.urgent
    crew = Crew(transport, traffic.placement(scenario), set_up_seconds)
    try:
        crew.start()
        crew.ask("prepare", scenario, transport, seed)
        crew.ask("warm_up")
        if scenario.topology.collide:
            _collide(fabric, crew)
        alone = _urgent_alone(crew) if urgent else 0.0
        crew.ask("reset")
        counters_before = crew.ask("counters")
    except RunFailed as error:
        return Run(transport, seed, error=f"before the run, {error}")

    # Only now: a forked rank would hold the faults' pipes open.
    faults = Faults(scenario, fabric)
    watch = Watch(scenario, fabric, faults, patience)
    faults.advance(0.0)
    faults.confirm()
    start = time.monotonic() + _LEAD_SECONDS
    busy_before = _machine_cpu_seconds()
    watch.begin(start)
    try:
        timings = crew.ask("run", start, tick=watch.tick)
        busy = _machine_cpu_seconds() - busy_before
        watch.sample()
        counters: Counter[str] = Counter()
        for before, after in zip(counters_before, crew.ask("counters"), strict=True):
            counters.update(after)
            counters.subtract(before)
        wrong = sum(crew.ask("count_wrong"))
    except RunFailed as error:
        run = describe_run(scenario, transport, seed, watch.progress([]), watch.timeline(), [])
        run.error = str(error)
    else:
        ends = [timing.end - start for timing in timings]
        run = describe_run(scenario, transport, seed, watch.progress(ends), watch.timeline(), ends)
        run.wrong = wrong
        if urgent:
            urgent_end = max(timing.urgent_end for timing in timings) - start
            run.collective_seconds = [max(ends), urgent_end]
            run.urgent_slowdown = (urgent_end - urgent.at) / alone
        run.cpu_cores = sum(timing.cpu_seconds for timing in timings) / max(ends)
        run.machine_cores = busy / (max(ends) + _LEAD_SECONDS)
        run.counters = dict(counters)
    faults.confirm()
    return run


def _urgent_alone(crew: Crew) -> float:
    times: list[float] = []
    for _ in range(3):
        start = time.monotonic() + _LEAD_SECONDS
        times.append(max(crew.ask("run_urgent", start)) - start)
    return min(times)


def _collide(fabric: Fabric, crew: Crew) -> None:
    """Tries hash functions until one puts the transport's warm-up on a single spine.

    Most transports choose their own ports, so the switches must be unlucky instead. Every
    transport faces the same search; one that sprays comes through all of it uncollided.
    """
    ports = Ports(fabric.spines)
    for _ in range(6 * len(fabric.spines)):
        fabric.rehash()
        before = ports.read()
        crew.ask("warm_up")
        after = ports.read()
        loads = [after.bytes_from(spine) - before.bytes_from(spine) for spine in fabric.spines]
        if max(loads) >= _COLLIDED * sum(loads):
            return


def _machine_cpu_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
