"""One simulated run."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from uccl_bench import units
from uccl_bench.errors import UsageError
from uccl_bench.results.model import Run, Timeline
from uccl_bench.results.progress import Progress, describe_run, job_shares
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.sim import fabric, nccl_traffic, transports, weights
from uccl_bench.sim._cluster import Cluster, TransportError
from uccl_bench.sim.fabric import nanoseconds
from uccl_bench.sim.plans import Collective, ExecutedCollectives, ScriptedCollectives, planned
from uccl_bench.sim.tuning import Tuning
from uccl_bench.sim.work import Script, all_at_once

_SAMPLES = 50  # of progress within the best possible time; later ones are ever farther apart
_SAMPLES_WITH_CUTS = 1000  # the pause that a cut causes is short beside a run that outlasts it
# A sample costs time for each transfer, and with many it would cost more than the simulation. So a
# round has fewer samples if they would hold more counts than this, and a warm-up has the fewest.
_SAMPLED_COUNTS_MAX = 100_000
_SAMPLES_MIN = 4
_TIMEOUT_NS = 60 * 10**9  # longer than NCCL takes to run out of retries
_CONNECT_STEPS = 256  # the time to connect is found to one part in this many, or two round trips
_PROBE_BYTES = 2**21  # of the short runs that look for a collision; enough to show the hashes
_COLLIDED_SHARE = 0.9  # of the bytes on one spine, as in the lab
_TRIES_PER_SPINE = 6  # two flows then miss each other in only 1 search in 400


def simulate(
    scenario: Scenario,
    transport: str,
    seed: int,
    work: Script | Sequence[Collective] | None = None,
    *,
    warm_up: bool | None = None,
    on_sample: Callable[[Cluster, float], None] | None = None,
    tuning: Tuning | None = None,
) -> Run:
    """Runs `work`, by default the scenario's own.

    It first runs untimed as often as the scenario's `warm_ups` says, by default once with RC queue
    pairs. `warm_up` makes that at least once, or never.
    `on_sample` is called at each sample, with the share of all the work that is done.
    """
    kind, tuning = transports.named(transport), tuning or {}
    if work is None and scenario.workload.urgent and not kind.channels:
        again = partial(simulate, scenario, transport, seed, warm_up=warm_up, tuning=tuning)
        both = planned(scenario, seed, kind.stagger, kind.racks)
        urgent = both[len(both) // 2 :]
        alone = again(urgent)
        run = again(both, on_sample=on_sample)
        if alone.seconds is not None and run.seconds is not None:
            start = urgent[0].start
            ended = max(run.collective_seconds[len(urgent) :])
            run.urgent_slowdown = (ended - start) / (alone.seconds - start)
        return run
    cluster = fabric.build(scenario, _fabric_seed(scenario, transport, seed, tuning))
    fabric.apply_faults(cluster, scenario, 0.0)
    work = _add_job(cluster, scenario, transport, seed, tuning, work)
    jobs = [(scenario, kind, work)]
    for index, (job, name) in enumerate(scenario.other_jobs(transport), 1):
        script = _add_job(cluster, job, name, seed + (index << 32), tuning)
        jobs.append((job, transports.named(name), script))
    warm_ups = scenario.workload.warm_ups
    if warm_up is not None:
        warm_ups = (warm_ups or 1) if warm_up else 0
    if warm_ups is None:
        warm_ups = any(own.has_queue_pairs(job) for job, own, _ in jobs)
    rounds = 1 + warm_ups
    traffics = [(job, script.transfers()) for job, _, script in jobs]
    if not traffics[0][1]:
        raise ValueError("the work sends no bytes, so there is nothing to time")
    attempt, error = _Rounds(cluster, traffics), None
    round_seconds: list[float] = []
    connect_seconds = 0.0

    def report(done: float) -> None:
        if on_sample:
            on_sample(cluster, (number + done) / rounds)

    for number in range(rounds):
        try:
            waited = attempt.run(report, timed=number == rounds - 1)
        except TransportError as failure:
            error = str(failure)
            break
        if number == 0:
            connect_seconds = waited
        round_seconds.append(max(attempt.rank_seconds()))
    run = attempt.describe(transport, seed, work, error)
    if round_seconds and scenario.workload.warm_ups is not None:
        # The engine has made its first pipes while it connected. The baseline's QPs exist from the
        # start, so their time is worked out.
        if count := kind.queue_pairs_ahead(scenario, work.sliced):
            connect_seconds += work.queue_pairs_ready_ns(count) / 1e9
        run.round_seconds = round_seconds
        run.first_seconds, run.cold_seconds = round_seconds[0], connect_seconds + round_seconds[0]
    return run


def _add_job(
    cluster: Cluster,
    scenario: Scenario,
    transport: str,
    seed: int,
    tuning: Tuning,
    work: Script | Sequence[Collective] | None = None,
) -> Script:
    """Gives the cluster processes that run `work`, by default the scenario's, and returns it."""
    kind, topology = transports.named(transport), scenario.topology
    work = work or _own_work(scenario, transport, seed)
    if not isinstance(work, Script):
        work = (
            ExecutedCollectives if isinstance(kind, transports.Engine) else ScriptedCollectives
        )(work)
    cluster.add_job(
        traffic.placement(scenario),
        host_delay_ns=nanoseconds(topology.host_delay),
        host_jitter_ns=nanoseconds(topology.host_jitter),
        timestamps=topology.timestamps,
    )
    cluster.load(work.ends, work.steps)
    kind.install(cluster, scenario, work.sliced, tuning)
    work.add_calls(cluster)
    return work


