"""NICs and drivers that refuse, fail, lose packets or omit events."""

import errno
import os

import pytest

import uccl_py
from nccl.contract.connections import carry, finish, until
from soft_roce.rig import TIMEOUT, only_peer, open_flow, transfer
from uccl_bench.nccl.proxy_emulator.net import NetError
from wire.nics import DIRECT, LONG_QP_TIMEOUT, SIZE, GpuLink, endpoint, logged, on, start


def error_of(net, request):
    with pytest.raises(NetError) as raised:
        finish([(net, request)])
    return str(raised.value)


@pytest.mark.parametrize("blocked", ["sender's NIC cannot read", "receiver's NIC cannot write"])
@on(*DIRECT)
def test_blocked_gpu__fails_that_flow_at_both_ends_and_names_the_cause(rig, blocked):
    os.environ["UCCL_PY_PEER_TIMEOUT"] = "10"
    nic, link = rig.verbs.nics[0], GpuLink(rig)
    others = rig.connect(link.sender, link.receiver)
    nic.gpu_blocked, source = 1, link.source
    if blocked.startswith("receiver"):
        source = rig.end(link.sender, link.out, True, source.size).buffer(0, source.size)
    receive = link.receiver.irecv(link.into, [link.target])
    send = link.sender.isend(link.out, source)
    for text in (error_of(link.sender, send), error_of(link.receiver, receive)):
        assert f"{blocked} GPU memory" in text
        assert "vendor error 0x51" in text
        assert "ACS or an IOMMU" in text
        assert "MTU" not in text
    # The flow fails after a few rounds of new QPs, and not after thousands.
    assert nic.access_errors < 200
    if blocked.startswith("receiver"):
        logged(link.receiver, "its NIC could not reach the memory")
    carry(*others, rig.random.randbytes(100_000))


@on("mlx5")
def test_blocked_gpu__a_passing_error_is_mended(rig):
    os.environ["UCCL_PY_QPS_PER_PEER"] = "1"
    nic, link = rig.verbs.nics[0], GpuLink(rig, 4096)
    nic.gpu_blocked, nic.command_microseconds = 1, 30_000
    receive = link.receiver.irecv(link.into, [link.target])
    send = link.sender.isend(link.out, link.source)
    until(lambda: nic.access_errors)
    nic.gpu_blocked = nic.command_microseconds = 0
    finish([(link.sender, send), (link.receiver, receive)])


@on("mlx5", "ionic")
def test_blocked_host__ends_the_engine_and_names_the_cause(rig):
    with endpoint(0, connect_timeout=5) as both:
        rig.verbs.nics[0].host_blocked = 1
        with pytest.raises(uccl_py.DeviceError, match=r"protection error, vendor .* IOMMU"):
            open_flow(both, both)


@pytest.mark.parametrize(
    ("control", "setting"), [("refuse_inline", "inline"), ("refuse_chains", "chain_requests")]
)
@on("bnxt_re")
def test_refused_requests__the_error_names_a_setting_that_helps(rig, control, setting):
    setattr(rig.verbs.nics[0], control, 1)
    with (
        endpoint(0, peer_timeout=5, qps_per_peer=1) as both,
        pytest.raises(uccl_py.DeviceError, match=f"UCCL_PY_{setting.upper()}=off"),
    ):
        # Only the smallest packets go inline, and a lucky transfer needs few of those.
        [transfer(open_flow(both, both), 1 << 20) for _ in range(10)]
    os.environ[f"UCCL_PY_{setting.upper()}"] = "off"
    carry(*rig.connect(size=1 << 20), rig.random.randbytes(1 << 20))


@on(*DIRECT)
def test_lost_last_packet__is_repaired_by_the_nic_without_a_fence_or_its_timeout(rig):
    with endpoint(0, qp_timeout=LONG_QP_TIMEOUT) as sender, endpoint(1) as receiver:
        flow = open_flow(sender, receiver)
        transfer(flow, 10_000)
        rig.verbs.nics[1].lose_sends = 1
        transfer(flow, 10_001)
        assert rig.verbs.nics[1].lose_sends == rig.verbs.nics[0].timeouts == 0
        assert only_peer(sender)["pipes_fenced"] == 0


