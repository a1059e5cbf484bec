"""Hosts that read their arrivals late. That is covered, and never taken for congestion."""

import numpy as np
import pytest

from core import packets
from core.harness import DEEP, KIB, MIB, MS, PIPES, SLOW, US, Cluster, counters, peer_of, start

LATE_NS = 300 * US  # at most; that is some forty round trips


@pytest.fixture(params=[True, False], ids=["timestamps", "no timestamps"])
def cluster(request, wire):
    return Cluster(DEEP, **wire, timestamps=request.param, refill_ns=LATE_NS)


def late_flow(cluster, sender_ns, receiver_ns):
    flow = cluster.flow(cluster.host(lateness_ns=sender_ns), cluster.host(lateness_ns=receiver_ns))
    cluster.run(20 * LATE_NS)
    return flow


@pytest.mark.parametrize(
    "late_ns", [(LATE_NS, 0), (0, LATE_NS), (LATE_NS, LATE_NS)], ids=["sender", "receiver", "both"]
)
def test_late__is_covered_and_is_not_congestion(cluster, late_ns):
    out, into = flow = late_flow(cluster, *late_ns)
    cluster.deliver(flow, 8 * MIB)
    assert cluster.share_of_link([flow], 32 * MIB) > 0.5
    assert counters(flow)["delay_ns"] < LATE_NS / 8
    assert counters(flow)["chunks_resent"] == counters(flow)["pipes_fenced"] == 0
    assert peer_of(into.host, out.host)["credit_reclaims"] == 0


def test_late__the_first_window_and_budget_cover_it(cluster):
    def chunks(late_ns):
        _, into = flow = late_flow(cluster, 0, late_ns)
        cluster.deliver(flow, KIB)
        return counters(flow)["window"], into.host.credit["budget"]

    quarter = LATE_NS / 4 / DEEP.wire_ns(cluster.settings["packet_bytes"])
    more = np.mean([chunks(LATE_NS) for _ in range(8)], axis=0) - chunks(0)
    assert min(more) > quarter


def test_late__does_not_hide_a_queue_in_the_fabric(cluster):
    flow = late_flow(cluster, 0, LATE_NS)
    for spine in range(4):
        cluster.net.set_spine(spine, bits_per_second=2e9, delay_ns=DEEP.delay_ns)
    start(flow, 16 * MIB)
    cluster.run(2 * MS)
    assert counters(flow)["delay_ns"] > 4 * DEEP.rtt_ns


def test_late__one_peer_while_connecting_does_not_size_the_budget_for_good():
    def budget(pause_ns):
        cluster = Cluster(DEEP, **PIPES)
        receiver, first = cluster.hosts(2)
        listener = receiver.listen()
        first.connect(listener.handle)
        cluster.run(DEEP.rtt_ns * 3 // 4)  # it has its first probe to read
        first.stop()
        cluster.run(pause_ns)
        first.resume()
        cluster.run(MS)
        flows = [cluster.flow(receiver=receiver) for _ in range(8)]
        for flow in flows:
            start(flow, MIB)
        return receiver.credit["budget"]

    assert budget(3 * MS) < 1.5 * budget(0)


def test_late__the_budget_comes_down_once_the_host_is_prompt_again(wire):
    cluster = Cluster(DEEP, **wire)
    receiver, (flow,) = cluster.incast(1)
    cluster.deliver(flow, MIB)
    usual = receiver.credit["budget"]
    transfers = start(flow, 4 * MIB)
    for _ in range(4):
        cluster.run(10 * DEEP.rtt_ns)
        receiver.stop()
        cluster.run(MS)
        receiver.resume()
    cluster.finish(*transfers)
    cluster.deliver(flow, 48 * MIB)
    assert receiver.credit["budget"] < 3 * usual


def test_lateness__that_is_short_beside_a_chunk_costs_no_packets():
    cluster = Cluster(SLOW)
    receiver = cluster.host()
    flows = [cluster.flow(cluster.host(lateness_ns=2000 * US), receiver) for _ in range(7)]
    cluster.share_of_link(flows, 64 * KIB)
    log = packets.record(cluster.net)
    cluster.share_of_link(flows, 128 * KIB)
    arriving = [packet.kind for packet in log if packet.destination == receiver.number]
    assert arriving.count(packets.Kind.CONTROL) < 0.1 * len(arriving)
