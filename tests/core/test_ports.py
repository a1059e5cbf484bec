"""Engines with several ports: striping, finding which pairs connect, and failing over."""

import pytest

from core import packets
from core.harness import (
    DEEP,
    KIB,
    MIB,
    MS,
    PIPES,
    SECOND,
    US,
    Cluster,
    Memory,
    Speed,
    Status,
    counters,
    start,
)
from uccl_py._sim import ViolationError

# Slow enough that a failover's tens of milliseconds hold few packets.
GIGABIT = Speed("1G", 1e9, 5 * US, 4 * MIB, 4096, 100 * US, 0, told=True)
WIRES = pytest.mark.parametrize("wire", [{}, PIPES], ids=["datagrams", "pipes"])


def memory(wire):
    return {"memory": Memory.DEVICE} if wire else {}


def isolate(cluster, *hosts):
    for host in hosts:
        for rail, number in enumerate(host.numbers):
            cluster.net.set_rail(number, rail)


def warm_flow(cluster, wire, sender, receiver):
    flow = cluster.flow(sender, receiver)
    cluster.finish(*start(flow, 8 * MIB, **memory(wire)))
    return flow


class Stream:
    """Keeps eight messages under way, and notes when each arrives."""

    LENGTH = 64 * KIB

    def __init__(self, cluster, flow, wire):
        self.cluster, self.flow, self.options = cluster, flow, memory(wire)
        self.under_way = [start(flow, self.LENGTH, **self.options) for _ in range(8)]
        self.longest_pause_ns, self.last_ns = 0, cluster.now_ns

    def run(self, duration_ns):
        """Returns the rate meanwhile, in links."""
        until_ns, count = self.cluster.now_ns + duration_ns, 0
        while self.cluster.now_ns < until_ns:
            self.cluster.net.step(until_ns)
            while all(transfer.done for transfer in self.under_way[0]):
                self.take_first()
                self.under_way.append(start(self.flow, self.LENGTH, **self.options))
                count += 1
        return self.cluster.efficiency(count * self.LENGTH, duration_ns)

    def take_first(self):
        transfers = self.under_way.pop(0)
        self.cluster.finish(*transfers)
        for transfer in transfers:
            transfer.release()
        self.longest_pause_ns = max(self.longest_pause_ns, self.cluster.now_ns - self.last_ns)
        self.last_ns = self.cluster.now_ns

    def close(self):
        while self.under_way:
            self.take_first()
        for end in self.flow:
            end.close()
        self.cluster.assert_idle(*(end.host for end in self.flow))


# ---- Striping


@WIRES
@pytest.mark.parametrize("ports", [2, 4, 8])
def test_striping__one_message_fills_every_port(wire, ports):
    cluster = Cluster(DEEP, ports=ports, **wire)
    flow = warm_flow(cluster, wire, *cluster.hosts(2))
    assert cluster.share_of_link([flow], 64 * MIB, **memory(wire)) > 0.85 * ports
    assert counters(flow)["routes"] == {(port, port) for port in range(ports)}


@WIRES
@pytest.mark.parametrize("slow_ends", [[0], [1], [0, 1]], ids=["sender", "receiver", "both"])
@pytest.mark.parametrize("slow_port", [0, 1])
def test_striping__unequal_ports_each_carry_what_they_can(wire, slow_ends, slow_port):
    cluster = Cluster(DEEP, ports=2, link_bits_per_second=0, **wire)
    hosts = cluster.hosts(2)
    for end in slow_ends:
        cluster.net.set_link(hosts[end].numbers[slow_port], bits_per_second=25e9)
    flow = warm_flow(cluster, wire, *hosts)
    assert cluster.share_of_link([flow], 64 * MIB, **memory(wire)) > 0.9 * 1.25


@WIRES
def test_striping__an_incast_fills_both_ports_and_overflows_neither(wire):
    cluster = Cluster(Speed("", 100e9, US, 4 * MIB, 4096, 5 * US, 0, told=True), ports=2, **wire)
    receiver, flows = cluster.incast(24)
    cluster.share_of_link(flows, MIB, **memory(wire))
    assert cluster.share_of_link(flows, 4 * MIB, **memory(wire)) > 1.8
    for number in receiver.numbers:
        assert cluster.net.ports(number)["downlink"]["drops"] == 0


def test_striping__each_port_has_a_budget_of_its_own():
    cluster = Cluster(DEEP)
    receiver = cluster.host(ports=2)
    crowd, lone = cluster.hosts(16), cluster.host()
    isolate(cluster, receiver)
    cluster.net.set_rail(lone.number, 1)
    flows = [cluster.flow(sender, receiver) for sender in (*crowd, lone)]
    cluster.run(SECOND)
    for flow in flows[:-1]:
        start(flow, 16 * MIB)
    assert cluster.share_of_link(flows[-1:], 16 * MIB) > 0.85


