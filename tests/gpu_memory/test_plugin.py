"""The NCCL plugin with GPU memory, and its registration cache."""

import errno
import mmap
import os
from pathlib import Path

import pytest

import uccl_py
from gpu_memory.machine import IN_PLACE, over
from nccl.contract.links import connect, finish, until
from uccl_bench.nccl.proxy_emulator.library import VERSIONS, Library
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import CUDA, DMABUF, HOST, Buffer, Net, NetError

PAGE = mmap.PAGESIZE
MEGABYTES = (3 << 20) + 8


def load(version=None):
    return Net(Library(str(uccl_py.plugin_path()), version).table)


class Link:
    def __init__(self, machine, route):
        machine.equip(route)
        self.cuda, self.by_dmabuf, self.net = machine.cuda, route == "dmabuf", load()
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
    ("route", "support"),
    [("udp", 0), ("ud", 0), ("staged", 0), ("peermem", CUDA), ("dmabuf", DMABUF)],
)
def test_properties__offer_only_what_is_there(machine, route, support):
    machine.equip(route)
    for version in VERSIONS:
        properties = load(version).properties(0).fields
        assert properties["ptrSupport"] == HOST | support
        assert properties["regIsGlobal"] == bool(support)
        if route != "udp":
            assert Path(properties["pciPath"]).name == "0000:10:00.0"
            assert properties["speed"] == 400_000
            assert properties["guid"] != 0


@over(*IN_PLACE)
def test_messages__between_gpu_and_host(machine, route):
    link = Link(machine, route)
    for places in [(0, 0), (0, None), (None, 0)]:
        source, target = map(link.buffer, (link.out, link.into), [MEGABYTES] * 2, places)
        for size, offset in [(8, 0), (1, 4099), (0, 0), (MEGABYTES, 0)]:
            link.carry(
                source._replace(address=source.address + offset, size=size),
                target._replace(address=target.address + offset, size=MEGABYTES - offset),
            )
    assert machine.nic.dmabuf_registrations == 4 * link.by_dmabuf
    assert machine.nic.access_errors == 0


def test_messages__host_memory_is_written_in_place(machine):
    link = Link(machine, "staged")
    link.carry(link.buffer(link.out, MEGABYTES, None), link.buffer(link.into, MEGABYTES, None))
    assert machine.nic.writes > 0


@over(*IN_PLACE)
def test_flush__reads_the_gpu_and_nothing_else(machine, route):
    link = Link(machine, route)
    net, gpu, host = link.net, link.buffer(link.into, 8), link.buffer(link.into, 8, None)
    assert net.iflush(link.into, [host, gpu._replace(size=0)]) == 0
    # Even with every receive posted, and with a pointer that the mhandle does not cover.
    while net.irecv(link.into, [host]):
        pass
    requests = [net.iflush(link.into, [host, x]) for x in (gpu, gpu._replace(address=PAGE))]
    assert all(requests)
    finish((net, request) for request in requests)
    assert machine.nic.reads >= 1

    request = net.iflush(link.into, [gpu])
    net.deregister(link.into, gpu.mhandle)
    finish([(net, request)])
    assert machine.nic.access_errors == 0


def test_deregister__stops_writes_that_are_on_their_way(machine):
    link = Link(machine, "peermem")
    net, nic = link.net, machine.nic
    source, target = link.buffer(link.out, MEGABYTES), link.buffer(link.into, MEGABYTES)
    link.carry(source, target)
    machine.cuda.write(target.address, bytes(MEGABYTES))
    # A second reference keeps the key valid, so only a fence can stop them.
    link.register(link.into, target.address, MEGABYTES)
    nic.held_spines, posted = 0b1111, nic.requests
    net.irecv(link.into, [target])
    send = net.isend(link.out, source)
    until(lambda: net.test(send) is None and nic.requests > posted)
    net.deregister(link.into, target.mhandle)
    nic.held_spines = 0
    with pytest.raises(NetError, match="ncclRemoteError"):
        finish([(net, send)])

    link.out, link.into = connect(net, net)
    link.carry(link.buffer(link.out, MEGABYTES), link.buffer(link.into, MEGABYTES))
    assert machine.cuda.read(target.address, MEGABYTES) == bytes(MEGABYTES)


@over(*IN_PLACE)
def test_cache__shares_counts_and_forgets(machine, route):
    link = Link(machine, route)
    nic, cuda = machine.nic, machine.cuda
    source = link.buffer(link.out, 4 * PAGE)
    address, before = cuda.allocate(4 * PAGE), nic.regions
    first, second = (link.register(comm, address, 4 * PAGE) for comm in (link.out, link.into))
    assert nic.regions == before + 1
    link.net.deregister(link.out, first.mhandle)
    link.carry(source, second)

    # The holder of one page must not keep the others on offer once they have been freed.
    link.register(link.into, address, PAGE)
    link.net.deregister(link.into, second.mhandle)
    cuda.release(address)
    link.carry(source, link.register(link.into, cuda.allocate(4 * PAGE, at=address), 4 * PAGE))
    link.net.close_recv(link.into)
    assert nic.regions == before


def test_cache__neighbours_within_a_page(machine):
    link = Link(machine, "peermem")
    source, address = link.buffer(link.out, 100), machine.cuda.allocate(2 * PAGE)
    targets = [link.register(link.into, address + at, 100) for at in (200, 0, PAGE - 50, PAGE)]
    while targets:
        for target in targets:
            link.carry(source, target)
        link.net.deregister(link.into, targets.pop(0).mhandle)


def test_bounds__gpu_memory_outside_its_mhandle(machine):
    link = Link(machine, "peermem")
    source, target = link.buffer(link.out, PAGE), link.buffer(link.into, PAGE)
    link.carry(source, target._replace(size=1 << 20))
    link.carry(source._replace(address=PAGE, size=0), target._replace(address=PAGE))
    with pytest.raises(NetError, match="its mhandle does not cover"):
        link.net.isend(link.out, source._replace(size=PAGE + 1))


@pytest.mark.parametrize(
    ("route", "by_dmabuf", "remedy"),
    [
        ("ud", False, "UCCL_PY_WIRE=direct"),
        ("dmabuf", False, "nvidia-peermem"),
        ("peermem", True, "NCCL_DMABUF_ENABLE=0"),
    ],
)
def test_register__what_was_not_offered(machine, route, by_dmabuf, remedy):
    link = Link(machine, route)
    link.by_dmabuf = by_dmabuf
    with pytest.raises(NetError, match=remedy):
        link.buffer(link.out, PAGE)


def test_register__refused_by_the_nic(machine):
    link, memory = Link(machine, "staged"), Memory(PAGE)
    machine.nic.register_error = errno.ENOMEM
    with pytest.raises(NetError, match=r"ncclSystemError.*regMr on fake0"):
        link.net.register(link.out, memory.address, PAGE)
    machine.nic.register_error = 0
    assert link.net.register(link.out, memory.address, PAGE)
