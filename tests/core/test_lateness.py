"""Hosts that read their arrivals late. That is covered, and never taken for congestion."""

import pytest

from core.harness import DEEP, MIB, MS, PIPES, US, Cluster, counters, peer_of, start

LATE_NS = 100 * US  # some fifteen round trips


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
    assert cluster.share_of_link([flow], 24 * MIB) > 0.6
    assert counters(flow)["delay_ns"] < LATE_NS / 8
    assert counters(flow)["chunks_resent"] == counters(flow)["pipes_fenced"] == 0
    assert peer_of(into.host, out.host)["credit_reclaims"] == 0


def test_late__the_first_message_is_covered_too(cluster):
    flows = [late_flow(cluster, 0, LATE_NS) for _ in range(8)]
    assert sum(cluster.deliver(flow, MIB) for flow in flows) / 8 < DEEP.wire_ns(MIB) + 2 * LATE_NS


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
