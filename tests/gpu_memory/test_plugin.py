"""The NCCL plugin with GPU memory, and its MR cache."""

import errno
import mmap
import os
from pathlib import Path

import pytest

import uccl_py
from gpu_memory.machine import IN_PLACE, over
from nccl.contract.connections import connect, finish, until
from uccl_bench.nccl.proxy_emulator.library import VERSIONS, Library
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import CUDA, DMABUF, HOST, Buffer, Net, NetError

PAGE = mmap.PAGESIZE
MEGABYTES = (3 << 20) + 8


def load(version=None):
    return Net(Library(str(uccl_py.plugin_path()), version).table)


class Pair:
    """Both ends of a connection through the plugin."""

    def __init__(self, machine, mode):
        machine.equip(mode)
        self.cuda, self.by_dmabuf, self.net = machine.cuda, mode == "dmabuf", load()
        self.out, self.into = connect(self.net, self.net)

    def register(self, comm, address, size):
        allocation = self.cuda.find(address)
        if allocation.gpu is None:
            return Buffer(address, size, 0, self.net.register(comm, address, size))
        dmabuf = os.dup(allocation.file) if self.by_dmabuf else -1
        mhandle = self.net.register(comm, address, size, CUDA, dmabuf)
        if self.by_dmabuf:
            os.close(dmabuf)  # as NCCL does at once
        return Buffer(address, size, 0, mhandle)

    def buffer(self, comm, size, gpu=0):
        return self.register(comm, self.cuda.allocate(size, gpu), size)

    def carry(self, source, target):
        data = os.urandom(source.size)
        self.cuda.write(source.address, data)
        receive = self.net.irecv(self.into, [target])
        send = self.net.isend(self.out, source)
        assert until(lambda: self.net.test(receive)) == [source.size]
        finish([(self.net, send)])
        assert self.cuda.read(target.address, source.size) == data


@pytest.mark.parametrize(
    ("mode", "support"),
    [("udp", 0), ("ud", 0), ("staged", 0), ("peermem", CUDA), ("dmabuf", DMABUF)],
)
def test_properties__offer_only_what_is_there(machine, mode, support):
    machine.equip(mode)
    for version in VERSIONS:
        properties = load(version).properties(0).fields
        assert properties["ptrSupport"] == HOST | support
        assert properties["regIsGlobal"] == bool(support)
        if mode != "udp":
            assert Path(properties["pciPath"]).name == "0000:10:00.0"
            assert properties["speed"] == 400_000
            assert properties["guid"] != 0


@over(*IN_PLACE)
def test_messages__between_gpu_and_host(machine, mode):
    pair = Pair(machine, mode)
    for places in [(0, 0), (0, None), (None, 0)]:
        source, target = map(pair.buffer, (pair.out, pair.into), [MEGABYTES] * 2, places)
        for size, offset in [(8, 0), (1, 4099), (0, 0), (MEGABYTES, 0)]:
            pair.carry(
                source._replace(address=source.address + offset, size=size),
                target._replace(address=target.address + offset, size=MEGABYTES - offset),
            )
    assert machine.nic.dmabuf_registrations == 4 * pair.by_dmabuf
    assert machine.nic.access_errors == 0


def test_messages__host_memory_is_written_in_place(machine):
    pair = Pair(machine, "staged")
    pair.carry(pair.buffer(pair.out, MEGABYTES, None), pair.buffer(pair.into, MEGABYTES, None))
    assert machine.nic.writes > 0


@over(*IN_PLACE)
def test_flush__reads_the_gpu_and_nothing_else(machine, mode):
    pair = Pair(machine, mode)
    net, gpu, host = pair.net, pair.buffer(pair.into, 8), pair.buffer(pair.into, 8, None)
    assert net.iflush(pair.into, [host, gpu._replace(size=0)]) == 0
    # Even with every receive posted, and with a pointer that the mhandle does not cover.
    while net.irecv(pair.into, [host]):
        pass
    requests = [net.iflush(pair.into, [host, x]) for x in (gpu, gpu._replace(address=PAGE))]
    assert all(requests)
    finish((net, request) for request in requests)
    assert machine.nic.reads >= 1

    request = net.iflush(pair.into, [gpu])
    net.deregister(pair.into, gpu.mhandle)
    finish([(net, request)])
    assert machine.nic.access_errors == 0


