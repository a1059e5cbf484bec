"""Shared state, message queues and safety."""

import dataclasses
import itertools

import pytest

from core import packets
from core.harness import FAST, KIB, MIB, SECOND, US, Cluster, Status, peer_of, start
from core.packets import Kind
from uccl_py._sim import CoreError


def test_flows__share_one_peer_and_one_sequence_space(cluster):
    sender, receiver = cluster.hosts(2)
    flows = [cluster.flow(sender, receiver) for _ in range(50)]
    log = packets.record(cluster.net)
    cluster.finish(*(transfer for flow in flows for transfer in start(flow, 2 * KIB)))
    chunks = [packet for packet in log if packet.kind == Kind.DATA]
    assert len({chunk.session for chunk in chunks}) == 1
    assert len({chunk.sequence for chunk in chunks}) == len({(c.buffer, c.offset) for c in chunks})
    assert sender.records["peers"] == receiver.records["peers"] == 1


@pytest.mark.parametrize("length", [0, 100, 64 * KIB])
def test_send__waits_for_its_buffer(cluster, length):
    out, into = cluster.flow()
    log = packets.record(cluster.net)
    send = out.send(length)
    cluster.run(SECOND)
    assert not send.done
    assert not any(packet.kind == Kind.DATA for packet in log)
    receive = into.recv(length + 1)
    cluster.finish(send, receive)
    assert receive.sizes == [length]


@pytest.mark.parametrize("length", [8, 8 * KIB])
def test_send__learns_the_note_of_its_buffer(cluster, length):
    out, into = cluster.flow()
    early = out.send(length)
    receives = [into.recv(length, note=note) for note in (7, 0xFFFFFFFF)]
    cluster.finish(early)
    late = out.send(length)
    cluster.finish(late, *receives)
    assert (early.note, late.note) == (7, 0xFFFFFFFF)


@pytest.mark.parametrize("length", [8, 8 * KIB])
def test_send__unmatched_tag_blocks_nothing(cluster, length):
    out, into = cluster.flow()
    waiting = [out.send(length, tag=5) for _ in range(100)]
    cluster.finish(into.recv((length, 3)), out.send(length, tag=3))
    assert not any(send.done for send in waiting)
    cluster.finish(*[into.recv((length, 5)) for _ in waiting], *waiting)


def test_recv__group_waits_for_all_and_reports_sizes_in_order(cluster):
    lengths = [9000, 0, 512, 513]
    out, into = cluster.flow()
    for order in itertools.permutations(range(len(lengths))):
        group = into.recv(*((9000, tag) for tag in range(len(lengths))))
        for tag in order:
            assert not group.done
            cluster.finish(out.send(lengths[tag], tag=tag))
        cluster.finish(group)
        assert group.sizes == lengths


def test_recv__empty_group_is_refused(cluster):
    with pytest.raises(CoreError) as raised:
        cluster.flow()[1].recv()
    assert raised.value.code == Status.USAGE


def test_flow__carries_messages_one_way(cluster):
    out, into = cluster.flow()
    for call in (out.recv, into.send):
        with pytest.raises(CoreError) as raised:
            call(8)
        assert raised.value.code == Status.USAGE


@pytest.mark.parametrize(("length", "capacity"), [(1, 0), (512, 511), (20001, 20000)])
@pytest.mark.parametrize("posted_first", [False, True])
def test_send__oversize_fails_both_ends_but_not_the_flow(cluster, length, capacity, posted_first):
    out, into = flow = cluster.flow()
    calls = [lambda: out.send(length), lambda: into.recv(capacity)]
    transfers = [calls.pop(posted_first)()]
    cluster.run(10 * cluster.speed.rtt_ns)
    transfers.append(calls.pop()())
    cluster.finish(*transfers, status=Status.TOO_LARGE)
    for transfer in transfers:
        assert transfer.placed == 0
        assert str(length) in str(transfer.error)
    cluster.deliver(flow, length)


