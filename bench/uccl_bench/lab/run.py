"""One run: one transport, one seed, on a fabric of its own. This executes inside a sandbox."""

import os
import time
from collections import Counter
from pathlib import Path

from uccl_bench.lab.fabric import Fabric
from uccl_bench.lab.faults import Faults
from uccl_bench.lab.monitor import Monitor
from uccl_bench.lab.ports import Ports
from uccl_bench.lab.ranks import Ranks, RunFailed
from uccl_bench.results.model import Run
from uccl_bench.results.progress import describe_run
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.transports import KINDS

# Each step before the timed run may take this long, and this many times the run's ideal time more.
_SET_UP_SECONDS, _SET_UP_FACTOR = 120.0, 10
_LEAD_SECONDS = 0.03  # The start is set this far ahead, so that every rank learns of it in time.
_COLLIDED_SHARE = 0.9  # Flows have collided if one spine carries this share of the bytes.
_REHASHES_PER_SPINE = 6
_URGENT_TRIALS = 3


def run_once(scenario: Scenario, transport: str, seed: int, timeout: float) -> Run:
    fabric = Fabric(scenario.topology, seed)
    fabric.tell_planner(scenario.workload.racks and KINDS[transport].racks)
    urgent = scenario.workload.urgent
    jobs = [(scenario, transport), *scenario.other_jobs(transport)]
    try:
        everyone = [_start_job(job, number, name, seed) for number, (job, name) in enumerate(jobs)]
        ranks = everyone[0]
        if scenario.topology.collide:
            _collide(fabric, ranks)
        alone = _urgent_alone(ranks) if urgent else 0.0
        for each in everyone:
            each.call("reset")
        counters_before = ranks.call("counters")
    except RunFailed as error:
        return Run(transport, seed, error=f"before the run, {error}")

    # This must follow the forking of the ranks, which would keep the input of tc and nft open.
    faults = Faults(scenario, fabric)
    monitor = Monitor([job for job, _ in jobs], fabric, faults, timeout)
    faults.advance(0.0)
    faults.confirm()
    start = time.monotonic() + _LEAD_SECONDS
    busy_before = _machine_cpu_seconds()
    monitor.begin(start)
    try:
        for each in everyone:
            each.begin("run", start)
        timings, *others = (each.finish(monitor.tick) for each in everyone)
        busy = _machine_cpu_seconds() - busy_before
        monitor.sample()
        counters: Counter[str] = Counter()
        for before, after in zip(counters_before, ranks.call("counters"), strict=True):
            counters.update(after)
            counters.subtract(before)
        wrong = sum(sum(each.call("count_wrong")) for each in everyone)
    except RunFailed as error:
        run = describe_run(scenario, transport, seed, monitor.progress([]), monitor.timeline(), [])
        run.error = str(error)
    else:
        ends = [timing.end - start for timing in timings]
        progress = monitor.progress(ends)
        run = describe_run(scenario, transport, seed, progress, monitor.timeline(), ends)
        run.wrong = wrong
        if urgent:
            urgent_end = max(timing.urgent_end for timing in timings) - start
            run.collective_seconds = [max(ends), urgent_end]
            run.urgent_slowdown = (urgent_end - urgent.at) / alone
        if others:
            run.job_seconds = [max(timing.end for timing in job) - start for job in others]
            run.job_shares = monitor.job_shares()
        run.cpu_cores = sum(timing.cpu_seconds for timing in timings) / max(ends)
        run.machine_cores = busy / (max(ends + (run.job_seconds or [])) + _LEAD_SECONDS)
        run.counters = dict(counters)
    run.nic_bytes = monitor.nic_bytes()
    faults.confirm()
    return run


def _start_job(job: Scenario, number: int, transport: str, seed: int) -> Ranks:
    set_up_seconds = _SET_UP_SECONDS + _SET_UP_FACTOR * traffic.ideal_seconds(job)
    set_up_seconds += KINDS[transport].start_seconds * job.topology.hosts
    ranks = Ranks(transport, number, traffic.placement(job), job.topology.nic_count, set_up_seconds)
    ranks.start()
    ranks.call("prepare", job, number, transport, seed)
    ranks.call("warm_up")
    return ranks


def _urgent_alone(ranks: Ranks) -> float:
    """The best time of the urgent collective when nothing else runs."""
    times: list[float] = []
    for _ in range(_URGENT_TRIALS):
        start = time.monotonic() + _LEAD_SECONDS
        times.append(max(ranks.call("run_urgent", start)) - start)
    return min(times)


def _collide(fabric: Fabric, ranks: Ranks) -> None:
    """Tries hash functions until one puts the transport's warm-up on a single spine.

    Most transports choose their own ports, so a collision is made by changing the switches' hash.
    Every transport faces the same search. For one that sprays, no hash collides.
    """
    ports = Ports(fabric.spines)
    for _ in range(_REHASHES_PER_SPINE * len(fabric.spines)):
        fabric.rehash()
        before = ports.read()
        ranks.call("warm_up")
        after = ports.read()
        loads = [after.bytes_from(spine) - before.bytes_from(spine) for spine in fabric.spines]
        if max(loads) >= _COLLIDED_SHARE * sum(loads):
            return


def _machine_cpu_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
