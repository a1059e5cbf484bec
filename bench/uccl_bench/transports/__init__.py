"""The transports that benchmarks compare: this engine, its ablations, and its peers."""

import importlib
import importlib.util
import platform
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uccl_bench.transports.base import Transport, World

OURS = "uccl-py"
PLUGIN = "uccl-py-plugin"


def _needs_module(module: str) -> str | None:
    return None if importlib.util.find_spec(module) else f"run `pip install {module}`"


def nixl_module() -> str | None:
    """NIXL has a wheel for each release of CUDA. Any will do on a CPU."""
    return next(filter(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13", "nixl")), None)


def _needs_nixl() -> str | None:
    return None if nixl_module() else "run `pip install --no-deps nixl-cu12`"


@cache
def _needs_open_mpi() -> str | None:
    mpirun = shutil.which("mpirun")
    version = mpirun and subprocess.run([mpirun, "--version"], capture_output=True).stdout
    if not version or not (b"Open MPI" in version or b"OpenRTE" in version):
        return "install Open MPI (`apt install openmpi-bin`), and run `pip install mpi4py`"
    return _needs_module("mpi4py")


def _needs_nccl() -> str | None:
    from uccl_bench.nccl import library

    try:
        library.find_library()
    except library.NcclLibraryError:
        return f"run `pip install --no-deps {library.TESTED_REQUIREMENT}`"
    return None if platform.machine() == "x86_64" else "it runs without a GPU only on x86-64"


@dataclass(frozen=True)
class Kind:
    """How to get a transport, without importing it."""

    module: str  # a module of this package, which has `connect(world, **options)`
    options: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    missing: Callable[[], str | None] = lambda: None  # returns what must be installed first
    under_mpirun: bool = False
    start_seconds: float = 0  # that each rank may take to start, beyond the usual
    racks: bool = True  # whether its planner is told the racks of a scenario that has them

    def preload(self) -> Any:
        """Does the slow part of `connect` that forked ranks can share, and returns the module."""
        module = importlib.import_module(f"{__name__}.{self.module}")
        if hasattr(module, "preload"):
            module.preload(**self.options)
        return module

    def connect(self, world: "World", nics: Sequence[str] = ()) -> "Transport":
        """The Python API and the plugin stripe over `nics`. The others take the first NIC."""
        own = {"nics": nics} if self.module in ("engine", "nccl") else {}
        transport: Transport = self.preload().connect(world, **self.options, **own)
        return transport


# The engine with one mechanism turned off.
ABLATIONS = {
    f"{OURS}-no-spraying": Kind("engine", env={"UCCL_PY_PATHS": "1"}),
    f"{OURS}-no-credit": Kind("engine", env={"UCCL_PY_CREDIT": "off"}),
    f"{OURS}-no-window": Kind("engine", env={"UCCL_PY_WINDOW": "off"}),
}
NO_STAGGER, NO_RACKS = f"{OURS}-no-stagger", f"{OURS}-no-racks"
# The engine with simpler plans.
PLANNERS = {
    NO_STAGGER: Kind("engine", env={"UCCL_PY_STAGGER": "off"}),
    NO_RACKS: Kind("engine", racks=False),
}
# Other libraries.
PEERS = {
    "gloo": Kind("gloo", missing=lambda: _needs_module("torch")),
    "open-mpi": Kind("mpi", missing=_needs_open_mpi, under_mpirun=True),
    "nccl-socket": Kind("nccl", {"ours": False}, missing=_needs_nccl),
    "tcp-1": Kind("tcp", {"flows": 1}),
    "tcp-16": Kind("tcp", {"flows": 16}),
}
# Libraries that can run only the pattern `weights`.
STORES = {
    "ray": Kind("ray", missing=lambda: _needs_module("ray"), start_seconds=120),
    "nixl": Kind("nixl", env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}, missing=_needs_nixl),
}
WEIGHT_PEERS = ("gloo", *STORES)
# NCCL's traffic, replayed through the plugin. AllReduce is a ring, unless the name says tree.
REPLAYS = {
    f"{PLUGIN}{'-tree' * tree}{'-stagger' * stagger}": Kind(
        "nccl", {"ours": True, "tree": tree}, {"UCCL_PY_STAGGER": "on" if stagger else "off"}
    )
    for tree in (False, True)
    for stagger in (False, True)
}
# Traffic to share a link with, whatever the system's own congestion controller is.
NEIGHBOURS = {"tcp-cubic": Kind("tcp", {"flows": 1, "controller": "cubic"})}
KINDS = {OURS: Kind("engine"), **REPLAYS, **ABLATIONS, **PLANNERS, **PEERS, **STORES, **NEIGHBOURS}


def mpirun_command(ranks: int, interface: str) -> list[str]:
    """Open MPI over TCP alone, on one interface, with its ranks free to use every core."""
    command = ["mpirun", "-np", str(ranks), "--allow-run-as-root", "--oversubscribe"]
    command += ["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
    for setting in ("btl_tcp_if_include", "oob_tcp_if_include"):
        command += ["--mca", setting, interface]
    return command
