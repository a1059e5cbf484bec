"""The exceptions of uccl_py. The binding maps the engine's fault codes onto them."""

from uccl_py import _native


class Error(Exception):
    """Base of every error that uccl_py defines."""


class SettingError(Error, ValueError):
    """A setting, given as a keyword or in the environment, is unknown or has a bad value."""


class UsageError(Error, ValueError):
    """An argument or a call is wrong. Nothing was sent or written."""


class DeviceError(Error):
    """There is no usable device, or the local NIC or operating system failed."""


class ClosedError(Error):
    """The object was closed in this process, before or during the call."""


class PeerError(Error, ConnectionError):
    """The other end is unreachable, fell silent, refused, closed or aborted."""

    rank: int | None = None
    """In a communicator, the rank that failed first."""


class TruncationError(Error):
    """A message is larger than the buffer it matched. Both requests fail; the flow carries on."""


class MismatchError(Error):
    """Ranks disagree about a collective, or a pull and its publishers about a tensor."""


class VersionError(Error):
    """A version of the weights has been withdrawn, replaced or changed by its trainer."""


class IncompleteError(Error):
    """A pull failed part of the way, so its tensors must not be used. `__cause__` says why."""


class RendezvousError(Error):
    """The ranks could not find each other, or disagree about who they are."""


class WaitTimeoutError(Error, TimeoutError):
    """The `timeout` of a call ran out."""


# The binding imports nothing from uccl_py, so it is handed the classes that it raises.
_native.set_exceptions([Error, *Error.__subclasses__()])
