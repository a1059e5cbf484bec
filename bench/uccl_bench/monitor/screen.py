"""What `uccl-bench top` shows: findings, then engines and their ports, then peers with the worst first."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from uccl_bench import units
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import FORMAT, Key, Peer, Port, Report, State, Survey

_FINDINGS_MAX = 8  # leaves room on the screen for the tables
_ENGINE_COLUMNS = ("engine", "rank", "program", "wire", "state", "age", "flows", "strays", "error")
_PORT_COLUMNS = ("engine", "port", "address", "state", "peers", "sent", "received", "error")
_PEER_COLUMNS = (
    *("engine", "peer", "state", "send", "receive"),
    *("credit waits", "resent", "paths", "delay", "waits for"),
)
_WAITS = {
    "message": "it to send",
    "buffer": "it to post",
    "credit": "credit",
    "pipe": "a queue pair",
    "delivery": "our data to arrive",
    "arrival": "its data",
    "greeting": "an answer",
}
_ENDINGS = {
    "closed": "",
    "died": "its process died",
    "silent": "timed out",
    "unreachable": "never answered",
    "undelivered": "our data never arrived",
    "reset": "it gave this end up",
    "broken": "protocol error, or no memory",
    "device": "our device failed",
}


def lines(found: Survey, rows: int) -> Iterator[str]:
    """The lines of the screen, with at most `rows` rows in each table."""
    findings = diagnose(found.reports)
    for index, finding in enumerate(findings[:_FINDINGS_MAX]):
        yield f"{'also' if index else 'culprit'} ({finding.kind}): {finding.text}"
    for note in found.skipped[:_FINDINGS_MAX]:
        yield f"skipped {note}"
    if not found.reports:
        yield "No engine is reporting. One starts when a job first uses the network."
        return
    if not findings:
        yield "Nothing is failed or stalled."
    reports = sorted(found.reports, key=lambda r: (not r.is_frozen, not r.error))
    yield from _table(
        _ENGINE_COLUMNS, [_engine_row(report) for report in reports[:rows]], len(reports)
    )
    ports = [_port_row(r, port) for r in reports if len(r.ports) > 1 for port in r.ports]
    ports.sort(key=lambda row: "failed" not in row)
    yield from _table(_PORT_COLUMNS, ports[:rows], len(ports))
    labels = {report.key: _label(report) for report in reports}
    pairs = [(report, peer) for report in found.reports for peer in report.peers]
    states = get_args(State)
    pairs.sort(key=lambda pair: (pair[0].is_frozen, states.index(pair[1].state)))
    cells = [_peer_row(report, peer, labels) for report, peer in pairs[:rows]]
    yield from _table(_PEER_COLUMNS, cells, len(pairs))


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


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], total: int) -> Iterator[str]:
    if not rows:
        return
    yield ""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for cells in ([title.upper() for title in titles], *rows):
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
    if total > len(rows):
        yield f"and {total - len(rows)} more; see --rows"


def _label(report: Report) -> str:
    return f"{report.name}:{report.pid}"


def _engine_row(report: Report) -> list[str]:
    age = max(0, time.time_ns() - report.time_ns) / 1e9
    return [
        _label(report),
        "-" if report.rank is None else str(report.rank),
        report.program,
        report.wire,
        report.condition,
        f"{age:.0f} s",
        str(report.flows),
        str(report.packets_malformed + report.packets_unknown),
        report.device_error or report.error,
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
        port.error,
    ]


def _rate(report: Report, bytes_per_second: int) -> str:
    if report.is_frozen or not bytes_per_second:
        return "-"
    return units.format_rate(float(f"{8 * bytes_per_second:.3g}"))


def _peer_row(report: Report, peer: Peer, labels: dict[Key, str]) -> list[str]:
    paths = f"{max(0, peer.paths - len(peer.quarantined))}/{peer.paths}"
    why = _ENDINGS.get(peer.ended, peer.ended)
    if peer.waiting_for:
        why = f"{_WAITS.get(peer.waiting_for, peer.waiting_for)}, {peer.waited_ns / 1e9:.0f} s"
    return [
        labels[report.key],
        labels.get(peer.key, peer.name),
        "?" if report.is_frozen else peer.state,
        _rate(report, peer.send_rate),
        _rate(report, peer.receive_rate),
        str(peer.credit_waits),
        f"{peer.chunks_resent / max(1, peer.chunks_sent):.2%}",
        paths + (f", {peer.pipes} QPs" if peer.pipes else ""),
        units.format_seconds(peer.delay_ns / 1e9),
        why,
    ]
