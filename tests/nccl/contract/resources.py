"""Counts the threads, descriptors, QPs and memory that this process holds."""

import ctypes
import json
import os
import time
from typing import NamedTuple

from nccl.contract import network


class Held(NamedTuple):
    threads: int
    descriptors: int
    queue_pairs: int


def verbs_objects(kind):
    """This process's "qp" or "mr" objects, as the kernel lists them."""
    listing = json.loads(network.command("rdma", "-j", "resource", "show", kind))
    threads = os.listdir("/proc/self/task")  # it names the thread that made each
    return [entry for entry in listing if str(entry.get("pid")) in threads]


def held(rig):
    queue_pairs = len(verbs_objects("qp")) if rig.setup.rdma else 0
    return Held(_threads(), len(os.listdir("/proc/self/fd")), queue_pairs)


def _threads():
    # A thread is listed for a moment after it has been joined, so wait for the count to hold still.
    counts = []
    while len(counts) < 3 or len(set(counts[-3:])) > 1:
        counts.append(len(os.listdir("/proc/self/task")))
        time.sleep(0.02)
    return counts[-1]


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_bytes():
    """The heap in use, touched or not, and the resident set, which also sees direct mappings."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo().counts
    with open("/proc/self/statm") as statm:
        return mapped + in_use, int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def growth(before):
    return max(now - then for now, then in zip(memory_bytes(), before, strict=True))
