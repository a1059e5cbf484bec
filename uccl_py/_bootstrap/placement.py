"""Chooses a rank's device from where it and the other ranks are."""

import os
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from uccl_py import _native
from uccl_py._bootstrap.addresses import HostAddress, RankInfo, addresses_towards, root_address
from uccl_py._bootstrap.pci import choose_nic
from uccl_py._endpoint import Endpoint
from uccl_py._errors import UsageError
from uccl_py._settings import DeviceChoice, Setting, device_indexes, to_overrides

# These settings do not belong to an engine, so they cannot contradict a shared endpoint.
_NOT_ENGINE = ("job_id", "log", "stagger", "topology")


class Placement(NamedTuple):
    """What rank 0 assigns a rank: its number on its host, and the address that it must reach."""

    local_rank: int
    root_address: str | None


def machine_id() -> str:
    """A string that is equal in processes that share a kernel, and so the CPUs."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def host_id() -> str:
    """A string that is equal in processes that share a network namespace, and so loopback."""
    try:
        return f"{machine_id()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def assign_placements(own: Sequence[HostAddress], ranks: Sequence[RankInfo]) -> list[Placement]:
    """Places every rank. It runs on rank 0, whose addresses are `own`."""
    address = root_address(own, ranks)
    counts: dict[str, int] = {}
    placements = []
    for rank in ranks:
        order = counts[rank.host] = counts.get(rank.host, -1) + 1
        placements.append(Placement(order if rank.local_rank is None else rank.local_rank, address))
    return placements


def candidate_devices(settings: Mapping[str, Setting]) -> list[dict[str, Any]]:
    """The devices that ranks spread over: every RDMA port, or the interfaces that are listed."""
    overrides = to_overrides(settings)
    devices = _native.devices(overrides)
    ifname = _native.settings(overrides)["ifname"]
    listed = ifname and not ifname.startswith("^")
    return devices if devices[0]["wire"] != "udp" or listed else []


def udp_devices(placement: Placement, settings: Mapping[str, Setting]) -> list[dict[str, Any]]:
    """A device for each address that may reach the other ranks, the likeliest first."""
    return [
        {"wire": "udp", "name": each.name, "port": 1, "address": str(each.address.ip)}
        for each in addresses_towards(placement.root_address, settings)
    ]


def lifeline_address(
    placement: Placement, endpoint: Endpoint, settings: Mapping[str, Setting]
) -> str:
    """The IP address at which the other ranks are likeliest to reach this one over TCP."""
    own = str(endpoint._native.device["address"])
    if endpoint.wire == "udp" and len(endpoint.devices) == 1:  # The ranks have tested it.
        return own
    reaching = addresses_towards(placement.root_address, settings)
    return str(reaching[0].address.ip) if reaching else own


def open_endpoint(
    placement: Placement, device: DeviceChoice, settings: Mapping[str, Setting]
) -> Endpoint:
    """Opens the named devices, or else the NIC nearest the GPU, or the best route to rank 0."""
    devices = _native.devices(to_overrides(settings))
    named = [devices[index] for index in device_indexes(devices, device)]
    if len(named) > 1:
        if device == "all":  # The first carries the small messages, so ranks should differ in it.
            first = choose_nic([each["pci_path"] for each in named], placement.local_rank)
            named.insert(0, named.pop(first))
        return _open([name_and_port(each) for each in named], settings, {})
    reaching = udp_devices(placement, settings) if devices[0]["wire"] == "udp" else []
    names = {each["name"] for each in reaching}
    if device is not None:
        chosen = named[0]
    elif spread := candidate_devices(settings):
        spread = [each for each in spread if each["name"] in names] or spread
        chosen = spread[choose_nic([each["pci_path"] for each in spread], placement.local_rank)]
    else:
        chosen = (reaching or devices)[0]
    best = next((each for each in reaching if each["name"] == chosen["name"]), chosen)
    return open_device(best, settings)


def open_device(device: Mapping[str, Any], settings: Mapping[str, Setting]) -> Endpoint:
    """Opens an endpoint on exactly this device, and on the udp wire at exactly its address."""
    narrowing = {"addr_range": device["address"]} if device["wire"] == "udp" else {}
    return _open(name_and_port(device), settings, narrowing)


def _open(
    device: DeviceChoice, settings: Mapping[str, Setting], narrowing: Mapping[str, Setting]
) -> Endpoint:
    endpoint = Endpoint.__new__(Endpoint)
    endpoint._open(device, {name.lower(): value for name, value in settings.items()}, narrowing)
    return endpoint


def name_and_port(device: Mapping[str, Any]) -> str:
    return f"{device['name']}:{device['port']}"


def check_shared_endpoint(
    endpoint: Endpoint, device: DeviceChoice, settings: Mapping[str, Setting]
) -> None:
    """Refuses a device or a setting that an endpoint, being open already, cannot honour."""
    overrides, own = to_overrides(settings), endpoint._native.device
    wanted, actual = _native.settings(overrides), _native.settings(endpoint._overrides)
    # A wire or an address range is met if it allows what the endpoint has.
    as_shared = wanted["shared_memory"] == "on" or not endpoint._native.shares_memory
    if wanted["wire"] == "auto" or (wanted["wire"] == own["wire"] and as_shared):
        actual["wire"] = wanted["wire"]
    if ip_address(own["address"]) in ip_network(wanted["addr_range"] or "::", strict=False):
        actual["addr_range"] = wanted["addr_range"]
    given = {name.lower(): value for name, value in settings.items() if value is not None}
    unmet = [name for name in given if name not in _NOT_ENGINE and wanted[name] != actual[name]]
    striped = {name_and_port(each) for each in endpoint._native.devices}
    if device is not None and (len(striped) > 1 or device not in (own["name"], *striped)):
        devices = _native.devices(overrides)
        if {name_and_port(devices[index]) for index in device_indexes(devices, device)} != striped:
            unmet.append("device")
    if unmet:
        raise UsageError(
            f"`endpoint` was opened with another {' and '.join(unmet)}; leave out either that, or "
            "`endpoint`"
        )
