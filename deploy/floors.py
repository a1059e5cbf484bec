"""The simulated figures that the engine must reach, each beside its floor.

Run it with `make bench-floors`. The exit status is 1 if any figure misses its floor. The floor over
random scenarios is apart, in `uccl-bench sim family`.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from uccl_bench import config, units
from uccl_bench.errors import UsageError
from uccl_bench.results.model import Run
from uccl_bench.scenario import load
from uccl_bench.scenario.model import ECN_PROFILES, Scenario
from uccl_bench.sim import session, tuning
from uccl_bench.sim._cluster import Cluster
from uccl_bench.sim.comparison import ONE_QP, SAME_PLAN
from uccl_bench.sim.run import simulate
from uccl_bench.transports import OURS

NCCL_SETTINGS = [f"nccl-{qps}-{n}ch" for qps in ("1qp", "4qp", "16qp-split") for n in (2, 4)]
# Switches that are set up for the job. DCQCN hardly acts there, so NCCL is often at its fastest.
LATE_MARKS = {"ecn": {"min": "4 MB", "max": "12 MB", "probability": "20%"}, "control_class": True}
WARM_UPS = 5  # after which a round counts as warm


@dataclass(frozen=True)
class Case:
    """One run for each seed. Figures that name the same case share its runs."""

    scenario: Scenario
    transport: str = OURS
    link_rate: str | None = None


@dataclass(frozen=True)
class Figure:
    """What `measure` gives for our case, over the least that it gives for any of NCCL's."""

    label: str
    measure: Callable[[Run], float | None]
    ours: Case
    nccl: Sequence[Case] = ()
    least: float = 0.0
    most: float = math.inf

    def floor(self) -> str:
        if self.most == math.inf:
            return f">= {self.least:.2f}"
        return f"{self.least:.2f} to {self.most:.2f}" if self.least else f"<= {self.most:.2f}"


def built_in(name: str, workload: dict[str, object] | None = None, **topology: object) -> Scenario:
    overrides = {"topology": topology, "workload": workload or {}}
    return load.load(load.find(name, load.SIMULATED), overrides)


def beside_nccl(
    label: str,
    scenario: Scenario,
    most: float,
    names: Sequence[str] = (*ONE_QP, SAME_PLAN),
    measure: Callable[[Run], float | None] = lambda run: run.seconds,
) -> Figure:
    # NCCL reads no timestamps, so one run of it serves with and without them.
    topology = scenario.topology.model_copy(update={"timestamps": True})
    theirs = [Case(scenario.model_copy(update={"topology": topology}), name) for name in names]
    return Figure(f"{label}: time over NCCL's", measure, Case(scenario), theirs, most=most)


def of_ideal(run: Run) -> float:
    return run.fraction_of_ideal


def of_ideal_in_second_round(run: Run) -> float:
    assert run.seconds
    assert run.round_seconds
    return run.fraction_of_ideal * run.seconds / run.round_seconds[1]


# ---- The rows


def near_one_queue_pair(name: str, most: float) -> Iterator[Figure]:
    yield beside_nccl("nvidia", built_in(name), most)
    set_up = built_in(name, {"start_together": False}, **LATE_MARKS)
    yield beside_nccl("late marks and a control class", set_up, most)


def late_hosts() -> Iterator[Figure]:
    for jitter in "100 us", "200 us", "400 us", "1 ms":
        for timestamps in True, False:
            scenario = built_in("late-hosts", host_jitter=jitter, timestamps=timestamps)
            yield beside_nccl(f"{jitter}, {'with' if timestamps else 'no'} timestamps", scenario, 1)


def permutation() -> Iterator[Figure]:
    for vendor in ECN_PROFILES:
        case = Case(built_in("early-ecn", {"warm_ups": WARM_UPS}, ecn=vendor))
        yield Figure(f"{vendor}, second round: of ideal", of_ideal_in_second_round, case, least=0.8)
        yield Figure(f"{vendor}, warm: of ideal", of_ideal, case, least=0.88)


def rings() -> Iterator[Figure]:
    for name in "rack-ring", "rail-rings":
        yield beside_nccl(f"{name}, NCCL at its best", built_in(name), 1.01, NCCL_SETTINGS)


def cold_start() -> Iterator[Figure]:
    scenario = built_in("small-alltoall", {"size": "16 MiB", "warm_ups": 0})
    label = "connecting and a first all-to-all"
    yield beside_nccl(label, scenario, 1.2, measure=lambda run: run.cold_seconds)


def algorithms() -> Iterator[Figure]:
    for name in "tree", "multi-ring":
        yield Figure(f"{name}: of its own bound", of_ideal, Case(built_in(name)), least=0.92)