def _own_work(scenario: Scenario, transport: str, seed: int) -> Script | Sequence[Collective]:
    workload, kind = scenario.workload, transports.named(transport)
    if workload.pattern == "weights":
        if kind.channels:
            raise UsageError(f"{transport} sends NCCL's own messages, and NCCL has no pull")
        return weights.script_of(scenario, seed)
    if kind.channels:
        return nccl_traffic.script_of(scenario, seed, kind)
    if not (workload.is_collective if isinstance(kind, transports.Engine) else workload.is_planned):
        return all_at_once(traffic.transfers(scenario, seed))
    return planned(scenario, seed, kind.stagger, kind.racks)


def _fabric_seed(scenario: Scenario, transport: str, seed: int, tuning: Tuning) -> int:
    """The fabric's seed: with `collide`, the first tried that puts the traffic on one spine.

    As in the lab, every transport faces the same search, and one that sprays never collides.
    """
    topology, workload = scenario.topology, scenario.workload
    if not topology.collide:
        return seed
    probe = scenario.model_copy(
        update={
            "topology": topology.model_copy(update={"collide": False}),
            "workload": workload.model_copy(update={"size": min(workload.size, _PROBE_BYTES)}),
            "jobs": (),
        }
    )
    for attempt in range(_TRIES_PER_SPINE * topology.spines):
        tried = seed + (attempt << 32)
        work = _own_work(probe, transport, seed)
        timeline = simulate(probe, transport, tried, work, tuning=tuning).timeline
        loads = [series[-1] for series in timeline.spine_bytes] if timeline else [0]
        if max(loads) >= _COLLIDED_SHARE * sum(loads):
            break
    return tried


