"""Finds the GPU that a rank uses, and the NICs nearest to it in the PCI tree.

Nothing here initialises CUDA: that would break a later fork, and freeze CUDA_VISIBLE_DEVICES.
"""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")  # Tests point it at a made-up machine.
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


class Gpu(NamedTuple):
    bus_id: str  # such as 0000:3b:00.0
    uuid: str


def choose_nic(pci_paths: Sequence[str], local_rank: int) -> int:
    """The index of this rank's NIC. A NIC that is not on the PCI bus has an empty path."""
    gpu = _rank_gpu(local_rank) if len(pci_paths) > 1 and any(pci_paths) else None
    if gpu is None:
        return local_rank % len(pci_paths)
    nearest = nearest_nics(gpu, pci_paths)
    # GPUs that share NICs take them in turn. Every GPU of the machine counts, not only the visible
    # ones, because a launcher may show each rank only its own.
    sharers = [other for other in _installed_gpus() if nearest_nics(other, pci_paths) == nearest]
    turn = sharers.index(gpu) if len(sharers) > 1 and gpu in sharers else local_rank
    return nearest[turn % len(nearest)]


def nearest_nics(bus_id: str, pci_paths: Sequence[str]) -> list[int]:
    """The indices of the NICs nearest a GPU: by NUMA node, and then by shared PCI bridges."""
    gpu = (_ROOT / "sys/bus/pci/devices" / bus_id).resolve()
    node = _read(gpu / "numa_node")

    def closeness(nic: Path) -> tuple[bool, int]:
        shared = sum(bridge in nic.parents for bridge in gpu.parents)
        return _read(nic / "numa_node") == node, shared

    scores = [closeness(Path(path)) if path else (False, -1) for path in pci_paths]
    return [position for position, score in enumerate(scores) if score == max(scores)]


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA would show this process, in its order if they are all of one model."""
    gpus = []
    for path in sorted(_ROOT.glob("proc/driver/nvidia/gpus/*/information")):
        fields = dict(re.findall(r"^([^:\n]+):[ \t]*(\S*)", _read(path), re.MULTILINE))
        # A container, or Slurm's cgroup, hides a GPU by withholding its device file.
        if os.access(_ROOT / f"dev/nvidia{fields.get('Device Minor')}", os.R_OK):
            gpus.append(Gpu(path.parent.name.lower(), fields.get("GPU UUID", "")))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus

    chosen = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:  # It is the start of a UUID, perhaps within MIG-<UUID>/1/0.
            start = entry.removeprefix("MIG-").partition("/")[0].lower()
            matches = [gpu for gpu in gpus if start and gpu.uuid.lower().startswith(start)]
        if len(matches) != 1:
            break  # CUDA too ignores everything from the first invalid entry on.
        chosen += matches
    return chosen


def _rank_gpu(local_rank: int) -> str | None:
    if current := _current_gpu():
        return current
    gpus = visible_gpus()
    return gpus[local_rank % len(gpus)].bus_id if gpus else None


def _current_gpu() -> str | None:
    """The bus id of the GPU of this thread's CUDA context, if it has one already."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        get_device, get_bus_id = cuda.cuCtxGetDevice, cuda.cuDeviceGetPCIBusId
    except (OSError, AttributeError):
        return None
    device, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if get_device(ctypes.byref(device)) or get_bus_id(text, len(text), device):
        return None
    return text.value.decode().lower()


def _installed_gpus() -> list[str]:
    return [
        path.name
        for path in sorted(_ROOT.glob("sys/bus/pci/devices/*"))
        if _read(path / "vendor") == _NVIDIA_VENDOR
        and _read(path / "class").startswith(_DISPLAY_CLASS)
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