@WIRES
@pytest.mark.parametrize(
    ("rails", "routes"),
    [
        (([0, 1], [1, 0]), {(0, 1), (1, 0)}),
        (([0, 1, 2], [2, 1]), {(1, 1), (2, 0)}),
        (([0, 1], [1]), {(1, 0)}),
        (([0], [0, 0]), {(0, 0), (0, 1)}),
    ],
)
def test_pairs__are_found_without_a_setting(wire, rails, routes):
    cluster = Cluster(GIGABIT, **wire)
    hosts = [cluster.host(ports=len(each)) for each in rails]
    for host, each in zip(hosts, rails, strict=True):
        for number, rail in zip(host.numbers, each, strict=True):
            cluster.net.set_rail(number, rail)
    stream = Stream(cluster, cluster.flow(*hosts), wire)
    stream.run(400 * MS)
    assert counters(stream.flow)["routes"] == routes
    assert [host.counters["failovers"] for host in hosts] == [0, 0]
    stream.close()


def test_striping__small_messages_keep_to_one_route():
    cluster = Cluster(DEEP, ports=2)
    flow = warm_flow(cluster, {}, *cluster.hosts(2))
    cluster.run(MS)
    before = flow[0].host.ports[1]
    for _ in range(50):
        cluster.deliver(flow, 2 * KIB)
    assert flow[0].host.ports[1] == before


# ---- Failover


@WIRES
def test_spare__sends_nothing_and_has_no_qp(wire):
    cluster = Cluster(GIGABIT, spares=2, **wire)
    stream = Stream(cluster, cluster.flow(), wire)
    assert stream.run(300 * MS) > 0.9
    for end in stream.flow:
        assert [port["packets_sent"] + port["qps"] for port in end.host.ports[1:]] == [0, 0]


@WIRES
@pytest.mark.parametrize("isolated", [False, True], ids=["routed", "isolated"])
@pytest.mark.parametrize("cut", [[0], [1], [0, 1]], ids=["sender", "receiver", "both"])
@pytest.mark.parametrize(("ports", "spares"), [(1, 1), (2, 0)], ids=["spare", "striped"])
def test_failover__pauses_briefly_and_moves_back(wire, isolated, cut, ports, spares):
    cluster = Cluster(GIGABIT, ports=ports, spares=spares, **wire)
    hosts = cluster.hosts(2)
    if isolated:
        isolate(cluster, *hosts)
    stream = Stream(cluster, cluster.flow(*hosts), wire)
    stream.run(50 * MS)
    healthy, routes = stream.run(100 * MS), counters(stream.flow)["routes"]
    for end in cut:
        cluster.net.plug(hosts[end].number, False)
    stream.run(300 * MS)
    assert stream.run(100 * MS) > 0.85
    assert counters(stream.flow)["failed_routes"] == {(0, 0)}
    if spares and not isolated and len(cut) == 1:  # The end that has no fault stays where it is.
        assert counters(stream.flow)["routes"] == {(0, 1) if cut[0] else (1, 0)}
    for end in cut:
        cluster.net.plug(hosts[end].number, True)
    stream.run(500 * MS)
    assert stream.run(100 * MS) > 0.95 * healthy
    assert counters(stream.flow)["routes"] == routes
    assert stream.longest_pause_ns < 100 * MS
    assert [(h.counters["failovers"], h.counters["failbacks"]) for h in hosts] == [(1, 1)] * 2
    assert [port["qps"] for port in hosts[0].ports[ports:]] == [0] * spares
    stream.close()


@WIRES
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("fault", ["sends nothing", "is removed"])
def test_failover__from_a_port_that(wire, end, fault):
    cluster = Cluster(GIGABIT, spares=1, **wire)
    stream = Stream(cluster, cluster.flow(), wire)
    stream.run(50 * MS)
    host = stream.flow[end].host
    if fault == "is removed":
        host.fail_port(0)
    else:
        cluster.net.sever(host.number, range(64))
    stream.run(200 * MS)
    assert stream.run(100 * MS) > 0.85
    assert stream.longest_pause_ns < 100 * MS
    stream.close()


def test_failover__goes_on_to_the_second_spare():
    cluster = Cluster(GIGABIT, spares=2)
    stream = Stream(cluster, cluster.flow(), {})
    for port, number in enumerate(stream.flow[0].host.numbers[:2]):
        cluster.net.plug(number, False)
        stream.run(200 * MS)
        assert counters(stream.flow)["routes"] == {(port + 1, 0)}
    stream.close()


@WIRES
@pytest.mark.parametrize("end", [0, 1])
def test_failover__connects_when_the_first_port_is_already_dead(wire, end):
    cluster = Cluster(GIGABIT, spares=1, **wire)
    hosts = cluster.hosts(2)
    isolate(cluster, *hosts)
    cluster.net.plug(hosts[end].number, False)
    cluster.finish(*start(cluster.flow(*hosts), MIB, **memory(wire)))
    assert cluster.now_ns < 500 * MS


