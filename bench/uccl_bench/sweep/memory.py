"""`-M 1`: how much memory a rank uses, on the device that holds its buffers."""

import importlib
import mmap
from pathlib import Path


def in_use(device: str) -> int:
    """Bytes in use on the whole GPU, as nccl-tests counts them, or resident in this process."""
    if device == "cpu":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    free, total = importlib.import_module("cupy").cuda.runtime.memGetInfo()
    return int(total - free)


def describe(device: str, used: dict[str, int]) -> str:
    parts = used | {"total": sum(used.values())}
    cells = (f"{name.title().replace('_', '-')} {n / 2**20:.2f} MB" for name, n in parts.items())
    title = f"{'Host' if device == 'cpu' else 'GPU'} memory usage"
    return f"# {title:20} : {' | '.join(cells)}"
