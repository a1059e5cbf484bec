"""Names the culprit, from what each engine says of itself and of its peers.

One fault makes every rank of a job wait, so most of what engines report is only its consequence.
A silent engine is the likelier culprit the more engines find it silent, and a chain of waits is
followed to the engine that waits for nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Literal, NamedTuple

from uccl_bench import units
from uccl_bench.monitor import stragglers
from uccl_bench.monitor.reports import Key, Peer, Port, Report

_NAMED_MAX = 4  # engines in one sentence, so that a finding stays readable
_COMPUTING_NS = 20 * 10**9  # GPUs may all compute for this long, with their receives posted
# Queues come and go, so in a busy, healthy fabric about one path in a hundred looks slow.
_SLOW_PATHS_SHARE, _SLOW_PATHS_MIN = 0.03, 6  # of all engines' paths together
_SLOW_PATHS_TO_ONE = 8  # or this many between two engines
_CONDITIONS = {
    "stopped": "its process is stopped, by a signal or a debugger",
    "hung": "it is alive, but no longer reports: it is frozen or hung",
    "dead": "its process died without closing",
}


class Finding(NamedTuple):
    kind: Literal["failed", "network", "slow", "deadlock", "straggler", "path", "port"]
    culprits: list[Key]
    text: str


def diagnose(reports: Sequence[Report]) -> list[Finding]:
    """Returns the findings, with the likeliest cause first. A healthy job has none."""
    job = _Job(reports)
    findings = [*job.own_failures(), *job.silent_engines()]
    findings += [*job.blocked_links(), *job.early_exits()]
    findings += job.wait_chains({key for finding in findings for key in finding.culprits})
    findings = findings or [*job.first_error()]
    # A job that has failed or stalled waits for that reason, and not for a straggler.
    findings = findings or [*job.stragglers()]
    return [*findings, *job.unnoticed_deaths(), *job.slow_paths(), *job.failed_ports()]


def _move(report: Report, port: Port) -> str:
    used = report.ports_of(
        route for peer in report.peers if not peer.ended for route in peer.routes
    )
    why = port.error or f"{port.name} gets no answers"
    others = " and ".join(each.name for each in used if each != port)
    return f"{why}, so its traffic goes by {others}" if others else why


class _Job:
    """The reports of a job's engines. Each generator looks for one kind of cause."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.reports = {report.key: report for report in reports}
        # What the engines that still run say of their peers.
        self.views = [(r, peer) for r in reports if not r.is_frozen for peer in r.peers]
        self.titles = {peer.key: peer.title for _, peer in self.views}
        self.titles |= {report.key: report.title for report in reports}
        # For each engine, the engines that get no answer from it.
        self.silent_to: dict[Key, set[Key]] = defaultdict(set)
        for report, peer in self.views:
            if peer.silent or peer.ended in ("died", "silent", "unreachable", "broken"):
                self.silent_to[peer.key].add(report.key)

    def names(self, keys: Iterable[Key]) -> str:
        titles = sorted((self.titles[key] for key in keys), key=lambda title: (len(title), title))
        more = f" and {len(titles) - _NAMED_MAX} more" if len(titles) > _NAMED_MAX else ""
        return ", ".join(titles[:_NAMED_MAX]) + more

    def silence_count(self, key: Key) -> int:
        return len(self.silent_to.get(key, ()))

    def is_cut_off(self, key: Key) -> bool:
        """Whether the engine and some other engine are each silent to the other."""
        return any(key in self.silent_to.get(other, ()) for other in self.silent_to.get(key, ()))

    def reports_own_failure(self, key: Key) -> bool:
        """Whether its own report shows that the engine does not run, or that its device failed."""
        report = self.reports.get(key)
        return report is not None and (report.is_frozen or bool(report.device_error))

    def died_unnoticed(self, key: Key) -> bool:
        return self.reports[key].condition == "dead" and not self.silence_count(key)

    def unnoticed_deaths(self) -> Iterator[Finding]:
        """These may be from an earlier job, so they explain nothing else."""
        if dead := [key for key in self.reports if self.died_unnoticed(key)]:
            age = min(self.reports[key].age_ns for key in dead) / 1e9
            text = f"{self.names(dead)} died without closing; the last report is {age:,.0f} s old"
            yield Finding("failed", dead, text)

    def own_failures(self) -> Iterator[Finding]:
        for key in sorted(self.reports, key=self.silence_count, reverse=True):
            report = self.reports[key]
            if self.reports_own_failure(key) and not self.died_unnoticed(key):
                why = report.device_error or _CONDITIONS[report.condition]
                yield Finding("failed", [key], f"{report.title}: {why}")

    def silent_engines(self) -> Iterator[Finding]:
        def order(key: Key) -> tuple[bool, int]:
            # An engine that dumped an error probably exited because of it, so it comes last.
            return key in self.reports and bool(self.reports[key].error), -self.silence_count(key)

        for key in sorted(self.silent_to, key=order):
            # An engine that is cut off finds everybody silent, so its view does not count.
            observers = {
                observer
                for observer in self.silent_to[key]
                if self.silence_count(observer) <= self.silence_count(key)
                or not self.is_cut_off(observer)
            }
            if not observers or self.reports_own_failure(key):
                continue
            other = min(observers)
            if len(observers) == 1 and key in self.silent_to.get(other, ()):
                if key < other:
                    text = "cannot hear each other: a link between them is down"
                    pair = f"{self.titles[key]} and {self.titles[other]}"
                    yield Finding("network", [key, other], f"{pair} {text}")
                continue
            why = "its process died or was stopped, or its link is down"
            if self.is_cut_off(key):
                why = "it ran but heard nobody either, so its link is down"
            text = f"{self.titles[key]} is silent to {self.names(observers)}: {why}"
            yield Finding("failed", [key], text)

    def blocked_links(self) -> Iterator[Finding]:
        pairs = {
            frozenset((report.key, peer.key))
            for report, peer in self.views
            if peer.ended == "undelivered" or peer.state == "stalled"
        }
        pairs = {pair for pair in pairs if not any(map(self.reports_own_failure, pair))}
        # The engine that is in the most stalled pairs is blamed for them all.
        while pairs:
            key, count = Counter(sorted(key for pair in pairs for key in pair)).most_common(1)[0]
            others = {other for pair in pairs if key in pair for other in pair} - {key} or {key}
            pairs = {pair for pair in pairs if key not in pair}
            yield Finding(
                "network",
                [key] if count > 1 else sorted({key, *others}),
                f"data does not get through between {self.titles[key]} and {self.names(others)}, "
                "though they answer: check the MTU of the links on the way",
            )

    def early_exits(self) -> Iterator[Finding]:
        left: dict[Key, set[Key]] = defaultdict(set)
        for report, peer in self.views:
            own = self.reports.get(peer.key)
            if peer.ended == "closed" and peer.name in report.error and not (own and own.error):
                left[peer.key].add(report.key)
        for key, waiting in sorted(left.items(), key=lambda item: -len(item[1])):
            text = f"{self.titles[key]} shut down while {self.names(waiting)} still needed it"
            yield Finding("failed", [key], f"{text}; see its log")

    def slow_views(self) -> list[tuple[Report, Peer]]:
        """Waits for a program. An early receive counts if nothing else explains why a job waits."""
        slow = [(report, peer) for report, peer in self.views if peer.state == "slow"]
        certain = [(report, peer) for report, peer in slow if not peer.early]
        return certain or [view for view in slow if view[1].waited_ns >= _COMPUTING_NS]

    def wait_chains(self, blamed: set[Key]) -> Iterator[Finding]:
        waiters: dict[Key, dict[Key, Peer]] = defaultdict(dict)
        for report, peer in self.slow_views():
            waiters[peer.key][report.key] = peer
        waiting = {key for own_waiters in waiters.values() for key in own_waiters}
        explained = blamed.union(*self.silent_to.values())
        explained |= {report.key for report, peer in self.views if peer.state == "stalled"}

        def held_up_by(keys: Iterable[Key]) -> set[Key]:
            return stragglers.reachable(keys, waiters)

        chain_ends = [key for key in waiters if key not in waiting and key not in explained]
        for key in sorted(chain_ends, key=lambda key: -len(held_up_by([key]))):
            longest = max(waiters[key].values(), key=lambda peer: peer.waited_ns)
            act = "sent a message" if longest.waiting_for == "message" else "posted a buffer"
            yield Finding(
                "slow",
                [key],
                f"{self.titles[key]} answers, but for {longest.waited_ns / 1e9:.0f} s its program "
                f"has not {act}. It holds up {self.names(held_up_by([key]) - {key})}"
                + (f" in {longest.waiting_in.call_title}" if longest.waiting_in else ""),
            )
        # All other waits lead to a cycle. Drop the engines that only wait for it from outside.
        stuck = waiting - held_up_by([*chain_ends, *explained])
        while off_cycle := {key for key in stuck if stuck.isdisjoint(waiters.get(key, ()))}:
            stuck -= off_cycle
        if stuck:
            text = "wait for each other: check that all make the same calls in the same order"
            calls = {
                f"{self.titles[waiter]} is in {peer.waiting_in.call_title}"
                for key in stuck
                for waiter, peer in waiters[key].items()
                if waiter in stuck and peer.waiting_in
            }
            text = ". ".join([f"{self.names(stuck)} {text}", *sorted(calls)[:_NAMED_MAX]])
            yield Finding("deadlock", sorted(stuck), text)

    def stragglers(self) -> Iterator[Finding]:
        found = stragglers.find([*self.reports.values()])
        for late in found:
            first = late.engines[0]
            seconds = first.recent_ns / 1e9
            text = (
                f"{first.title} is late: the others wait for it {late.share:.0%} of the time, or "
                f"{late.share * seconds:.1f} s of the last {seconds:.1f} s. It holds up "
                f"{late.direct} directly"
            )
            if late.indirect:
                text += f", and {late.indirect} more through them"
            if late.on_gpu:
                text += ". It posts its receives on time, so look at its GPU"
            if late.on_gpu and len(found) > 1:
                text += ", or at the late rank whose data it passes on"
            yield Finding("straggler", [report.key for report in late.engines], text)

    def slow_paths(self) -> Iterator[Finding]:
        """One finding covers all engines, since a slow spine lies between most of them."""
        views = [(r, peer) for r, peer in self.views if not (peer.ended or r.is_resting)]
        used = sum(peer.paths for _, peer in views)
        views = [(report, peer) for report, peer in views if peer.slow_paths]
        peers = [peer for _, peer in views]
        slow = sum(len(peer.slow_paths) for peer in peers)
        is_widespread = slow >= max(_SLOW_PATHS_MIN, _SLOW_PATHS_SHARE * used)
        if not is_widespread and all(len(peer.slow_paths) < _SLOW_PATHS_TO_ONE for peer in peers):
            return
        lossy = sum(len({*peer.slow_paths} & {*peer.quarantined}) for peer in peers)
        text = f"{slow} of {used} paths "
        if 2 * lossy > slow:
            text += "lose their packets"
        else:
            delay = units.format_seconds(median(peer.slow_paths_delay_ns for peer in peers) / 1e9)
            usual = units.format_seconds(median(peer.other_paths_delay_ns for peer in peers) / 1e9)
            text += f"are slow, with a delay of {delay} against {usual} on the others"
        report, peer = max(views, key=lambda view: len(view[1].slow_paths))
        text += f". They lead from {report.name} to {peer.name}"
        if len(views) > 1:
            text += f", and between {len(views) - 1} more pairs"
        yield Finding("path", [], f"{text}. Traffic avoids them; check the spines and uplinks")

    def failed_ports(self) -> Iterator[Finding]:
        """Ports that a job has outlived. A peer's is blamed if the engine's own still works."""
        blamed: dict[tuple[Key, str], set[Key]] = defaultdict(set)  # to the engines that left it
        for report, peer in self.views:
            for route in () if peer.ended else peer.failed_routes:
                if report.ports[route.port] not in report.failed_ports:
                    blamed[peer.key, route.address].add(report.key)
        for report in self.reports.values():
            for port in () if self.reports_own_failure(report.key) else report.failed_ports:
                blamed.pop((report.key, port.address), None)
                yield Finding("port", [report.key], f"{report.title}: {_move(report, port)}")
        for (key, address), others in sorted(blamed.items()):
            text = f"{self.titles[key]} does not answer at {address}, so {self.names(others)}"
            yield Finding("port", [key], f"{text} moved to another of its ports")

    def first_error(self) -> Iterator[Finding]:
        failed = [report for report in self.reports.values() if report.error]
        if failed:
            first = min(failed, key=lambda report: report.time_ns)
            yield Finding("failed", [], f"the earliest dump, of {first.title}, says: {first.error}")