@WIRES
def test_failover__never_gives_up_while_the_peer_timeout_lasts(wire):
    cluster = Cluster(GIGABIT, spares=1, **wire)
    stream = Stream(cluster, cluster.flow(), wire)
    first, spare = stream.flow[0].host.numbers
    cluster.net.plug(first, False)
    cluster.net.plug(spare, False)
    stream.run(20 * SECOND)
    cluster.net.plug(spare, True)
    stream.run(250 * MS)
    assert stream.run(100 * MS) > 0.85
    stream.close()


@pytest.mark.parametrize("spares", [0, 1])
def test_failover__with_no_way_left_gives_the_usual_error(spares):
    cluster = Cluster(GIGABIT, spares=spares, peer_timeout_ns=2 * SECOND)
    flow = cluster.flow()
    for number in flow[1].host.numbers:
        cluster.net.plug(number, False)
    send, receive = start(flow, MIB)
    assert 2 * SECOND <= cluster.finish(send, receive, status=Status.PEER_FAILED) < 4 * SECOND
    assert "has been silent for 2 s" in str(send.error)


@WIRES
@pytest.mark.parametrize("pause_ms", [25, 45, 70, 1000])
def test_failover__a_paused_peer_is_no_dead_port(wire, pause_ms):
    cluster = Cluster(GIGABIT, spares=1, **wire)
    flow = cluster.flow()
    transfers = start(flow, 16 * MIB, **memory(wire))
    cluster.run(10 * MS)
    flow[1].host.stop()
    cluster.run(pause_ms * MS)
    flow[1].host.resume()
    cluster.finish(*transfers)
    assert [end.host.counters["failovers"] for end in flow] == [0, 0]


@WIRES
def test_failover__a_hundred_flaps_leak_nothing(wire):
    cluster = Cluster(Speed("", 50e6, 5 * US, MIB, 4096, 100 * US, 0, told=True), spares=1, **wire)
    stream = Stream(cluster, cluster.flow(), wire)
    host = stream.flow[0].host
    for _ in range(100):
        cluster.net.plug(host.number, False)
        stream.run(300 * MS)
        cluster.net.plug(host.number, True)
        stream.run(500 * MS)
    assert host.counters["failovers"] == host.counters["failbacks"] == 100
    assert host.records["routes"] <= 4
    assert host.ports[1]["qps"] == 0
    stream.close()


def hold_up_writes(use_fence):
    """The first port's packets are held until long after the spare has finished the message."""
    cluster = Cluster(GIGABIT, spares=1, use_fence=use_fence, **PIPES)
    flow = warm_flow(cluster, PIPES, *cluster.hosts(2))
    transfers = start(flow, 4 * MIB, memory=Memory.DEVICE)
    cluster.run(5 * MS)
    cluster.net.hold(flow[0].host.number, SECOND)
    assert cluster.finish(*transfers) < SECOND / 4
    cluster.run(2 * SECOND)
    assert flow[0].host.counters["failovers"] == 1


def test_fence__keeps_out_a_late_write_from_the_dead_port():
    hold_up_writes(use_fence=True)


def test_fence__without_it_that_write_lands():
    with pytest.raises(ViolationError, match="late write"):
        hold_up_writes(use_fence=False)


def test_trials__do_not_start_a_session_that_the_peer_has_forgotten():
    cluster = Cluster(GIGABIT, spares=1)
    sender, receiver = cluster.host(), cluster.host(peer_timeout_ns=200 * MS)
    send, receive = start(cluster.flow(sender, receiver), 64 * MIB)
    cluster.run(10 * MS)
    for number in sender.numbers:
        cluster.net.plug(number, False)
    cluster.finish(receive, status=Status.PEER_FAILED)
    kinds = set()
    cluster.net.set_tap(lambda _, __, content: kinds.add(packets.decode(content).kind))
    cluster.net.plug(sender.numbers[1], True)
    assert cluster.finish(send, status=Status.PEER_FAILED) < 200 * MS
    assert packets.Kind.WELCOME not in kinds
    assert receiver.records["peers"] == 0


# ---- News of a death


@pytest.mark.parametrize("connected", [True, False])
def test_death__fails_the_peer_at_once(connected):
    cluster = Cluster(GIGABIT)
    sender, receiver = cluster.hosts(2)
    handle = receiver.listen().handle
    out = cluster.flow(sender, receiver)[0] if connected else None
    receiver.kill()
    sender.peer_died(receiver)
    send = (out or sender.connect(handle)).send(MIB)
    assert cluster.finish(send, status=Status.PEER_FAILED) < 400 * MS
    assert "its process was killed" in str(send.error)


def test_death__false_news_is_forgotten():
    cluster = Cluster(GIGABIT)
    flow = cluster.flow()
    send = flow[0].send(MIB)
    flow[0].host.peer_died(flow[1].host)
    cluster.run(3 * SECOND)
    flow[1].host.stop()
    cluster.run(10 * SECOND)
    flow[1].host.resume()
    cluster.finish(send, flow[1].recv(MIB))
