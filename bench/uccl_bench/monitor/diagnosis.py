"""Names the culprit, from what each engine says of itself and of its peers.

One fault makes every rank of a job wait, so most of what engines report is only its consequence.
A silent engine is the likelier culprit the more engines find it silent, and a chain of waits is
followed to the engine that waits for nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from uccl_bench.monitor.reports import Key, Peer, Port, Report

_NAMED_MAX = 4  # engines in one sentence, so that a finding stays readable
_CONDITIONS = {
    "stopped": "its process is stopped, by a signal or a debugger",
    "hung": "it is alive, but no longer reports: it is frozen or hung",
    "dead": "its process died without closing",
}


class Finding(NamedTuple):
    kind: Literal["failed", "network", "slow", "deadlock", "port"]
    culprits: list[Key]
    text: str


def diagnose(reports: Sequence[Report]) -> list[Finding]:
    """Returns the findings, with the likeliest cause first. A healthy job has none."""
    job = _Job(reports)
    findings = [*job.own_failures(), *job.silent_engines()]
    findings += [*job.blocked_links(), *job.early_exits()]
    findings += job.wait_chains({key for finding in findings for key in finding.culprits})
    return [*(findings or job.first_error()), *job.failed_ports()]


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
        self.titles = {peer.key: f"{peer.name} at {peer.address}" for _, peer in self.views}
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

    def own_failures(self) -> Iterator[Finding]:
        for key in sorted(self.reports, key=self.silence_count, reverse=True):
            report = self.reports[key]
            is_from_earlier_job = report.condition == "dead" and not self.silence_count(key)
            if self.reports_own_failure(key) and not is_from_earlier_job:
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

    def wait_chains(self, blamed: set[Key]) -> Iterator[Finding]:
        waiters: dict[Key, dict[Key, Peer]] = defaultdict(dict)
        for report, peer in self.views:
            if peer.state == "slow":
                waiters[peer.key][report.key] = peer
        waiting = {key for own_waiters in waiters.values() for key in own_waiters}
        explained = blamed.union(*self.silent_to.values())
        explained |= {report.key for report, peer in self.views if peer.state == "stalled"}

        def held_up_by(keys: Iterable[Key]) -> set[Key]:
            reached = frontier = set(keys)
            while frontier := {w for key in frontier for w in waiters.get(key, ())} - reached:
                reached = reached | frontier
            return reached

        chain_ends = [key for key in waiters if key not in waiting and key not in explained]
        for key in sorted(chain_ends, key=lambda key: -len(held_up_by([key]))):
            longest = max(waiters[key].values(), key=lambda peer: peer.waited_ns)
            act = "sent a message" if longest.waiting_for == "message" else "posted a buffer"
            yield Finding(
                "slow",
                [key],
                f"{self.titles[key]} answers, but for {longest.waited_ns / 1e9:.0f} s its program "
                f"has not {act}. It holds up {self.names(held_up_by([key]) - {key})}",
            )
        # All other waits lead to a cycle. Drop the engines that only wait for it from outside.
        stuck = waiting - held_up_by([*chain_ends, *explained])
        while off_cycle := {key for key in stuck if stuck.isdisjoint(waiters.get(key, ()))}:
            stuck -= off_cycle
        if stuck:
            text = "wait for each other: check that all make the same calls in the same order"
            yield Finding("deadlock", sorted(stuck), f"{self.names(stuck)} {text}")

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
