"""Peers that are silent, slow, restarted or only partly reachable."""

import pytest

from core import packets
from core.harness import KIB, SECOND, SLOW, Cluster, Status, start
from core.packets import Kind

TIMEOUT_NS = 5 * SECOND


@pytest.fixture
def cluster(speed):
    return Cluster(speed, peer_timeout_ns=TIMEOUT_NS, connect_timeout_ns=TIMEOUT_NS)


def request(flow, end, length=8 * KIB):
    return flow[1].recv(length) if end else flow[0].send(length)


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
def test_timeout__names_the_dead_peer(cluster, end):
    flow = cluster.flow()
    dead = flow[1 - end].host
    dead.kill()
    cluster.run(10 * TIMEOUT_NS)
    assert flow[end].open, "silence counts only while requests are pending"
    pending = request(flow, end)
    assert TIMEOUT_NS <= cluster.finish(pending, status=Status.PEER_FAILED) < 1.3 * TIMEOUT_NS
    assert f"host{dead.number}" in str(pending.error)
    assert "UCCL_PY_PEER_TIMEOUT" in str(pending.error)
    flow[end].close()
    cluster.assert_idle(flow[end].host)


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
def test_timeout__counts_only_time_in_which_the_engine_ran(cluster, end):
    flow = cluster.flow()
    flow[1 - end].host.stop()
    pending = request(flow, end)
    cluster.run(TIMEOUT_NS / 4)
    flow[end].host.stop()
    cluster.run(100 * TIMEOUT_NS)
    flow[end].host.resume()
    cluster.run(TIMEOUT_NS / 4)
    flow[1 - end].host.resume()
    cluster.finish(pending, request(flow, 1 - end))


def test_timeout__zero_never_expires(speed):
    cluster = Cluster(speed, peer_timeout_ns=0)
    flow = cluster.flow()
    transfers = start(flow, 8 * KIB)
    flow[0].host.stop()
    cluster.run(3600 * SECOND)
    flow[0].host.resume()
    cluster.finish(*transfers)


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("length", [8, 8 * KIB])
def test_timeout__a_peer_that_answers_is_slow_not_failed(cluster, end, length):
    flow = cluster.flow()
    pending = request(flow, end, length)
    cluster.run(TIMEOUT_NS)
    passes = flow[end].host.counters["passes"]
    cluster.run(100 * SECOND)
    assert flow[end].host.counters["passes"] - passes < 100 * 20, "waiting must be nearly free"
    cluster.finish(pending, request(flow, 1 - end, length))


@pytest.mark.parametrize("chatter", [False, True], ids=["alone", "beside small messages"])
def test_timeout__large_packets_vanish_while_probes_pass(cluster, chatter):
    hosts = cluster.hosts(2)
    flow, other = cluster.flow(*hosts), cluster.flow(*hosts)
    cluster.net.set_faults(largest_bytes=600)
    send, receive = start(flow, 8 * KIB)
    for _ in range(30):
        if chatter and all(end.open for end in other):
            start(other, 8)
        cluster.run(TIMEOUT_NS / 10)
    assert send.status == receive.status == Status.PEER_FAILED
    assert "MTU" in str(send.error)


def test_timeout__a_small_mtu_is_named_long_before_the_plugins_timeout():
    cluster = Cluster(SLOW, peer_timeout_ns=600 * SECOND)
    flow = cluster.flow()
    cluster.net.set_faults(largest_bytes=600)
    send, receive = start(flow, 8 * KIB)
    cluster.run(29 * SECOND)
    assert flow[0].open
    cluster.run(10 * SECOND)
    assert send.status == receive.status == Status.PEER_FAILED
    assert "for 30 s" in str(send.error)
    assert "MTU" in str(send.error)


def test_timeout__only_one_direction_works(cluster):
    flow = cluster.flow()
    transfers = start(flow, cluster.speed.bulk_bytes)
    cluster.run(10 * cluster.speed.rtt_ns)
    cluster.net.sever(flow[1].host.number, range(64))
    cluster.finish(*transfers, status=Status.PEER_FAILED, within_ns=3 * TIMEOUT_NS)


