"""Times each case with the plugin and with each of NCCL's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from uccl_bench.advice.question import Case, Job
from uccl_bench.results.model import Run
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.sim import memory, nccl_traffic, session
from uccl_bench.sim._cluster import Cluster
from uccl_bench.sim.run import simulate
from uccl_bench.transports import PLUGIN
from uccl_bench.units import format_bytes

OnSample = Callable[[Cluster, float], None]

# A ring's hops are all alike, so a longer one's time is carried on from those of these lengths.
SHORT_RINGS = 8, 32
_NEAR = 1.03  # An algorithm is not tried if it could not gain this much on another.


class Setting(NamedTuple):
    """The plugin, which has no QPs to count, or NCCL with NCCL_IB_QPS_PER_CONNECTION."""

    queue_pairs: int
    split: bool = False
    channels: int = 4

    def transport(self, tree: bool = False) -> str:
        base = f"nccl-{self.queue_pairs}qp{'-split' * self.split}" if self.queue_pairs else PLUGIN
        return f"{base}{'-tree' * tree}-{self.channels}ch"

    @property
    def variables(self) -> dict[str, str]:
        """What a job must set for it. NCCL chooses the channels."""
        more = {"NCCL_IB_QPS_PER_CONNECTION": str(self.queue_pairs)} if self.queue_pairs > 1 else {}
        return more | ({"NCCL_IB_SPLIT_DATA_ON_QPS": "1"} if self.split else {})

    def describe(self) -> str:
        return f"{self.queue_pairs} QP{'s' * (self.queue_pairs > 1)}{', split' * self.split}"


# These are the settings of `sim family`, so the two agree on what NCCL can do.
OURS = Setting(0)
STOCK = (Setting(1, channels=2), Setting(1))
TUNED = (Setting(4), Setting(16, split=True))


@dataclass
class Timed(Run):
    algorithm: str | None = None
    extended: bool = False  # from shorter rings


def run_all(
    job: Job, cases: Sequence[Case], seeds: Sequence[int], jobs: int | None
) -> dict[Case, dict[Setting, list[Run]]]:
    """Each case's runs with each setting, in the order of the seeds."""
    tasks: dict[str, tuple[Case, Setting]] = {}
    stand_ins = {case: job.stand_in(case, cases) for case in cases}
    # The longest go first, so that no core is left to finish one of them alone.
    distinct = sorted(dict.fromkeys(stand_ins.values()), key=lambda case: -case.size)
    for case, setting in product(distinct, (OURS, *STOCK, *TUNED)):
        name = f"{case.collective} of {format_bytes(case.size)}, {case.placement}"
        tasks[f"{name}, {setting.transport()}"] = case, setting
    largest = {case.collective: case for case in sorted(cases, key=lambda case: case.size)}
    at_once = min(
        memory.runs_at_once(
            job.scenario(case, seeds[0]),
            [each.transport(case.collective == "all_reduce") for each in (OURS, *TUNED)],
            jobs,
            len(tasks) * len(seeds),
        )
        for case in largest.values()
    )

    def simulate_one(name: str, seed: int, on_sample: OnSample) -> Run:
        run = _fastest(job, *tasks[name], seed, on_sample)
        run.transport = name
        return run

    runs: list[Run] = []
    session.run_each(simulate_one, [*tasks], seeds, at_once, runs, keep_going=True)
    found: dict[Case, dict[Setting, list[Run]]] = {case: {} for case in distinct}
    for run in runs:
        case, setting = tasks[run.transport]
        found[case].setdefault(setting, []).append(run)
    return {case: found[stand_ins[case]] for case in cases}


def _fastest(job: Job, case: Case, setting: Setting, seed: int, on_sample: OnSample) -> Timed:
    """For an AllReduce, the faster of ring and tree, which NCCL is trusted to choose."""
    scenario = job.scenario(case, seed)
    if case.collective != "all_reduce":
        return _timed(simulate(scenario, setting.transport(), seed, on_sample=on_sample), None)
    topology = scenario.topology
    ideal = traffic.ideal_seconds(scenario)
    chain = 2 * (job.hosts - 1) * (2 * topology.delay + topology.host_delay)
    least = {"ring": max(ideal, chain)} | ({"tree": ideal} if job.is_affordable(case) else {})
    best: Timed | None = None
    for algorithm in sorted(least, key=least.__getitem__):
        if best and (best.seconds is None or best.seconds <= _NEAR * least[algorithm]):
            break
        if algorithm == "ring":
            run = ring(scenario, setting, seed, on_sample)
        else:
            done = simulate(scenario, setting.transport(tree=True), seed, on_sample=on_sample)
            run = _timed(done, algorithm)
        best = min(run, best or run, key=lambda each: each.seconds or 0)  # A failure is kept.
    assert best is not None
    return best


def ring(scenario: Scenario, setting: Setting, seed: int, on_sample: OnSample | None) -> Timed:
    hops, name = 2 * (scenario.group_size - 1), setting.transport()
    if hops <= sum(SHORT_RINGS):
        return _timed(simulate(scenario, name, seed, on_sample=on_sample), "ring")
    times = []
    for length in SHORT_RINGS:
        work = nccl_traffic.short_ring(scenario, seed, setting.channels, length)
        run = _timed(simulate(scenario, name, seed, work, on_sample=on_sample), "ring")
        if run.seconds is None:
            return run
        times.append(run.seconds)
    # The difference leaves out the start and the end, which a ring of any length has only once.
    each = (times[1] - times[0]) / (SHORT_RINGS[1] - SHORT_RINGS[0])
    seconds = times[1] + each * (hops - SHORT_RINGS[1])
    run.seconds = max(seconds, traffic.ideal_seconds(scenario) / traffic.capacity(scenario))
    run.extended = True
    return run


def _timed(run: Run, algorithm: str | None) -> Timed:
    error = run.error or (f"{run.wrong} bytes too many or too few arrived" if run.wrong else None)
    seconds = None if error else run.seconds
    return Timed(run.transport, run.seed, seconds, error=error, algorithm=algorithm)