def beside_dcqcn() -> Iterator[Figure]:
    for wire in "direct", "ud":
        for vendor in ECN_PROFILES:
            # The other flow goes to host 3, so ours meets it at the spine or on the last hop.
            for place, receiver in ("uplink", 1), ("last hop", 3):
                spines = 1 if receiver == 1 else 16
                workload: dict[str, object] = {"pairs": [[0, receiver]]}
                case = Case(
                    built_in("beside-dcqcn", workload, wire=wire, ecn=vendor, spines=spines)
                )
                label = f"{wire}, {vendor}: share of the {place}"
                yield Figure(label, lambda run: run.share, case, least=0.25, most=0.75)


def lab_allreduce() -> Iterator[Figure]:
    for wire in "udp", "ud":
        scenario = built_in("lab/allreduce", wire=wire)
        for told, factor in ("no rate", 0), ("the rate", 1), ("50 times the rate", 50):
            case = Case(scenario, link_rate=f"{factor * scenario.topology.rate // 10**6}M")
            yield Figure(f"{wire}, told {told}: of ideal", of_ideal, case, least=0.95)


ROWS: dict[str, Callable[[], Iterator[Figure]]] = {
    "many-peers": partial(near_one_queue_pair, "many-peers", 1.10),
    "small-alltoall": partial(near_one_queue_pair, "small-alltoall", 1.25),
    "wide-alltoall": partial(near_one_queue_pair, "wide-alltoall", 1.25),
    "large-alltoall": partial(near_one_queue_pair, "large-alltoall", 1.03),
    "late-hosts": late_hosts,
    "permutation": permutation,
    "rings": rings,
    "cold-start": cold_start,
    "algorithms": algorithms,
    "beside-dcqcn": beside_dcqcn,
    "lab-allreduce": lab_allreduce,
}


# ---- Running them


def run_cases(
    figures: Sequence[Figure], seeds: Sequence[int], jobs: int, tuned: tuning.Tuning
) -> dict[Case, list[Run]]:
    # Ours take longest, so they start first.
    cases = dict.fromkeys([each.ours for each in figures] + [c for f in figures for c in f.nccl])
    named = {f"{case.transport} ({number})": case for number, case in enumerate(cases, 1)}

    def simulate_one(name: str, seed: int, on_sample: Callable[[Cluster, float], None]) -> Run:
        case = named[name]
        if case.link_rate is not None:  # Each run has a process of its own.
            config.use({"link_rate": case.link_rate})
        run = simulate(case.scenario, case.transport, seed, on_sample=on_sample, tuning=tuned)
        return replace(run, transport=name)

    runs: list[Run] = []
    session.run_each(simulate_one, list(named), seeds, jobs, runs, keep_going=True)
    return {case: [run for run in runs if run.transport == name] for name, case in named.items()}


def judge(figure: Figure, runs: dict[Case, list[Run]]) -> tuple[bool, str]:
    """Whether the figure is within its floor, and the rest of its line. A failed run misses."""
    means = {}
    for case in figure.ours, *figure.nccl:
        values = []
        for run in runs[case]:
            value = None if run.error or run.wrong else figure.measure(run)
            if value is None:
                why = run.error or f"{run.wrong} bytes too many or too few arrived"
                return False, f"{case.transport} failed on seed {run.seed}: {why}"
            values.append(value)
        means[case] = fmean(values)
    value, times = means[figure.ours], ""
    if figure.nccl:
        best = min(figure.nccl, key=means.__getitem__)
        ours, theirs = units.format_seconds(value), units.format_seconds(means[best])
        value, times = value / means[best], f"{ours}, and {theirs} on {best.transport}"
    return figure.least <= value <= figure.most, f"{value:7.3f}  {figure.floor():12}  {times}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; or all")
    parser.add_argument("--seeds", type=int, default=1, help="take the mean of this many seeds")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--jobs", "-j", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tune", action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; the rows are {', '.join(ROWS)}")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    try:
        tuned = tuning.parse(options.tune)
    except UsageError as error:
        parser.error(str(error))
    seeds, verdicts = range(options.seed, options.seed + options.seeds), []
    for name in options.rows or ROWS:
        figures = list(ROWS[name]())
        runs = run_cases(figures, seeds, options.jobs, tuned)
        for figure in figures:
            passed, rest = judge(figure, runs)
            verdicts.append(passed)
            line = f"{'PASS' if passed else 'MISS'}  {name:15} {figure.label:52} {rest}"
            print(line.rstrip(), flush=True)
    cpu = os.times().children_user + os.times().children_system
    print(f"# {sum(verdicts)} of {len(verdicts)} pass (simulated), in {cpu:.0f} s of CPU")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
