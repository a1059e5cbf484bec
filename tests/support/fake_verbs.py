"""A stand-in for libibverbs, whose NICs look like hardware and can reach "GPU" memory.

    net = FakeVerbs(tmp_path, nics=2)
    subprocess.run(command, env=os.environ | net.environment())
    assert net.nics[0].writes > 0

The NICs are fake0 and up, with the addresses 192.0.2.1 and up, and carry packets between any
processes that have that environment. Their part of /sys is under `net.folder`. `profile` makes them
behave like one driver's, and the fields below can be changed while they run.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import secrets
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("fake_verbs_library")
TESTS = SOURCES.parents[1]
TRAITS = (
    "max_qp",
    "max_qp_wr",
    "max_cqe",
    "max_srq",
    "max_inline",
    "ece_options",  # that it offers; 0 if it has no enhanced connection establishment
    "port_by_label",  # a datagram's UDP source port comes from its flow label
    "port_by_qp",  # the UDP source port comes from the QP; with neither trait it is fixed
    "quiet_errors",  # flushed shared receives vanish, and a failed QP reports no last WQE
    "infiniband",
    "lid",
    "grh_required",  # as on an InfiniBand virtual function
    "pkey0",  # its partition keys
    "pkey1",
    "ipv6",
    "gid_count",  # how many addresses it has, each 64 above the last
    "extended",  # its library has the extended verbs
    "clock_khz",  # 0 if it has no timestamps
    "clock_bits",
    "clock_hidden",  # its clock cannot be read, as with pages above 4 KiB
    "real_time_only",  # no QP can be made on a CQ that has timestamps
    "old_kernel",  # on the first NIC: a fork does not copy pinned pages
)
CONTROLS = (
    "peermem",  # inaccessible mappings can be registered by address, one mapping at a time
    "dmabuf",
    "down",
    "failed",  # the device dies, and never comes back
    "removed",  # calls that would go to its kernel driver fail; `failed` gives the event
    "cq_error",  # it reports once that a CQ has overrun, and works on
    "cut",  # what it sends to other NICs, and they to it, vanishes with no event
    "cut_after",  # it is cut once this many more RC requests have left or reached it
    "rail",  # NICs on different rails cannot reach or resolve each other
    "gid_index",  # where its first address is; -1 if it has none
    "mac",  # once this changes, packets to the former one are lost
    "silent",  # resolving its address fails after this many seconds, or once this is cleared
    "held_spines",  # bit i: RC requests whose flow label is i modulo 4 wait, on arriving here
    "held_tails",  # RC requests wait after their first packet
    "held_datagrams",  # the datagrams that it sends stay in their send queues
    "lose_sends",  # this many more RC sends and reads are lost on their way here
    "gpu_blocked",  # every access to GPU memory fails, as under PCIe ACS
    "host_blocked",  # every access to host memory fails
    "no_last_wqe_event",  # a QP in the error state never raises IBV_EVENT_QP_LAST_WQE_REACHED
    "refuse_inline",
    "refuse_chains",  # RC requests that were posted together fail
    "register_error",  # an errno
    "deregister_error",  # an errno
    "create_error",  # an errno, for creating RC QPs
    "destroy_error",  # an errno, for destroying RC QPs or moving them to the error state
    "command_microseconds",  # how long it takes to create, modify or destroy a QP
    "clock_ppm",  # how much faster than its nominal rate the clock runs
    "clock_ticks",  # what the clock showed at clock_set_ns, on the monotonic clock
    "clock_set_ns",
    "clock_read_microseconds",  # how long a read of the clock is held up on its way back
    "timestamp_error",  # ticks that are added to each completion's timestamp
    "paused",  # whoever polls its first CQ waits, as if it had lost its CPU
    "ahs_allowed",  # unless it is 0, making an address handle blocks while it has this many
)
COUNTERS = (
    "registrations",
    "relaxed_registrations",
    "dmabuf_registrations",
    "regions",  # MRs that exist now
    "reads",  # RDMA reads that it has served
    "writes",
    "access_errors",
    "rnr_naks",  # RC sends that found no receive
    "requests",  # posted to RC queue pairs, without the empty writes
    "doorbells",  # calls that posted those requests
    "timeouts",  # RC timeouts, after which it resent requests
    "srq_wrs",  # receives that are posted to SRQs now
    "rc_qps",  # that exist now
    "rc_qps_peak",
    "microseconds_between_drains",  # the last two moves of a QP to the error state
    "queues",  # QPs, CQs and SRQs that exist now
    "ahs",  # address handles that exist now
    "ah_attempts",
    "ah_heap_bytes",  # that the stand-in keeps for all the address handles that it has made
    "resolving",  # calls that are waiting now for an address that will not resolve
    "commands_by_callers",  # calls on RC QPs by any thread but the control thread and its resolvers
    "datagrams",
    "inline_datagrams",
    "ecn_datagrams",
    "background_datagrams",  # posted by the engine's progress thread
    "datagram_classes",  # bit i: one has been sent with DSCP i
    "datagram_paths",  # a bit for each header that a switch would hash differently
    "clock_reads",
    "completions",
    "completed_ns",  # when the latest was made, on the monotonic clock
    "pausing",  # threads that wait now because it is paused
    "fork_inits",  # on the first NIC
    "timeout",  # this and the rest are those of the latest RC queue pair
    "retry_count",
    "traffic_class",
    "path_mtu",
    "ece",
)
FIELDS = TRAITS + CONTROLS + COUNTERS

# The PCI driver and the traits of each kind of NIC. What a driver has or lacks follows its source,
# but the limits that come from firmware are only plausible.
_ROCE = {
    "max_qp": 1 << 17,
    "max_qp_wr": 1 << 15,
    "max_cqe": 1 << 22,
    "pkey0": 0xFFFF,
    "extended": 1,
}
_MLX5 = {"max_srq": 1 << 10, "max_inline": 512, "ece_options": 0b111}
_MLX5 |= {"clock_khz": 156_250, "clock_bits": 63}
PROFILES = {
    "mlx5": ("mlx5_core", _MLX5 | {"port_by_label": 1}),
    "infiniband": ("mlx5_core", _MLX5 | {"infiniband": 1, "gid_index": 0}),
    "bnxt_re": ("bnxt_en", {"max_srq": 4096, "max_inline": 96, "port_by_qp": 1, "quiet_errors": 1}),
    "irdma": ("ice", {"max_inline": 101, "max_qp_wr": 4063, "lid": 1}),
    "ionic": ("ionic", {"max_inline": 256, "max_qp": 2048, "max_cqe": 0xFFFF}),
}


class Nic(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in FIELDS]


class World(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("token", "count", "next_context")]
    _fields_ += [("nics", Nic * 64)]


def _build(soname, files, *flags):
    text = "".join(file.read_text() for file in files)
    digest = hashlib.sha256(f"{text}{flags}".encode()).hexdigest()[:16]
    path = TESTS.parent / "build" / "fake-verbs" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        sources = [file for file in files if file.suffix == ".c"]
        linking = ["-shared", "-fPIC", "-pthread", "-ldl", f"-Wl,-soname,{soname}"]
        subprocess.run(["cc", "-O1", "-g", *sources, *flags, *linking, "-o", partial], check=True)
        partial.rename(path)
    return path


@functools.cache
def library():
    flags = ["-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", f"-DFIELDS={','.join(FIELDS)}"]
    return _build("libibverbs.so.1", sorted(SOURCES.glob("*.[ch]")), *flags)


def remove_fence(plugin, verbs):
    """Makes a copy of the plugin, not yet loaded, reach `verbs` through fake_verbs_unfenced.c."""
    # The names have one length and one ending, which other strings in the plugin may share.
    usual, layer = b"libibverbs.so.1", b"libunfence.so.1"
    source = SOURCES.with_name("fake_verbs_unfenced.c")
    ctypes.CDLL(str(_build(layer.decode(), [source], "-Wl,--no-as-needed", verbs)))
    code = Path(plugin).read_bytes()
    assert usual in code
    Path(plugin).write_bytes(code.replace(usual, layer))


def _map_world(folder):
    with open(Path(folder, "state"), "r+b") as state:
        return World.from_buffer(mmap.mmap(state.fileno(), 0))


def nics():
    """The NICs' controls and counters, from inside a process that runs on them."""
    world = _map_world(os.environ["FAKE_VERBS"])
    return world.nics[: world.count]


