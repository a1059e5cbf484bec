"""What moving weights must achieve, each figure beside its limit.

Run it with `make bench-weights`, on an idle machine. The exit status is 1 if any figure misses.
"""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from statistics import median
from typing import Any

from nics import Figure, built_in, main, run  # before NumPy, which it keeps from starting threads

# isort: split
import numpy as np

import uccl_py
from uccl_bench import payload
from uccl_bench.errors import BenchError
from uccl_bench.lab import fabric, ranks, sandbox
from uccl_bench.scenario import load
from uccl_bench.scenario.model import Scenario, Workload
from uccl_bench.scenario.weights import Model
from uccl_bench.sim.run import simulate
from uccl_bench.transports import KINDS, OURS, WEIGHT_PEERS
from uccl_bench.transports.base import Weights

MIB = 1 << 20
REPEATS = 3
PATIENCE_SECONDS = 120
# Workers that start this far apart join in order: two head the chains, two relay, and two end them.
STAGGER_SECONDS = 0.03
BLOW_SECONDS = 0.5
BLOWS = {
    "the head of a chain is killed": (0, signal.SIGKILL),
    "a relay is killed": (2, signal.SIGKILL),
    "the end of a chain is killed": (4, signal.SIGKILL),
    "a relay is stopped": (2, signal.SIGSTOP),
}
SLACK_MIB = 8  # Pieces grow with the model until they have 4 MiB.


def one_transfer(scenario: Scenario) -> Scenario:
    """The same bytes, as one message between two distant hosts."""
    pairs = ((0, scenario.topology.hosts - 1),)
    workload = Workload(pattern="pairs", size=scenario.workload.size, pairs=pairs)
    return scenario.model_copy(update={"workload": workload})


def lab(seed: int) -> Iterator[Figure]:
    def seconds(scenario: Scenario, transport: str, repeats: int) -> float:
        return median(max(run(scenario, transport, seed + n).rank_seconds) for n in range(repeats))

    scenario = built_in("weights")
    alone, ours = (seconds(each, OURS, REPEATS) for each in (one_transfer(scenario), scenario))
    label = f"2 trainers to 6 workers, {ours:.3f} s, over one transfer"
    yield Figure(label, ours / alone, most=1.25)
    for name in WEIGHT_PEERS:
        if fix := KINDS[name].missing():
            yield Figure(f"{name} is not installed; {fix}", None, least=2)
        else:
            theirs = seconds(scenario, name, 1)
            yield Figure(f"{name}, {theirs:.3f} s, over {OURS}", theirs / ours, least=2)


def simulated(seed: int) -> Iterator[Figure]:
    for size in "24 MiB", "64 MiB":
        scenario = load.load(load.find("weights", load.SIMULATED), {"workload": {"size": size}})
        alone, ours = (simulate(each, OURS, seed) for each in (one_transfer(scenario), scenario))
        ratio = None if ours.wrong or not ours.seconds else ours.seconds / (alone.seconds or 0)
        yield Figure(f"16 trainers to 112 workers, {size}, over one transfer", ratio, most=1.3)


# ---- Deaths, in the lab


def deaths(seed: int) -> Iterator[Figure]:
    healthy = sandbox.call(partial(update, seed, None))
    for label, blow in BLOWS.items():
        later = sandbox.call(partial(update, seed, blow)) - healthy
        yield Figure(f"{label}: seconds later than {healthy:.2f}", round(later, 2), most=3)


def update(seed: int, blow: tuple[int, signal.Signals] | None) -> float:
    """The seconds until the workers that live have the right weights."""
    scenario = built_in("weights")
    fabric.Fabric(scenario.topology, seed)
    model, hosts = Model(scenario), list(range(scenario.topology.hosts))
    pipes = [Pipe() for _ in hosts]
    pids = [sandbox.fork(partial(take_part, model, n, hosts, pipes[n][1])) for n in hosts]
    handles = [reply(ours) for ours, _ in pipes][: model.trainers]
    start, workers = time.monotonic() + 0.1, list(model.workers)
    for place, host in enumerate(workers):
        pipes[host][0].send((handles, start + place * STAGGER_SECONDS))
    if blow:
        time.sleep(max(0.0, start + BLOW_SECONDS - time.monotonic()))
        victim = workers.pop(blow[0])
        os.kill(pids[victim], blow[1])
        if pipes[victim][0].poll():
            raise BenchError("the pull was over before the blow")
    results = [reply(pipes[host][0]) for host in workers]
    if wrong := sum(wrong for _, wrong in results):
        raise BenchError(f"{wrong} bytes were wrong")
    return float(max(end for end, _ in results) - start)


