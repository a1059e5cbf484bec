"""Names the culprit, from what each engine says of itself and of its peers.

One fault makes every rank of a job wait, so most complaints are echoes. Silence is weighed by the
number of witnesses, and a chain of waits is followed to the engine that waits for nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from uccl_bench.monitor.reports import Key, Peer, Report

_NAMED_MAX = 4
_CONDITIONS = {
    "stopped": "its process is stopped, by a signal or a debugger",
    "hung": "it is alive, but no longer reports: it is frozen or hung",
    "dead": "its process died without closing",
}


class Finding(NamedTuple):
    kind: Literal["failed", "network", "slow", "deadlock"]
    culprits: list[Key]
    text: str


def judge(reports: Sequence[Report]) -> list[Finding]:
    """The likeliest cause comes first. A healthy job has none."""
    case = _Case(reports)
    findings = [*case.own_failures(), *case.silences(), *case.blockages(), *case.departures()]
    findings += case.waits({key for finding in findings for key in finding.culprits})
    return findings or list(case.first_error())


class _Case:
    def __init__(self, reports: Sequence[Report]) -> None:
        self.reports = {report.key: report for report in reports}
        self.testimony = [(r, peer) for r in reports if not r.is_frozen for peer in r.peers]
        self.titles = {peer.key: f"{peer.name} at {peer.address}" for _, peer in self.testimony}
        self.titles |= {report.key: report.title for report in reports}
        self.accusers: dict[Key, set[Key]] = defaultdict(set)
        for report, peer in self.testimony:
            if peer.silent or peer.ended in ("silent", "unreachable", "broken"):
                self.accusers[peer.key].add(report.key)

    def names(self, keys: Iterable[Key]) -> str:
        titles = sorted((self.titles[key] for key in keys), key=lambda title: (len(title), title))
        more = f" and {len(titles) - _NAMED_MAX} more" if len(titles) > _NAMED_MAX else ""
        return ", ".join(titles[:_NAMED_MAX]) + more

    def weight(self, key: Key) -> int:
        return len(self.accusers.get(key, ()))

    def is_cut_off(self, key: Key) -> bool:
        return any(key in self.accusers.get(other, ()) for other in self.accusers.get(key, ()))

    def is_self_evident(self, key: Key) -> bool:
        report = self.reports.get(key)
        return report is not None and (report.is_frozen or bool(report.device_error))

    def own_failures(self) -> Iterator[Finding]:
        for key, report in sorted(self.reports.items(), key=lambda item: -self.weight(item[0])):
            # A dead engine that nobody misses belongs to an earlier job.
            if self.is_self_evident(key) and (report.condition != "dead" or self.weight(key)):
                why = report.device_error or _CONDITIONS[report.condition]
                yield Finding("failed", [key], f"{report.title}: {why}")

    def silences(self) -> Iterator[Finding]:
        def order(key: Key) -> tuple[bool, int]:
            # One that dumped an error of its own probably fell silent by exiting on it.
            return key in self.reports and bool(self.reports[key].error), -self.weight(key)

        for key in sorted(self.accusers, key=order):
            # An engine that is cut off finds everybody silent.
            witnesses = {
                witness
                for witness in self.accusers[key]
                if self.weight(witness) <= self.weight(key) or not self.is_cut_off(witness)
            }
            if not witnesses or self.is_self_evident(key):
                continue
            other = min(witnesses)
            if len(witnesses) == 1 and key in self.accusers.get(other, ()):
                if key < other:
                    text = "cannot hear each other: a link between them is down"
                    pair = f"{self.titles[key]} and {self.titles[other]}"
                    yield Finding("network", [key, other], f"{pair} {text}")
                continue
            why = "its process died or was stopped, or its link is down"
            if self.is_cut_off(key):
                why = "it ran but heard nobody either, so its link is down"
            text = f"{self.titles[key]} is silent to {self.names(witnesses)}: {why}"
            yield Finding("failed", [key], text)

    def blockages(self) -> Iterator[Finding]:
        pairs = {
            frozenset((report.key, peer.key))
            for report, peer in self.testimony
            if peer.ended == "undelivered" or peer.state == "stalled"
        }
        pairs = {pair for pair in pairs if not any(map(self.is_self_evident, pair))}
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

    def departures(self) -> Iterator[Finding]:
        left: dict[Key, set[Key]] = defaultdict(set)
        for report, peer in self.testimony:
            own = self.reports.get(peer.key)
            if peer.ended == "closed" and peer.name in report.error and not (own and own.error):
                left[peer.key].add(report.key)
        for key, waiting in sorted(left.items(), key=lambda item: -len(item[1])):
            text = f"{self.titles[key]} shut down while {self.names(waiting)} still needed it"
            yield Finding("failed", [key], f"{text}; see its log")

    def waits(self, blamed: set[Key]) -> Iterator[Finding]:
        waiters: dict[Key, dict[Key, Peer]] = defaultdict(dict)
        for report, peer in self.testimony:
            if peer.state == "slow":
                waiters[peer.key][report.key] = peer
        waiting = {key for direct in waiters.values() for key in direct}
        excused = blamed.union(*self.accusers.values())
        excused |= {report.key for report, peer in self.testimony if peer.state == "stalled"}

        def behind(keys: Iterable[Key]) -> set[Key]:
            reached = edge = set(keys)
            while edge := {w for key in edge for w in waiters.get(key, ())} - reached:
                reached = reached | edge
            return reached

        ends = [key for key in waiters if key not in waiting and key not in excused]
        for key in sorted(ends, key=lambda key: -len(behind([key]))):
            longest = max(waiters[key].values(), key=lambda peer: peer.waited_ns)
            act = "sent a message" if longest.waiting_for == "message" else "posted a buffer"
            yield Finding(
                "slow",
                [key],
                f"{self.titles[key]} answers, but for {longest.waited_ns / 1e9:.0f} s its program "
                f"has not {act}. It holds up {self.names(behind([key]) - {key})}",
            )
        stuck = waiting - behind([*ends, *excused])
        while idle := {key for key in stuck if not stuck.intersection(waiters.get(key, ()))}:
            stuck -= idle
        if stuck:
            text = "wait for each other: check that all make the same calls in the same order"
            yield Finding("deadlock", sorted(stuck), f"{self.names(stuck)} {text}")

    def first_error(self) -> Iterator[Finding]:
        failed = [report for report in self.reports.values() if report.error]
        if failed:
            first = min(failed, key=lambda report: report.time_ns)
            yield Finding("failed", [], f"the earliest dump, of {first.title}, says: {first.error}")
