"""Reports in Prometheus's text format."""

import grp
import os
import tempfile
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import get_args

from uccl_bench.errors import UsageError
from uccl_bench.monitor import stragglers
from uccl_bench.monitor.reports import Condition, Peer, Port, Report, Survey

_Labels = dict[str, str]
_Sample = tuple[_Labels, float]

# Each row has a metric, its field in the report, and its meaning. The end of a metric's name gives
# its type and unit.
_ENGINE = (
    ("report_timestamp_seconds", "time_ns", "When the engine last reported"),
    ("waiting_seconds_total", "waits.held_up_ns", "Time spent waiting for any peer"),
    ("early_receive_seconds_total", "waits.early_ns", "Time with only NCCL's early receives"),
    ("flows", "flows", "Open flows"),
    ("queue_pairs", "queue_pairs", "RDMA queue pairs"),
    ("credit_budget_chunks", "budget_chunks", "Credit that may be outstanding"),
    ("sent_packets_total", "packets_sent", "Packets sent"),
    ("received_packets_total", "packets_received", "Packets received"),
    ("malformed_packets_total", "packets_malformed", "Packets dropped as malformed"),
    ("unknown_packets_total", "packets_unknown", "Packets without a live session's id"),
    ("send_errors_total", "send_errors", "Packets that this host refused to send"),
    ("failed_peers_total", "peers_failed", "Sessions that ended in failure"),
    ("failovers_total", "failovers", "Times that traffic to a peer left a port that had failed"),
    ("failbacks_total", "failbacks", "Times that it went back"),
)
_PORT = (
    ("spare", "spare", "1 if the port is used only when others fail"),
    ("sent_bytes_total", "bytes_sent", "Chunks' payload sent, with resends"),
    ("received_bytes_total", "bytes_received", "Chunks' payload received, with duplicates"),
)
_PEER = (
    ("sent_bytes_total", "bytes_sent", "Payload sent, without resends"),
    ("received_bytes_total", "bytes_received", "Payload received"),
    ("sent_chunks_total", "chunks_sent", "Chunks sent, without resends"),
    ("resent_chunks_total", "chunks_resent", "Chunks sent again"),
    ("duplicate_packets_total", "duplicates", "Packets that had arrived before"),
    ("credit_waits_total", "credit_waits", "Times that sending ran out of credit"),
    ("pending_requests", "pending", "Unfinished requests"),
    ("wait_seconds", "waited_ns", "How long a request has made no progress"),
    ("program_wait_seconds_total", "waits.program_ns", "Time spent waiting for the peer's program"),
    ("credit_wait_seconds_total", "waits.credit_ns", "Time spent waiting for its credit"),
    ("network_wait_seconds_total", "waits.network_ns", "Time spent waiting for the network"),
    ("early_receive_seconds_total", "waits.early_ns", "Time with only NCCL's early receives"),
    ("silence_seconds", "silence_ns", "How long probes have gone unanswered"),
    ("base_rtt_seconds", "rtt_ns", "The round trip without queueing"),
    ("queueing_delay_seconds", "delay_ns", "Smoothed one-way queueing delay"),
    ("slowest_path_delay_seconds", "slowest_delay_ns", "Queueing delay on the slowest path"),
    ("window_chunks", "window_chunks", "The congestion window"),
    ("paths", "paths", "Paths that have been used"),
    ("slow_paths", "slow_paths", "Paths that keep delaying or losing packets"),
    ("quarantined_paths", "quarantined", "Paths that are set aside after a loss"),
    ("failed_routes", "failed_routes", "Pairs of ports that traffic has left"),
    ("pipes", "pipes", "Queue pairs that carry data to the peer"),
    ("fenced_pipes_total", "pipes_fenced", "Queue pairs replaced because they stalled or broke"),
)


def exposition(found: Survey) -> str:
    return "".join(f"{line}\n" for line in _lines(found))


def _lines(found: Survey) -> Iterator[str]:
    engines = [(_labels(report), report) for report in found.reports]
    peers = [
        (labels | {"peer": peer.name, "peer_id": peer.id}, peer)
        for labels, report in engines
        for peer in report.peers
        if peer.state != "closed" and report.condition != "dead"
    ]
    yield from _family("skipped_reports", "Notes on unreadable files", [({}, len(found.skipped))])
    yield from _family(
        "engine_state",
        "1 for the engine's state",
        (
            (labels | {"state": state}, report.condition == state)
            for labels, report in engines
            for state in get_args(Condition)
        ),
    )
    for name, field, meaning in _ENGINE:
        yield from _family(name, meaning, ((tags, _value(r, field)) for tags, r in engines))
    late = {r.key: each.share for each in stragglers.find(found.reports) for r in each.engines}
    yield from _family(
        "straggler_ratio",
        "The share of recent time for which the others wait for this rank",
        ((labels, late.get(report.key, 0)) for labels, report in engines),
    )
    ports = [
        (labels | {"port": port.name}, port, port in report.failed_ports)
        for labels, report in engines
        for port in report.ports
    ]
    yield from _family(
        "port_failed", "1 if the port does not work", ((tags, bad) for tags, _, bad in ports)
    )
    for name, field, meaning in _PORT:
        samples = ((tags, _value(port, field)) for tags, port, _ in ports)
        yield from _family(f"port_{name}", meaning, samples)
    states = ((labels | {"state": peer.state}, 1) for labels, peer in peers)
    yield from _family("peer_state", "1, with the peer's state as a label", states)
    for name, field, meaning in _PEER:
        yield from _family(f"peer_{name}", meaning, ((tags, _value(p, field)) for tags, p in peers))


def _labels(report: Report) -> _Labels:
    rank = {} if report.rank is None else {"rank": str(report.rank)}
    return {"engine": report.name, "engine_id": report.id, "pid": str(report.pid), **rank}


def _value(source: Report | Port | Peer, field: str) -> float:
    value: int | list[object] = attrgetter(field)(source)
    if isinstance(value, list):
        return len(value)
    return value / 1e9 if field.endswith("_ns") else value


def _family(name: str, meaning: str, samples: Iterable[_Sample]) -> Iterator[str]:
    name = f"uccl_py_{name}"
    yield f"# HELP {name} {meaning}."
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        # A report's text is printable already, so it has no line breaks.
        quoted = (text.replace("\\", "\\\\").replace('"', '\\"') for text in labels.values())
        pairs = ",".join(f'{key}="{text}"' for key, text in zip(labels, quoted, strict=True))
        number = value + 0  # turns True into 1
        yield f"{name}{{{pairs}}} {number}" if pairs else f"{name} {number}"


def group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        if name.isdecimal() and int(name) < 2**32 - 1:
            return int(name)
        raise UsageError(f"this host has no group {name!r}; give its number") from None


def replace_file(path: Path, text: str, group: int | None) -> None:
    """Replaces the file whole, so a collector never sees half. Only owner and group may read it."""
    descriptor, temporary = tempfile.mkstemp(
        dir=path.parent, prefix=f".{path.name}.", suffix=".new"
    )
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            if group is not None:
                try:
                    os.fchown(descriptor, -1, group)
                except PermissionError:
                    raise UsageError(f"this user is not in the group {group}; see `id`") from None
                os.fchmod(descriptor, 0o640)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
