"""How a peer's chunks are shared among its pipes."""

from collections import Counter

import pytest

from core import packets
from core.harness import DEEP, MIB, MS, PIPES, Cluster, Memory, start
from core.packets import Kind


def warm_flow(**weights):
    cluster = Cluster(DEEP, **PIPES, tuning={"weights": weights})
    flow = cluster.flow()
    move(cluster, flow, 16 * MIB)
    return cluster, flow


def move(cluster, flow, length):
    """Moves a message after a pause, and returns the share of its packets that took spine 0."""

    def counts():
        return [port["packets"] for port in cluster.net.ports(flow[1].host.number)["spines"]]

    cluster.run(5 * MS)
    before = counts()
    cluster.finish(*start(flow, length, memory=Memory.REGISTERED))
    after = counts()
    return (after[0] - before[0]) / (sum(after) - sum(before))


def set_speed(cluster, share):
    cluster.net.set_spine(0, bits_per_second=share * DEEP.bits_per_second, delay_ns=DEEP.delay_ns)


def test_turns__pipes_that_are_alike_get_like_shares():
    cluster, flow = warm_flow()
    log = packets.record(cluster.net)
    move(cluster, flow, 64 * MIB)
    chunks = Counter(packet.path for packet in log if packet.kind == Kind.DATA)
    assert len(chunks) == 32
    assert max(chunks.values()) < 1.5 * min(chunks.values())


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"late_factor": 0, "busy_share": 1},
        {"step_gain": 0, "busy_share": 1},
        {"step_gain": 0, "late_factor": 0},
    ],
    ids=["all rules", "weights alone", "lateness alone", "busy pipes alone"],
)
def test_shares__each_rule_takes_chunks_off_a_slow_spine(others):
    def time_ns(**weights):
        cluster, flow = warm_flow(**weights)
        set_speed(cluster, 1 / 20)
        move(cluster, flow, 16 * MIB)
        began_ns = cluster.now_ns
        move(cluster, flow, 64 * MIB)
        return cluster.now_ns - began_ns

    assert time_ns(**others) < 0.75 * time_ns(step_gain=0, late_factor=0, busy_share=1)


def test_shares__last_until_the_next_message_and_return_once_the_spine_is_mended():
    cluster, flow = warm_flow()
    usual = move(cluster, flow, 8 * MIB)
    set_speed(cluster, 1 / 20)
    move(cluster, flow, 64 * MIB)
    set_speed(cluster, 1)
    assert move(cluster, flow, 2 * MIB) < usual / 2
    move(cluster, flow, 1024 * MIB)
    assert move(cluster, flow, 16 * MIB) > usual / 2
