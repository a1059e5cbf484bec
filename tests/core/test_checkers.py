"""Negative controls: each checker must catch the fault it exists for."""

import pytest

from core import packets
from core.harness import FAST, KIB, MIB, PIPES, Cluster, Memory, start
from core.packets import CONTROL, DATA, HEADER, Kind
from uccl_py._sim import ViolationError


@pytest.fixture
def cluster():
    return Cluster(FAST)


def rewrite(net, kind, change):
    """Replaces each packet of a kind with the list that `change` makes of it."""

    def tap(source, destination, content):
        if packets.decode(content).kind != kind:
            return False
        for changed in change(content):
            net.inject(source, destination, changed, FAST.rtt_ns // 2)
        return True

    net.set_tap(tap)


def test_credit__a_sender_that_ignores_grants(cluster):
    flow = cluster.flow(cluster.host(use_credit=False), cluster.host(use_credit=False))
    grants = []

    def freeze(content):
        grants.append(packets.decode(content).grant)
        return [CONTROL.edit(content, HEADER.size, grant=0)]

    rewrite(cluster.net, Kind.CONTROL, freeze)
    with pytest.raises(ViolationError, match=r"^credit"):
        cluster.deliver(flow, MIB)


def test_credit__a_chunk_of_two_packets_on_one_credit():
    cluster = Cluster(FAST, **PIPES)
    flow = cluster.flow(cluster.host(use_credit=False))
    rewrite(cluster.net, Kind.CONTROL, lambda old: [CONTROL.edit(old, HEADER.size, grant=1)])
    with pytest.raises(ViolationError, match=r"^credit: .* on a grant of 1,"):
        cluster.deliver(flow, 8 * KIB)


@pytest.mark.parametrize(("plain", "rule"), [(False, "bytes"), (True, "outcome")])
def test_bytes__one_flipped_bit(cluster, plain, rule):
    out, into = cluster.flow()
    rewrite(cluster.net, Kind.DATA, lambda content: [content[:-1] + bytes([content[-1] ^ 2])])
    with pytest.raises(ViolationError, match=f"^{rule}"):
        cluster.finish(into.recv(1001, plain=plain), out.send(1001))


def test_once__a_chunk_under_two_sequence_numbers(cluster):
    def twice(content):
        sequence = packets.decode(content).sequence + 1
        return [content, DATA.edit(content, HEADER.size, sequence=sequence)]

    flow = cluster.flow()
    rewrite(cluster.net, Kind.DATA, twice)
    with pytest.raises(ViolationError, match=r"^once"):
        cluster.deliver(flow, 64 * KIB)


@pytest.mark.parametrize(("offset", "rule"), [(64, "alignment"), (1024, "bounds")])
def test_place__a_stray_write(cluster, offset, rule):
    _, into = cluster.flow()
    with pytest.raises(ViolationError, match=f"^{rule}"):
        into.recv(1024).place(offset, b"x")


def test_late_write__watched_buffer(cluster):
    send, receive = start(cluster.flow(), 64 * KIB)
    receive.fake_failure()
    with pytest.raises(ViolationError, match=r"^late write"):
        cluster.finish(send)


def test_late_write__plain_buffer(cluster):
    out, into = cluster.flow()
    cluster.net.waive("outcome")
    into.recv(64 * KIB, plain=True).fake_failure()
    cluster.finish(out.send(64 * KIB))
    with pytest.raises(ViolationError, match=r"^late write"):
        cluster.net.check_finished_buffers()


def test_late_read__source_of_a_finished_send(cluster):
    send, receive = start(cluster.flow(), 64 * KIB)
    send.fake_failure()
    with pytest.raises(ViolationError, match=r"^late read"):
        cluster.finish(receive)


def test_outcome__a_chunk_acknowledged_but_never_placed(cluster):
    flow = cluster.flow()
    rewrite(cluster.net, Kind.DATA, lambda content: [DATA.edit(content, HEADER.size, buffer=1)])
    with pytest.raises(ViolationError, match=r"^outcome"):
        cluster.deliver(flow, 2 * KIB)


def test_outcome__a_close_that_overtakes_a_chunk_which_the_nic_has_acknowledged():
    cluster = Cluster(FAST, **PIPES, keeps_order=False)
    out, into = cluster.flow()
    receive = into.recv(KIB, memory=Memory.REGISTERED)
    cluster.run(10 * FAST.rtt_ns)
    into.host.stop()
    cluster.finish(out.send(KIB))
    out.close()
    cluster.run(10 * FAST.rtt_ns)
    into.host.resume()
    with pytest.raises(ViolationError, match=r"^outcome: a receive failed though its send"):
        cluster.finish(receive)


def test_idle__a_flow_left_open(cluster):
    out, _ = cluster.flow()
    with pytest.raises(AssertionError, match="leaks"):
        cluster.assert_idle(out.host)


def test_finish__a_network_that_never_heals(cluster):
    transfers = start(cluster.flow(), KIB)
    cluster.net.set_faults(drop=1)
    with pytest.raises(AssertionError, match="still waiting"):
        cluster.finish(*transfers, within_ns=1000 * FAST.rtt_ns)
