"""Compares the hosts, in everything that must or should be the same on all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from uccl_bench.doctor.findings import Finding, error, ok, some_of, warning

Host = Mapping[str, Any]

# These may differ, because they name things on one host or only affect its output. The wire that
# each host ends up with is compared in place of the setting.
_PER_HOST_SETTINGS = (
    *("wire", "hca", "ifname", "gid_index", "addr_range", "port_range", "topology"),
    *("tuner_policy", "log", "watch_dir", "watch_group", "dump_dir"),
)


def examine(hosts: Sequence[Host]) -> list[Finding]:
    compared = {rank: _compared(host) for rank, host in enumerate(hosts) if host["settings"]}
    by_subject: dict[Finding, dict[str, list[int]]] = {}
    for rank, subjects in compared.items():
        for subject, value in subjects:
            by_subject.setdefault(subject, {}).setdefault(str(value), []).append(rank)

    findings = []
    for subject, ranks_by_value in by_subject.items():
        if len(ranks_by_value) > 1:
            groups = sorted(ranks_by_value.items(), key=lambda group: -len(group[1]))
            listing = "; ".join(
                f"{value} on {some_of(hosts[rank]['name'] for rank in ranks)}"
                for value, ranks in groups
            )
            findings.append(replace(subject, message=f"{subject.message} differs: {listing}"))
    if findings or len(compared) < len(hosts):  # A rank with bad settings has its own error.
        return findings
    return [ok("agreement", f"{len(hosts)} ranks match in wire, NICs and shared settings")]


def _compared(host: Host) -> Iterator[tuple[Finding, object]]:
    """Yields each finding that a difference would cause, with this host's value."""
    if host["wire"]:
        fix = "give every host its RDMA devices, or set UCCL_PY_WIRE alike"
        yield error("agreement", "the wire", fix), host["wire"]
    fix = 'install uccl-py and run `eval "$(uccl-bench env)"` on every host, or NCCL will hang'
    uses = host["nccl"]["selected"]
    yield error("agreement", "NCCL's network", fix), "the plugin" if uses else "not the plugin"
    fix = "give every host the same NCCL_TUNER_PLUGIN and UCCL_PY_TUNER_POLICY, or NCCL will hang"
    yield error("agreement", "the tuner's policy", fix), host["nccl"]["policy"] or "none"

    usable = [device for device in host["devices"] if device["problem"] is None]
    fix = "mend the missing ones, or select the same rails everywhere with UCCL_PY_HCA"
    yield warning("agreement", "the number of usable NICs", fix), len(usable)
    speeds = sorted({device["speed_mbps"] / 1000 for device in usable if device["speed_mbps"]})
    if speeds:
        fix = "check the slower NIC's cable and switch port"
        listed = "/".join(f"{speed:g}" for speed in speeds)
        yield warning("agreement", "NIC speed", fix), f"{listed} Gbit/s"
    for name, value in host["settings"].items():
        if name not in _PER_HOST_SETTINGS:
            variable = f"UCCL_PY_{name.upper()}"
            yield warning("agreement", variable, "set it alike on every host"), value
