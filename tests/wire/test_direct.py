"""The RDMA wires on the stand-in for verbs, whose NICs can be watched, slowed and killed."""

import ctypes
import errno
import mmap
import os
import time

import pytest

import uccl_py
from nccl.contract.connections import carry, drive, until
from soft_roce.rig import TIMEOUT, only_peer, open_flow, transfer
from support.fake_verbs import GpuMemory, library, remove_fence
from uccl_bench.nccl.proxy_emulator.net import CUDA, NetError
from wire.nics import DIRECT, LONG_QP_TIMEOUT, SIZE, endpoint, logged, on, start


@on(*DIRECT)
def test_pool__made_on_demand_shared_by_flows_and_only_by_the_control_thread(rig):
    near, far = rig.verbs.nics
    pipes = 8 if near.infiniband else 32
    os.environ.update(NCCL_IB_TIMEOUT="22", NCCL_IB_RETRY_CNT="5", NCCL_IB_TC="104")
    with endpoint(0, qp_timeout=LONG_QP_TIMEOUT) as sender, endpoint(1, mtu=2048) as receiver:
        assert sender.wire == "direct"
        flows = [open_flow(sender, receiver) for _ in range(3)]
        transfer(flows[0], 8)
        assert near.rc_qps <= 2
        for flow in flows:
            transfer(flow, SIZE)
        until(lambda: near.rc_qps == far.rc_qps == pipes)
        until(lambda: sender.stats()["queue_pairs"] == near.queues - 3)  # two CQs and an SRQ
        assert near.rc_qps_peak == far.rc_qps_peak == pipes
        assert near.commands_by_callers == far.commands_by_callers == 0
        assert (near.timeout, near.retry_count, near.path_mtu) == (22, 5, 2048)
        assert near.traffic_class == 104 | (0 if near.infiniband else 2)
        peer = only_peer(sender)
        assert (peer["pipes_opened"], peer["pipes_fenced"]) == (pipes, 0)
        assert peer["chunk_bytes"] == 65536
    assert near.rc_qps == near.regions == near.srq_wrs == 0


@pytest.mark.parametrize("wire", ["ud", "direct"])
@pytest.mark.parametrize(
    ("interface", "gigabits"),
    [
        ({}, 400),
        ({"speed": "-1"}, 400),
        ({"speed": "800000"}, 800),
        ({"speed": "200000", "bonding/mode": "802.3ad 4"}, 200),
    ],
    ids=["port", "unknown", "faster", "bond"],
)
@on("mlx5")
def test_speed__the_core_is_told_the_link_speed(rig, wire, interface, gigabits):
    os.environ["UCCL_PY_WIRE"] = wire
    for name, text in interface.items():
        rig.verbs.write_sys(f"class/net/fake0/{name}", text)
    sender, _ = rig.connect()
    assert logged(sender.net, f"fake0: wire {wire},").endswith(f", {gigabits} Gbit/s")


@pytest.mark.parametrize(("rate", "ending"), [("2.5G", ", 2.5 Gbit/s"), ("0", " NIC timestamps")])
@on("mlx5")
def test_speed__the_setting_replaces_the_port_speed(rig, rate, ending):
    os.environ["UCCL_PY_LINK_RATE"] = rate
    sender, _ = rig.connect()
    assert logged(sender.net, ": wire ").endswith(ending)


@on("mlx5")
def test_classes__control_packets_have_their_own_traffic_class(rig):
    for wire, nic, expected in (("direct", 0, 1 << 48), ("ud", 1, 1 << 48 | 1 << 26)):
        with endpoint(nic, wire, tc=26 << 2, control_tc=48 << 2, paths=64) as both:
            transfer(open_flow(both, both), SIZE)
        assert rig.verbs.nics[nic].datagram_classes == expected
    assert rig.verbs.nics[0].traffic_class >> 2 == 26
    assert rig.verbs.nics[0].ecn_datagrams == 0 < rig.verbs.nics[1].ecn_datagrams


