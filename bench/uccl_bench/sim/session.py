"""Many simulated runs of a scenario, each in a process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from uccl_bench import launch
from uccl_bench.errors import BenchError, is_expected
from uccl_bench.results.model import Results, Run
from uccl_bench.results.terminal import progress_bar
from uccl_bench.sim import fabric, memory
from uccl_bench.sim.run import simulate

_REFRESH_SECONDS = 0.2


def run_all(
    results: Results,
    names: Sequence[str],
    seeds: Sequence[int],
    jobs: int | None,
    warm_up: bool | None,
) -> None:
    """Adds the runs to `results`, in an order that does not depend on which ended first."""
    fabric.check_pfc_headroom(results.scenario.topology)
    jobs = memory.runs_at_once(results.scenario, names, jobs, len(names) * len(seeds))
    simulate_one = partial(simulate, results.scenario, warm_up=warm_up, tuning=results.tuning)
    run_each(simulate_one, names, seeds, jobs, results.runs)


def run_each(
    simulate_one: Callable[..., Run],
    names: Sequence[str],
    seeds: Sequence[int],
    jobs: int,
    runs: list[Run],
    keep_going: bool = False,
) -> None:
    """Adds `simulate_one(name, seed)` to `runs`, for each transport's name and each seed.

    A process that crashes is an error, or with `keep_going` a failed run.
    """
    waiting = [(name, seed) for seed in seeds for name in names]
    running: dict[Connection, tuple[BaseProcess, str, int]] = {}
    progress: dict[Connection, float] = {}
    context = multiprocessing.get_context("fork")
    try:
        with progress_bar(len(waiting)) as bar:
            while waiting or running:
                while waiting and len(running) < jobs:
                    name, seed = waiting.pop(0)
                    reader, writer = context.Pipe(duplex=False)
                    run = partial(simulate_one, name, seed)
                    process = context.Process(target=_run_in_child, args=(writer, os.getpid(), run))
                    with _deferring_interrupts():
                        process.start()
                        running[reader] = process, name, seed
                    writer.close()
                ready = wait(list(running), _REFRESH_SECONDS)
                for reader in [reader for reader in running if reader in ready]:
                    child, name, seed = running[reader]
                    message = _read(reader, child)
                    if isinstance(message, str):
                        if not keep_going:
                            raise BenchError(f"the run of {name}, seed {seed}: {message}")
                        message = Run(name, seed, error=message)
                    if isinstance(message, Run):
                        runs.append(message)
                        running.pop(reader)[0].join()
                        reader.close()
                        bar.finish()
                    else:
                        progress[reader] = message
                labels = (
                    f"{name}, seed {seed} {progress.get(key, 0):.0%}"
                    for key, (_, name, seed) in running.items()
                )
                bar.begin("simulating " + "; ".join(labels))
    finally:
        for child, _, _ in running.values():
            child.kill()
            child.join()
        runs.sort(key=lambda run: (run.seed, names.index(run.transport)))


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a hook of `fork`, and waits for a child it lost."""
    deferred: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: deferred.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if deferred:
        signal.raise_signal(signal.SIGINT)


def _read(reader: Connection, process: BaseProcess) -> Run | float | str:
    """The child's next message: its result, the share of it that is done, or why it has none."""
    try:
        message: Run | float | str = reader.recv()
    except EOFError:
        process.join()
        killed = process.exitcode == -signal.SIGKILL
        hint = "; if memory ran out, lower --jobs or --hosts" if killed else ""
        return f"it ended with status {process.exitcode}{hint}"
    return message


def _run_in_child(writer: Connection, parent: int, run: Callable[..., Run]) -> None:
    launch.die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        writer.send(run(on_sample=lambda _, done: writer.send(done)))
    except MemoryError:
        writer.send("out of memory; lower --jobs or --hosts")
    except Exception as error:
        if not is_expected(error):
            raise
        writer.send(str(error))
