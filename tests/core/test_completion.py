"""A send that the peer's NIC has written in place completes on that NIC's acknowledgement."""

import pytest

from core import packets
from core.harness import KIB, MS, PIPES, SECOND, TOLD, Cluster, Memory, Status, counters, start
from core.packets import FrameKind

LENGTH = 100 * KIB


@pytest.fixture
def cluster():
    return Cluster(TOLD, **PIPES, peer_timeout_ns=SECOND)


def send_to_a_paused_host(cluster, flow, target=Memory.REGISTERED, length=LENGTH, **options):
    out, into = flow
    receive = into.recv(length, memory=target)
    cluster.run(10 * TOLD.rtt_ns)
    into.host.stop()
    send = out.send(length, **options)
    cluster.run(10 * TOLD.rtt_ns)
    return send, receive


@pytest.mark.parametrize("source", list(Memory))
@pytest.mark.parametrize("target", list(Memory))
def test_send__completes_while_the_receiver_is_paused_only_if_written(cluster, source, target):
    flow = cluster.flow()
    send, receive = send_to_a_paused_host(cluster, flow, target, memory=source)
    assert send.done == (target != Memory.PLAIN)
    flow[1].host.resume()
    cluster.finish(send, receive)


@pytest.mark.parametrize("target", list(Memory))
def test_send__that_goes_in_a_frame_waits_for_the_receivers_software(cluster, target):
    flow = cluster.flow()
    send, receive = send_to_a_paused_host(cluster, flow, target, length=8)
    assert send.done == (target == Memory.DEVICE)
    flow[1].host.resume()
    cluster.finish(send, receive)


@pytest.mark.parametrize("act", ["close", "abort", "shutdown", "kill", "give up"])
def test_receive__succeeds_whatever_the_sender_does_next(cluster, act):
    out, into = flow = cluster.flow()
    send, receive = send_to_a_paused_host(cluster, flow)
    assert send.status == Status.OK
    if act in ("shutdown", "kill"):
        getattr(out.host, act)()
    elif act == "abort":
        out.abort(0, "")
    elif act == "close":
        out.close()
    cluster.run(2 * SECOND if act == "give up" else MS)
    into.host.resume()
    cluster.finish(receive)


def test_send__fails_if_the_receiver_took_its_buffer_back_first(cluster):
    out, into = cluster.flow()
    receive = into.recv(LENGTH, memory=Memory.REGISTERED)
    cluster.run(10 * TOLD.rtt_ns)
    packets.record(cluster.net, lambda packet: packet.source == into.host.number)
    into.close()
    send = out.send(LENGTH)
    cluster.run(10 * TOLD.rtt_ns)
    cluster.net.set_tap(None)
    cluster.finish(send, status=Status.CLOSED)
    assert receive.placed == 0


def test_send__is_not_completed_by_a_late_report_from_a_destroyed_qp():
    """The model NIC makes such a report for every QP, and here the fence is slow to end."""
    cluster = Cluster(TOLD, **{**PIPES, "pipes": 1})
    flow = cluster.flow()
    packets.record(cluster.net, lambda p: any(f.kind == FrameKind.FENCED for f in p.frames))
    cluster.net.set_faults(largest_bytes=KIB)
    send, receive = start(flow, LENGTH, memory=Memory.REGISTERED)
    cluster.run(4 * PIPES["stall_ns"])
    assert (counters(flow)["pipes_fenced"], flow[0].host.pipes["outgoing"]) == (1, 0)
    assert not send.done
    cluster.net.set_faults()
    cluster.net.set_tap(None)
    cluster.finish(send, receive)


def test_fence__a_count_below_what_the_nic_acknowledged_fails_the_session():
    cluster = Cluster(TOLD, **{**PIPES, "pipes": 1})
    log = packets.record(cluster.net)
    out, into = flow = cluster.flow()
    send, _ = send_to_a_paused_host(cluster, flow)
    assert send.status == Status.OK
    pipe = next(f.flow for packet in log for f in packet.frames if f.kind == FrameKind.OFFER)
    last = [packet for packet in log if packet.source == into.host.number and packet.frames][-1]
    control = packets.CONTROL.edit(last.content, packets.HEADER.size, echoes=0, sack_words=0)
    fenced = (
        control[: packets.HEADER.size + packets.CONTROL.size]
        + (last.segment + 1).to_bytes(4, "little")
        + packets.FRAME.write(kind=FrameKind.FENCED, length=8, flow=pipe)
        + bytes(8)
    )
    cluster.net.inject(last.source, last.destination, fenced)
    error = cluster.until(lambda: out.error, MS)
    assert error.code == Status.PEER_FAILED
    assert "lost data that its NIC had acknowledged" in str(error)


def test_window__does_not_wait_for_the_receivers_software(cluster):
    small_window = {"window": {"max_chunks": 1}}
    flow = cluster.flow(cluster.host(tuning=small_window), cluster.host())
    send, _ = send_to_a_paused_host(cluster, flow, length=3 * 64 * KIB)
    assert send.status == Status.OK
