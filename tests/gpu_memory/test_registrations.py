"""Which of Python's arrays are registered, and for how long."""

import errno
import mmap
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import uccl_py
from gpu_memory.machine import IN_PLACE, over
from gpu_memory.test_messages import carry, noise
from support.fake_arrays import Tensor

MIB = 1 << 20


@over(*IN_PLACE)
@pytest.mark.parametrize("mapped", [False, True])
def test_gpu__kept_until_its_address_is_reused(machine, mode, mapped):
    out, into = machine.flow(mode)
    cuda, nic = machine.cuda, machine.nic
    address, made, live = cuda.allocate(MIB), nic.registrations, nic.regions
    for seed in range(1, 4):
        cuda.release(address)
        cuda.allocate(MIB, at=address, block=seed * mapped)
        for offset in (0, 5000):
            values = noise(1000, seed)
            carry(out, into, values, Tensor(cuda, values * 0, address=address + offset), values)
        assert (nic.registrations, nic.regions) == (made + seed, live + 1)
    assert cuda.calls["cuMemcpyAsync"] == 0


def test_gpu__the_amount_kept_is_bounded(machine):
    out, into = machine.flow("peermem", keep_registered=2)
    live = machine.nic.regions
    for size in (MIB - 1024,) * 3 + (4 * MIB,):
        carry(out, into, noise(size), Tensor(machine.cuda, noise(size, 1)), noise(size))
    assert machine.nic.regions == live + 2
    assert machine.cuda.calls["cuMemcpyAsync"] == 0


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("managed", "managed memory"),
        ("unmarked", "does not offer this memory to NICs"),
        ("export", "cannot export"),
        ("nic", "fake0"),
        ("off", None),
    ],
)
def test_gpu__goes_through_the_host_and_says_so_once(machine, cause, reason):
    out, into = machine.flow("dmabuf", gpu_direct=cause != "off")
    machine.nic.register_error = errno.ENOMEM * (cause == "nic")
    if cause == "export":
        machine.cuda.failures["cuMemGetHandleForAddressRange"] = 801
    for seed in range(2):
        values = noise(9000, seed)
        kind = {"managed": cause == "managed", "rdma_capable": cause != "unmarked"}
        source, target = (Tensor(machine.cuda, x, **kind) for x in (values, values * 0))
        carry(out, into, source, target, values)
    warnings = [line for line in machine.log().splitlines() if "without GPUDirect" in line]
    assert [reason in line for line in warnings] == ([True] if reason else [])
    assert machine.nic.dmabuf_registrations == 0


def test_gpu__a_second_pass_over_14_gib_registers_nothing(machine):
    out, into = machine.flow("peermem")
    cuda, values = machine.cuda, noise(8)
    buckets = [Tensor(cuda, values, address=cuda.allocate(256 * MIB)) for _ in range(56)]
    for registrations in (len(buckets), 0):
        made = machine.nic.registrations
        for bucket in buckets:
            carry(out, into, values, bucket, values)
        assert machine.nic.registrations == made + registrations


@pytest.mark.parametrize("by", ["later calls", "empty_cache"])
def test_gpu__freed_memory_is_deregistered(machine, by):
    out, into = machine.flow("dmabuf")
    cuda, values, live = machine.cuda, noise(8), machine.nic.regions
    addresses = [cuda.allocate(MIB) for _ in range(12)]
    for address in addresses:
        array = Tensor(cuda, values, address=address)
        carry(out, into, values, array, values)
    for address in addresses[:-1]:
        cuda.release(address)
    if by == "empty_cache":
        machine.endpoint.empty_cache()
    for _ in range(1 if by == "empty_cache" else 3):
        carry(out, into, values, array, values)
    assert machine.nic.regions == live + 1


@over(*IN_PLACE)
def test_gpu__an_array_over_several_mappings(machine, mode):
    out, into = machine.flow(mode)
    values, made = noise(3 * MIB), machine.nic.registrations
    target = Tensor(machine.cuda, values * 0, address=machine.cuda.map_pieces(2 * MIB, 2))
    carry(out, into, values, target, values)
    assert machine.nic.registrations == made + 1  # the array, or else the pinned memory
    assert machine.nic.dmabuf_registrations == (mode == "dmabuf")
    assert ("expandable_segments:False" in machine.log()) == (mode == "peermem")
    assert "is not loaded" not in machine.log()


