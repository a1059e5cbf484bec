"""Handles, hellos, and packets that should not be there."""

import random

import pytest

from core import packets
from core.harness import FAST, KIB, SECOND, Cluster, Status, start
from core.packets import HANDLE, HEADER, Kind
from uccl_py._sim import CoreError


@pytest.fixture
def cluster():
    return Cluster(FAST)


def conversation(cluster):
    """An open flow, and a log in which every kind of frame has passed."""
    log = packets.record(cluster.net)
    out, into = flow = cluster.flow()
    other = cluster.flow(out.host, into.host)
    for length in (0, 100, 20 * KIB):
        cluster.deliver(flow, length)
    cluster.finish(out.send(9000), into.recv(8), status=Status.TOO_LARGE)
    start(other, 200 * KIB)
    cluster.run(2 * FAST.rtt_ns)
    other[1].abort(1, "enough")
    cluster.run(SECOND)
    cluster.net.set_tap(None)
    return flow, log


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"magic": 0}, ["handle"]),
        ({"version": 9}, ["version", "9", "4"]),
        ({"wire": 2}, ["ud", "sim"]),
    ],
)
def test_connect__foreign_handle(cluster, change, words):
    sender, receiver = cluster.hosts(2)
    with pytest.raises(CoreError) as raised:
        sender.connect(HANDLE.edit(receiver.listen().handle, **change))
    assert raised.value.code == Status.HANDLE
    assert all(word in str(raised.value) for word in words)
    cluster.assert_idle(sender)


def test_connect__any_damaged_handle_opens_or_fails(cluster):
    sender, receiver = cluster.hosts(2)
    handle = receiver.listen().handle
    outcomes = set()
    for at in range(len(handle)):
        try:
            out = sender.connect(handle[:at] + bytes([handle[at] ^ 0xFF]) + handle[at + 1 :])
        except CoreError as error:
            outcomes.add(error.code)
        else:
            cluster.until(lambda out=out: out.open or out.error)
            outcomes.add(Status.OK if out.open else out.error.code)
            out.close()
    assert outcomes == {Status.OK, Status.HANDLE, Status.UNREACHABLE, Status.REFUSED}
    cluster.assert_idle(sender, within_ns=100 * SECOND)


def test_connect__closed_listener_refuses(cluster):
    sender, receiver = cluster.hosts(2)
    listener = receiver.listen()
    listener.close()
    receiver.listen()
    cluster.finish(sender.connect(listener.handle).send(8), status=Status.REFUSED)


def test_connect__to_its_own_engine(cluster):
    host = cluster.host()
    for length in (8, 100 * KIB):
        cluster.deliver(cluster.flow(host, host), length)
    assert host.records["peers"] == 1


def test_connect__both_ways_at_once(cluster):
    hosts = cluster.hosts(2)
    listeners = [host.listen() for host in hosts]
    sends = [hosts[i].connect(listeners[1 - i].handle).send(9 * KIB) for i in (0, 1)]
    cluster.finish(*[cluster.until(each.accept).recv(9 * KIB) for each in listeners], *sends)
    assert [host.records["peers"] for host in hosts] == [1, 1]


def test_listener__takes_many_flows_in_order(cluster):
    sender, receiver = cluster.hosts(2)
    listener = receiver.listen()
    labels = [sender.connect(listener.handle).label for _ in range(3000)]
    assert [cluster.until(listener.accept).label for _ in labels] == labels


def test_receive__unknown_id_is_counted_and_changes_nothing(cluster):
    (out, into), log = conversation(cluster)
    receive = into.recv(20 * KIB)
    cluster.run(10 * FAST.rtt_ns)
    host = into.host
    strays = [packet for packet in log if packet.destination == host.number]
    before = (host.records, host.credit, host.peers), host.counters["packets_unknown"]
    cluster.net.set_tap(lambda source, destination, content: content[1] == Kind.RESET)
    for packet in strays:
        stray = HEADER.edit(packet.content, session=packet.session ^ 1 << 40)
        cluster.net.inject(packet.source, host.number, stray)
    cluster.run(1)
    assert (host.records, host.credit, host.peers) == before[0]
    assert host.counters["packets_unknown"] == before[1] + len(strays)
    cluster.finish(out.send(20 * KIB), receive)


def test_receive__another_version_is_dropped(cluster):
    (_, into), log = conversation(cluster)
    before = into.host.counters["packets_malformed"]
    cluster.net.inject(0, into.host.number, HEADER.edit(log[0].content, version=1))
    cluster.run(1)
    assert into.host.counters["packets_malformed"] == before + 1


def test_receive__truncated_and_random_packets_are_harmless(cluster):
    flow, log = conversation(cluster)
    rng = random.Random(0)
    for packet in log:
        for length in range(min(len(packet.content), 200)):
            for content in (packet.content[:length], rng.randbytes(length)):
                cluster.net.inject(
                    packet.source, packet.destination, content, rng.randrange(SECOND)
                )
    cluster.run(SECOND)
    assert all(end.host.counters["packets_malformed"] > 0 for end in flow)
    cluster.deliver(flow, 20 * KIB)


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_receive__mutated_packets_stay_inside_their_buffers(first):
    """With a live id a packet can spoil its own peer's messages, but nothing else."""
    for seed in range(first, first + 100):
        try:
            survive_mutations(seed)
        except AssertionError as error:
            raise AssertionError(f"survive_mutations({seed}): {error}") from error


def mutate(rng, content):
    damaged = bytearray(content)
    at = rng.randrange(min(len(damaged), rng.choice([24, 70, 200])))
    width = len(damaged[at : at + rng.choice([1, 1, 2, 4])])
    damaged[at : at + width] = rng.choice(
        [rng.randbytes(width), b"\xff" * width, bytes(width), bytes([(damaged[at] + 1) % 256])]
    )
    return bytes(damaged[: rng.choice([None] * 9 + [rng.randrange(len(damaged))])])


def survive_mutations(seed):
    rng, cluster = random.Random(seed), Cluster(FAST, seed, peer_timeout_ns=2 * SECOND)
    net = cluster.net
    net.waive("credit", "bytes", "once", "outcome")
    sender, receiver, bystander = cluster.hosts(3)
    flows = [cluster.flow(sender, receiver), cluster.flow(receiver, sender)]
    spared = cluster.flow(bystander, receiver)

    def tap(source, destination, content):
        if bystander.number not in (source, destination) and rng.random() < 0.1:
            net.inject(source, destination, mutate(rng, content))

    net.set_tap(tap)
    for flow in flows:
        for length in (0, 100, 600, 40 * KIB, 100):
            start(flow, length)
    cluster.run(30 * FAST.rtt_ns)
    net.set_tap(None)
    cluster.deliver(spared, 100 * KIB)
    for flow in (*flows, spared):
        for end in flow:
            end.close()
    cluster.assert_idle(sender, receiver, bystander, within_ns=60 * SECOND)