def reply(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE_SECONDS):
        raise BenchError("a process failed, or never answered")
    return pipe.recv()


def take_part(model: Model, host: int, hosts: list[int], pipe: Connection) -> None:
    fabric.move_to_host(host)
    os.environ.update(ranks.environment(host, hosts, 1))
    weights, tile = Weights(model, host), payload.message(0, 0, 1)
    endpoint = uccl_py.Endpoint()
    if weights.is_trainer:
        payload.fill(weights.array, tile)
        publisher = uccl_py.Publisher(endpoint=endpoint)
        publisher.publish(weights.shards(), 1)
        pipe.send(publisher.handle)
    else:
        subscribe = uccl_py.Subscriber  # The first use of this name imports it.
        pipe.send(None)
        handles, start = pipe.recv()
        time.sleep(max(0.0, start - time.monotonic()))
        subscribe(handles, endpoint=endpoint).pull(1, into=weights.tensors)
        pipe.send((time.monotonic(), payload.count_wrong(weights.array, tile)))
    signal.pause()


# ---- Costs, on loopback


def on_loopback(function: Callable[[], Any]) -> Any:
    """Calls it in a new process, in a network that has nothing else."""

    def call() -> Any:
        subprocess.run([fabric.tool("ip"), "link", "set", "lo", "up"], check=True)
        os.environ.update(UCCL_PY_IFNAME="lo", UCCL_PY_WIRE="udp")
        return function()

    return sandbox.call(call)


def tensors(seed: int) -> Iterator[Figure]:
    def seconds(count: int) -> float:
        """Of CPU, to publish, plan and pull for the first time."""
        values = {f"layers.{n}.weight": np.full(256, n, np.float32) for n in range(count)}
        into = {name: np.zeros_like(array) for name, array in values.items()}
        with uccl_py.Publisher() as publisher, uccl_py.Subscriber([publisher.handle]) as subscriber:
            gc.collect()
            start = time.process_time()
            publisher.publish(values, 1)
            subscriber.pull(1, into)
            spent = time.process_time() - start
        if not all((into[name] == array).all() for name, array in values.items()):
            raise BenchError("a tensor was wrong")
        return spent

    def least() -> list[float]:
        rounds = [[seconds(count) for count in (1000, 10_000)] for _ in range(2 * REPEATS)]
        return [*map(min, *rounds)]

    few, many = on_loopback(least)
    yield Figure(f"10,000 tensors, {many:.3f} s of CPU, over 1,000", many / few, most=10)


def memory(seed: int) -> Iterator[Figure]:
    for form in "pull", "stream":
        small, large = (on_loopback(partial(extra_mib, form, size)) for size in (256, 1024))
        label = f"{form}: MiB more for 1 GiB than the {small:.0f} for 256 MiB"
        yield Figure(label, round(large - small, 1), most=SLACK_MIB)


def extra_mib(form: str, model_mib: int) -> float:
    """A worker's peak memory during a pull, beyond what it had before."""

    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    def train() -> None:
        publisher = uccl_py.Publisher()
        publisher.publish(dict.fromkeys(names, np.ones(size, np.uint8)), 1)
        theirs.send(publisher.handle)
        signal.pause()

    names, (ours, theirs) = [f"layers.{n}.weight" for n in range(300)], Pipe()
    size = model_mib * MIB // len(names)
    sandbox.fork(train)
    subscriber = uccl_py.Subscriber([reply(ours)])
    into = {name: np.full(size, 2, np.uint8) for name in names if form == "pull"}
    before = status("VmRSS")
    pairs = subscriber.pull(1, into).items() if into else subscriber.stream(1)
    if sum(array.min() == array.max() == 1 for _, array in pairs) != len(names):
        raise BenchError("a tensor was wrong")
    return status("VmHWM") - before


ROWS = {each.__name__: each for each in (lab, simulated, deaths, tensors, memory)}

if __name__ == "__main__":
    sys.exit(main(ROWS, __doc__, "; deaths are in the lab, and tensors and memory on loopback"))
