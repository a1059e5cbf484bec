"""Lists the NICs: the engine's own view, and what pyverbs adds to it."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uccl_py import _native
from uccl_py._errors import DeviceError
from uccl_py._settings import Setting, to_overrides

NOT_CHOSEN = "works, but is not chosen; UCCL_PY_HCA or NCCL_IB_HCA can select it"

# The values of ibv_port_state, IBV_LINK_LAYER_* and ibv_gid_type.
_STATES = {1: "down", 2: "init", 3: "armed", 4: "active"}
_LINK_LAYERS = {1: "InfiniBand", 2: "Ethernet"}
_GID_KINDS = {0: "InfiniBand", 1: "RoCEv1", 2: "RoCEv2"}


@dataclass(frozen=True)
class Gid:
    """An entry of a port's GID table. `kind` is "RoCEv2", "RoCEv1" or "InfiniBand"."""

    index: int
    address: str
    kind: str


@dataclass(frozen=True)
class Device:
    """A port of an RDMA device, or a network interface on the udp wire. None means unknown.

    Attributes:
        problem: why the engine would not use it; None if it would.
        address: what the engine would send from: an IP address, or the GID at `gid_index`.
        mtu: the verbs MTU, or the interface's on the udp wire.
        state, link_layer, firmware, gids: known only for an RDMA port, and only with pyverbs.
    """

    wire: str
    name: str
    port: int
    problem: str | None = None
    interface: str | None = None
    address: str | None = None
    gid_index: int | None = None
    mtu: int | None = None
    speed_mbps: int | None = None
    pci_path: str | None = None
    state: str | None = None
    link_layer: str | None = None
    firmware: str | None = None
    gids: tuple[Gid, ...] | None = None


def devices(wire: str | None = None, **settings: Setting) -> list[Device]:
    """The NICs of this machine. The arguments are those of `Endpoint`.

    The usable ones come first, in the order that `Endpoint(device=N)` counts. The other RDMA
    ports follow, each with its `problem`.
    """
    overrides = to_overrides({"wire": wire, **settings})
    try:
        usable = [_from_engine(found) for found in _native.devices(overrides)]
    except DeviceError:
        usable = []
    if _native.settings(overrides)["wire"] == "udp":
        return usable
    ports = {(port.name, port.port): port for port in (*_sysfs_ports(), *_pyverbs_ports())}
    listed = [_with_details(device, ports) for device in usable]
    for device in usable:
        if device.wire != "udp":
            ports.pop((device.name, device.port), None)
    return listed + [_with_problem(ports[key], settings) for key in sorted(ports)]


def _from_engine(found: dict[str, Any]) -> Device:
    return Device(
        wire=found["wire"],
        name=found["name"],
        port=found["port"],
        interface=found["interface"] or None,
        address=found["address"],
        gid_index=None if found["gid_index"] < 0 else found["gid_index"],
        mtu=found["mtu"],
        speed_mbps=found["speed_mbps"] or None,
        pci_path=found["pci_path"] or None,
    )


def _with_details(device: Device, ports: dict[tuple[str, int], Device]) -> Device:
    port = ports.get((device.name, device.port))
    if port is None or device.wire == "udp":
        return device
    return replace(
        device, state=port.state, link_layer=port.link_layer, firmware=port.firmware, gids=port.gids
    )


def _with_problem(port: Device, settings: dict[str, Setting]) -> Device:
    """Asks the engine about this port alone, so that the reason is the engine's own."""
    alone = {name.lower(): value for name, value in settings.items()}
    alone.update(wire=port.wire, hca=f"={port.name}:{port.port}")
    try:
        device = _from_engine(_native.devices(to_overrides(alone))[0])
    except DeviceError as error:
        reason = str(error).removeprefix("no usable RDMA device: ")
        return replace(port, problem=reason.partition(". To run over")[0])
    return replace(_with_details(device, {(port.name, port.port): port}), problem=NOT_CHOSEN)


def _sysfs_ports() -> Iterator[Device]:
    for path in Path("/sys/class/infiniband").glob("*/ports/[1-9]*"):
        yield Device("ud", path.parents[1].name, int(path.name))


def _pyverbs_ports() -> Iterator[Device]:
    # Importing pyverbs configures the root logger, unless that logger has a handler already.
    guard = logging.NullHandler()
    logging.root.addHandler(guard)
    try:
        from pyverbs.device import Context, get_device_list
        from pyverbs.pyverbs_error import PyverbsError
    except ImportError:
        return
    finally:
        logging.root.removeHandler(guard)
    try:
        names = [device.name.decode() for device in get_device_list()]
    except PyverbsError:  # This is how pyverbs reports a kernel without RDMA.
        return
    for name in names:
        try:
            with Context(name=name) as context:
                ports = _describe_ports(name, context)
        except PyverbsError:
            ports = [Device("ud", name, 1)]
        yield from ports


def _describe_ports(name: str, context: Any) -> list[Device]:
    limits = context.query_device()
    ports = {number: context.query_port(number) for number in range(1, limits.phys_port_cnt + 1)}
    table = context.query_gid_table(sum(port.gid_tbl_len for port in ports.values()))
    return [
        Device(
            wire="ud",
            name=name,
            port=number,
            mtu=128 << port.active_mtu,  # IBV_MTU_256 is 1.
            state=_STATES.get(port.state),
            link_layer=_LINK_LAYERS.get(port.link_layer),
            firmware=limits.fw_version,
            gids=tuple(_gid(entry) for entry in table if entry.port_num == number),
        )
        for number, port in ports.items()
    ]


def _gid(entry: Any) -> Gid:
    address = ipaddress.IPv6Address(entry.gid_str())
    return Gid(entry.gid_index, str(address.ipv4_mapped or address), _GID_KINDS[entry.gid_type])