@pytest.mark.parametrize("owner", ["numpy", "mmap"])
def test_host__nothing_stays_registered_by_default(machine, owner):
    out, into = machine.flow("staged")
    nic = machine.nic
    for size, registrations in [(MIB, 0), (4 * MIB, 2)]:
        made, live = nic.registrations, nic.regions
        source, target = noise(size).copy(), np.zeros(size, np.uint8)
        if owner == "mmap":
            source, target = source.tobytes(), np.frombuffer(mmap.mmap(-1, size), np.uint8)
        carry(out, into, source, target, noise(size))
        assert (nic.registrations, nic.regions) == (made + registrations, live)


def test_register__covers_views_until_it_is_closed(machine):
    out, into = machine.flow("staged")
    nic, endpoint = machine.nic, machine.endpoint
    made, live = nic.registrations, nic.regions
    source, target = noise(6 * MIB).copy(), np.zeros(6 * MIB, np.uint8)
    endpoint.register(source)
    with endpoint.register(target), endpoint.register(target[MIB : MIB + 8]):
        for start, stop in [(0, 6 * MIB), (5, MIB), (2 * MIB, 3 * MIB)]:
            source += 1
            written = nic.writes
            carry(out, into, source[start:stop].data, target[start:stop], source[start:stop])
            assert nic.writes > written
        assert nic.registrations == made + 3
        receive = into.irecv(target)
    assert out.send(source) == receive.wait()
    assert np.array_equal(source, target)
    assert nic.regions == live + 1
    held = weakref.ref(source)
    del source
    assert held() is not None
    endpoint.close()
    assert (held(), nic.regions) == (None, 0)


def test_register__serves_no_memory_beyond_its_own_and_no_write_if_read_only(machine):
    out, into = machine.flow("staged")
    memory = np.zeros(3 * MIB, np.uint8)
    machine.endpoint.register(memory[:MIB])
    machine.endpoint.register(memory[2 * MIB :].data.toreadonly())
    for target in (memory[1 : MIB + 1], memory[2 * MIB :]):
        carry(out, into, noise(MIB), target, noise(MIB))
    assert machine.nic.writes == 0


def test_register__does_not_keep_a_dropped_endpoint(machine):
    machine.equip("staged")
    array = np.zeros(MIB, np.uint8)
    uccl_py.Endpoint().register(array)
    held = weakref.ref(array)
    del array
    assert (held(), machine.nic.regions) == (None, 0)


def test_register__a_tensor_whose_memory_was_replaced(machine):
    out, into = machine.flow("staged")
    memory = np.zeros(MIB, np.uint8)

    class TorchTensor:
        address, is_nested = memory.ctypes.data, False
        is_neg = is_conj = storage_offset = numel = element_size = untyped_storage = lambda _: 0
        __dlpack__, __dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__

        def detach(self):
            return self

        def data_ptr(self):
            return self.address

    sys.modules["torch"] = SimpleNamespace(Tensor=TorchTensor)
    machine.endpoint.register(tensor := TorchTensor())
    for in_place in (True, False):
        written = machine.nic.writes
        carry(out, into, noise(MIB), memory, noise(MIB))
        assert (machine.nic.writes > written) == in_place
        tensor.address = 4096


def test_register__says_why_it_cannot(machine):
    machine.flow("staged")
    machine.nic.register_error = errno.EFAULT
    with pytest.raises(uccl_py.DeviceError, match="cannot register 4096 bytes of host memory"):
        machine.endpoint.register(mmap.mmap(-1, 4096))
    with pytest.raises(uccl_py.UsageError, match="not C-contiguous"):
        machine.endpoint.register(np.zeros(8)[::2])


def test_register__on_a_wire_that_copies(machine):
    out, into = machine.flow("udp")
    with machine.endpoint.register(target := np.zeros(MIB, np.uint8)):
        carry(out, into, noise(MIB), target, noise(MIB))


def test_host__is_copied_if_the_nic_refuses_it(machine):
    out, into = machine.flow("staged")
    machine.nic.register_error = errno.ENOMEM
    carry(out, into, noise(4 * MIB), np.zeros(4 * MIB, np.uint8), noise(4 * MIB))
    assert machine.log().count("large arrays are copied") == 1
