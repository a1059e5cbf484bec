"""The private parts of uccl_py that uccl-bench needs. Its other modules import them only from here.

The command measures and diagnoses the library, so it must make the very choices that a job makes:
the same launcher, rendezvous, ports, devices and settings. None of that belongs in the public API.
"""

# The imports are this module's exports.
# mypy: implicit-reexport
# ruff: noqa: F401

from typing import Any

from uccl_py import Communicator, Endpoint, Flow, _native
from uccl_py._bootstrap.addresses import addresses_towards, common_prefix_bits
from uccl_py._bootstrap.job import DEFAULT_PORT, Job
from uccl_py._bootstrap.launchers import (
    MPIEXEC,
    MPIRUN,
    SRUN,
    TORCHRUN,
    detect_job,
    started_by_mpiexec,
)
from uccl_py._bootstrap.pci import nearest_nics, visible_gpus
from uccl_py._bootstrap.placement import (
    Placement,
    candidate_devices,
    host_id,
    name_and_port,
    open_endpoint,
)
from uccl_py._bootstrap.socket_rendezvous import socket_rendezvous
from uccl_py._bootstrap.sockets import ANY_PORT, listen_within, on_free_port, port_range
from uccl_py._devices import NOT_CHOSEN
from uccl_py._native import memlock_limit, nccl_variable, settings, settings_table
from uccl_py._settings import Setting, to_overrides
from uccl_py._weights.chains import Chains
from uccl_py._weights.layout import Entry
from uccl_py._weights.plan import plan as plan_pull

communicator_for = Communicator._from_job


def check_devices(**overrides: Setting) -> None:
    """Raises the engine's DeviceError if it can use no device. `uccl_py.devices` hides that."""
    _native.devices(to_overrides(overrides))


def device_of(endpoint: Endpoint) -> dict[str, Any]:
    """The engine's description of the endpoint's device."""
    return endpoint._native.device


def end_first_port(endpoint: Endpoint) -> None:
    """Has the engine give up its first port for good, as if that NIC had been removed."""
    endpoint._native.end_port(0)


def ip_address_of(communicator: Communicator) -> str | None:
    """The IP address of this host that is likeliest to reach rank 0."""
    found = addresses_towards(communicator._placement.root_address, {})
    return str(found[0].address.ip) if found else None


def start_connecting(endpoint: Endpoint, handle: bytes, label: int) -> Flow:
    """Opens a flow without waiting for the peer. The other end can read `label` with `label_of`."""
    return Flow(endpoint._native.connect(handle, label))


def wait_connected(flow: Flow, timeout: float) -> None:
    """Waits for a flow from `start_connecting`. A timeout leaves it connecting."""
    flow._native.wait_open(timeout)


def label_of(flow: Flow) -> int:
    return flow._native.label
