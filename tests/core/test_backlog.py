"""Matching among many outstanding requests, and cancelling receives."""

import random

import pytest

from core import packets
from core.harness import FAST, KIB, Cluster, Memory, Status
from core.packets import FrameKind

COUNT = 1500


@pytest.mark.parametrize("first", ["sends", "receives"])
@pytest.mark.parametrize("tags", [3, COUNT])
def test_matching__keeps_the_order_of_each_tag(first, tags):
    cluster = Cluster(FAST)
    out, into = cluster.flow()
    rng = random.Random(tags)
    order = [rng.randrange(tags) << 32 for _ in range(COUNT)]
    transfers = []
    for sending in (first == "sends", first != "sends"):
        rng.shuffle(order)
        for tag in order:
            length = rng.choice([8, 600])
            transfers.append(out.send(length, tag=tag) if sending else into.recv((600, tag)))
        cluster.run(100 * FAST.rtt_ns)
    cluster.finish(*transfers)  # The checkers know which message each buffer must get.
    out.close()
    into.close()
    cluster.assert_idle(out.host, into.host)


def test_closing__tells_each_of_many_sends_its_fate():
    cluster = Cluster(FAST)
    out, into = cluster.flow()
    receives = [into.recv((4 * KIB, tag)) for tag in range(COUNT)]
    sends = [out.send(4 * KIB, tag=tag) for tag in reversed(range(COUNT))]
    cluster.until(lambda: receives[COUNT // 4].done)
    into.close()
    cluster.until(lambda: out.error)
    delivered = [receive.status == Status.OK for receive in receives]
    assert 0 < sum(delivered) < COUNT
    assert [send.status == Status.OK for send in reversed(sends)] == delivered


def test_cancel__spells_two_frames_and_leaves_no_record():
    cluster = Cluster(FAST)
    out, into = cluster.flow()
    log = packets.record(cluster.net)
    receive = into.recv(KIB)
    receive.cancel()
    cluster.finish(receive, status=Status.CANCELLED)
    cts, cancel, cancelled = [frame for packet in log for frame in packet.frames]
    assert (cancel.kind, cancelled.kind) == (FrameKind.CANCEL, FrameKind.CANCELLED) == (12, 13)
    assert cancel.body == cancelled.body == cts.body[:8]
    assert out.host.records["posted_buffers"] == into.host.records["requests"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_cancel__racing_with_sends_loses_and_reorders_nothing(seed):
    cluster = Cluster(FAST, seed, pipes=seed % 2 * 4, stall_ns=50 * FAST.rtt_ns)
    cluster.net.waive("bytes", "outcome")
    memory = Memory.REGISTERED if seed % 4 == 1 else Memory.PLAIN
    out, into = cluster.flow()
    cluster.net.set_faults(drop=0.1, duplicate=0.1, delay=0.3, delay_ns=3 * FAST.rtt_ns)
    rng = random.Random(seed)
    lengths, sends, receives = rng.sample(range(1, 1000), 200), [], []
    for length in lengths:
        for _ in range(rng.choice([1, 2])):
            receives.append(into.recv(KIB, memory=memory))
            if rng.random() < 0.5:
                rng.choice(receives[-4:]).cancel()
        sends.append(out.send(length, to_host=rng.random() < 0.5))
        cluster.run(rng.randrange(8 * FAST.rtt_ns))
    receives += [into.recv(KIB) for _ in lengths]
    cluster.finish(*sends)
    assert [receive.sizes[0] for receive in receives if receive.status == Status.OK] == lengths
    assert any(receive.status == Status.CANCELLED for receive in receives)
