"""The size of a receiver's budget, and what it lets small messages do."""

from dataclasses import replace

import pytest

from core import packets
from core.harness import DEEP, FAST, KIB, MIB, MS, PIPES, TOLD, US, Cluster, Memory, counters, start
from core.packets import Kind


def mean_delay_ns(flows):
    return sum(counters(flow)["delay_ns"] for flow in flows) / len(flows)


def test_size__shrinks_until_an_incast_queues_little():
    cluster = Cluster(DEEP)
    _, flows = cluster.incast(64, tuning={"budget": {"start_bdps": 16}})
    for flow in flows:
        start(flow, MIB)
    cluster.run(DEEP.wire_ns(32 * MIB))
    assert mean_delay_ns(flows) < 5 * DEEP.rtt_ns


def test_size__grows_while_a_sender_starves():
    speed = replace(DEEP, delay_ns=10 * US)
    cluster = Cluster(speed)
    _, flows = cluster.incast(1, tuning={"budget": {"start_bdps": 0}})
    assert cluster.share_of_link(flows, 32 * MIB) > 0.4


def test_size__does_not_grow_while_nobody_starves():
    cluster = Cluster(TOLD)
    receiver, flows = cluster.incast(1)
    before = receiver.credit["budget"]
    cluster.share_of_link(flows, 16 * MIB)
    assert receiver.credit["budget"] < 1.25 * before


def test_size__learns_that_a_buffer_is_shallow():
    cluster = Cluster(replace(TOLD, buffer_bytes=128 * KIB))
    receiver, flows = cluster.incast(32)
    cluster.share_of_link(flows, 256 * KIB)
    before = cluster.drops(receiver)
    assert cluster.share_of_link(flows, 512 * KIB) > 0.8
    assert cluster.drops(receiver) - before < 0.02 * 32 * 512 * KIB / TOLD.packet_bytes


def test_size__a_pause_of_the_sender_does_not_pass_for_a_slow_link():
    cluster = Cluster(FAST)
    _, (flow,) = cluster.incast(1)
    cluster.deliver(flow, 4 * MIB)
    log = packets.record(cluster.net)
    transfers = start(flow, 2 * MIB)
    cluster.run(FAST.wire_ns(MIB))
    flow[0].host.stop()
    cluster.run(100 * MS)
    flow[0].host.resume()
    cluster.finish(*transfers)
    gaps_ns = [p.gap_ns for p in log if p.source == flow[1].host.number]
    assert max(gaps_ns) < 4 * FAST.wire_ns(FAST.packet_bytes)


def test_rivals__are_the_senders_other_peers_with_chunks_waiting():
    cluster = Cluster(TOLD)
    sender = cluster.host()
    first, closed, killed, *others = (cluster.flow(sender) for _ in range(6))
    cluster.flow(sender)

    def rivals():
        log = packets.record(cluster.net)
        cluster.deliver(first, 8 * KIB)
        cluster.net.set_tap(None)
        return {
            p.rivals for p in log if p.kind == Kind.DATA and p.destination == first[1].host.number
        }

    transfers = [start(flow, MIB)[0] for flow in (closed, killed, *others)]
    cluster.run(2 * TOLD.rtt_ns)
    assert rivals() == {5}
    closed[0].close()
    killed[1].host.kill()
    cluster.until(lambda: all(transfer.done for transfer in transfers))
    assert rivals() == {0}


def test_rivals__add_credit_in_an_all_to_all_and_none_in_an_incast():
    def budgets_outstanding(receivers):
        cluster = Cluster(DEEP, **PIPES)
        hosts = cluster.hosts(8)
        flows = [cluster.flow(a, b) for a in hosts for b in hosts[:receivers] if a is not b]
        for flow in flows:
            start(flow, MIB, memory=Memory.REGISTERED)
        cluster.run(20 * DEEP.rtt_ns)
        credits_per_chunk = 16
        return hosts[0].credit["outstanding"] / credits_per_chunk / hosts[0].credit["budget"]

    assert budgets_outstanding(1) < 1.5 < budgets_outstanding(8)


def posted(cluster, flows, length):
    receives = [into.recv(length) for _, into in flows]
    cluster.run(20 * cluster.speed.rtt_ns)
    return receives


def test_small__messages_from_many_peers_to_posted_buffers_arrive_in_one_trip(wire):
    cluster = Cluster(TOLD, **wire)
    _, flows = cluster.incast(32)
    receives = posted(cluster, flows, 2 * KIB)
    for out, _ in flows:
        out.send(2 * KIB)
    assert cluster.finish(*receives) < TOLD.wire_ns(32 * 2 * KIB) + TOLD.rtt_ns


def test_small__a_message_costs_credit_for_its_packets_and_not_for_a_chunk():
    cluster = Cluster(TOLD, **PIPES)
    _, (flow,) = cluster.incast(1)
    log = packets.record(cluster.net)
    for length in (KIB, 4 * KIB, 4 * KIB + 1, 100 * KIB):
        cluster.deliver(flow, length)
    demands = {packet.demand for packet in log if packet.kind == Kind.DATA}
    assert demands == {1, 2, 4, 29}


@pytest.mark.parametrize("length", [2 * KIB, 64 * KIB])
def test_small__an_incast_of_them_stays_within_the_budget(wire, length):
    cluster = Cluster(DEEP, **wire)
    receiver, flows = cluster.incast(250)
    cluster.run(MS)
    receives = posted(cluster, flows, length)
    bound = 2 * receiver.credit["budget"] * cluster.settings["packet_bytes"]
    receiver.stop()
    log = packets.record(cluster.net)
    sends = [out.send(length) for out, _ in flows]
    cluster.run(10 * DEEP.rtt_ns)
    chunks = [packet for packet in log if packet.kind == Kind.DATA]
    assert 0 < sum(max(chunk.payload_bytes, 3 * KIB) for chunk in chunks) < bound
    cluster.net.set_tap(None)
    receiver.resume()
    cluster.finish(*receives, *sends)


@pytest.mark.parametrize("frames", ["eager messages", "buffers"])
def test_span__a_flood_of_frames_from_many_peers_overflows_no_queue(wire, frames):
    cluster = Cluster(DEEP, **wire, jitter_ns=MS)
    hub = cluster.host(capacity=512)
    inward = frames == "eager messages"
    flows = [cluster.flow(*((peer, hub) if inward else (hub, peer))) for peer in cluster.hosts(60)]
    cluster.run(MS)
    hub.stop()
    transfers = []
    for _ in range(20):
        for out, into in flows:
            transfers.append(out.send(8, to_host=True) if inward else into.recv(8))
        cluster.run(US)
    cluster.run(10 * DEEP.rtt_ns)
    hub.resume()
    transfers += [into.recv(8) if inward else out.send(8) for out, into in flows * 20]
    cluster.finish(*transfers)
    assert hub.counters["overflows"] == 0
