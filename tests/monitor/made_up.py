"""Reports that no engine wrote."""

from uccl_bench.monitor.reports import Peer, Report

SILENT = {"silent": 1}
TIMED_OUT = {"ended": "silent"}
SLOW = {"waiting_for": "message", "waited_ns": 5 * 10**9}
STALLED = {"waiting_for": "delivery", "waited_ns": 5 * 10**9}


def blank(model, host, **values):
    empty = {str: "", int: 0, bool: 0}
    required = {name: f for name, f in model.model_fields.items() if f.is_required()}
    fields = {name: empty.get(field.annotation, []) for name, field in required.items()}
    return fields | {"id": "0", "name": f"host{host}"} | values


def report(host, peers=None, **values):
    views = [blank(Peer, peer, **view) for peer, view in (peers or {}).items()]
    return blank(Report, host, **{"format": 1, "peers": views, **values})
