"""Cancelling, closing and lingering."""

import itertools

import pytest

from core import packets
from core.harness import KIB, MS, SECOND, Status, start
from core.packets import FrameKind
from uccl_py._sim import CoreError

ENDINGS = {
    "close": (lambda flow: flow.close(), Status.CANCELLED, {Status.CLOSED}),
    "abort": (lambda flow: flow.abort(3, "rank 3 failed"), Status.ABORTED, {Status.ABORTED}),
    "deregister": (
        lambda flow: flow.host.deregister(1),
        Status.CANCELLED,
        {Status.CLOSED, Status.ABORTED},
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
def test_cancel__needs_no_help_and_spares_other_flows(cluster, ending, end):
    act, here, there = ENDINGS[ending]
    hosts = cluster.hosts(2)
    ended, spared = cluster.flow(*hosts), cluster.flow(*hosts)
    length = cluster.speed.bulk_bytes // 4
    cancelled, surviving = start(ended, length, region=1), start(spared, length, region=2)
    cluster.net.set_faults(drop=0.05)
    cluster.run(cluster.speed.wire_ns(length) / 2)
    assert 0 < cancelled[1].placed < length
    act(ended[end])
    assert cancelled[end].status == here
    cluster.finish(*surviving)
    assert cluster.until(lambda: cancelled[1 - end].status) in there
    for flow in (*ended, *spared):
        if not flow.closed:
            flow.close()
    cluster.assert_idle(*hosts)


def test_abort__carries_its_reason_to_the_other_end(cluster):
    out, into = cluster.flow()
    receive = into.recv(KIB)
    out.abort(-3, "rank 3 failed " + "x" * 2000)
    cluster.finish(receive, status=Status.ABORTED)
    assert receive.error.detail == -3
    assert "rank 3 failed" in str(receive.error)
    with pytest.raises(CoreError, match="rank 3 failed"):
        into.recv(KIB)


@pytest.mark.parametrize("length", [8, 2 * KIB])
def test_close__a_send_cannot_match_a_buffer_that_was_dropped(cluster, length):
    """The list of dropped buffers fills several segments, and the close after it is held up."""
    out, into = cluster.flow()
    for _ in range(100):
        into.recv(length)
    cluster.run(100 * cluster.speed.rtt_ns)
    packets.record(cluster.net, lambda p: any(f.kind == FrameKind.CLOSE for f in p.frames))
    into.close()
    cluster.run(10 * cluster.speed.rtt_ns)
    send = out.send(length)
    cluster.run(10 * cluster.speed.rtt_ns)
    cluster.net.set_tap(None)
    cluster.finish(send, status=Status.CLOSED)


def test_close__before_the_flow_has_opened(cluster):
    sender, receiver = cluster.hosts(2)
    listener = receiver.listen()
    for quarter_trips in range(16):
        out = sender.connect(listener.handle)
        out.send(8)
        cluster.run(quarter_trips * cluster.speed.rtt_ns // 16)
        out.close(release=True)
    cluster.run(SECOND)
    while into := listener.accept():
        assert into.error.code == Status.CLOSED
        into.close()
    listener.close()
    cluster.assert_idle(sender, receiver)


@pytest.mark.parametrize("length", [0, 64, 8 * KIB])
@pytest.mark.parametrize("then", ["stay", "close", "shutdown"])
def test_linger__last_three_acknowledgements_lost(cluster, length, then):
    out, into = flow = cluster.flow()
    send, receive = start(flow, length)
    turn = itertools.count()
    log = packets.record(
        cluster.net, lambda p: p.source == into.host.number and receive.done and next(turn) < 3
    )
    cluster.finish(receive)
    if then == "close":
        into.close()
    elif then == "shutdown":
        into.host.shutdown()
    cluster.finish(send)
    assert sum(packet.dropped for packet in log) == 3
    out.host.shutdown()
    cluster.until(lambda: out.host.gone, SECOND + MS)


def test_linger__is_brief_when_the_peer_answers(cluster):
    out, into = flow = cluster.flow()
    cluster.deliver(flow, KIB)
    into.host.shutdown()
    cluster.until(lambda: into.host.gone, 10 * cluster.speed.rtt_ns)
    assert cluster.until(lambda: out.error, SECOND).code == Status.CLOSED


def test_linger__is_brief_when_both_leave_together(cluster):
    flow = cluster.flow()
    cluster.deliver(flow, KIB)
    for end in flow:
        end.host.shutdown()
    cluster.until(lambda: all(end.host.gone for end in flow), 10 * cluster.speed.rtt_ns)


def test_shutdown__fails_requests_at_both_ends(cluster):
    out, _ = flow = cluster.flow()
    send, receive = start(flow, cluster.speed.bulk_bytes)
    cluster.run(10 * cluster.speed.rtt_ns)
    out.host.shutdown()
    assert send.status == Status.CANCELLED
    cluster.finish(receive, status=Status.CLOSED, within_ns=SECOND)


def test_idle_peers__are_forgotten_when_room_is_needed(cluster):
    server, living = cluster.hosts(2)
    kept = cluster.flow(receiver=server)
    for index in range(50):
        client = cluster.host() if index else living
        for end in cluster.flow(client, server):
            end.close()
        cluster.run(SECOND)
        if index:
            client.kill()
    assert server.records["peers"] <= 16
    for flow in (kept, cluster.flow(living, server), cluster.flow(server, living)):
        cluster.deliver(flow, 10_000)