def test_deregister__stops_writes_that_are_on_their_way(machine):
    pair = Pair(machine, "peermem")
    net, nic = pair.net, machine.nic
    source, target = pair.buffer(pair.out, MEGABYTES), pair.buffer(pair.into, MEGABYTES)
    pair.carry(source, target)
    machine.cuda.write(target.address, bytes(MEGABYTES))
    # A second reference keeps the rkey valid, so only a fence can stop them.
    pair.register(pair.into, target.address, MEGABYTES)
    nic.held_spines, posted = 0b1111, nic.requests
    net.irecv(pair.into, [target])
    send = net.isend(pair.out, source)
    until(lambda: net.test(send) is None and nic.requests > posted)
    net.deregister(pair.into, target.mhandle)
    nic.held_spines = 0
    with pytest.raises(NetError, match="ncclRemoteError"):
        finish([(net, send)])

    pair.out, pair.into = connect(net, net)
    pair.carry(pair.buffer(pair.out, MEGABYTES), pair.buffer(pair.into, MEGABYTES))
    assert machine.cuda.read(target.address, MEGABYTES) == bytes(MEGABYTES)


@over(*IN_PLACE)
def test_cache__shares_counts_and_evicts(machine, mode):
    pair = Pair(machine, mode)
    nic, cuda = machine.nic, machine.cuda
    source = pair.buffer(pair.out, 4 * PAGE)
    address, before = cuda.allocate(4 * PAGE), nic.regions
    first, second = (pair.register(comm, address, 4 * PAGE) for comm in (pair.out, pair.into))
    assert nic.regions == before + 1
    pair.net.deregister(pair.out, first.mhandle)
    pair.carry(source, second)

    # The holder of one page must not keep the MR of the others cached once they are freed.
    pair.register(pair.into, address, PAGE)
    pair.net.deregister(pair.into, second.mhandle)
    cuda.release(address)
    pair.carry(source, pair.register(pair.into, cuda.allocate(4 * PAGE, at=address), 4 * PAGE))
    pair.net.close_recv(pair.into)
    assert nic.regions == before


def test_cache__neighbours_within_a_page(machine):
    pair = Pair(machine, "peermem")
    source, address = pair.buffer(pair.out, 100), machine.cuda.allocate(2 * PAGE)
    targets = [pair.register(pair.into, address + at, 100) for at in (200, 0, PAGE - 50, PAGE)]
    while targets:
        for target in targets:
            pair.carry(source, target)
        pair.net.deregister(pair.into, targets.pop(0).mhandle)


def test_bounds__gpu_memory_outside_its_mhandle(machine):
    pair = Pair(machine, "peermem")
    source, target = pair.buffer(pair.out, PAGE), pair.buffer(pair.into, PAGE)
    pair.carry(source, target._replace(size=1 << 20))
    pair.carry(source._replace(address=PAGE, size=0), target._replace(address=PAGE))
    with pytest.raises(NetError, match="its mhandle does not cover"):
        pair.net.isend(pair.out, source._replace(size=PAGE + 1))


@pytest.mark.parametrize(
    ("mode", "by_dmabuf", "remedy"),
    [
        ("ud", False, "UCCL_PY_WIRE=direct"),
        ("dmabuf", False, "nvidia-peermem"),
        ("peermem", True, "NCCL_DMABUF_ENABLE=0"),
    ],
)
def test_register__what_was_not_offered(machine, mode, by_dmabuf, remedy):
    pair = Pair(machine, mode)
    pair.by_dmabuf = by_dmabuf
    with pytest.raises(NetError, match=remedy):
        pair.buffer(pair.out, PAGE)


def test_register__refused_by_the_nic(machine):
    pair, memory = Pair(machine, "staged"), Memory(PAGE)
    machine.nic.register_error = errno.ENOMEM
    with pytest.raises(NetError, match=r"ncclSystemError.*regMr on fake0"):
        pair.net.register(pair.out, memory.address, PAGE)
    machine.nic.register_error = 0
    assert pair.net.register(pair.out, memory.address, PAGE)