@pytest.mark.parametrize(
    ("offered", "setting", "agreed"), [(0b101, "1", 0b101), (0, "1", 0), (0b101, "0", 0)]
)
@on("mlx5")
def test_ece__both_ends_take_the_options_that_both_have(rig, offered, setting, agreed):
    near, far = rig.verbs.nics
    far.ece_options = offered
    os.environ["NCCL_IB_ECE_ENABLE"] = setting
    with endpoint(0) as sender, endpoint(1) as receiver:
        transfer(open_flow(sender, receiver), 10_000)
    assert near.ece == far.ece == agreed


@pytest.mark.parametrize("old_kernel", [0, 1])
@on("mlx5")
def test_fork__pages_are_hidden_from_children_only_where_the_kernel_needs_it(rig, old_kernel):
    nic = rig.verbs.nics[0]
    nic.old_kernel = old_kernel
    with endpoint(0):
        assert nic.fork_inits == old_kernel


@on("mlx5")
def test_paths__a_bond_gets_32_queue_pairs_however_many_labels(rig):
    rig.verbs.write_sys("class/net/fake0/bonding/mode", "802.3ad 4")
    with endpoint(0, "ud") as bonded, endpoint(1, "ud") as single:
        transfer(open_flow(bonded, single), SIZE)
        assert [each.stats()["queue_pairs"] for each in (bonded, single)] == [33, 1]
        assert len(only_peer(bonded)["paths"]) == len(only_peer(single)["paths"]) >= 32


@on("mlx5")
def test_threads__a_driver_without_locks_is_refused(rig):
    os.environ["MLX5_SINGLE_THREADED"] = "1"
    with pytest.raises(uccl_py.Error, match=r"fake0: .*unset MLX5_SINGLE_THREADED"):
        endpoint(0)


@on("mlx5")
def test_pool__bounded_however_many_peers(rig):
    hub_nic = rig.verbs.nics[0]
    hub_nic.command_microseconds = 200
    hub = endpoint(0, qps_total=4, chunk_bytes=4096, qp_timeout="0.2 s")
    peers = [endpoint(1, chunk_bytes=4096, qp_timeout="0.2 s") for _ in range(12)]
    flows = [open_flow(*pair) for peer in peers for pair in ((hub, peer), (peer, hub))]
    messages = [rig.random.randbytes(50_000) for _ in flows]
    buffers = [bytearray(50_000) for _ in flows]
    requests = [flow[1].irecv(buffer) for flow, buffer in zip(flows, buffers, strict=True)]
    requests += [flow[0].isend(message) for flow, message in zip(flows, messages, strict=True)]
    assert {request.wait(TIMEOUT) for request in requests} == {50_000}
    assert buffers == messages
    assert hub_nic.rc_qps_peak <= 2 * 4
    assert sum(peer["pipes_evicted"] for peer in hub.stats()["peers"]) > 0
    until(lambda: hub_nic.srq_wrs == 4096)


@pytest.mark.parametrize("relaxed", [0, 2])
@on(*DIRECT)
def test_writes__go_straight_into_the_buffer_in_batches(rig, relaxed):
    nic = rig.verbs.nics[0]
    os.environ.update(NCCL_IB_PCI_RELAXED_ORDERING=str(relaxed), UCCL_PY_QP_TIMEOUT=LONG_QP_TIMEOUT)
    carry(*rig.connect(size=SIZE), rig.random.randbytes(SIZE))
    assert nic.writes == SIZE // 65536
    assert nic.requests == 2 * nic.writes > 2 * nic.doorbells
    assert nic.relaxed_registrations == relaxed


@pytest.mark.parametrize("fence", [True, False], ids=["fenced", "control"])
@on("mlx5", "bnxt_re")
def test_late_write__lands_only_without_the_fence(rig, fence):
    nic = rig.verbs.nics[0]
    os.environ["UCCL_PY_CHUNK_BYTES"] = "16384"
    if not fence:
        remove_fence(rig.source(1), library())
    sender, receiver = rig.connect(size=SIZE)
    carry(sender, receiver, bytes(SIZE))
    nic.held_spines = 0b0101
    message = start(rig, sender, receiver)
    until(lambda: (sender.step(), receiver.step())[1])
    assert receiver.holds(0, message, SIZE)
    receiver.wipe()
    nic.held_spines = 0
    if fence:
        time.sleep(0.1)
        assert receiver.holds(0, b"", SIZE)
    else:
        until(lambda: not receiver.holds(0, b"", SIZE))


