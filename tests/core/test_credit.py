"""Credit, fast start, grant order and the host's own queue."""

import pytest

from core import packets
from core.harness import FAST, KIB, MIB, SECOND, Cluster, peer_of, start
from core.packets import Kind


def active_flow_ns(speed, disturb):
    """The time for a bulk message to a receiver that `disturb` has been let loose on."""
    cluster = Cluster(speed)
    sender, receiver = cluster.hosts(2)
    flow = cluster.flow(sender, receiver)
    cluster.deliver(flow, speed.bulk_bytes // 4)
    disturb(cluster, sender, receiver)
    return cluster.deliver(flow, speed.bulk_bytes)


def post_idle_receives(cluster, senders, receiver):
    flows = [cluster.flow(sender, receiver) for sender in senders]
    for turn in range(1000):
        flows[turn % len(flows)][1].recv(MIB)
    cluster.run(200 * cluster.speed.rtt_ns)


def stop_a_sender_holding_credit(cluster, receiver):
    out, _ = flow = cluster.flow(receiver=receiver)
    start(flow, cluster.speed.bulk_bytes)
    cluster.run(20 * cluster.speed.rtt_ns)
    out.host.stop()
    cluster.run(cluster.speed.rtt_ns)
    assert receiver.credit["outstanding"] > 0


@pytest.mark.parametrize("idle_peers", [0, 1, 100], ids=["same peer", "one other", "100 others"])
def test_credit__idle_receives_and_a_stopped_peer_cost_under_5_percent(speed, idle_peers):
    def disturb(cluster, sender, receiver):
        post_idle_receives(cluster, cluster.hosts(idle_peers) or [sender], receiver)
        stop_a_sender_holding_credit(cluster, receiver)

    assert active_flow_ns(speed, disturb) < 1.05 * active_flow_ns(speed, lambda *_: None)


def test_credit__a_stopped_sender_finishes_once_resumed(cluster):
    receiver, (stopped, active) = cluster.incast(2)
    transfers = start(stopped, cluster.speed.bulk_bytes // 4)
    cluster.run(20 * cluster.speed.rtt_ns)
    stopped[0].host.stop()
    cluster.deliver(active, cluster.speed.bulk_bytes // 4)
    cluster.run(SECOND)
    assert receiver.credit["outstanding"] == 0
    stopped[0].host.resume()
    cluster.finish(*transfers)


def test_credit__one_flow_fills_the_link(cluster):
    length = cluster.speed.bulk_bytes
    assert cluster.efficiency(length, cluster.deliver(cluster.flow(), length)) > 0.75


def test_credit__incast_shares_equally_without_loss(cluster):
    receiver, flows = cluster.incast(8)
    length = cluster.speed.bulk_bytes // 4
    receives = [start(flow, length)[1] for flow in flows]
    start_ns = cluster.now_ns
    cluster.until(lambda: any(receive.done for receive in receives))
    assert min(receive.placed for receive in receives) > 0.85 * length
    cluster.finish(*receives)
    assert cluster.efficiency(8 * length, cluster.now_ns - start_ns) > 0.75
    assert cluster.drops(receiver) == 0


def test_credit__never_more_than_the_wire_can_hold(cluster):
    receiver, flows = cluster.incast(8, capacity=16)
    receives = [start(flow, cluster.speed.bulk_bytes // 8)[1] for flow in flows]
    cluster.run(50 * cluster.speed.rtt_ns)
    receiver.stop()
    log = packets.record(cluster.net)
    cluster.run(50 * cluster.speed.rtt_ns)
    assert len({(p.source, p.sequence) for p in log if p.kind == Kind.DATA}) <= 16
    cluster.net.set_tap(None)
    receiver.resume()
    cluster.finish(*receives)


def test_fast_start__speculative_grants_do_not_grow_with_peers(cluster):
    receiver, flows = cluster.incast(200, capacity=256)
    log = packets.record(cluster.net)
    for _, into in flows:
        into.recv(MIB)
    cluster.run(200 * cluster.speed.rtt_ns)
    grants = {p.destination: p.grant for p in log if p.source == receiver.number}
    assert len(grants) == len(flows)
    assert 0 < sum(grants.values()) <= 256 // 2
    cluster.net.set_tap(None)
    cluster.finish(*[out.send(4 * KIB) for out, _ in flows])


def test_fast_start__small_messages_do_not_grow_with_peers(speed):
    def early_messages(senders):
        cluster = Cluster(speed)
        _, flows = cluster.incast(senders, capacity=256)
        for flow in flows:
            cluster.deliver(flow, 8)
        sends = [out.send(512) for out, _ in flows for _ in range(40)]
        cluster.run(SECOND)
        early = sum(peer_of(out.host, into.host)["eager_sent"] for out, into in flows)
        cluster.finish(*[into.recv(512) for _, into in flows for _ in range(40)], *sends)
        return early

    assert early_messages(200) * 512 <= 256 * speed.packet_bytes // 2
    assert early_messages(1) > 1


@pytest.mark.parametrize("senders", [1, 2], ids=["two flows", "two peers"])
def test_priority__urgent_goes_first_and_nobody_starves(cluster, senders):
    receiver, hosts = cluster.host(), cluster.hosts(senders)
    flows = [cluster.flow(host, receiver) for host in (hosts[0], hosts[-1])]
    length = cluster.speed.bulk_bytes // 2
    _, lazy = start(flows[0], length, priority=7)
    _, urgent = start(flows[1], length, priority=0)
    cluster.finish(urgent)
    assert 0.02 * length < lazy.placed < 0.5 * length
    cluster.finish(lazy)


def test_tx_queue__stays_short_with_many_receivers(cluster):
    sender = cluster.host()
    flows = [cluster.flow(sender) for _ in range(8)]
    length = cluster.speed.bulk_bytes // 8
    duration_ns = cluster.finish(*(transfer for flow in flows for transfer in start(flow, length)))
    assert sender.counters["queued_max"] <= 16
    assert cluster.efficiency(8 * length, duration_ns) > 0.75


def test_reclaim__from_a_sender_that_dies_in_mid_stream_with_nothing_pending():
    cluster = Cluster(FAST)
    out, into = flow = cluster.flow()
    log = packets.record(cluster.net)
    cluster.deliver(flow, 256 * KIB)
    cluster.run(10 * SECOND)
    out.host.stop()
    assert not into.host.has_timer
    last = [packet for packet in log if packet.kind == Kind.DATA][-1]
    chunk = packets.HEADER.edit(
        packets.DATA.edit(last.content, packets.HEADER.size, sequence=last.sequence + 1, offset=1),
        flags=packets.Flag.MORE | packets.Flag.CANCELLED,
        number=last.number + 1000,
        demand=last.demand + 1000,
    )
    cluster.net.inject(last.source, last.destination, chunk)
    cluster.run(1)
    assert into.host.credit["outstanding"] > 0
    cluster.run(SECOND)
    assert into.host.credit["outstanding"] == 0
