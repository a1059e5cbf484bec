"""The port's rate, which is only a first estimate, and the pacer."""

from dataclasses import replace

import pytest

from core import packets
from core.harness import DEEP, KIB, MIB, PIPES, TOLD, US, Cluster, start


def told(factor, **settings):
    """A lossless network whose hosts are told so many times its rate."""
    return Cluster(DEEP, link_bits_per_second=factor * DEEP.bits_per_second, **settings)


def first_transfer(cluster, length):
    flow = cluster.flow()
    cluster.run(20 * cluster.speed.rtt_ns)
    return cluster.share_of_link([flow], length)


def test_start__the_first_message_goes_at_the_links_rate():
    far = replace(TOLD, delay_ns=4 * US)
    assert first_transfer(Cluster(far), 4 * MIB) > 0.8
    assert first_transfer(Cluster(replace(far, told=False)), 4 * MIB) < 0.8


@pytest.mark.parametrize("factor", [0, 1 / 50, 1 / 2, 1, 8, 50])
def test_estimate__one_flow_fills_the_link_whatever_it_was_told(wire, factor):
    cluster = told(factor, **wire)
    flow = cluster.flow()
    cluster.deliver(flow, 16 * MIB)
    assert cluster.share_of_link([flow], 8 * MIB) > (0.9 if factor >= 1 or not wire else 0.8)


@pytest.mark.parametrize("factor", [0, 1 / 50, 8, 50])
def test_estimate__an_incast_ends_near_the_budget_of_the_right_rate(wire, factor):
    def outcome(factor):
        cluster = told(factor, **wire)
        receiver, flows = cluster.incast(8)
        for _ in range(3):
            cluster.share_of_link(flows, 2 * MIB)
            cluster.run(1000 * DEEP.rtt_ns)
        return cluster.share_of_link(flows, MIB), receiver.credit["budget"]

    share, budget = outcome(factor)
    assert share > 0.9
    assert 1 / 4 < budget / outcome(1)[1] < 4


def test_estimate__an_incast_soon_corrects_a_measure_that_was_too_fast():
    # A shaper lets its first packets through at once, as the lab's do.
    cluster = told(0, spines=1)
    receiver, *senders = cluster.hosts(8)
    flows = [cluster.flow(sender, receiver) for sender in senders]
    cluster.deliver(flows[0], 4 * MIB)
    cluster.net.set_spine(0, bits_per_second=DEEP.bits_per_second / 3, delay_ns=DEEP.delay_ns)
    log = packets.record(cluster.net)
    cluster.share_of_link(flows, 2 * MIB)
    gaps_ns = [p.gap_ns for p in log if p.source == receiver.number]
    assert gaps_ns[-1] > 2.5 * gaps_ns[0]


def test_estimate__an_incast_corrects_a_far_too_high_rate_before_a_whole_budget_has_come():
    cluster = told(50)
    receiver, flows = cluster.incast(8)
    cluster.run(20 * DEEP.rtt_ns)
    budget = receiver.credit["budget"]
    log = packets.record(cluster.net)
    cluster.share_of_link(flows, 4 * MIB)
    first_ns, *_, last_ns = (p.gap_ns for p in log if p.source == receiver.number)
    assert last_ns > 25 * first_ns
    corrected = next(p for p in log if p.source == receiver.number and p.gap_ns > 8 * first_ns)
    assert corrected.acknowledged * len(flows) < budget / 2


def test_estimate__a_slower_sender_does_not_pass_for_a_slow_link():
    cluster = told(1)
    slow = cluster.host(link_bits_per_second=20e9, tuning={"pacer": {"quicken_gain": 0}})
    _, into = flow = cluster.flow(slow)
    before = into.host.credit["budget"]
    assert cluster.share_of_link([flow], 4 * MIB) < 0.2
    assert into.host.credit["budget"] > 0.8 * before


def test_pace__control_packets_that_outrun_a_low_estimate_hold_no_chunk_back():
    def chunk_ns(bursts):
        cluster = told(1 / 50)
        flow = cluster.flow()
        for _ in range(bursts):
            cluster.share_of_link([flow] * 16, 512)
        return cluster.deliver(flow, 2 * KIB)

    assert chunk_ns(100) < 1.5 * chunk_ns(1)


def test_pace__keeps_the_nics_queue_short_with_many_receivers():
    cluster = told(1, **PIPES)
    sender = cluster.host()
    small, *bulk = (cluster.flow(sender) for _ in range(9))
    for flow in bulk:
        start(flow, 2 * MIB)
    cluster.run(DEEP.wire_ns(8 * MIB))
    assert cluster.deliver(small, 8) < DEEP.rtt_ns + DEEP.wire_ns(8 * 64 * KIB)


def test_lead__covers_a_sender_that_wakes_late(wire):
    cluster = told(1, **wire, refill_ns=30 * US)
    flow = cluster.flow(cluster.host(lateness_ns=30 * US))
    cluster.deliver(flow, 4 * MIB)
    assert cluster.share_of_link([flow], 16 * MIB) > 0.8


@pytest.mark.parametrize("uptime_ns", [(1 << 44) - 200 * US, 1 << 55], ids=["hours", "a year"])
def test_pace__is_the_same_after_a_long_uptime(uptime_ns):
    speed = replace(TOLD, bits_per_second=800e9)
    fresh, old = (
        first_transfer(Cluster(speed, link_bits_per_second=400e9, clock_offset_ns=ns), 16 * MIB)
        for ns in (1, uptime_ns)
    )
    assert old == pytest.approx(fresh, rel=0.002)
