"""Engines with several NICs. fake0 and fake1 are one host's, and fake2 and fake3 the other's."""

import contextlib
import ctypes
import errno
import itertools
import os
import time

import pytest

import uccl_py
from nccl.contract.connections import carry, connect, finish, until
from soft_roce.rig import TIMEOUT, only_peer, open_flow, transfer
from support.fake_verbs import GpuMemory, library, remove_fence
from uccl_bench.nccl.proxy_emulator.net import CUDA, Buffer
from wire.nics import LONG_QP_TIMEOUT, SIZE, more_nics, on, start

HOSTS = ("=fake0,fake1", "=fake2,fake3")
FLAPS = int(os.environ.get("UCCL_TEST_FLAPS", "5"))
ALL_SPINES = 0b1111


def host(index, device=0, **settings):
    # At the rate that the stand-in claims, one NIC's credit would cover every message.
    settings = {"qps_per_peer": 2, "link_rate": "1 Gbit/s", **settings}
    return uccl_py.Endpoint(None, device, hca=HOSTS[index], **settings)


def ports(endpoint):
    return [port["device"] for port in endpoint.stats()["ports"]]


def transfer_until(flow, condition, size=300_000):
    sizes = itertools.count(size)
    until(lambda: transfer(flow, next(sizes)) or condition())


def plugin_hosts(rig):
    """Contexts whose first devices are fake0 and fake2, with fake1 and fake3 as their spares."""
    nets = []
    for index, nics in enumerate(HOSTS):
        os.environ["NCCL_IB_HCA"] = nics
        nets.append(rig.net(index))
    return nets


# ---- Choosing the spare


@on("mlx5")
def test_spare__is_the_nearest_that_the_filter_allows(rig):
    near, far = "0000:01:00.0/0000:02:00.0", "0000:05:00.0"
    more_nics(rig, 4, bridges=[near, near, "0000:01:00.0/0000:03:00.0", far])

    def chosen(device, hca, wire="direct", **settings):
        with uccl_py.Endpoint(wire, device, hca=hca, **settings) as endpoint:
            return ports(endpoint)[1:]

    assert chosen("fake1", "fake") == ["fake0"]
    assert chosen("fake2", "^fake0") == ["fake1"]
    assert chosen("fake1", "fake", "ud") == ["fake0", "fake2"]
    assert chosen("fake2", "=fake2,fake3") == ["fake3"]
    assert chosen("fake2", "=fake2") == []
    os.environ["UCCL_PY_FAILOVER"] = "off"
    assert chosen("fake1", "fake") == []


@on("mlx5")
def test_spare__that_cannot_register_memory_is_given_up(rig):
    nics = more_nics(rig, 4)
    with host(0) as sender, host(1) as receiver:
        flow = open_flow(sender, receiver)
        nics[1].register_error = nics[3].register_error = errno.ENOMEM
        transfer(flow, SIZE)
        assert nics[2].writes > 0
    assert "will not fail over to fake1: cannot register" in (rig.folder / "output.txt").read_text()
    assert not any(nic.regions or nic.queues for nic in nics)


@on("mlx5")
def test_stripe__that_cannot_register_memory_is_an_error(rig):
    nics = more_nics(rig, 4)
    with host(0, "all") as endpoint:
        nics[1].register_error, regions = errno.ENOMEM, nics[0].regions
        with pytest.raises(uccl_py.Error, match="fake1: cannot register"):
            endpoint.register(bytearray(SIZE))
        assert nics[0].regions == regions


@on("mlx5")
def test_stripe__that_is_removed_unnoticed_fails_no_registration(rig):
    nics = more_nics(rig, 4)
    with host(0, "all") as endpoint:
        nics[0].removed, regions = 1, nics[1].regions
        with endpoint.register(bytearray(SIZE)):
            assert nics[1].regions == regions + 1


# ---- Striping


@on("mlx5", "infiniband", "ionic")
def test_striping__uses_every_nic(rig):
    nics = more_nics(rig, 4)
    with host(0, "all") as sender, host(1, "all") as receiver:
        transfer_until(
            open_flow(sender, receiver),
            lambda: all(port["bytes_received"] > SIZE for port in receiver.stats()["ports"]),
            SIZE,
        )
    assert all(nic.writes for nic in nics[2:]) == (rig.setup.profile != "ionic")
    assert not any(nic.access_errors or nic.regions or nic.queues or nic.ahs for nic in nics)


