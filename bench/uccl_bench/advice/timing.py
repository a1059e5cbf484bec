"""Times each case with the plugin and with each of NCCL's settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from uccl_bench.advice.question import Case, Job
from uccl_bench.nccl.proxy_emulator.traffic import Protocol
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
RING, TREE, LL128_TREE = "ring", "tree", "tree-ll128"
# LL128 sends more bytes than Simple, in smaller messages. That pays only while a tree has too few
# of Simple's messages to keep all its levels busy.
_LL128_BYTES_MAX = 8 << 20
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


OURS = Setting(0)
STOCK = (Setting(1, channels=2), Setting(1))
TUNED = (Setting(4), Setting(16), Setting(16, split=True))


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

    found: dict[Case, dict[Setting, list[Run]]] = {case: {} for case in distinct}

    def simulate_one(name: str, seed: int, on_sample: OnSample) -> Run:
        case, setting = tasks[name]
        scenario = job.scenario(case, seed)
        least = _algorithms(job, case, scenario)
        if setting == OURS:
            # NCCL chooses as it would for its own transport, whether or not that suits the plugin.
            stock = (found[case][each][seeds.index(seed)] for each in STOCK)
            chosen = min(stock, key=lambda run: run.seconds or math.inf)
            least = {chosen.algorithm: 0.0} if isinstance(chosen, Timed) else least
        run = _fastest(scenario, least, setting, seed, on_sample)
        run.transport = name
        return run

    for settings in STOCK, (OURS, *TUNED):
        runs: list[Run] = []
        names = [name for name, (_, setting) in tasks.items() if setting in settings]
        session.run_each(simulate_one, names, seeds, at_once, runs, keep_going=True)
        for run in runs:
            case, setting = tasks[run.transport]
            found[case].setdefault(setting, []).append(run)
    return {case: found[stand_ins[case]] for case in cases}


def _algorithms(job: Job, case: Case, scenario: Scenario) -> dict[str | None, float]:
    """NCCL's ways to run a case, each with a time that it cannot beat."""
    if case.collective != "all_reduce":
        return {None: 0.0}
    topology, ideal = scenario.topology, traffic.ideal_seconds(scenario)
    chain = 2 * (job.hosts - 1) * (2 * topology.delay + topology.host_delay)
    least: dict[str | None, float] = {RING: max(ideal, chain)}
    if job.is_affordable(case):
        least[TREE] = ideal
        if job.share(case) <= _LL128_BYTES_MAX:
            least[LL128_TREE] = ideal
    return least


def _fastest(
    scenario: Scenario,
    least: dict[str | None, float],
    setting: Setting,
    seed: int,
    on_sample: OnSample,
) -> Timed:
    """The run of the fastest of these algorithms, or else one that failed."""
    runs: list[Timed] = []
    for algorithm in sorted(least, key=least.__getitem__):
        if any((run.seconds or 0) <= _NEAR * least[algorithm] for run in runs):
            break
        if algorithm == RING:
            runs.append(ring(scenario, setting, seed, on_sample))
            continue
        work = None
        if algorithm == LL128_TREE:
            work = nccl_traffic.all_reduce(scenario, seed, True, setting.channels, Protocol.LL128)
        name = setting.transport(tree=algorithm is not None)
        runs.append(_timed(simulate(scenario, name, seed, work, on_sample=on_sample), algorithm))
    return min(runs, key=lambda run: run.seconds or 0)


def ring(scenario: Scenario, setting: Setting, seed: int, on_sample: OnSample | None) -> Timed:
    hops, name = 2 * (scenario.group_size - 1), setting.transport()
    if hops <= sum(SHORT_RINGS):
        return _timed(simulate(scenario, name, seed, on_sample=on_sample), RING)
    times = []
    for length in SHORT_RINGS:
        work = nccl_traffic.short_ring(scenario, seed, setting.channels, length)
        run = _timed(simulate(scenario, name, seed, work, on_sample=on_sample), RING)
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
