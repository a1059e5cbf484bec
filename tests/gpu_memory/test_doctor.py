"""`uccl-bench doctor` has each NIC write and read the memory of the GPUs near it."""

import os

import pytest

from gpu_memory.machine import over
from support import fake_cuda
from uccl_bench.doctor import host

WAIT = 5


def found(check="gpudirect", wait=WAIT):
    """The level and text of each such finding."""
    findings = host.examine(wait)[1]
    return [(f.level, f"{f.message}: {f.fix}") for f in findings if f.check == check]


@pytest.mark.parametrize(("mode", "way"), [("peermem", "peer memory"), ("dmabuf", "DMA-BUF")])
def test_each_gpu_is_written_and_read(machine, mode, way):
    machine.equip(mode)
    assert found() == [
        ("ok", f"fake0 wrote and read the memory of GPU {gpu}, by {way}: None") for gpu in (0, 1)
    ]
    calls = machine.cuda.calls
    assert machine.nic.reads >= calls["cuMemcpyDtoH_v2"] == 2  # flushed, and then checked
    assert calls["cuDevicePrimaryCtxRetain"] == calls["cuDevicePrimaryCtxRelease_v2"]
    assert (machine.cuda.allocations, machine.nic.regions) == ({}, 0)


@over("udp", "ud", "staged")
def test_a_copy_through_the_host_is_a_warning_and_so_is_ll128_then(machine, mode):
    machine.equip(mode)
    os.environ["NCCL_PROTO"] = "^LL128;allreduce:LL128"
    findings = {each.check: each for each in host.examine(WAIT)[1] if each.level == "warning"}
    assert "through the host" in findings["gpudirect"].message
    assert ("nvidia_peermem" if mode == "staged" else "direct wire") in findings["gpudirect"].fix
    assert "ll128" in findings
    os.environ["NCCL_PROTO"] = "^ll128"
    assert found("ll128") == []


def test_memory_that_registers_but_cannot_be_reached(machine):
    machine.equip("peermem")
    machine.nic.gpu_blocked = True
    findings = found()
    assert [level for level, _ in findings] == ["error"] * 2
    assert all("fails to reach" in text and "ACS" in text for _, text in findings)
    assert not any("MTU" in text for _, text in findings)

    os.environ.update(NCCL_NET_GDR_LEVEL="LOC", UCCL_PY_GPU_DIRECT="off")
    assert [level for level, _ in found()] == ["ok"]


def test_a_write_that_lands_elsewhere(machine):
    machine.equip("dmabuf")
    machine.cuda.read = lambda address, size: bytes(size)
    assert all(level == "error" and "did not arrive" in text for level, text in found())


@pytest.mark.parametrize(
    ("call", "code", "level", "text"),
    [
        ("cuInit", 100, "ok", "no NVIDIA GPU"),
        ("cuInit", 803, "warning", "CUDA does not start"),
        ("cuMemAlloc_v2", fake_cuda.OUT_OF_MEMORY, "warning", "could not be tried"),
        ("cuMemGetHandleForAddressRange", fake_cuda.NOT_SUPPORTED, "warning", "no DMA-BUF"),
    ],
)
def test_what_cuda_refuses_is_not_blamed_on_the_nic(machine, call, code, level, text):
    machine.equip("dmabuf")
    machine.cuda.failures[call] = code
    assert found()[0][0] == level
    assert text in found()[0][1]


def test_expandable_segments_need_a_dmabuf(machine):
    machine.equip("peermem")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64,expandable_segments:True"
    assert any(level == "warning" and "expandable_segments" in text for level, text in found())