class _Rounds:
    """Runs rounds of the jobs' work, and measures the latest. The first job is the scenario's."""

    def __init__(
        self, cluster: Cluster, jobs: Sequence[tuple[Scenario, list[traffic.Transfer]]]
    ) -> None:
        scenario, transfers = jobs[0]
        self._cluster, self._scenario, self._transfers = cluster, scenario, transfers
        self._jobs = jobs
        hosts = traffic.placement(scenario)
        self._indexes: list[dict[int, int]] = [{} for _ in hosts]
        for index, transfer in enumerate(transfers):
            self._indexes[transfer.receiver][transfer.sender] = index
        self._round_trip = fabric.round_trip_seconds(
            scenario.topology, [(hosts[t.sender], hosts[t.receiver]) for t in transfers]
        )
        healthy = scenario.model_copy(update={"faults": ()})
        ideal = traffic.ideal_seconds(scenario, transfers)
        self._best = ideal / traffic.capacity(healthy, 0.0, transfers) + self._round_trip
        self._begin()

    def _begin(self) -> None:
        cluster = self._cluster
        cluster.clear_link_counters()
        self._start_ns = cluster.now_ns
        self._counted = cluster.counters()
        self._received = cluster.received(self._indexes, len(self._transfers))
        self._received_by_others = cluster.received_by_others()
        self._job_samples: list[tuple[float, list[int]]] = []
        self._progress = Progress([], [transfer.size for transfer in self._transfers])
        self._timeline = Timeline([], [[] for _ in cluster.spine_bytes()], [])
        self._sample()

    def _sample(self) -> list[int]:
        """Returns the bytes that each job has delivered in this round."""
        cluster, seconds = self._cluster, (self._cluster.now_ns - self._start_ns) / 1e9
        now = cluster.received(self._indexes, len(self._transfers))
        arrived = list(map(operator.sub, now, self._received))
        self._progress.samples.append((seconds, arrived))
        self._timeline.seconds.append(seconds)
        self._timeline.drops.append(cluster.drops())
        for series, total in zip(self._timeline.spine_bytes, cluster.spine_bytes(), strict=True):
            series.append(total)
        others = map(operator.sub, cluster.received_by_others(), self._received_by_others)
        by_job = [sum(arrived), *others]
        self._job_samples.append((seconds, by_job))
        return by_job

    def _run_until_idle(self) -> float:
        """Returns the seconds that this took."""
        cluster, step_ns = self._cluster, 2 * nanoseconds(self._round_trip) + 1000
        began_ns = cluster.now_ns
        steps = 8 if self._scenario.workload.warm_ups is None else _CONNECT_STEPS
        while not cluster.idle:
            if cluster.now_ns - began_ns > _TIMEOUT_NS:
                raise TransportError(
                    "the ranks could not connect, or post their receives, in a minute"
                )
            cluster.run(cluster.now_ns + max(step_ns, (cluster.now_ns - began_ns) // steps))
        seconds = (cluster.now_ns - began_ns) / 1e9
        cluster.run(cluster.now_ns + step_ns)
        return seconds

    def run(self, report: Callable[[float], object], timed: bool) -> float:
        """Runs a round, and returns the seconds that it first waited for the ranks to be idle.

        Faults that begin later than 0 strike only in a `timed` round.
        """
        cluster = self._cluster
        # The executor posts a collective's receives when it is called, so nobody may do so sooner.
        together = any(j.workload.start_together or j.workload.is_collective for j, _ in self._jobs)
        waited = self._run_until_idle()
        if not together:
            cluster.prepare()
            waited += self._run_until_idle()
        self._begin()
        fabric.set_pauses(cluster, self._scenario, on=True)
        if together:
            cluster.prepare()
        cluster.start()
        affordable = _SAMPLED_COUNTS_MAX // len(self._transfers) if timed else 0
        wanted = _SAMPLES_WITH_CUTS if self._scenario.cuts else _SAMPLES
        samples = max(_SAMPLES_MIN, min(wanted, affordable))
        step_ns = math.ceil(self._best * 1e9 / samples)
        changes = self._scenario.changes[1:] if timed else []
        total, moved_ns = sum(self._progress.sizes), cluster.now_ns
        delivered = [0] * len(self._jobs)
        while cluster.unfinished:
            change_ns = self._start_ns + nanoseconds(changes[0]) if changes else math.inf
            try:
                cluster.run(int(min(cluster.now_ns + step_ns, change_ns)))
            finally:
                earlier, delivered = delivered, self._sample()
            if cluster.now_ns == change_ns:
                fabric.apply_faults(cluster, self._scenario, changes.pop(0))
            if delivered != earlier or changes:
                moved_ns = cluster.now_ns
            elif cluster.now_ns - moved_ns > _TIMEOUT_NS:
                raise TransportError(
                    f"nothing arrived for {units.format_seconds(_TIMEOUT_NS / 1e9)}"
                )
            step_ns = max(step_ns, (cluster.now_ns - self._start_ns) // samples)
            report(delivered[0] / max(total, 1))
        fabric.set_pauses(cluster, self._scenario, on=False)
        return waited

    def rank_seconds(self, job: int = 0) -> list[float]:
        return [max(time - self._start_ns, 0) / 1e9 for time in self._cluster.finished_ns(job)]

    def describe(self, transport: str, seed: int, work: Script, error: str | None) -> Run:
        cluster, finished = self._cluster, self.rank_seconds()
        run = describe_run(
            self._scenario,
            transport,
            seed,
            self._progress,
            self._timeline,
            [] if error else finished,
            self._transfers,
        )
        run.error = error
        if run.seconds is not None:
            run.slowdown = run.seconds / self._best
            if victim := self._scenario.workload.victim:
                topology = self._scenario.topology
                alone = self._scenario.workload.size / topology.payload_rate
                alone += fabric.round_trip_seconds(topology, [victim])
                run.victim_slowdown = finished[victim[0]] / alone
                others = [(time, arrived[:-1]) for time, arrived in self._progress.samples]
                run.jain_fairness = Progress(others, self._progress.sizes[:-1]).fairness()
            arrived = zip(self._transfers, self._progress.samples[-1][1], strict=True)
            run.wrong = sum(abs(t.size + work.overhead[t[:2]] - done) for t, done in arrived)
            ended = work.collectives_finished_ns(cluster)
            run.collective_seconds = [(time - self._start_ns) / 1e9 for time in ended]
            jobs = range(1, 1 + len(self._scenario.jobs))
            run.job_seconds = [max(self.rank_seconds(job)) for job in jobs] or None
            run.job_shares = job_shares(self._job_samples, self._jobs) if jobs else None
        run.nic_bytes = fabric.nic_bytes(cluster, self._scenario.topology)
        run.tiers, paused = fabric.measure(cluster)
        run.pause_seconds = paused if paused or self._scenario.topology.pfc else None
        run.queue_bytes = max(tier.queue_bytes for tier in run.tiers.values())
        run.counters = {k: v - self._counted.get(k, 0) for k, v in cluster.counters().items()}
        return run