@pytest.mark.parametrize("length", [64, 2 * KIB])
def test_send__small_message_does_not_wait_behind_bulk(cluster, length):
    sender, receiver = cluster.hosts(2)
    bulk, small = cluster.flow(sender, receiver), cluster.flow(sender, receiver)
    send, _ = start(bulk, cluster.speed.bulk_bytes)
    cluster.run(cluster.speed.wire_ns(cluster.speed.bulk_bytes) / 4)
    assert cluster.deliver(small, length) < 8 * cluster.speed.rtt_ns
    assert not send.done


def test_send__small_message_arrives_in_one_trip(cluster):
    out, into = cluster.flow()
    assert cluster.finish(into.recv(64), out.send(64)) < 2 * cluster.speed.rtt_ns


def test_send__unmatched_small_messages_cost_the_receiver_little(cluster):
    out, into = cluster.flow()
    sends = [out.send(512) for _ in range(2000)]
    cluster.run(SECOND)
    assert into.host.records["unexpected_messages"] <= 64
    cluster.finish(*[into.recv(512) for _ in sends], *sends)


@pytest.mark.parametrize("sizes", [(1024, 8972), (8972, 1100), (1473, 1473)])
def test_chunks__fit_the_smaller_packet_and_stay_aligned(cluster, sizes):
    flow = cluster.flow(*(cluster.host(packet_bytes=size) for size in sizes))
    log = packets.record(cluster.net)
    cluster.deliver(flow, 50_001)
    largest = max(packet.payload_bytes for packet in log if packet.kind == Kind.DATA)
    assert largest == packets.chunk_bytes(min(sizes))


def test_packets__replayed_after_their_requests_were_reused(cluster):
    flow = cluster.flow()
    log = packets.record(cluster.net)
    for length in (100, 20 * KIB):
        cluster.deliver(flow, length)
    cluster.net.set_tap(None)
    receives = [flow[1].recv(20 * KIB) for _ in range(4)]
    for packet in log:
        cluster.net.inject(packet.source, packet.destination, packet.content)
    cluster.run(SECOND)
    assert not any(receive.done or receive.placed for receive in receives)
    cluster.finish(*[flow[0].send(20 * KIB) for _ in receives], *receives)


def test_sequence__runs_through_many_spans_and_its_wrap(cluster):
    flow = cluster.flow(*cluster.hosts(2, packet_bytes=1024, origin=(1 << 32) - 5000))
    cluster.net.set_faults(drop=0.01, delay=0.01, delay_ns=20 * cluster.speed.rtt_ns)
    cluster.deliver(flow, 10_000 * packets.chunk_bytes(1024))
    assert peer_of(flow[0].host, flow[1].host)["chunks_sent"] >= 10_000


@pytest.mark.parametrize("seed", range(2))
def test_frames__a_full_segment_fits_beside_pending_echoes(seed):
    speed = dataclasses.replace(FAST, bits_per_second=10e9, delay_ns=20 * US)
    cluster = Cluster(speed, seed, packet_bytes=1024)
    a, b = cluster.hosts(2)
    bulk, (out, into) = cluster.flow(a, b), cluster.flow(b, a)
    transfers = list(start(bulk, 32 * MIB))
    cluster.run(8000 * US)
    for turn in range(60):
        cluster.run(250 * US + 137 * turn)
        transfers += [out.send(512), out.send(332)]
        cluster.run(20 * US)
        transfers += [into.recv(512), into.recv(512)]
    cluster.finish(*transfers)


def test_send_ready__a_send_starts_early_and_blocks_no_other(cluster):
    out, into = cluster.flow()
    length = 64 * cluster.speed.packet_bytes
    receive, send = into.recv(length), out.send(length, unready_bytes=length // 2)
    cluster.finish(into.recv((length, 1)), out.send(length, tag=1))
    assert length // 4 < receive.placed <= length // 2
    send.send_ready(0)
    cluster.finish(send, receive)


def test_chunks__a_peer_may_ask_for_smaller_copies_on_a_wire_without_pipes():
    cluster = Cluster(FAST)
    flow = cluster.flow(cluster.host(), cluster.host(copy_bytes=128))
    log = packets.record(cluster.net)
    cluster.deliver(flow, 2 * KIB)
    assert {packet.payload_bytes for packet in log if packet.kind == Kind.DATA} == {128}
