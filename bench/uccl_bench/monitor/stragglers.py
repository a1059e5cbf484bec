"""Finds the ranks that a running job keeps waiting for.

Ranks that work in step take equally long over each step, so one that computes for longer waits for
less. A straggler is a process that waits clearly less than most of its job, and at which a chain of
waits for programs ends. A slow network makes all ranks wait alike, and so blames none.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple, TypeVar

from uccl_bench.monitor.reports import Peer, Report, Waits

LATE_SHARE = 0.1  # of the time; healthy ranks differ by less
_RECENT_NS_MIN = 15 * 10**8  # less than this says nothing of a typical step
_DEVIATIONS = 3.5  # A difference must also stand out this far from the noise of sampling.

_Process = tuple[str, str, int, int]
_Node = TypeVar("_Node")


class Straggler(NamedTuple):
    engines: list[Report]  # of one process
    share: float  # of the time, for which the others wait longer than it does
    direct: int  # how many processes wait for it
    indirect: int  # and how many more wait for those
    on_gpu: bool  # its CPU is on time: it has posted receives, but sends nothing


def find(reports: Sequence[Report]) -> list[Straggler]:
    """The stragglers of every job in the reports, with the latest first."""
    found = [each for job in _jobs(_measured(reports)) for each in _stragglers(job)]
    return sorted(found, key=lambda straggler: -straggler.share)


def longest_unseen_wait(reports: Sequence[Report]) -> tuple[Peer, float] | None:
    """The peer without a report whose program is waited for most, and that share of the time."""
    seen = {report.key for report in reports}
    waits = [
        (peer, report.share(peer.recent_waits.program_ns))
        for report in _measured(reports)
        for peer in report.peers
        if peer.key not in seen and not peer.ended
    ]
    longest = max(waits, key=lambda wait: wait[1], default=None)
    return longest if longest and longest[1] >= LATE_SHARE else None


def reachable(starts: Iterable[_Node], links: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    reached = frontier = set(starts)
    while frontier := {other for each in frontier for other in links.get(each, ())} - reached:
        reached = reached | frontier
    return reached


def _measured(reports: Sequence[Report]) -> list[Report]:
    # Without a communicator, engines need not work in step.
    return [
        report
        for report in reports
        if report.condition in ("running", "idle")
        and report.groups
        and report.recent_ns >= _RECENT_NS_MIN
    ]


def _process(report: Report) -> _Process:
    return report.name.partition("/")[0], report.boot, report.pid_namespace, report.pid


def _jobs(reports: Sequence[Report]) -> Iterator[dict[_Process, list[Report]]]:
    """Each set of processes that talk to each other, with their engines."""
    process_of = {report.key: _process(report) for report in reports}
    engines: dict[_Process, list[Report]] = defaultdict(list)
    links: dict[_Process, set[_Process]] = defaultdict(set)
    for report in reports:
        own = process_of[report.key]
        engines[own].append(report)
        for peer in report.peers:
            if not peer.ended and (other := process_of.get(peer.key)):
                links[own].add(other)
                links[other].add(own)
    while engines:
        members = reachable([next(iter(engines))], links)
        yield {process: engines.pop(process) for process in sorted(members)}


def _stragglers(job: dict[_Process, list[Report]]) -> list[Straggler]:
    # A rank that has posted nothing is certainly not waiting, so that evidence comes first.
    if found := list(_chain_ends(job, on_gpu=False)):
        return found
    # Receives tell of a late GPU only if the job's CPUs do run ahead of their GPUs.
    early = median_high(_shares(job, lambda waits: waits.early_ns).values())
    return list(_chain_ends(job, on_gpu=True)) if early >= LATE_SHARE / 2 else []


def _shares(
    job: dict[_Process, list[Report]], time_ns: Callable[[Waits], int]
) -> dict[_Process, float]:
    return {
        process: max(report.share(time_ns(report.recent_waits)) for report in engines)
        for process, engines in job.items()
    }


def _chain_ends(job: dict[_Process, list[Report]], on_gpu: bool) -> Iterator[Straggler]:
    """With `on_gpu`, receives that were posted early do not count as waits."""

    def early_ns(waits: Waits) -> int:
        return 0 if on_gpu else waits.early_ns

    waiting = _shares(job, lambda waits: waits.held_up_ns + early_ns(waits))
    typical = median_high(waiting.values())
    process_of = {report.key: process for process, engines in job.items() for report in engines}
    glances = median_high(report.recent_glances for engines in job.values() for report in engines)
    least = max(LATE_SHARE, _DEVIATIONS * math.sqrt(typical * (1 - typical) / max(1, glances)))
    late = {process for process in job if typical - waiting[process] >= least}

    waiters: dict[_Process, set[_Process]] = defaultdict(set)
    for process in job.keys() - late:
        for report in job[process]:
            for peer in report.peers:
                share = report.share(peer.recent_waits.program_ns + early_ns(peer.recent_waits))
                if peer.key in process_of and share >= LATE_SHARE / 2:
                    waiters[process_of[peer.key]].add(process)
    for process in sorted(late & waiters.keys()):
        direct, held_up = len(waiters[process]), len(reachable([process], waiters)) - 1
        yield Straggler(job[process], typical - waiting[process], direct, held_up - direct, on_gpu)
