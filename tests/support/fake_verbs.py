"""A stand-in for libibverbs, whose NICs look like hardware and can reach "GPU" memory.

    net = FakeVerbs(tmp_path, nics=2)
    subprocess.run(command, env=os.environ | net.environment())
    assert net.nics[0].writes > 0

The NICs are fake0 and up, with the addresses 192.0.2.1 and up, and carry packets between any
processes that have that environment. Their part of /sys is under `net.folder`.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import secrets
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
TESTS = SOURCE.parents[1]
CONTROLS = (
    "peermem",  # inaccessible mappings can be registered by address
    "dmabuf",
    "down",
    "failed",  # for good
    "gid_index",  # where its one address is; -1 if it has none
    "held_spines",  # bit i: RC requests whose flow label is i modulo 4 wait, on arriving here
    "register_error",  # an errno
    "create_error",  # likewise, for RC queue pairs
    "command_microseconds",  # that it takes to make, change or destroy one
)
COUNTERS = (
    "registrations",
    "relaxed_registrations",
    "dmabuf_registrations",
    "regions",  # now
    "reads",  # served
    "writes",
    "access_errors",
    "requests",  # posted to RC queue pairs
    "doorbells",  # calls that posted them
    "shared_receives",  # posted now
    "connected_pairs",  # now
    "connected_pairs_peak",
    "commands_by_callers",  # on RC queue pairs, by any thread but the wire's own
    "datagram_classes",  # bit i: one has been sent with DSCP i
    "timeout",  # this and the rest are those of the latest RC queue pair
    "retry_count",
    "traffic_class",
    "path_mtu",
)


class Nic(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in CONTROLS + COUNTERS]


class World(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("token", "count", "next_context")]
    _fields_ += [("nics", Nic * 64)]


@functools.cache
def library():
    flags = ["-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", f"-DFIELDS={','.join(CONTROLS + COUNTERS)}"]
    digest = hashlib.sha256(SOURCE.read_bytes() + str(flags).encode()).hexdigest()[:16]
    path = TESTS.parent / "build" / "fake-verbs" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        linking = ["-shared", "-fPIC", "-pthread", "-ldl", "-Wl,-soname,libibverbs.so.1"]
        subprocess.run(["cc", "-O1", "-g", *flags, SOURCE, *linking, "-o", partial], check=True)
        partial.rename(path)
    return path


def _map_world(folder):
    with open(Path(folder, "state"), "r+b") as state:
        return World.from_buffer(mmap.mmap(state.fileno(), 0))


def nics():
    """The NICs' controls and counters, from inside a process that runs on them."""
    world = _map_world(os.environ["FAKE_VERBS"])
    return world.nics[: world.count]


class FakeVerbs:
    def __init__(self, folder, nics=1, peermem=True, dmabuf=True):
        self.folder = Path(folder, "fake-verbs")
        self.folder.mkdir()
        (self.folder / "state").write_bytes(bytes(World(secrets.randbits(63), nics)))
        self.nics = _map_world(self.folder).nics[:nics]
        if peermem:
            self.write_sys("module/nvidia_peermem/version", "580.0")
        for index, nic in enumerate(self.nics):
            nic.peermem, nic.dmabuf, nic.gid_index = peermem, dmabuf, 1
            self._describe(index)

    def write_sys(self, name, text):
        path = self.folder / "sys" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def _describe(self, index):
        home = f"class/infiniband/fake{index}"
        self.write_sys(f"{home}/ports/1/rate", "400 Gb/sec (4X NDR)")
        for gid in range(4):
            self.write_sys(f"{home}/ports/1/gid_attrs/types/{gid}", "RoCE v2")
            self.write_sys(f"{home}/ports/1/gid_attrs/ndevs/{gid}", f"fake{index}")
        slot = f"devices/pci0000:00/0000:{0x10 + index:02x}:00.0"
        self.write_sys(f"{slot}/numa_node", "-1")
        (self.folder / "sys" / home / "device").symlink_to(self.folder / "sys" / slot)
        (self.folder / "sys" / slot / "driver").symlink_to("../../../bus/pci/drivers/mlx5_core")

    def environment(self):
        return {"LD_PRELOAD": str(library()), "FAKE_VERBS": str(self.folder)}


class GpuMemory:
    """Memory at `address` that kills whoever touches it there, unless that is a NIC.

    Tests reach the same bytes through `view`, which is at `alias`. `fd` serves as its DMA-BUF.
    """

    def __init__(self, size):
        self.fd = os.memfd_create("gpu")
        os.ftruncate(self.fd, size)
        self.view, self._guarded = mmap.mmap(self.fd, size), mmap.mmap(self.fd, size)
        self.alias, self.address = (
            ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (self.view, self._guarded)
        )
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(self.address), ctypes.c_size_t(size), 0
        )

    def __del__(self):
        os.close(self.fd)


gpu_alloc = GpuMemory