@on("mlx5")
def test_nic_retries__once_they_are_spent_the_pipe_is_replaced(rig):
    near, far = rig.verbs.nics
    with (
        endpoint(0, qp_timeout=LONG_QP_TIMEOUT, ack_timeout=8, retry_count=2) as sender,
        endpoint(1) as receiver,
    ):
        flow = open_flow(sender, receiver)
        far.lose_sends = 20
        transfer(flow, 10_000)
        assert near.timeouts >= 2
        assert only_peer(sender)["pipes_fenced"] > 0


@on("mlx5", "bnxt_re")
def test_cut_off_sends__do_not_use_up_the_shared_receive_queue(rig):
    far = rig.verbs.nics[1]
    far.max_qp_wr = 256  # a small queue is soon used up
    with endpoint(0, qp_timeout="2 ms") as sender, endpoint(1) as receiver:
        out, into = open_flow(sender, receiver)
        slots, far.held_tails = far.srq_wrs, 1
        # The messages are too small to be registered, so each is one send of several packets.
        messages = [rig.random.randbytes(10_000) for _ in range(32)]
        buffers = [bytearray(10_000) for _ in messages]
        requests = [*map(into.irecv, buffers), *map(out.isend, messages)]
        until(lambda: only_peer(sender)["pipes_fenced"] > 2 * slots)
        far.held_tails = 0
        assert {request.wait(TIMEOUT) for request in requests} == {10_000}
        assert buffers == messages
        transfer((out, into), 10_000)
        until(lambda: far.srq_wrs >= slots // 2)


@on("bnxt_re")
def test_drain__a_qp_that_reports_no_last_wqe_holds_up_no_other(rig):
    far = rig.verbs.nics[1]
    with endpoint(1) as receiver:
        with endpoint(0, qp_timeout=LONG_QP_TIMEOUT, qps_per_peer=2) as leaver:
            transfer(open_flow(leaver, receiver), 1 << 20)
            until(lambda: far.rc_qps == 2)
            far.no_last_wqe_event = 1
        until(lambda: far.rc_qps == 0)
    assert 0 < far.microseconds_between_drains < 200_000  # the wire's wait for the event


@on("mlx5")
def test_failed_destroy__ends_the_engine_and_no_late_write_lands(rig):
    nic = rig.verbs.nics[0]
    os.environ["UCCL_PY_QP_TIMEOUT"] = LONG_QP_TIMEOUT
    sender, receiver = rig.connect(size=SIZE)
    carry(sender, receiver, bytes(SIZE))
    nic.held_spines, posted = 0b1111, nic.requests
    start(rig, sender, receiver)
    until(lambda: nic.requests > posted)
    # A second reference keeps the rkey valid, so only a fence would stop the writes.
    spare = rig.connect(sender.net, receiver.net)[1]
    receiver.net.register(spare.comm, receiver.memory.address, SIZE)
    nic.destroy_error = errno.EIO
    receiver.net.deregister(receiver.comm, receiver.mhandle)
    receiver.mhandle, served = 0, nic.writes + nic.access_errors
    nic.held_spines = 0
    until(lambda: nic.writes + nic.access_errors > served)
    assert receiver.holds(0, b"", SIZE)
    logged(receiver.net, "fake0: cannot destroy an RC queue pair")


@on("mlx5")
def test_failed_deregistration__is_logged(rig):
    sender, _ = rig.connect()
    rig.verbs.nics[0].deregister_error = errno.EIO
    sender.unmap()
    logged(sender.net, "fake0: cannot deregister memory")


@on(*DIRECT)
def test_flush__a_refused_read_of_live_memory_is_an_error(rig):
    link = GpuLink(rig)
    rig.verbs.nics[0].gpu_blocked = 1
    text = error_of(link.receiver, link.receiver.iflush(link.into, [link.target]))
    assert "cannot read GPU memory to flush it (remote access error" in text
    assert "ACS" in text