@on("mlx5")
def test_close__comes_after_the_chunks_of_other_ports(rig):
    nics = more_nics(rig, 4)
    nics[0].create_error = errno.ENOMEM  # so the first ports carry frames, but no chunk
    unlimited = {"qp_timeout": LONG_QP_TIMEOUT, "window": False, "credit": False}
    with host(0, "all", **unlimited) as sender, host(1, "all", **unlimited) as receiver:
        out, into = flow = open_flow(sender, receiver)
        transfer(flow, SIZE)
        message, buffer = rig.random.randbytes(1 << 18), bytearray(1 << 18)
        with sender.register(message), receiver.register(buffer):
            nics[3].held_spines = ALL_SPINES
            received, sent = into.irecv(buffer), out.isend(message)
            until(lambda: only_peer(sender)["bytes_sent"] == SIZE + len(message))
            # The receiver stops just before it reads the first port's datagrams.
            nics[2].paused, nics[3].held_spines = 1, 0
            until(lambda: nics[2].pausing)
            assert sent.wait(TIMEOUT) == len(message)
            completions = nics[2].completions
            out.close()
            until(lambda: nics[2].completions > completions)
            time.sleep(0.02)
            nics[2].paused = 0
            assert received.wait(TIMEOUT) == len(message)
        assert buffer == message


@on("mlx5")
def test_isolated_rails__addresses_on_others_leave_most_resolvers_free(rig):
    nics, hosts = more_nics(rig, 18), (range(2), range(2, 10), range(10, 18))
    for indexes in hosts:
        for rail, index in enumerate(indexes):
            nics[index].rail = rail
    with contextlib.ExitStack() as stack:
        sender, *receivers = (
            stack.enter_context(uccl_py.Endpoint("ud", "all", hca=f"={names}", paths=1))
            for names in (",".join(f"fake{index}" for index in each) for each in hosts)
        )
        flows = [open_flow(sender, receiver) for receiver in receivers]
        until(lambda: [transfer(flow, 10_000) for flow in flows] and nics[0].resolving >= 8)
        time.sleep(0.1)
        assert nics[0].resolving <= 8, "of the 14 addresses that it cannot reach"
        assert [len(peer["routes"]) for peer in sender.stats()["peers"]] == [2, 2]
    assert "and will keep trying" not in (rig.folder / "output.txt").read_text()


# ---- Failover


@pytest.mark.parametrize("victims", [[0], [2], [0, 2]], ids=["sender", "receiver", "both"])
@on("bnxt_re", "infiniband", "ionic")
def test_cut__a_message_goes_on_by_the_spare(rig, victims):
    nics = more_nics(rig, 4)
    with host(0) as sender, host(1) as receiver:
        flow = open_flow(sender, receiver)
        transfer(flow, SIZE)
        assert nics[1].rc_qps_peak == nics[3].rc_qps_peak == 0
        for index in victims:
            nics[index].cut = 1
        transfer(flow, SIZE + 1)
        (route,) = only_peer(sender)["routes"]
        assert route["device"] == "fake1" or 0 not in victims
        assert only_peer(sender)["on_spare"]
        nics[0].cut = nics[2].cut = 0
        transfer_until(flow, lambda: not only_peer(sender)["on_spare"])
        until(lambda: nics[1].rc_qps == nics[3].rc_qps == 0)


@pytest.mark.parametrize("fence", [True, False], ids=["fenced", "control"])
@on("mlx5")
def test_late_write__on_the_dead_port_lands_only_without_the_fence(rig, fence):
    nics = more_nics(rig, 4)
    if not fence:
        remove_fence(rig.source(1), library())
    sender, receiver = rig.connect(*plugin_hosts(rig), size=SIZE)
    carry(sender, receiver, bytes(SIZE))
    nics[2].held_spines, nics[2].cut_after = ALL_SPINES, 3
    message = start(rig, sender, receiver)
    until(lambda: (sender.step(), receiver.step())[1])
    assert receiver.holds(0, message, SIZE)
    assert nics[3].writes == SIZE // 65536
    receiver.wipe()
    nics[2].held_spines = 0
    if fence:
        time.sleep(0.1)
        assert receiver.holds(0, b"", SIZE)
    else:
        until(lambda: not receiver.holds(0, b"", SIZE))


