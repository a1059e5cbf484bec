"""Closing, aborting, unloading and forking."""

import ctypes
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nccl.contract import network, resources
from nccl.contract.connections import carry, drive, until
from nccl.contract.setups import (
    ADDRESS,
    DIRECT,
    LOSSY,
    OURS,
    PLAIN,
    SANITIZED,
    SOCKET,
    TABLES,
    UD,
    VERBS,
    under,
)
from nccl.contract.test_errors import peer_process
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import Handle, Net, NetError
from uccl_bench.nccl.proxy_emulator.replay import Options

MIB = 1 << 20


def held_when_idle(rig):
    """What the process holds with the plugins loaded, and unused."""
    rig.check_connection()
    rig.close()
    return resources.held(rig)


@under(PLAIN, SANITIZED, SOCKET)
@pytest.mark.parametrize("threads", [1, 2])
def test_close__in_every_order(rig, threads):
    nets = rig.net(0), rig.net(1)
    for order in itertools.permutations(range(4)):
        ends = [*rig.connect(*nets), *rig.connect(*reversed(nets))]
        carry(*ends[:2], b"there")
        carry(*ends[2:], b"and back")
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda index, ends=ends: ends[index].close(), order))
    rig.check_connection(*nets)


@under(PLAIN, ADDRESS)
@pytest.mark.parametrize("peer", ["stopped", "gone"])
def test_close__never_waits_for_the_peer(rig, peer):
    """The peer never responds and never times out, so a close that waited would not return."""
    os.environ["UCCL_PY_PEER_TIMEOUT"] = "0"
    before = resources.held(rig)
    with peer_process(rig) as (child, sender, receiver):
        os.kill(child, signal.SIGSTOP if peer == "stopped" else signal.SIGKILL)
        sender.put(0, bytes(50_000))
        receiver.receive(receiver.buffer(0, 100))
        assert not sender.step()
        assert not receiver.step()
        rig.finalize(sender.net)
    assert resources.held(rig) == before


@under(PLAIN, ADDRESS)
def test_finalize__reclaims_connections_halfway_made(rig):
    os.environ["UCCL_PY_CONNECT_TIMEOUT"] = "0"
    before = held_when_idle(rig)
    sender, receiver = rig.net(0), rig.net(1)
    never_accepted = Handle(receiver.listen()[1])
    until(lambda: sender.connect(never_accepted))
    network.drop("")
    assert not sender.connect(Handle(receiver.listen()[1]))
    rig.close()
    assert resources.held(rig) == before


@under(OURS, VERBS)
def test_abort__at_every_stage_leaves_another_connection_alone(rig):
    before = held_when_idle(rig)
    bystander = rig.connect()
    size = rig.scaled(MIB)
    for stage, aborter in itertools.product(range(5), range(2)):
        nets = rig.net(0), rig.net(1)
        ends = sender, receiver = rig.connect(*nets, size=2 * size)
        for offset in (0, size):
            sender.put(offset, bytes(size))
            receiver.receive(receiver.buffer(offset, size))
        stages = (
            lambda: None,
            ends[aborter].post,
            ends[1 - aborter].post,
            lambda r=receiver: until(lambda: r.step() or r.bytes[0] == 0),
            lambda ends=ends: drive(*ends),
        )
        for step in stages[: stage + 1]:
            step()
        # The other end goes on sending or receiving.
        ends[aborter].unmap()
        carry(*bystander, rig.random.randbytes(30_000))
        rig.finalize(nets[aborter])
        if stage < 2:
            with pytest.raises(NetError, match="ncclRemoteError"):
                drive(ends[1 - aborter])
        else:
            with suppress(NetError):  # unless the data won the race
                drive(ends[1 - aborter])
        rig.finalize(nets[1 - aborter])
    carry(*bystander, rig.random.randbytes(30_000))
    rig.close()
    assert resources.held(rig) == before


