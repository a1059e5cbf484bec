"""Calls of the C library that Python lacks, such as those for namespaces before 3.12."""

import ctypes
import os

CLONE_NEWNS = 0x0002_0000
CLONE_NEWUTS = 0x0400_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000
CLONE_NEWNET = 0x4000_0000

MS_RESTRICTED = 0x2 | 0x4 | 0x8  # nosuid, nodev, noexec
MS_BIND = 0x1000
MS_PRIVATE_RECURSIVE = 0x4000 | 0x4_0000

_libc = ctypes.CDLL(None, use_errno=True)


class _HeapInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),  # bytes in blocks that have a mapping of their own
        ("between", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),  # bytes in the other blocks
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes() -> int | None:
    """What this process holds of malloc's memory. None unless it has glibc 2.33 or later."""
    if not hasattr(_libc, "mallinfo2"):
        return None
    _libc.mallinfo2.restype = _HeapInfo
    info = _libc.mallinfo2()
    return int(info.hblkhd + info.uordblks)


def _check(result: int, what: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0) -> None:
    names = (os.fsencode(name) for name in (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), None), f"mount {target}")
