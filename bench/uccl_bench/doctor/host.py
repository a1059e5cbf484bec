"""The checks of one host: settings, wire, NICs and limits."""

import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uccl_py
from uccl_bench import config, internals, machine
from uccl_bench.doctor import failover, nccl
from uccl_bench.doctor.findings import Finding, error, from_reason, ok, warning
from uccl_bench.doctor.probes import QUIET, TIMEOUT_FACTOR, sends_to_itself

_RDMA_DEVICES = Path("/sys/class/infiniband")
_VERBS_MTU_MAX = 4096
_ECN_BITS = 2  # the low bits of a traffic class; the others are the DSCP
_SOCKET_BUFFER_BYTES = 4 << 20  # the least that does not slow a fast link
_CAP_NET_ADMIN = 12


def examine(wait: float) -> tuple[dict[str, Any], list[Finding]]:
    """Returns the facts that the hosts will compare, and the findings about this host."""
    facts: dict[str, Any] = {
        "name": socket.gethostname(),
        "id": internals.host_id(),
        "version": uccl_py.__version__,
        "wire": None,
        "settings": None,
        "devices": [],
        "spares": {},
        "nccl": None,
    }
    try:
        table = internals.settings_table([])
    except uccl_py.SettingError as problem:
        return facts, [from_reason("error", "settings", str(problem), "correct it or unset it")]
    settings = facts["settings"] = {row["name"].lower(): row["value"] for row in table}
    given = [f"{row['name']}={row['value']} ({_origin(row)})" for row in table if row["origin"]]
    findings = [ok("settings", ", ".join(given) or "all are at their defaults")]

    devices = uccl_py.devices(**QUIET)
    usable = [device for device in devices if device.problem is None]
    facts["devices"] = [asdict(device) for device in devices]
    facts["wire"] = usable[0].wire if usable else None
    findings.append(_wire(settings["wire"], usable))
    for device in devices:
        findings += _device(device, settings, wait)
    if usable:
        facts["spares"], about_spares = failover.examine_host(usable, settings, wait)
        findings += about_spares
    if facts["wire"] == "udp":
        findings.append(_socket_buffers())
    elif usable:
        findings.append(_memlock())
    facts["nccl"], about_nccl = nccl.examine(usable, settings, wait)
    return facts, findings + about_nccl


def _origin(row: Mapping[str, Any]) -> str:
    return "the command line" if f"UCCL_PY_{row['name']}" in config.applied else str(row["origin"])


def _refusal(wire: str) -> str:
    """The engine's reason for having no device on this wire."""
    try:
        internals.check_devices(wire=wire, **QUIET)
    except uccl_py.DeviceError as problem:
        return str(problem).partition(". To run over")[0]
    return "its devices changed while they were being listed"


def _wire(wanted: str, usable: Sequence[uccl_py.Device]) -> Finding:
    default_fix = "use a host or container with an RDMA NIC, or set UCCL_PY_WIRE=udp"
    if not usable:
        return from_reason("error", "wire", f"no wire would start: {_refusal(wanted)}", default_fix)
    chosen = usable[0].wire
    if wanted != "auto":
        return ok("wire", f"{chosen}, because the settings ask for it")
    if chosen == "udp":
        reason = f"udp, over kernel sockets, because {_refusal('ud')}"
        return from_reason("warning", "wire", reason, default_fix)
    if chosen == "direct":
        return ok("wire", "direct, because there is an RDMA NIC")
    if machine.is_soft_roce(usable[0].name):
        return ok("wire", "ud, because the RDMA device is Soft-RoCE")
    return warning(
        "wire",
        f"ud, which copies all data, because {usable[0].name} has no shared receive queues",
        "use a NIC or driver that has them, or set UCCL_PY_WIRE=ud to accept this",
    )