def test_connect__nobody_answers(cluster):
    sender, receiver = cluster.hosts(2)
    handle = receiver.listen().handle
    receiver.kill()
    send = sender.connect(handle).send(8)
    assert TIMEOUT_NS <= cluster.finish(send, status=Status.UNREACHABLE) < 1.3 * TIMEOUT_NS
    assert f"host{receiver.number}" in str(send.error)


def test_reset__a_restarted_engine_answers_stale_packets(cluster):
    out, into = flow = cluster.flow()
    send, _ = start(flow, cluster.speed.bulk_bytes)
    cluster.run(10 * cluster.speed.rtt_ns)
    into.host.kill()
    cluster.run(cluster.speed.rtt_ns)  # until its last packets have left
    heir = cluster.host(number=into.host.number)
    log = packets.record(cluster.net)
    cluster.finish(send, status=Status.PEER_FAILED, within_ns=SECOND)
    assert {packet.kind for packet in log if packet.source == heir.number} == {Kind.RESET}
    assert heir.records["peers"] == 0
    cluster.deliver(cluster.flow(out.host, heir), 8 * KIB)


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("caller", [0, 1], ids=["forward", "backward"])
def test_reconnect__after_only_one_end_gave_up(cluster, end, caller):
    flow = cluster.flow()
    hosts = [side.host for side in flow]
    cluster.deliver(flow, 8 * KIB)
    cluster.net.set_faults(drop=1)
    cluster.finish(request(flow, end), status=Status.PEER_FAILED)
    cluster.net.set_faults()
    cluster.deliver(cluster.flow(hosts[caller], hosts[1 - caller]), 8 * KIB)
    assert flow[1 - end].error.code == Status.PEER_FAILED


def test_reconnect__ends_if_the_peer_gives_up_every_session(cluster):
    sender, receiver = cluster.hosts(2)
    log = packets.record(cluster.net, lambda packet: packet.kind == Kind.CONTROL)
    send = sender.connect(receiver.listen().handle).send(8 * KIB)
    sessions, start_ns = set(), cluster.now_ns
    while not send.done and cluster.now_ns - start_ns < 2 * TIMEOUT_NS:
        cluster.run(TIMEOUT_NS // 10)
        welcome = next(packet for packet in reversed(log) if packet.kind == Kind.WELCOME)
        sessions.add(welcome.session)
        reset = packets.HEADER.edit(welcome.content, kind=Kind.RESET)[: packets.HEADER.size]
        cluster.net.inject(receiver.number, sender.number, reset)
    assert send.status == Status.PEER_FAILED
    assert len(sessions) == 9


def test_reconnect__old_hellos_do_not_disturb_the_new_session(cluster):
    log = packets.record(cluster.net)
    flow = cluster.flow()
    cluster.net.set_faults(drop=1)
    cluster.finish(*start(flow, 8 * KIB), status=Status.PEER_FAILED)
    cluster.net.set_tap(None)
    cluster.net.set_faults()
    fresh = cluster.flow(flow[0].host, flow[1].host)
    for packet in log:
        cluster.net.inject(packet.source, packet.destination, packet.content)
    cluster.run(SECOND)
    cluster.deliver(fresh, 8 * KIB)


def test_timeout__a_peer_that_dies_with_a_segment_missing_is_given_up(speed):
    cluster = Cluster(speed, peer_timeout_ns=SECOND)
    out, into = cluster.flow()
    cluster.run(SECOND)
    net = cluster.net
    packets.record(net, lambda p: p.source == out.host.number and len(p.frames) == 1)
    for count in (1, 2):  # the first segment is lost, and the second has to wait for it
        for _ in range(count):
            out.host.connect(into.host.listen().handle)
        cluster.run(2 * speed.rtt_ns)
    assert into.host.records["segments"] == 1
    out.host.kill()
    cluster.run(3 * SECOND)
    assert into.host.records["segments"] == 0
