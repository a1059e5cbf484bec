"""What this machine gives a run: how much memory, and what kind of network."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    """What is free now, or the limit of a container, a Slurm job or `ulimit` if that is less."""
    free = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    limits = [int(free) << 10]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1, or v2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # The file is absent, or says "max".
                limits.append(int((_CGROUPS / controller / folder / file).read_text()))
    return min(limit for limit in limits if limit > 0)


def is_soft_roce(device: str) -> bool:
    """Whether this RDMA device is software. Only such a device has a parent interface."""
    return Path("/sys/class/infiniband", device, "parent").exists()


def evidence(rdma_device: str | None, hosts: int) -> str:
    """What kind of network a run's figures describe. Without an RDMA device, it used sockets."""
    if rdma_device:
        return "Soft-RoCE" if is_soft_roce(rdma_device) else "hardware"
    if hosts == 1:
        return "loopback"
    return "lab" if "UCCL_BENCH_LAB" in os.environ else "hardware"
