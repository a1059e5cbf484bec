"""A receiver-driven, multipath RDMA transport for machine-learning collectives."""

import pkgutil

# In the root of a clone this folder shadows the installed one, which holds the extension module.
__path__ = pkgutil.extend_path(__path__, __name__)

from uccl_py._communicator import Communicator
from uccl_py._config import read_config
from uccl_py._devices import Device, Gid, devices
from uccl_py._endpoint import Endpoint, Flow, Listener, Registration, Request
from uccl_py._errors import (
    ClosedError,
    DeviceError,
    Error,
    MismatchError,
    PeerError,
    RendezvousError,
    SettingError,
    TruncationError,
    UsageError,
    WaitTimeoutError,
)
from uccl_py._plugin import plugin_path, tuner_path
from uccl_py._release import __version__
from uccl_py._work import Work

__all__ = [
    "ClosedError",
    "Communicator",
    "Device",
    "DeviceError",
    "Endpoint",
    "Error",
    "Flow",
    "Gid",
    "Listener",
    "MismatchError",
    "PeerError",
    "Registration",
    "RendezvousError",
    "Request",
    "SettingError",
    "TruncationError",
    "UsageError",
    "WaitTimeoutError",
    "Work",
    "__version__",
    "devices",
    "plugin_path",
    "read_config",
    "tuner_path",
]
