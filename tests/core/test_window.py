"""The window, and the measurement of delay that it rests on."""

import statistics
from dataclasses import replace

import pytest

from core import packets
from core.harness import DEEP, FAST, KIB, MIB, MS, SECOND, SLOW, US, Cluster, counters, start


def set_route(cluster, share=1.0, extra_ns=0):
    """Gives the only spine a share of the link's rate, and a queue that others keep standing."""
    speed = cluster.speed
    cluster.net.set_spine(
        0, bits_per_second=share * speed.bits_per_second, delay_ns=speed.delay_ns + extra_ns
    )


def watch(cluster, flow, length, counter):
    """Moves a message, and returns the values that one of the sender's counters took meanwhile."""
    _, receive = start(flow, length)
    samples = []
    while not receive.done:
        cluster.run(2 * cluster.speed.rtt_ns)
        samples.append(counters(flow)[counter])
    return samples


def least_window(cluster, flow, length):
    return min(watch(cluster, flow, length, "window"))


def delay_under_load(cluster, flow, length):
    """The mean of the sender's measure of queueing, over the second half of a message."""
    samples = watch(cluster, flow, length, "delay_ns")
    return statistics.mean(samples[len(samples) // 2 :])


def test_window__protects_an_oversubscribed_fabric(speed):
    cluster = Cluster(speed, spines=1)
    flow = cluster.flow()
    set_route(cluster, 1 / 8)
    assert cluster.share_of_link([flow], speed.bulk_bytes // 2) > 0.75 / 8
    assert counters(flow)["chunks_resent"] < 0.02 * counters(flow)["chunks_sent"]


def test_window__keeps_the_queue_short_in_a_deep_buffer():
    def delay_ns(use_window):
        cluster = Cluster(DEEP, spines=1, use_window=use_window)
        flow = cluster.flow()
        set_route(cluster, 1 / 4)
        return delay_under_load(cluster, flow, 4 * MIB)

    assert delay_ns(True) < min(5 * DEEP.rtt_ns, 0.7 * delay_ns(False))


def test_window__grows_quickly_on_a_long_empty_path():
    cluster = Cluster(replace(DEEP, delay_ns=20 * US), tuning={"window": {"start_bdps": 0}})
    assert cluster.share_of_link([cluster.flow()], 32 * MIB) > 0.5


def test_window__does_not_grow_while_it_is_not_the_limit():
    cluster = Cluster(DEEP)
    flow = cluster.flow()
    before = counters(flow)["window"]
    for _ in range(200):
        cluster.deliver(flow, 16 * KIB)
    assert counters(flow)["window"] < 1.1 * before


def test_window__starts_afresh_after_a_pause():
    cluster = Cluster(DEEP, spines=1)
    flow = cluster.flow()
    before = counters(flow)["window"]
    cluster.net.set_faults(mark=1)
    while counters(flow)["window"] > before / 4 and cluster.now_ns < MS:
        cluster.deliver(flow, 128 * KIB)
    assert counters(flow)["window"] <= before / 4
    cluster.net.set_faults()
    cluster.run(MS)
    start(flow, MIB)
    cluster.run(DEEP.rtt_ns)
    assert counters(flow)["window"] > 0.9 * before


@pytest.mark.parametrize(("mark", "shrinks"), [(0, False), (1, True)])
def test_marks__shrink_the_window_although_nothing_queues(mark, shrinks):
    cluster = Cluster(DEEP)
    flow = cluster.flow()
    before = counters(flow)["window"]
    cluster.net.set_faults(mark=mark)
    assert (least_window(cluster, flow, 4 * MIB) < before / 2) == shrinks


def test_loss__in_a_buffer_too_shallow_for_the_target_shrinks_the_window():
    cluster = Cluster(replace(FAST, buffer_bytes=48 * KIB), spines=1)
    flow = cluster.flow()
    set_route(cluster, 1 / 4)
    assert cluster.share_of_link([flow], 8 * MIB) > 0.75 / 4
    assert counters(flow)["chunks_resent"] < 0.2 * counters(flow)["chunks_sent"]


def test_foreign__a_queue_that_others_keep_standing_does_not_starve_the_window(wire):
    cluster = Cluster(DEEP, spines=1, **wire)
    flow = cluster.flow()
    cluster.deliver(flow, MIB)
    set_route(cluster, extra_ns=40 * DEEP.rtt_ns)
    assert statistics.median(watch(cluster, flow, 8 * MIB, "window")) > 8


def test_foreign__is_forgotten_once_the_queue_is_our_own():
    cluster = Cluster(DEEP, spines=1)
    flow = cluster.flow()
    cluster.deliver(flow, MIB)
    standing_ns = 20 * DEEP.rtt_ns
    set_route(cluster, extra_ns=standing_ns)
    _, receive = start(flow, 192 * MIB)
    cluster.run(5 * MS)
    for tenths in reversed(range(10)):  # the others leave slowly, so the queue never drains
        set_route(cluster, 1 / 4, standing_ns * tenths // 10)
        cluster.run(MS)
    cluster.run(40 * MS)
    assert not receive.done
    assert counters(flow)["delay_ns"] < standing_ns / 3


def test_target__a_wild_gap_does_not_put_off_recovery_until_the_peer_is_given_up(wire):
    cluster = Cluster(DEEP, **wire, retry_ns=100 * SECOND)
    flow = cluster.flow()

    def tap(source, destination, content):
        if packets.decode(content).kind != packets.Kind.CONTROL:
            return cluster.now_ns < MS
        wild = packets.CONTROL.edit(content, packets.HEADER.size, gap_ns=4 * SECOND)
        cluster.net.inject(source, destination, wild, DEEP.rtt_ns // 2)
        return True

    cluster.net.set_tap(tap)
    flow[1].recv((8, 1))
    cluster.run(4 * DEEP.rtt_ns)
    assert cluster.deliver(flow, KIB) < 10 * SECOND
    assert counters(flow)["chunks_resent"] == 1


def test_noise__of_a_wire_that_timestamps_late_is_not_congestion():
    def least(noise_ns):
        cluster = Cluster(DEEP, spines=1, noise_ns=noise_ns)
        flow = cluster.flow()
        set_route(cluster, extra_ns=10 * DEEP.rtt_ns)
        return least_window(cluster, flow, 4 * MIB)

    assert least(20 * DEEP.rtt_ns) > 4 * least(0)


@pytest.mark.parametrize("drift", [1e-4, -1e-4])
def test_delay__clocks_that_drift_apart_neither_make_nor_hide_a_queue(drift):
    def delay_ns(queue_ns):
        cluster = Cluster(DEEP, spines=1)
        flow = cluster.flow(receiver=cluster.host(clock_drift=drift))
        cluster.deliver(flow, MIB)
        cluster.run(10 * SECOND)
        set_route(cluster, extra_ns=queue_ns)
        cluster.deliver(flow, 256 * KIB)
        return counters(flow)["delay_ns"]

    assert delay_ns(0) < 5 * US < delay_ns(10 * US)


def test_base_round_trip__a_longer_route_is_believed_in_the_end():
    cluster = Cluster(FAST, spines=1)
    flow = cluster.flow()
    before_ns = counters(flow)["base_rtt_ns"]
    set_route(cluster, extra_ns=before_ns // 2)
    for _ in range(12):
        cluster.deliver(flow, 8)
        cluster.run(10 * SECOND)
    assert counters(flow)["base_rtt_ns"] == pytest.approx(2 * before_ns, rel=0.05)


def test_base_round_trip__does_not_creep_up_under_unbroken_load():
    speed = replace(SLOW, bits_per_second=2e6, buffer_bytes=4 * MIB, told=True)
    cluster = Cluster(speed, spines=1)
    _, flows = cluster.incast(4)
    cluster.run(SECOND)
    idle_ns = counters(flows[0])["base_rtt_ns"]
    for flow in flows:
        start(flow, 32 * MIB)
    cluster.run(300 * SECOND)
    assert idle_ns < counters(flows[0])["base_rtt_ns"] <= 3 * idle_ns


def test_standing__a_longer_route_is_not_ceded_to(wire):
    def share(**standing):
        cluster = Cluster(DEEP, spines=1, **wire, tuning={"standing": standing})
        flow = cluster.flow()
        cluster.deliver(flow, 8 * MIB)
        # This is more than chunks meet on a path with room, and less than the target.
        set_route(cluster, extra_ns=DEEP.wire_ns(5 * 64 * KIB) if wire else DEEP.rtt_ns)
        return cluster.share_of_link([flow], 128 * MIB)

    assert share() > 0.97 * share(most_share=0) > share(vain_rtts=1 << 30)
