"""Chooses a rank's device from where it and the other ranks are."""

import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uccl_py import _native
from uccl_py._endpoint import Endpoint
from uccl_py._settings import Setting, to_overrides
from uccl_py._topology import choose_nic


class Place(NamedTuple):
    """A rank's number on its host, and an address of its own that the other ranks can reach."""

    local_rank: int
    address: str | None


class Sighting(NamedTuple):
    """A rank's host, and the addresses at its end and at rank 0's end of their connection."""

    host: str
    local_rank: int | None
    address: str | None = None
    root_address: str | None = None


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


def assign_places(ranks: Sequence[Sighting]) -> list[Place]:
    """Loopback if every rank is on one host, else the addresses by which the hosts met."""
    root = ranks[0].host
    # Ranks beside rank 0 may have reached it over loopback, which is no use to the rest.
    outside = [rank.root_address for rank in ranks if rank.host != root]
    seen = [*outside, *(rank.root_address for rank in ranks)]
    shared = next((address for address in seen if address), "127.0.0.1")
    if not outside:
        shared = "::1" if shared == "::1" else "127.0.0.1"

    counts: dict[str, int] = {}
    places = []
    for rank in ranks:
        order = counts[rank.host] = counts.get(rank.host, -1) + 1
        local_rank = order if rank.local_rank is None else rank.local_rank
        places.append(Place(local_rank, shared if rank.host == root else rank.address))
    return places


def choices(settings: Mapping[str, Setting]) -> list[dict[str, Any]]:
    """The devices that ranks spread over: every RDMA port, or the interfaces that are listed."""
    overrides = to_overrides(settings)
    devices = _native.devices(overrides)
    ifname = _native.settings(overrides)["ifname"]
    listed = ifname and not ifname.startswith("^")
    return devices if devices[0]["wire"] != "udp" or listed else []


def open_endpoint(
    place: Place, device: str | int | None, settings: Mapping[str, Setting]
) -> Endpoint:
    chosen = {name.lower(): value for name, value in settings.items()}
    wire = chosen.pop("wire", None)
    if device is None:
        in_force = _native.settings(to_overrides(settings))
        if devices := choices(settings):
            device = choose_nic([each["pci_path"] for each in devices], place.local_rank)
        elif place.address and not in_force["ifname"] and not in_force["addr_range"]:
            chosen.update(_settings_for(place.address, in_force["socket_family"]))
    return Endpoint(None if wire is None else str(wire), device, **chosen)


def _settings_for(address: str, family: str | None) -> dict[str, Setting]:
    """Makes the udp wire use this address or, if the other family is set, its interface."""
    own_family, bits = ("AF_INET6", 128) if ":" in address else ("AF_INET", 32)
    exact: dict[str, Setting] = {"socket_family": own_family, "addr_range": f"{address}/{bits}"}
    if family in (None, own_family):
        return exact
    interface = _native.devices(to_overrides({"wire": "udp", **exact}))[0]["interface"]
    return {"ifname": f"={interface}"}
