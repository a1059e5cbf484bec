"""Chooses a rank's device from where it and the other ranks are."""

import os
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from uccl_py import _native
from uccl_py._bootstrap.addresses import HostAddress, Sighting, choose_for_root, towards
from uccl_py._bootstrap.pci import choose_nic
from uccl_py._endpoint import Endpoint
from uccl_py._errors import UsageError
from uccl_py._settings import Setting, device_index, to_overrides

# The settings that a communicator applies itself.
_NOT_THE_ENGINES = ("job_id", "log", "stagger", "topology")


class Place(NamedTuple):
    """A rank's number on its host, and the address of rank 0's that its own must reach."""

    local_rank: int
    address: str | None


def machine_id() -> str:
    """Equal in processes that share a kernel."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def host_id() -> str:
    """Equal in processes that share a loopback interface."""
    try:
        return f"{machine_id()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def assign_places(own: Sequence[HostAddress], ranks: Sequence[Sighting]) -> list[Place]:
    """`own` are the addresses of rank 0, which calls this."""
    address = choose_for_root(own, ranks)
    counts: dict[str, int] = {}
    places = []
    for rank in ranks:
        order = counts[rank.host] = counts.get(rank.host, -1) + 1
        places.append(Place(order if rank.local_rank is None else rank.local_rank, address))
    return places


def choices(settings: Mapping[str, Setting]) -> list[dict[str, Any]]:
    """The devices that ranks spread over: every RDMA port, or the interfaces that are listed."""
    overrides = to_overrides(settings)
    devices = _native.devices(overrides)
    ifname = _native.settings(overrides)["ifname"]
    listed = ifname and not ifname.startswith("^")
    return devices if devices[0]["wire"] != "udp" or listed else []


def udp_devices(place: Place, settings: Mapping[str, Setting]) -> list[dict[str, Any]]:
    """One for each address that may reach the other ranks, the likeliest first."""
    return [
        {"wire": "udp", "name": each.name, "port": 1, "address": str(each.address.ip)}
        for each in towards(place.address, settings)
    ]


def open_endpoint(
    place: Place, device: str | int | None, settings: Mapping[str, Setting]
) -> Endpoint:
    devices = _native.devices(to_overrides(settings))
    reaching = udp_devices(place, settings) if devices[0]["wire"] == "udp" else []
    names = {each["name"] for each in reaching}
    if device is not None:
        chosen = devices[device_index(devices, device)]
    elif spread := choices(settings):
        spread = [each for each in spread if each["name"] in names] or spread
        chosen = spread[choose_nic([each["pci_path"] for each in spread], place.local_rank)]
    else:
        chosen = (reaching or devices)[0]
    best = next((each for each in reaching if each["name"] == chosen["name"]), chosen)
    return open_device(best, settings)


def open_device(device: Mapping[str, Any], settings: Mapping[str, Setting]) -> Endpoint:
    chosen = {name.lower(): value for name, value in settings.items()}
    wire = chosen.pop("wire", None)
    if device["wire"] == "udp":
        chosen["addr_range"] = device["address"]
    return Endpoint(None if wire is None else str(wire), label(device), **chosen)


def label(device: Mapping[str, Any]) -> str:
    return f"{device['name']}:{device['port']}"


def check_shared(
    endpoint: Endpoint, device: str | int | None, settings: Mapping[str, Setting]
) -> None:
    """Refuses a device or a setting that an endpoint, being open already, cannot honour."""
    overrides, own = to_overrides(settings), endpoint._native.device
    wanted, held = _native.settings(overrides), _native.settings(endpoint._overrides)
    if wanted["wire"] in ("auto", own["wire"]):
        held["wire"] = wanted["wire"]
    if ip_address(own["address"]) in ip_network(wanted["addr_range"] or "::", strict=False):
        held["addr_range"] = wanted["addr_range"]
    given = {name.lower(): value for name, value in settings.items() if value is not None}
    unmet = [name for name in given if name not in _NOT_THE_ENGINES and wanted[name] != held[name]]
    if device is not None and device not in (own["name"], label(own)):
        devices = _native.devices(overrides)
        if label(devices[device_index(devices, device)]) != label(own):
            unmet.append("device")
    if unmet:
        raise UsageError(
            f"`endpoint` was opened with another {' and '.join(unmet)}; leave out either that, or "
            "`endpoint`"
        )