@on(*DIRECT)
def test_deregister__stops_writes_on_their_way_and_spares_other_flows(rig):
    nic = rig.verbs.nics[0]
    sender, receiver = rig.connect(size=SIZE)
    others = rig.connect(sender.net, receiver.net)
    carry(sender, receiver, bytes(SIZE))
    nic.held_spines, posted = 0b1111, nic.requests
    start(rig, sender, receiver)
    until(lambda: nic.requests > posted)
    receiver.unmap()
    nic.held_spines = 0
    carry(*others, rig.random.randbytes(100_000))
    assert nic.access_errors == 0


@on(*DIRECT)
def test_outages__a_flap_and_a_moved_gid_are_waited_out(rig):
    nic = rig.verbs.nics[0]
    sender, receiver = rig.connect(size=SIZE)
    outages = [{"down": 1}, {"gid_index": -1}, {"down": 1, "gid_index": -1}]
    for changes in outages[:1] if nic.infiniband else outages:
        nic.held_spines, posted, former = 0b1111, nic.requests, nic.gid_index
        message = start(rig, sender, receiver)
        until(lambda posted=posted: nic.requests > posted)
        for name, value in changes.items():
            setattr(nic, name, value)
        time.sleep(0.1)
        nic.held_spines = nic.down = 0
        nic.gid_index = former + ("gid_index" in changes)
        drive(sender, receiver)
        assert receiver.holds(0, message, SIZE)


@pytest.mark.parametrize(
    ("wire", "control", "value", "words"),
    [
        ("direct", "down", 1, "fake0:1 is down"),
        ("direct", "failed", 1, "fake0 has failed or been removed"),
        ("ud", "gid_index", -1, "fake0:1 has lost its address"),
        ("ud", "failed", 1, "fake0 has failed or been removed"),
    ],
)
@on("mlx5")
def test_dead_nic__fails_the_job_and_is_named(rig, wire, control, value, words):
    nic = rig.verbs.nics[0]
    with endpoint(0, wire, peer_timeout=0.5) as sender, endpoint(1, wire) as receiver:
        flow = open_flow(sender, receiver)
        transfer(flow, 100_000)
        request = flow[0].isend(bytes(SIZE))
        setattr(nic, control, value)
        with pytest.raises(uccl_py.DeviceError, match=words):
            request.wait(TIMEOUT)
        if control == "failed":
            assert nic.rc_qps == 0


@on(*DIRECT)
def test_no_queue_pairs__the_nics_reason_is_given(rig):
    rig.verbs.nics[0].create_error = errno.EIO
    with endpoint(0, connect_timeout=0.5) as sender, endpoint(1) as receiver:
        flow = open_flow(sender, receiver)
        with pytest.raises(uccl_py.DeviceError, match="fake0: cannot create an RC queue pair"):
            transfer(flow, 100_000, lambda: flow[0].send(bytes(100_000), timeout=TIMEOUT))


@on(*DIRECT)
def test_memlock__a_limit_that_shrinks_slots_is_named(rig):
    os.environ["FAKE_VERBS_MEMLOCK"] = str(8 << 20)
    sender, receiver = rig.connect()
    carry(sender, receiver, rig.random.randbytes(100_000))
    logged(sender.net, "memlock limit is 8192 KiB")


@on("mlx5")
def test_register__a_refusal_names_the_nic_and_the_remedy(rig):
    sender, _ = rig.connect()
    with pytest.raises(NetError, match=r"fake0: cannot register 4096 bytes.*must be mapped"):
        sender.net.register(sender.comm, 4096, 4096)
    # Its second page is another mapping.
    memory = GpuMemory(2 * mmap.PAGESIZE)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.address + mmap.PAGESIZE), 1, mmap.PROT_READ)
    with pytest.raises(NetError, match="within one mapping"):
        sender.net.register(sender.comm, memory.address, 2 * mmap.PAGESIZE, CUDA)