def _device(device: uccl_py.Device, settings: Mapping[str, Any], wait: float) -> Iterator[Finding]:
    name = device.name if device.wire == "udp" else f"{device.name}:{device.port}"
    if device.problem == internals.NOT_CHOSEN:
        yield ok("device", f"{name} {device.problem}")
        return
    if device.problem is not None:
        yield from_reason(
            "warning", "device", device.problem, f"see `ibv_devinfo -d {device.name}`"
        )
        return

    details = [
        device.state,
        device.link_layer,
        device.address if device.wire == "udp" else f"GID {device.gid_index} ({device.address})",
        f"MTU {device.mtu}",
        device.speed_mbps and f"{device.speed_mbps / 1000:g} Gbit/s",
        device.firmware and f"firmware {device.firmware}",
    ]
    try:
        if sends_to_itself(f"{device.name}:{device.port}", wait):
            yield ok("device", f"{name}: {', '.join(str(each) for each in details if each)}")
        else:
            yield error(
                "device",
                f"a message from {name} to itself did not arrive in {TIMEOUT_FACTOR * wait:g} s",
                "check its GID, the host's firewall and the kernel's log",
            )
    except uccl_py.Error as problem:
        yield from_reason("error", "device", str(problem), "see the kernel's log")
    if device.wire == "udp":
        return
    fix = "raise the partition's MTU in the subnet manager"
    if device.interface is not None:  # RoCE
        yield from _gid(device, name, settings)
        yield from _traffic_class(device, name, settings)
        fix = f"raise the MTU of {device.interface} and the switches to 4200 or more"
    if device.mtu is not None and device.mtu < _VERBS_MTU_MAX and not settings["mtu"]:
        yield warning("mtu", f"{name} has a verbs MTU of {device.mtu}, which costs speed", fix)


def _gid(device: uccl_py.Device, name: str, settings: Mapping[str, Any]) -> Iterator[Finding]:
    if settings["gid_index"] >= 0:
        fix = "unset UCCL_PY_GID_INDEX and NCCL_IB_GID_INDEX, to have one chosen"
    else:
        fix = f"give {device.interface} an IP address, and leave UCCL_PY_ROCE_VERSION at 2"
    if "v1" in _read_sysfs(device, f"ports/{device.port}/gid_attrs/types/{device.gid_index}"):
        fault = "is RoCEv1, which has one path and cannot be routed"
    elif str(device.address).startswith("fe80:"):
        fault = "is link-local, and cannot be routed"
    else:
        return
    yield warning("gid", f"GID {device.gid_index} of {name} {fault}", fix)


def _traffic_class(
    device: uccl_py.Device, name: str, settings: Mapping[str, Any]
) -> Iterator[Finding]:
    """Warns if NVIDIA's own driver forces a class on RC QPs, which UD packets would not follow."""
    file = f"tc/{device.port}/traffic_class"
    # A class for all traffic comes first, and then those for some addresses.
    forced = [int(number) for number in re.findall(r"tclass=(\d+)", _read_sysfs(device, file))]
    ours = max(settings["tc"], 0)
    if forced and all(each >> _ECN_BITS != ours >> _ECN_BITS for each in forced):
        yield warning(
            "class",
            f"the driver forces traffic class {forced[0]} on {name} (in {file}), but datagrams "
            f"may stay in class {ours}, and lose the switches' protection from drops",
            f"set UCCL_PY_TC={forced[0]}",
        )


def _read_sysfs(device: uccl_py.Device, file: str) -> str:
    try:
        return (_RDMA_DEVICES / device.name / file).read_text()
    except OSError:
        return ""


def _has_net_admin() -> bool:
    # Inside a user namespace a process may have the capability, but it lifts no limit there.
    if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]:
        return False
    status = Path("/proc/self/status").read_text(errors="replace")
    return bool(int(status.partition("CapEff:")[2].split()[0], 16) >> _CAP_NET_ADMIN & 1)


def _memlock() -> Finding:
    if (limit := internals.memlock_limit()) is None:
        return ok("memlock", "no limit applies")
    return warning(
        "memlock",
        f"the limit is {limit >> 10} KiB, and registered buffers count against it",
        "`ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's LimitMEMLOCK=infinity "
        "(for slurmd too)",
    )


def _socket_buffers() -> Finding:
    with socket.socket(type=socket.SOCK_DGRAM) as sample:
        sample.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
        room = sample.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2  # Linux doubles it
    if room >= _SOCKET_BUFFER_BYTES or _has_net_admin():
        return ok("buffers", f"a socket may buffer {_SOCKET_BUFFER_BYTES >> 10} KiB")
    return warning(
        "buffers",
        f"a socket may buffer only {room >> 10} KiB, which slows fast links",
        f"`sudo sysctl net.core.rmem_max={_SOCKET_BUFFER_BYTES}`",
    )
