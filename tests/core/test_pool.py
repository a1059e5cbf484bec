"""How many pipes each peer gets."""

import pytest

from core.harness import FAST, KIB, MIB, MS, SECOND, US, Cluster, Memory, counters, start

REGISTERED = {"memory": Memory.REGISTERED}


def piped(**settings):
    return Cluster(FAST, **{"pipes": 32, "stall_ns": 500 * US, "qp_command_ns": US, **settings})


def star(cluster, hub, peers, incast):
    """A flow between the hub and each of so many new hosts."""
    return [
        cluster.flow(*((other, hub) if incast else (hub, other))) for other in cluster.hosts(peers)
    ]


def test_first_pipe__is_made_before_the_first_message_needs_it():
    cluster = piped(qp_command_ns=MS)
    flow = cluster.flow()
    cluster.run(10 * MS)
    assert cluster.finish(*start(flow, 64 * KIB, **REGISTERED)) < MS


def test_first_pipe__that_cannot_be_made_holds_up_no_small_message():
    cluster = piped(connect_timeout_ns=SECOND, qp_failure_probability=1.0)
    sender, receiver = cluster.hosts(2)
    flows = []
    for _ in range(20):
        flows.append(cluster.flow(sender, receiver))
        cluster.run(SECOND)
    for flow in flows:
        cluster.deliver(flow, 8)


def test_pool__starts_with_one_pipe_grows_on_demand_and_is_shared_by_flows():
    cluster = piped()
    sender, receiver = cluster.hosts(2)
    flows = [cluster.flow(sender, receiver) for _ in range(5)]
    assert sender.pipes["outgoing"] == receiver.pipes["incoming"] == 1
    cluster.finish(*start(flows[0], 8, memory=Memory.DEVICE))
    assert sender.pipes["outgoing"] == 1
    cluster.finish(*(t for flow in flows for t in start(flow, 8 * MIB, **REGISTERED)))
    assert (sender.pipes["outgoing"], receiver.pipes["incoming"]) == (32, 32)
    assert receiver.pipes["outgoing"] == 0


@pytest.mark.parametrize("incast", [False, True])
@pytest.mark.parametrize(("peers", "total"), [(1000, 64), (8, 32)])
def test_pool__is_bounded_in_total_and_serves_every_peer(peers, total, incast):
    """The NIC itself reports a breach if it is asked to exceed the total."""
    cluster = piped()
    hub = cluster.host(pipes_total=total)
    flows = star(cluster, hub, peers, incast)
    length = 16 * MIB // peers
    cluster.finish(*(t for flow in flows for t in start(flow, length, **REGISTERED)))
    assert total // 2 <= hub.pipes["incoming" if incast else "outgoing"] <= total


def test_pool__a_steady_job_stops_evicting():
    cluster = piped()
    hub = cluster.host(pipes_total=32)
    flows = [cluster.flow(hub, other) for other in cluster.hosts(8)]

    def evictions_after_a_round():
        for flow in flows:
            cluster.finish(*start(flow, MIB, **REGISTERED))
        cluster.run(SECOND)
        return sum(peer["pipes_evicted"] for peer in hub.peers.values())

    history = [evictions_after_a_round() for _ in range(40)]
    assert 0 < history[-10] == history[-1]


@pytest.mark.parametrize("incast", [False, True])
@pytest.mark.parametrize(("length", "rounds_to_share_it_out"), [(KIB, 0), (64 * KIB, 2)])
def test_shared__with_more_peers_than_it_holds_no_pipe_is_remade(
    length, rounds_to_share_it_out, incast
):
    cluster = piped()
    hub = cluster.host(tuning={"pipes": {"shared_max": 16}})
    flows = star(cluster, hub, 40, incast)

    def evictions_after_a_round(pause_ns):
        cluster.run(pause_ns)
        cluster.share_of_link(flows, length, **REGISTERED)
        assert min(counters(flow)["pipes"] for flow in flows) >= 1
        assert 40 <= hub.pipes["incoming" if incast else "outgoing"] <= 40 + 16
        return sum(peer["pipes_evicted"] for peer in hub.peers.values())

    settled = max([0] + [evictions_after_a_round(MS) for _ in range(rounds_to_share_it_out)])
    assert {evictions_after_a_round(pause_ns) for pause_ns in (0, MS, 31 * SECOND)} == {settled}


@pytest.mark.parametrize("incast", [False, True])
def test_shared__a_busy_neighbour_wins_it_from_peers_with_little_traffic(incast):
    cluster = piped()
    hub = cluster.host(tuning={"pipes": {"shared_max": 16}})
    busy, *others = star(cluster, hub, 9, incast)
    cluster.share_of_link(others, 64 * KIB, **REGISTERED)
    cluster.run(MS)
    assert sum(counters(flow)["pipes"] for flow in others) == len(others) + 16
    for pause_ns in (MS, MS, MS, 31 * SECOND):
        cluster.share_of_link([busy], 4 * MIB, **REGISTERED)
        cluster.run(pause_ns)
        cluster.share_of_link(others, 8 * KIB, **REGISTERED)
    assert counters(busy)["pipes"] > 12
    assert min(counters(flow)["pipes"] for flow in others) == 1


def test_shared__a_peer_that_has_gone_gives_its_share_back():
    cluster = piped()
    hub = cluster.host(tuning={"pipes": {"shared_max": 4}})
    for _ in range(3):
        flow = cluster.flow(hub)
        cluster.share_of_link([flow], MIB, **REGISTERED)
        assert counters(flow)["pipes"] == hub.pipes["outgoing"] == 1 + 4
        flow[1].host.shutdown()
        cluster.run(SECOND)