class FakeVerbs:
    def __init__(self, folder, nics=1, peermem=True, dmabuf=True, profile="mlx5", bridges=()):
        """`bridges` has, for each NIC, the PCI path between the root and its slot."""
        self.folder = Path(folder, "fake-verbs")
        self.folder.mkdir()
        (self.folder / "state").write_bytes(bytes(World(secrets.randbits(63), nics)))
        self.nics = _map_world(self.folder).nics[:nics]
        if peermem:
            self.write_sys("module/nvidia_peermem/version", "580.0")
        driver, traits = PROFILES[profile]
        for index, nic in enumerate(self.nics):
            nic.peermem, nic.dmabuf, nic.gid_index, nic.gid_count = peermem, dmabuf, 1, 1
            for name, value in (_ROCE | traits).items():
                setattr(nic, name, value)
            if nic.infiniband:
                nic.lid = 1 + index
            self._describe(index, driver, bridges[index] if bridges else ".")

    def write_sys(self, name, text):
        path = self.folder / "sys" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def _describe(self, index, driver, bridge):
        home = f"class/infiniband/fake{index}"
        self.write_sys(f"{home}/ports/1/rate", "400 Gb/sec (4X NDR)")
        for gid in range(0 if self.nics[index].infiniband else 4):
            self.write_sys(f"{home}/ports/1/gid_attrs/types/{gid}", "RoCE v2")
            self.write_sys(f"{home}/ports/1/gid_attrs/ndevs/{gid}", f"fake{index}")
        slot = f"devices/pci0000:00/{bridge}/0000:{0x10 + index:02x}:00.0"
        self.write_sys(f"{slot}/numa_node", "-1")
        (self.folder / "sys" / home / "device").symlink_to(self.folder / "sys" / slot)
        (self.folder / "sys" / slot / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")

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
