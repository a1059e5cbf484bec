"""Who a rank is, and where it meets the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral

from uccl_py._errors import UsageError

DEFAULT_PORT = 29500
WORLD_SIZE_MAX = 1 << 20


@dataclass(frozen=True)
class Job:
    """One rank's view of its job.

    Attributes:
        address, port: where rank 0 listens. Without an address every rank is on this host, and they
            meet at a Unix socket named after `key`.
        key: what the launcher calls the job, if it is sure to tell every rank.
        port_has_store: the port is held by a torch store, which carries rank 0's real port.
        port_is_default: nobody chose the port, so it may be moved into UCCL_PY_PORT_RANGE.
        names: what else the job is called, by variable. Some ranks may not have been told.
        other_hosts: where rank 0 is, if it is not at `address`.
    """

    rank: int
    world_size: int
    local_rank: int | None
    address: str | None
    port: int = DEFAULT_PORT
    key: str = ""
    port_has_store: bool = False
    port_is_default: bool = False
    names: Mapping[str, str] = field(default_factory=dict)
    other_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._check("world_size", 1, WORLD_SIZE_MAX)
        self._check("rank", 0, self.world_size - 1)
        self._check("port", 1, 65535)
        if self.local_rank is not None:
            self._check("local_rank", 0, WORLD_SIZE_MAX)
        if self.address is not None and not (isinstance(self.address, str) and self.address):
            raise UsageError(f"address must be a host name or IP address, not {self.address!r}")

    def _check(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise UsageError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        object.__setattr__(self, name, int(value))
