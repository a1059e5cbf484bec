"""Which of Python's arrays are registered, and for how long."""

import errno
import mmap

import numpy as np
import pytest

from gpu_memory.machine import IN_PLACE, over
from gpu_memory.test_messages import carry, noise
from support.fake_arrays import Tensor

MIB = 1 << 20


@over(*IN_PLACE)
@pytest.mark.parametrize("mapped", [False, True])
def test_gpu__kept_until_its_address_is_reused(machine, route, mapped):
    out, into = machine.flow(route)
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
    [("managed", "managed memory"), ("export", "cannot export"), ("nic", "fake0"), ("off", None)],
)
def test_gpu__goes_through_the_host_and_says_so_once(machine, cause, reason):
    out, into = machine.flow("dmabuf", gpu_direct=cause != "off")
    machine.nic.register_error = errno.ENOMEM * (cause == "nic")
    if cause == "export":
        machine.cuda.failures["cuMemGetHandleForAddressRange"] = 801
    for seed in range(2):
        values = noise(9000, seed)
        source, target = (
            Tensor(machine.cuda, x, managed=cause == "managed") for x in (values, values * 0)
        )
        carry(out, into, source, target, values)
    warnings = [line for line in machine.log().splitlines() if "without GPUDirect" in line]
    assert [reason in line for line in warnings] == ([True] if reason else [])
    assert machine.nic.dmabuf_registrations == 0


def test_host__an_array_stays_registered_while_it_lives(machine):
    out, into = machine.flow("staged")
    nic = machine.nic
    made, live = nic.registrations, nic.regions
    source, target = noise(MIB).copy(), np.zeros(2 * MIB, np.uint8)
    for _ in range(3):
        source += 1
        carry(out, into, source, target[MIB:], source)
    assert nic.writes > 0
    assert (nic.registrations, nic.regions) == (made + 2, live + 2)
    with pytest.raises(ValueError, match="cannot resize"):
        target.resize(3 * MIB, refcheck=False)
    del source, target
    assert nic.regions == live


def test_host__other_memory_is_registered_for_one_message(machine):
    out, into = machine.flow("staged")
    nic = machine.nic
    for size, registrations in [(MIB, 0), (4 * MIB, 2)]:
        made, live = nic.registrations, nic.regions
        target = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        carry(out, into, noise(size).tobytes(), target, noise(size))
        assert (nic.registrations, nic.regions) == (made + registrations, live)


def test_host__is_copied_if_the_nic_refuses_it(machine):
    out, into = machine.flow("staged")
    machine.nic.register_error = errno.ENOMEM
    carry(out, into, noise(4 * MIB), np.zeros(4 * MIB, np.uint8), noise(4 * MIB))
    assert machine.log().count("large arrays are copied") == 1