@on("mlx5")
def test_fence__does_not_wait_for_an_address_on_the_dead_link(rig):
    nics = more_nics(rig, 4)
    with host(0, "all", qp_timeout=LONG_QP_TIMEOUT) as sender, host(1, "all") as receiver:
        flow = open_flow(sender, receiver)
        transfer_until(flow, lambda: nics[2].writes and nics[3].writes, SIZE)
        nics[1].silent = 10 * TIMEOUT
        try:
            # A flow the other way leaves fake3 waiting to connect a pipe.
            transfer_until(open_flow(receiver, sender), lambda: nics[3].resolving, SIZE)
            nics[3].cut_after = 1
            transfer_until(flow, lambda: nics[3].cut, SIZE)
            assert nics[3].resolving
        finally:
            nics[1].silent = 0


@on("mlx5")
def test_flush__a_port_that_is_down_does_not_hold_it_up(rig):
    nics = more_nics(rig, 4)
    sender, receiver = plugin_hosts(rig)
    _, into = connect(sender, receiver)
    memory = GpuMemory(4096)
    target = Buffer(memory.address, 4096, 0, receiver.register(into, memory.address, 4096, CUDA))
    until(lambda: nics[2].rc_qps == 2)  # a pipe's, and the one for flushes
    finish([(receiver, receiver.iflush(into, [target]))])
    assert (nics[2].reads, nics[3].rc_qps_peak) == (1, 0)
    nics[2].held_spines = ALL_SPINES
    flush = receiver.iflush(into, [target])
    assert receiver.test(flush) is None
    nics[2].down = 1
    finish([(receiver, flush)])
    assert nics[2].reads == 1


@on("mlx5")
def test_dead_wire__keeps_every_chunk_that_its_nic_acknowledged(rig):
    nics = more_nics(rig, 4)
    with host(0, qp_timeout=LONG_QP_TIMEOUT) as sender, host(1) as receiver:
        flow = open_flow(sender, receiver)
        transfer_until(flow, lambda: nics[2].rc_qps == 2, SIZE)
        nics[2].held_spines, posted = ALL_SPINES, nics[0].requests

        def end_the_wire():
            # The NIC works on, and takes the chunks while the wire is closing its QPs.
            until(lambda: nics[0].requests > posted)
            nics[2].command_microseconds, nics[2].cq_error = 100_000, 1
            until(lambda: nics[2].commands_by_callers)
            nics[2].held_spines = 0

        transfer(flow, SIZE, end_the_wire)
        assert nics[3].writes > 0


@pytest.mark.parametrize("spare", ["none", "dead"])
@on("mlx5", "ionic")
def test_dead_device__with_no_spare_is_an_error(rig, spare):
    nics = more_nics(rig, 4)
    with host(0, failover=spare != "none") as sender, host(1) as receiver:
        out, into = open_flow(sender, receiver)
        nics[0].failed, nics[1].failed = 1, spare == "dead"
        with pytest.raises(uccl_py.DeviceError, match=r"fake[01] has failed or been removed"):
            out.send(bytes(SIZE), timeout=TIMEOUT)
        into.close()


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena a b c mapped d e used f g".split()  # noqa: SIM905
    ]


def heap_bytes(nics):
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.used + info.mapped - sum(nic.ah_heap_bytes for nic in nics)


@on("mlx5")
def test_flaps__leak_nothing(rig):
    nics = more_nics(rig, 4)
    with host(0) as sender, host(1) as receiver:
        flow = open_flow(sender, receiver)

        def flap(count):
            for victims, fault in itertools.islice(kinds, count):
                for value in (1, 0):
                    for index in victims:
                        setattr(nics[index], fault, value)
                    until(lambda value=value: step() == value)

        def step():
            transfer(flow, 300_000)
            time.sleep(0.02)
            return only_peer(sender)["on_spare"]

        def holdings():
            until(lambda: not step() and [nic.rc_qps for nic in nics] == [2, 0, 2, 0])
            files = len(os.listdir("/proc/self/fd"))
            return [(nic.queues, nic.regions, nic.srq_wrs) for nic in nics], files

        kinds = itertools.cycle([([0], "cut"), ([2], "down"), ([0, 2], "cut")])
        flap(3)
        held, heap = holdings(), heap_bytes(nics)
        flap(FLAPS)
        until(lambda: holdings() == held)
        until(lambda: max(nic.ahs for nic in nics) <= 2 * 32)  # of each path, to each port
        grown = heap_bytes(nics) - heap
        assert grown < 64 << 10
        assert sender.stats()["failbacks"] >= 3 + FLAPS
    assert not any(nic.regions or nic.queues or nic.ahs for nic in nics)
