"""What `uccl-bench top` shows: findings, then engines, ports and peers, with the worst first."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from uccl_bench import units
from uccl_bench.monitor import layout, stragglers
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import FORMAT, Key, Peer, Port, Report, State, Survey

_FINDINGS_MAX = 8  # leaves room on the screen for the tables
_WIDTH_MIN = 40
_ENGINE_COLUMNS = (
    *("engine", "rank", "state", "waits", "call"),
    *("program", "wire", "age", "flows", "strays"),
)
_PORT_COLUMNS = ("engine", "port", "address", "state", "peers", "sent", "received")
_PEER_COLUMNS = (
    *("engine", "peer", "state", "prog", "cred", "net", "waits for"),
    *("send", "receive", "credit waits", "resent", "paths", "delay"),
)
_STATES = get_args(State)
_WAITS = {
    "message": "it to send",
    "buffer": "it to post",
    "credit": "credit",
    "pipe": "a queue pair",
    "delivery": "delivery",
    "arrival": "its data",
    "greeting": "an answer",
}
_ENDINGS = {
    "closed": "",
    "died": "its process died",
    "silent": "timed out",
    "unreachable": "never answered",
    "undelivered": "data never arrived",
    "reset": "it gave this end up",
    "broken": "protocol or memory",
    "device": "our device failed",
}


def lines(found: Survey, rows: int, width: int = 1000) -> Iterator[str]:
    """The lines of the screen, with at most `rows` rows in each table."""
    width = max(width, _WIDTH_MIN)
    for sentence in _verdict(found):
        yield from layout.wrapped(sentence, width)

    def table(titles: Sequence[str], cells: list[list[str]], keys: int, total: int) -> list[str]:
        more = [f"and {total - rows} more; see --rows"] if total > rows else []
        return [*layout.table(titles, cells, keys, width), *more]

    reports = sorted(found.reports, key=lambda r: (not r.is_frozen, not r.error))
    yield from table(_ENGINE_COLUMNS, [*map(_engine_row, reports[:rows])], 1, len(reports))
    ports = [_port_row(r, port) for r in reports if len(r.ports) > 1 for port in r.ports]
    ports.sort(key=lambda row: "failed" not in row)
    yield from table(_PORT_COLUMNS, ports[:rows], 2, len(ports))
    if errors := [line for report in reports[:rows] for line in _errors(report)]:
        yield from ("", *(line for error in errors for line in layout.wrapped(error, width)))
    labels = {report.key: _label(report) for report in reports}
    pairs = sorted(((r, peer) for r in found.reports for peer in r.peers), key=_worst_first)
    cells = [_peer_row(report, peer, labels) for report, peer in pairs[:rows]]
    yield from table(_PEER_COLUMNS, cells, 2, len(pairs))


def document(found: Survey) -> dict[str, Any]:
    """What `top --json` prints."""
    engines = [
        report.model_dump() | {"peers": [p.model_dump() | {"state": p.state} for p in report.peers]}
        for report in found.reports
    ]
    findings = [
        finding._asdict() | {"culprits": [{"name": n, "id": i} for n, i in finding.culprits]}
        for finding in diagnose(found.reports)
    ]
    return {"format": FORMAT, "findings": findings, "engines": engines, "skipped": found.skipped}


def _verdict(found: Survey) -> Iterator[str]:
    findings = diagnose(found.reports)
    for index, finding in enumerate(findings[:_FINDINGS_MAX]):
        yield f"{'also' if index else 'culprit'} ({finding.kind}): {finding.text}"
    for note in found.skipped[:_FINDINGS_MAX]:
        yield f"skipped {note}"
    if not found.reports:
        yield "No engine is reporting. One starts when a job first uses the network."
    elif not findings:
        yield "Nothing is failed or stalled."
        if unseen := stragglers.longest_unseen_wait(found.reports):
            peer, share = unseen
            yield (
                f"The chain of waits leaves these reports at {peer.name}, which is waited for "
                f"{share:.0%} of the time. To follow it, give all hosts one UCCL_PY_WATCH_DIR."
            )


def _errors(report: Report) -> Iterator[str]:
    errors = [report.device_error or report.error]
    errors += [port.error for port in report.ports if len(report.ports) > 1]
    return (f"{_label(report)}: {error}" for error in dict.fromkeys(errors) if error)


def _worst_first(pair: tuple[Report, Peer]) -> tuple[bool, int, float]:
    report, peer = pair
    waited = report.share(peer.recent_waits.program_ns)
    return report.is_frozen, _STATES.index(peer.state), -waited


def _share(report: Report, recent_ns: int) -> str:
    return "-" if report.is_frozen or not report.recent_ns else f"{report.share(recent_ns):.0%}"


def _label(report: Report) -> str:
    return f"{report.name}:{report.pid}"


def _call(report: Report) -> str:
    """A collective in progress, or else a message. Under NCCL no call is known."""
    calls = [group for group in report.groups if group.call]
    for group in calls:
        if group.number is not None:
            return f"{group.call} {group.number}"
    if calls:
        return calls[0].call
    return "-" if any(group.size for group in report.groups) else ""


def _engine_row(report: Report) -> list[str]:
    return [
        _label(report),
        "-" if report.rank is None else str(report.rank),
        report.condition,
        _share(report, report.recent_waits.held_up_ns),
        _call(report),
        report.program,
        report.wire,
        f"{report.age_ns / 1e9:.0f} s",
        str(report.flows),
        str(report.packets_malformed + report.packets_unknown),
    ]


def _port_row(report: Report, port: Port) -> list[str]:
    peers = sum(port in report.ports_of(peer.routes) for peer in report.peers if not peer.ended)
    state = "spare" if port.spare and not peers else "in use"
    return [
        _label(report),
        port.name,
        port.address,
        "failed" if port in report.failed_ports else state,
        str(peers),
        f"{port.bytes_sent / 1e6:,.0f} MB",
        f"{port.bytes_received / 1e6:,.0f} MB",
    ]


def _rate(report: Report, bytes_per_second: int) -> str:
    if report.is_frozen or not bytes_per_second:
        return "-"
    return units.format_rate(float(f"{8 * bytes_per_second:.3g}"))


def _peer_row(report: Report, peer: Peer, labels: dict[Key, str]) -> list[str]:
    paths = f"{max(0, peer.paths - len({*peer.quarantined, *peer.slow_paths}))}/{peer.paths}"
    why = _ENDINGS.get(peer.ended, peer.ended)
    if peer.waiting_for:
        why = f"{_WAITS.get(peer.waiting_for, peer.waiting_for)}, {peer.waited_ns / 1e9:.0f} s"
    return [
        labels[report.key],
        labels.get(peer.key, peer.name),
        "?" if report.is_frozen else peer.state,
        _share(report, peer.recent_waits.program_ns),
        _share(report, peer.recent_waits.credit_ns),
        _share(report, peer.recent_waits.network_ns),
        why,
        _rate(report, peer.send_rate),
        _rate(report, peer.receive_rate),
        str(peer.credit_waits),
        f"{peer.chunks_resent / max(1, peer.chunks_sent):.2%}",
        "shm" if peer.shared_memory else paths + (f", {peer.pipes} QPs" if peer.pipes else ""),
        units.format_seconds(peer.delay_ns / 1e9),
    ]
