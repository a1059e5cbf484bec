"""Spraying, and recovery from loss."""

import itertools
import random

import pytest

from core import packets
from core.harness import KIB, MIB, MS, SECOND, US, Cluster, Speed, peer_of, start
from core.packets import Flag, Kind


def spine_shares(cluster, host):
    counts = [port["packets"] for port in cluster.net.ports(host.number)["spines"]]
    return [count / sum(counts) for count in counts]


def test_spraying__data_and_acknowledgements_use_every_spine(cluster):
    flow = cluster.flow()
    cluster.deliver(flow, cluster.speed.bulk_bytes // 2)
    for end in flow:
        assert min(spine_shares(cluster, end.host)) > 0.02


def test_spraying__avoids_a_slow_spine(cluster):
    speed, flow = cluster.speed, cluster.flow()
    cluster.net.set_spine(0, bits_per_second=speed.bits_per_second / 20, delay_ns=speed.delay_ns)
    assert cluster.efficiency(speed.bulk_bytes, cluster.deliver(flow, speed.bulk_bytes)) > 0.6
    assert spine_shares(cluster, flow[1].host)[0] < 0.15


def test_paths__dead_ones_are_quarantined_and_probed_back(cluster):
    out, into = flow = cluster.flow()
    length = cluster.speed.bulk_bytes // 2
    dead = range(8)

    def paths_of_a_message():
        log = packets.record(cluster.net)
        cluster.deliver(flow, length)
        cluster.net.set_tap(None)
        return [packet.path for packet in log if packet.kind == Kind.DATA]

    cluster.net.sever(out.host.number, dead)
    cluster.deliver(flow, length)
    assert peer_of(out.host, into.host)["quarantined"] > 0
    paths = paths_of_a_message()
    assert sum(path in dead for path in paths) < 0.02 * len(paths)
    cluster.net.sever(out.host.number, [])
    for _ in range(3):
        cluster.run(SECOND)
        cluster.deliver(flow, length // 4)
    assert peer_of(out.host, into.host)["quarantined"] == 0
    used = {path for _ in range(3) for path in paths_of_a_message()}
    assert used >= set(dead)


def test_paths__one_spine_of_four_is_enough(cluster):
    flow = cluster.flow()
    cluster.net.set_faults(dead_spines=[0, 1, 2])
    length = cluster.speed.bulk_bytes
    assert cluster.efficiency(length, cluster.deliver(flow, length)) > 0.4


def test_loss__resends_only_what_was_lost_on_another_path(cluster):
    flow, turn = cluster.flow(), itertools.count()
    log = packets.record(cluster.net, lambda p: p.kind == Kind.DATA and next(turn) in (40, 41, 90))
    cluster.deliver(flow, 200 * cluster.speed.packet_bytes)
    lost = {packet.sequence: packet.path for packet in log if packet.dropped}
    resent = [packet for packet in log if packet.kind == Kind.DATA and packet.flags & Flag.RESENT]
    assert sorted(packet.sequence for packet in resent) == sorted(lost)
    assert all(packet.path != lost[packet.sequence] for packet in resent)


def test_loss__reordering_between_paths_is_not_loss(cluster):
    speed = cluster.speed
    sender, receiver = cluster.hosts(2)
    cluster.net.set_spine(
        0, bits_per_second=speed.bits_per_second, delay_ns=speed.delay_ns + speed.rtt_ns // 2
    )
    cluster.deliver(cluster.flow(sender, receiver), speed.bulk_bytes // 2)
    counters = peer_of(sender, receiver)
    assert counters["chunks_resent"] < 0.01 * counters["chunks_sent"]


def test_loss__one_percent_costs_little(cluster):
    flow, length = cluster.flow(), cluster.speed.bulk_bytes
    cluster.net.set_faults(drop=0.01)
    assert cluster.efficiency(length, cluster.deliver(flow, length)) > 0.6


@pytest.mark.parametrize("length", [64, 8 * KIB])
def test_loss__any_one_packet_of_an_exchange(speed, length):
    for victim in itertools.count():
        cluster, turn = Cluster(speed), itertools.count()
        flow = cluster.flow()
        log = packets.record(cluster.net, lambda _, t=turn, v=victim: next(t) == v)
        assert cluster.deliver(flow, length) < 30 * speed.rtt_ns, f"packet {victim}"
        if len(log) <= victim:
            break
    assert victim >= 2


@pytest.mark.parametrize("outage_ns", [SECOND // 100, 10 * SECOND])
def test_failure__a_link_flap_is_waited_out(cluster, outage_ns):
    flow, length = cluster.flow(), cluster.speed.bulk_bytes // 4
    transfers = start(flow, length)
    cluster.run(cluster.speed.wire_ns(length) / 4)
    cluster.net.plug(flow[1].host.number, False)
    cluster.run(outage_ns)
    cluster.net.plug(flow[1].host.number, True)
    assert cluster.finish(*transfers) < 4 * cluster.speed.wire_ns(length) + outage_ns + SECOND / 10


def test_loss__changing_grants_do_not_put_off_the_probe(cluster):
    out, _ = flow = cluster.flow()
    cluster.deliver(flow, 8 * KIB)
    cluster.run(10 * cluster.speed.rtt_ns)
    log = packets.record(cluster.net, lambda packet: packet.kind == Kind.DATA)
    start(flow, 600)
    cluster.run(cluster.speed.rtt_ns)
    grant = [packet for packet in log if packet.destination == out.host.number][-1]
    sent = len(log)
    for turn in range(1, 400):
        content = packets.HEADER.edit(grant.content, number=grant.number + 1000 + turn)
        content = packets.CONTROL.edit(content, packets.HEADER.size, grant=grant.grant + turn % 2)
        cluster.net.inject(grant.source, grant.destination, content)
        cluster.run(cluster.speed.rtt_ns // 20)
    assert any(p.flags & Flag.PROBE for p in log[sent:] if p.source == out.host.number)


@pytest.mark.parametrize(("bits_per_second", "in_bursts"), [(10e6, False), (20e9, True)])
def test_bursts__are_only_for_links_that_outrun_the_cpu(bits_per_second, in_bursts):
    # The host's own link is fast, as on Soft-RoCE, so its TX queue says nothing of the spines.
    speed = Speed("20G", 20e9, 10 * US, 4 * MIB, 4096, MS, 2 * MIB)
    cluster = Cluster(speed, paths=64, refill_ns=250 * US, burst_max=8)
    flow = cluster.flow()
    for spine in range(4):
        cluster.net.set_spine(spine, bits_per_second=bits_per_second, delay_ns=speed.delay_ns)
    cluster.deliver(flow, 2 * MIB)
    log = packets.record(cluster.net)
    cluster.deliver(flow, MIB)
    paths = [packet.path for packet in log if packet.kind == Kind.DATA]
    repeats = sum(a == b for a, b in itertools.pairwise(paths))
    assert (repeats > len(paths) / 3) == in_bursts


def both_ways(seed):
    """Two hosts with 64 paths and a flow each way, on a fabric like loopback's."""
    speed = Speed("20G", 20e9, 10 * US, 4 * MIB, 4096, MS, 2 * MIB)
    cluster = Cluster(speed, seed, paths=64, refill_ns=250 * US, burst_max=4)
    hosts = cluster.hosts(2)
    return cluster, hosts, [cluster.flow(*hosts), cluster.flow(*reversed(hosts))]


@pytest.mark.parametrize("alive", [1, 2, 8])
@pytest.mark.parametrize("seed", range(8))
def test_search__finds_the_few_paths_that_work(seed, alive):
    cluster, hosts, flows = both_ways(seed)
    rng = random.Random(seed)
    for host in hosts:
        cluster.net.sever(host.number, rng.sample(range(64), 64 - alive))
    for length in (8, 2 * MIB):
        cluster.finish(*start(flows[0], length), *start(flows[1], length), within_ns=5 * SECOND)


def test_search__starts_late_and_sends_a_stopped_peer_little():
    cluster, (_, stopped), flows = both_ways(0)
    stopped.stop()
    log = packets.record(cluster.net)
    send = flows[0][0].send(8)
    cluster.run(15 * MS)
    assert log
    assert not any(packet.flags & packets.Flag.RESENT for packet in log)
    cluster.run(10 * SECOND)
    assert len({packet.path for packet in log}) == 64
    assert len(log) < 400
    stopped.resume()
    cluster.finish(send, flows[0][1].recv(8), within_ns=SECOND)
