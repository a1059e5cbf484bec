"""The NIC nearest a rank's GPU, on machines described by made-up /sys, /proc and /dev."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import uccl_py
from support.cluster import in_cluster
from support.ranks import Child
from uccl_bench.lab import linux
from uccl_bench.lab.fabric import move_to_host
from uccl_py._bootstrap import pci
from uccl_py._planning import Planner


class Machine:
    def __init__(self, root):
        self.root = root
        self.nics = []
        self._gpus = 0
        for folder in ("sys/bus/pci/devices", "dev"):
            (root / folder).mkdir(parents=True)

    def add(self, bridges, bus, node, **files):
        path = self.root / "sys/devices" / bridges / f"0000:{bus:02x}:00.0"
        path.mkdir(parents=True)
        for name, text in {"numa_node": node, **files}.items():
            (path / name).write_text(f"{text}\n")
        (self.root / "sys/bus/pci/devices" / path.name).symlink_to(path)
        return path

    def nic(self, bridges, bus, node=0):
        self.nics.append(str(self.add(bridges, bus, node, vendor="0x15b3")))

    def gpu(self, bridges, bus, node=0):
        path = self.add(bridges, bus, node, vendor="0x10de", **{"class": "0x030200"})
        minor = 7 - self._gpus  # device files are not in bus order
        self._gpus += 1
        information = self.root / "proc/driver/nvidia/gpus" / path.name / "information"
        information.parent.mkdir(parents=True)
        information.write_text(
            f"Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{bus:02x}c0ffee-1234\n"
            f"Bus Location: \t {path.name}\nDevice Minor: \t {minor}\n"
        )
        (self.root / f"dev/nvidia{minor}").touch()

    def choices(self, ranks):
        return [pci.choose_nic(self.nics, rank) for rank in range(ranks)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(pci, "_ROOT", tmp_path.resolve())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pci, "_current_gpu", lambda: None)
    return Machine(tmp_path.resolve())


@pytest.fixture
def four(machine):
    """Four switches with a GPU and a NIC each. The NICs are listed in the opposite order."""
    for switch in range(4):
        machine.gpu(f"pci0000:{switch // 2}0/switch{switch}/up", 0x10 + switch, switch // 2)
    for switch in reversed(range(4)):
        machine.nic(f"pci0000:{switch // 2}0/switch{switch}/down", 0x20 + switch, switch // 2)
    return machine


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [3, 2, 1, 0]),
        ("2,0", [1, 3, 1, 3]),
        (" 3 , 1", [0, 2, 0, 2]),
        ("1", [2, 2, 2, 2]),
        ("GPU-12c0,GPU-10C0FFEE-1234", [1, 3, 1, 3]),
        ("MIG-GPU-13c0ffee-1234/1/0", [0, 0, 0, 0]),
        ("1,9,2", [2, 2, 2, 2]),
        # With no GPU, by local rank
        ("", [0, 1, 2, 3]),
        ("-1", [0, 1, 2, 3]),
        ("GPU-1", [0, 1, 2, 3]),
    ],
)
def test_nic__shares_a_switch_with_the_visible_gpu(four, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert four.choices(4) == expected


def test_nic__gpus_withheld_from_the_job_are_not_counted(four, monkeypatch):
    for minor in (7, 6):
        (four.root / f"dev/nvidia{minor}").unlink()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert four.choices(2) == [1, 0]


def test_nic__the_gpu_in_use_wins(four, monkeypatch):
    monkeypatch.setattr(pci, "_current_gpu", lambda: "0000:12:00.0")
    assert four.choices(2) == [1, 1]


def test_nic__when_the_nearest_is_down_the_next_nearest(four):
    del four.nics[3]
    assert four.choices(4) == [2, 2, 1, 0]


def test_nic__on_the_same_numa_node_when_no_bridge_is_shared(machine):
    machine.gpu("pci0000:10", 0x11, node=1)
    machine.nics.append("")
    machine.nic("pci0000:20", 0x21, node=0)
    machine.nic("pci0000:30", 0x31, node=1)
    assert machine.choices(1) == [2]


def test_ties__gpus_on_one_switch_take_its_nics_in_turn(machine, monkeypatch):
    for index in range(4):
        machine.gpu(f"pci0000:00/switch{index // 2}/port{index}", 0x10 + index)
        machine.nic(f"pci0000:00/switch{index // 2}/port{index + 4}", 0x20 + index)
    assert machine.choices(4) == [0, 1, 2, 3]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")  # as under srun --gpus-per-task=1
    assert machine.choices(1) == [3]


def test_ties__ranks_on_one_gpu_take_both_ports_of_its_nic(machine):
    machine.gpu("pci0000:00/switch/a", 0x10)
    machine.nic("pci0000:00/other", 0x20)
    machine.nic("pci0000:00/switch/b", 0x21)
    machine.nics.append(machine.nics[-1])
    assert machine.choices(3) == [1, 2, 1]


CUDA = """
#include <string.h>
int current = -1;
int cuCtxGetDevice(int* device) { *device = current; return current < 0 ? 3 : 0; }
int cuDeviceGetPCIBusId(char* text, int room, int device) {
    strncpy(text, device == 1 ? "0000:3B:00.0" : "", room);
    return 0;
}
"""


def test_current_gpu__only_from_a_cuda_that_is_already_running(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "cuda.so"]
    subprocess.run(command, input=CUDA, text=True, cwd=tmp_path, check=True)

    def look():
        seen = [pci._current_gpu()]
        cuda = ctypes.CDLL(str(tmp_path / "cuda.so"))
        seen.append(pci._current_gpu())
        ctypes.c_int.in_dll(cuda, "current").value = 1
        return [*seen, pci._current_gpu()]

    with Child(look) as child:
        assert child.result() == [None, None, "0000:3b:00.0"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads__stay_near_the_nic_and_within_the_job(tmp_path):
    a, b = sorted(os.sched_getaffinity(0))[:2]
    device = tmp_path / "0000:3b:00.0"
    device.mkdir()
    (tmp_path / "net/lo").mkdir(parents=True)
    (tmp_path / "net/lo/device").symlink_to(device)

    def start(near, job, caller):
        (device / "local_cpulist").write_text(f"{near}\n")
        os.sched_setaffinity(0, job)

        def call():
            os.sched_setaffinity(0, caller)
            before = set(os.listdir("/proc/self/task"))
            with uccl_py.Endpoint("udp", "lo", ifname="lo"):
                started = set(os.listdir("/proc/self/task")) - before
                assert os.sched_getaffinity(0) == caller
                return {frozenset(os.sched_getaffinity(int(task))) for task in started}

        with ThreadPoolExecutor(1) as thread:
            (cpus,) = thread.submit(call).result()
        return cpus

    def experiment(fabric):
        move_to_host(0)
        linux.mount(str(tmp_path / "net"), "/sys/class/net", flags=linux.MS_BIND)
        return [
            start(f"{b}-{b + 3},5000-9999", {a, b}, {a, b}),
            start(f"{a},4000", {a, b}, {b}),
            start(f"{b}", {a}, {a}),
            start("", {a, b}, {a, b}),
        ]

    assert in_cluster(experiment) == [{b}, {a}, {a}, {a, b}]


@pytest.mark.parametrize(("machines", "cores"), [("aaa", 2), ("aab", None)])
def test_ranks_count_their_cores_alike_and_only_on_one_machine(machines, cores):
    nics = [{"address": "127.0.0.1", "name": "lo", "speed_mbps": 0, "wire": "udp"}]
    planners = [Planner(rank, {"stagger": True, "topology": ""}) for rank in range(3)]
    infos = [
        planner.rank_info(nics, False) | {"machine": machine, "cores": mask}
        for planner, machine, mask in zip(planners, machines, (0b100, 0b101, 0b001), strict=True)
    ]
    for planner in planners:
        planner.agree(infos)
        assert planner.cluster.cores == cores
