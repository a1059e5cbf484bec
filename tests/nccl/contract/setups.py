"""The conditions that a test runs under. A test that takes `rig` is given one of each."""

from dataclasses import dataclass
from itertools import chain

import pytest

from uccl_bench.nccl.proxy_emulator.library import VERSIONS


@dataclass(frozen=True)
class Setup:
    transport: str = "udp"  # one of our wires, or NCCL's socket or ib
    version: int | None = None  # of the table; the newest by default
    lossy: bool = False
    sanitizer: str | None = None
    stand_in: bool = False  # whether the stand-in for verbs replaces Soft-RoCE
    profile: str = "mlx5"  # the kind of NIC that the stand-in imitates

    @property
    def ours(self):
        return self.transport in ("udp", "ud", "direct")

    @property
    def rdma(self):
        """Whether it needs Soft-RoCE."""
        return self.transport in ("ud", "direct", "ib") and not self.stand_in

    def __str__(self):
        version = self.version and f"v{self.version}"
        network = "standin" if self.stand_in else self.lossy and "lossy"
        profile = self.profile != "mlx5" and self.profile
        parts = (self.transport, version, network, profile, self.sanitizer)
        return "-".join(filter(None, parts))


PLAIN = [Setup()]
TABLES = [Setup(version=version) for version in sorted(VERSIONS)]
LOSSY = [Setup(version=version, lossy=True) for version in sorted(VERSIONS)]
ADDRESS = [Setup(sanitizer="address")]
SANITIZED = [Setup(lossy=True, sanitizer=name) for name in ("address", "thread")]
OURS = TABLES + LOSSY + SANITIZED
SOCKET = [Setup("socket")]
UD = [Setup("ud")]
DIRECT = [Setup("direct")]
STAND_IN = [Setup("direct", stand_in=True)]
VERBS = UD + DIRECT + STAND_IN
IB = [Setup("ib")]


def under(*groups, slow=()):
    """Only `make test-slow` runs the setups in `slow`."""

    def case(setup):
        marks = [pytest.mark.soft_roce] * setup.rdma + [pytest.mark.slow] * (setup in slow)
        return pytest.param(setup, id=str(setup), marks=marks)

    return pytest.mark.parametrize("rig", [case(setup) for setup in chain(*groups, slow)])
