"""The rules for links whose rate the wire knows."""

from dataclasses import replace

import pytest

from core.harness import FAST, KNOWN, MIB, SECOND, SLOW, US, Cluster, Memory, peer_of, start

PIPED = {"pipes": 32, "stall_ns": 5000 * US, "qp_command_ns": 5 * US}


def first_transfer(cluster, length):
    flow = cluster.flow()
    cluster.run(20 * cluster.speed.rtt_ns)
    return cluster.efficiency(length, cluster.deliver(flow, length))


def test_start__the_first_message_goes_at_the_links_rate():
    assert first_transfer(Cluster(KNOWN), MIB) > 0.8 > first_transfer(Cluster(FAST), MIB)


def test_lead__covers_a_host_that_wakes_late():
    assert first_transfer(Cluster(KNOWN, reaction_ns=30 * US), 64 * MIB) > 0.8


@pytest.mark.parametrize("told", [50e9, 800e9])
def test_a_wrong_rate__costs_little_beyond_its_own_limit(told):
    reached = first_transfer(Cluster(FAST, link_bits_per_second=told), 32 * MIB)
    assert reached > 0.9 * min(1, told / FAST.bits_per_second)


@pytest.mark.parametrize("uptime_ns", [(1 << 44) - 200 * US, 1 << 55], ids=["hours", "a year"])
def test_pace__is_the_same_after_a_long_uptime(uptime_ns):
    speed = replace(KNOWN, bits_per_second=800e9)
    fresh, old = (
        first_transfer(Cluster(speed, link_bits_per_second=400e9, clock_offset_ns=ns), 16 * MIB)
        for ns in (1, uptime_ns)
    )
    assert old == pytest.approx(fresh, rel=0.002)


def test_weights__move_chunks_off_a_slow_spine():
    cluster = Cluster(KNOWN, **PIPED)
    flow = cluster.flow()
    cluster.net.set_spine(0, bits_per_second=KNOWN.bits_per_second / 20, delay_ns=KNOWN.delay_ns)
    cluster.finish(*start(flow, 32 * MIB, memory=Memory.REGISTERED))
    counts = [port["packets"] for port in cluster.net.ports(flow[1].host.number)["spines"]]
    assert counts[0] / sum(counts) < 0.08
    assert peer_of(flow[0].host, flow[1].host)["pipes_fenced"] == 0


def test_base_round_trip__does_not_creep_up_under_unbroken_load():
    speed = replace(SLOW, bits_per_second=2e6, buffer_bytes=4 * MIB, known=True)
    cluster = Cluster(speed, spines=1)
    receiver, *senders = cluster.hosts(5)
    flows = [cluster.flow(sender, receiver) for sender in senders]
    cluster.run(SECOND)
    idle_ns = peer_of(senders[0], receiver)["base_rtt_ns"]
    for flow in flows:
        start(flow, 32 * MIB)
    cluster.run(300 * SECOND)
    assert idle_ns < peer_of(senders[0], receiver)["base_rtt_ns"] <= 3 * idle_ns