@under(OURS)
def test_abort__of_a_running_collective_leaves_another_communicator_alone(rig):
    bystander = rig.connect()
    stops = [rig.random.randrange(1, 12) for _ in range(3)]

    def work(communicator, barrier):
        ring = traffic.ring(communicator.rank, 2, MIB)
        communicator.connect(ring)
        barrier()
        running = communicator.start(ring, Options(rounds=1 << 20, idle_seconds=1e-5))
        if communicator.rank == 0:
            until(lambda: running.completions >= stop)
            communicator.close()  # deregMr, munmap, close
        else:
            with pytest.raises(NetError, match="ncclRemoteError"):
                running.wait(60)
            assert running.bad_bytes() == 0

    for stop in stops:
        with ThreadPoolExecutor(1) as pool:
            aborted = pool.submit(rig.ranks, 2, work)
            while not aborted.done():
                carry(*bystander, bytes([stop]) * 30_000)
            aborted.result()
        carry(*bystander, bytes([stop]) * 30_000)


@under(OURS)
def test_failed_setup__null_arguments_are_ignored(rig):
    sender, receiver = rig.connect()
    sender.net.deregister(sender.comm, 0)
    sender.net.close_send(0)
    receiver.net.close_recv(0)
    carry(sender, receiver, bytes(5000))


@under(PLAIN)
def test_close__a_closed_comm_stays_closed(rig):
    net = rig.net(0)
    listeners = [net.listen()[0] for _ in range(6)]
    for listener in listeners[1:] + listeners[1:]:
        net.close_listen(listener)
        with pytest.raises(NetError, match="needs an open comm"):
            net.accept(listener)
    net.close_listen(listeners[0])


def reload(rig, cycles):
    peer = rig.net(1)
    kept, _ = peer.listen()
    for cycle in range(cycles + 1):
        library = Library(rig.source(0), rig.setup.version)
        net = Net(library.table, comm_id=cycle)
        rig.check_connection(*((net, peer) if cycle % 2 else (peer, net)))
        net.finalize()
        library.close()
        if cycle == 0:
            before = resources.held(rig)
    assert resources.held(rig) == before
    peer.close_listen(kept)


@under(TABLES)
def test_reload__100_times_leaks_nothing(rig):
    reload(rig, 100)
    with open("/proc/self/maps") as maps:
        assert not any(name in line for line in maps for name in ("libibverbs", "libcuda"))


@under(LOSSY, SANITIZED, SOCKET, VERBS)
def test_reload__after_finalize_and_dlclose(rig):
    reload(rig, 3)


@under(OURS, SOCKET, VERBS)
def test_fork__during_traffic_harms_neither_process(rig):
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    # Small allocations on either side of the plugin's own, as an application's would be.
    canaries = [libc.strdup(b"canary") for _ in range(500)]
    sender, receiver = rig.connect(size=rig.scaled(MIB))
    canaries += [libc.strdup(b"canary") for _ in range(500)]
    data = rig.random.randbytes(sender.memory.size)
    for _ in range(3):
        receiver.wipe()
        receiver.receive(receiver.buffer(0, len(data)))
        sender.put(0, data)
        receiver.step()
        sender.step()
        if not (child := os.fork()):
            signal.alarm(60)
            intact = all(ctypes.string_at(canary) == b"canary" for canary in canaries)
            libc.exit(0 if intact else 1)  # through the plugin's exit handlers
        drive(sender, receiver)
        assert os.waitpid(child, 0)[1] == 0
        assert receiver.holds(0, data, len(data))
    time.sleep(0.01)  # for a goodbye from the child to arrive, had it sent one
    carry(sender, receiver, data)


@under(UD, DIRECT)
def test_fork__own_registrations_are_whole_pages(rig):
    """Some kernels withhold registered pages from a child, with whatever else lies on them."""
    carry(*rig.connect(), bytes(5000))
    lengths = [region["mrlen"] for region in resources.verbs_objects("mr")]
    assert lengths
    assert all(length % os.sysconf("SC_PAGESIZE") == 0 for length in lengths)


@under(PLAIN, ADDRESS)
def test_exit__without_any_teardown(rig):
    if not (child := os.fork()):
        signal.alarm(60)
        sender, receiver = rig.connect(size=MIB)
        sender.put(0, bytes(MIB))
        receiver.receive(receiver.buffer(0, MIB))
        receiver.step()
        sender.step()
        ctypes.CDLL(None).exit(42)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
