"""`uccl-bench lab ddp`: data-parallel training on the fabric, on our backend and on Gloo."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from statistics import median

from uccl_bench import output, units
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.lab import fabric, ranks, sandbox, training_rank
from uccl_bench.lab.faults import Faults
from uccl_bench.lab.training_rank import BACKENDS, Step
from uccl_bench.scenario.model import Scenario
from uccl_bench.transports import OURS

_WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second step.
_SET_UP_SECONDS = 120.0
_LOSS_TOLERANCE = 1e-4


@dataclass
class Run:
    transport: str
    seed: int
    step_seconds: list[float] = field(default_factory=list)
    faulted_step_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    wrong: int = 0  # steps after which the ranks' weights differed
    error: str | None = None


def compare(
    scenario: Scenario, seeds: Sequence[int], steps: int, timeout: float, json: Path | None
) -> None:
    fabric.check_possible(scenario)
    if scenario.topology.striped_nics > 1:
        raise UsageError("each rank of DDP uses one NIC; give the scenario `stripe: false`")
    output.check_writable(json)
    print(
        f"# lab: DDP on {scenario.topology.hosts} hosts with "
        f"{units.format_bytes(scenario.workload.size)} of gradients, then with the faults of "
        f"{scenario.name}\n# seconds a step: the median of {steps}, and the longest with faults\n"
        "# transport  seed  healthy  faulted  longest  wrong"
    )
    runs = []
    for seed in seeds:
        for transport in BACKENDS:
            runs.append(sandbox.call(partial(_train, scenario, transport, seed, steps, timeout)))
            print(_row(runs[-1]), flush=True)
    times = {
        name: [seconds for run in runs if run.transport == name for seconds in run.step_seconds]
        for name in BACKENDS
    }
    speed_up = median(times["gloo"]) / median(times[OURS]) if all(times.values()) else None
    if speed_up:
        print(f"# a healthy step on {OURS} is {speed_up:.2f} times as fast as on Gloo")
    if json:
        content = {"scenario": scenario.name, "speed_up": speed_up, "runs": [*map(asdict, runs)]}
        output.write_json(json, "lab", content)
    for ours, gloo in zip(runs[::2], runs[1::2], strict=True):
        _check_runs(ours, gloo)


def _row(run: Run) -> str:
    healthy, faulted = run.step_seconds, [] if run.error else run.faulted_step_seconds
    figures = [healthy and median(healthy), faulted and median(faulted), max(faulted, default=0)]
    cells = [f"{figure:.3f}" if figure else "failed" if run.error else "-" for figure in figures]
    line = f"{run.transport:11}{run.seed:6}{''.join(f'{cell:>9}' for cell in cells)}{run.wrong:7}"
    return line + (f"\n# {run.transport}: {run.error}" if run.error else "")


def _check_runs(ours: Run, gloo: Run) -> None:
    """Fails if our run did, or if the losses differ. Gloo's failing is only a result."""
    if ours.error or ours.wrong:
        raise BenchError(f"{OURS} failed (seed {ours.seed}): {ours.error or 'weights differ'}")
    for step, losses in enumerate(zip(ours.losses, gloo.losses, strict=False)):
        if not math.isclose(*losses, rel_tol=_LOSS_TOLERANCE):
            raise BenchError(f"the backends' losses differ at step {step}: {losses}")


def _train(scenario: Scenario, transport: str, seed: int, steps: int, timeout: float) -> Run:
    network = fabric.Fabric(scenario.topology, seed)
    network.tell_planner(scenario.workload.racks)
    hosts = list(range(scenario.topology.hosts))

    def serve_as(host: int, connection: Connection) -> None:
        fabric.move_to_host(host)
        os.environ.update(ranks.environment(host, hosts, scenario.topology.nic_count))
        training_rank.serve(connection, transport, scenario.workload.size, seed)

    connections = []
    for host in hosts:
        ours, theirs = Pipe()
        sandbox.fork(partial(serve_as, host, theirs))
        theirs.close()
        connections.append(ours)
    # This must follow the forking of the ranks, which would keep the input of tc and nft open.
    faults = Faults(scenario, network)
    run = Run(transport, seed)
    try:
        for _ in range(_WARM_UP_STEPS):
            _step(run, connections, _SET_UP_SECONDS + timeout)
        for _ in range(steps):
            run.step_seconds.append(_step(run, connections, timeout))
        since = time.monotonic()
        for _ in range(steps if scenario.faults else 0):
            run.faulted_step_seconds.append(_step(run, connections, timeout, faults, since))
        if scenario.faults and faults.next_time == min(fault.at for fault in scenario.faults):
            raise BenchError("training ended before the first fault; raise --steps or --size")
    except ranks.RunFailed as error:
        run.error = str(error)
    faults.confirm()
    return run


def _step(
    run: Run,
    connections: list[Connection],
    timeout: float,
    faults: Faults | None = None,
    since: float = 0.0,
) -> float:
    """Has every rank take a step, and returns how long the slowest took."""
    start = time.monotonic()
    for connection in connections:
        connection.send(None)
    replies: dict[int, Step] = {}
    while len(replies) < len(connections):
        if time.monotonic() > start + timeout:
            raise ranks.RunFailed(f"a step did not finish within {timeout:g} s")
        if faults:
            faults.advance(time.monotonic() - since)
        ready = wait(connections, 0.005 if faults and faults.next_time is not None else 0.5)
        for rank in (rank for rank, connection in enumerate(connections) if connection in ready):
            try:
                replies[rank] = reply = connections[rank].recv()
            except (EOFError, ConnectionError):
                reply = "it died"
            if isinstance(reply, str):
                raise ranks.RunFailed(f"rank {rank}: {reply}")
    for connection in connections:  # This asks for the checksums of the weights.
        connection.send(None)
    run.wrong += len({connection.recv() for connection in connections}) > 1
    run.losses.append(math.fsum(reply.loss for reply in replies.values()) / len(replies))
    return max(reply.end for reply in replies.values()) - start
