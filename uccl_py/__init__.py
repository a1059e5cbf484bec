"""A receiver-driven, multipath RDMA transport for machine-learning collectives."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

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
    IncompleteError,
    MismatchError,
    PeerError,
    RendezvousError,
    SettingError,
    TruncationError,
    UsageError,
    VersionError,
    WaitTimeoutError,
)
from uccl_py._plugin import plugin_path, tuner_path
from uccl_py._release import __version__
from uccl_py._work import Work

if TYPE_CHECKING:
    from uccl_py._weights.publisher import Publisher
    from uccl_py._weights.shards import Shard
    from uccl_py._weights.subscriber import Subscriber
else:
    # These need asyncio, which is slow to import, so each is loaded when it is first used.
    _WEIGHTS = {"Publisher": "publisher", "Shard": "shards", "Subscriber": "subscriber"}

    def __getattr__(name):
        if name not in _WEIGHTS:
            raise AttributeError(f"module 'uccl_py' has no attribute {name!r}")
        return getattr(importlib.import_module(f"uccl_py._weights.{_WEIGHTS[name]}"), name)

    def __dir__():
        return [*globals(), *_WEIGHTS]


__all__ = [
    "ClosedError",
    "Communicator",
    "Device",
    "DeviceError",
    "Endpoint",
    "Error",
    "Flow",
    "Gid",
    "IncompleteError",
    "Listener",
    "MismatchError",
    "PeerError",
    "Publisher",
    "Registration",
    "RendezvousError",
    "Request",
    "SettingError",
    "Shard",
    "Subscriber",
    "TruncationError",
    "UsageError",
    "VersionError",
    "WaitTimeoutError",
    "Work",
    "__version__",
    "devices",
    "plugin_path",
    "read_config",
    "tuner_path",
]
