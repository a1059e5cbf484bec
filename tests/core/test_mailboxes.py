"""Peers that share memory. The seeded test mixes them with every fault."""

import random

import pytest

from core.harness import FAST, PIPES, SECOND, Cluster, Memory, Status
from uccl_py._sim import SharedMemory

FIFO_BYTES = 1 << 16


def joined(settings=(), **options):
    """A cluster, a flow between two hosts, and their shared memory."""
    cluster = Cluster(FAST)
    sender, receiver = cluster.host(**dict(settings)), cluster.host(**dict(settings))
    flow = cluster.flow(sender, receiver)
    ((session, peer_session, _),) = sender.take_newcomers()
    memory = SharedMemory(sender, receiver, FIFO_BYTES, **options)
    assert memory.open(1, peer_session)
    assert memory.open(0, session)
    cluster.run(SECOND)
    return cluster, flow, memory


def deliver(cluster, flow, size, sending=(), receiving=()):
    receive = flow[1].recv(size, **dict(receiving))
    send = flow[0].send(size, **dict(sending))
    cluster.run(SECOND // 10)
    return send.status, receive.status


def by_network(flow):
    return sum(port["bytes_sent"] for port in flow[0].host.ports)


@pytest.mark.parametrize("plain", [False, True], ids=["reduced", "copied"])
@pytest.mark.parametrize("options", [{}, {"can_pull": False}, {"refusals_percent": 50}], ids=str)
def test_messages__arrive_although_the_network_is_dead(options, plain):
    cluster, flow, _ = joined(**options)
    cluster.net.set_faults(drop=1)
    for size in (0, 512, 513, FIFO_BYTES, 5_000_001):
        assert deliver(cluster, flow, size, receiving={"plain": plain}) == (Status.OK, Status.OK)
    assert by_network(flow) == 0


@pytest.mark.parametrize("end", ["sending", "receiving"])
def test_gpu_memory__goes_by_the_nic(end):
    cluster, flow, _ = joined(PIPES)
    registered = {"memory": Memory.REGISTERED}
    assert deliver(cluster, flow, 100_000, registered, registered) == (Status.OK, Status.OK)
    assert by_network(flow) == 0
    on_gpu = {end: {"memory": Memory.DEVICE}}
    assert deliver(cluster, flow, 100_000, **on_gpu) == (Status.OK, Status.OK)
    assert by_network(flow) == 100_000


def test_send__waits_for_a_receiver_that_is_stopped():
    cluster, flow, _ = joined()
    flow[1].recv(8)
    cluster.run(SECOND // 10)
    flow[1].host.stop()
    send = flow[0].send(8)
    cluster.run(SECOND)
    assert not send.done
    flow[1].host.resume()
    cluster.run(SECOND // 10)
    assert send.status == Status.OK


def test_exchange__a_busy_end_offers_its_message_before_it_pulls():
    cluster, out, _ = joined()
    busy, other = out[0].host, out[1].host
    back = cluster.flow(other, busy)
    size = 100_000
    busy_receive = back[1].recv(size, plain=True)
    out[0].send(size)
    cluster.run(SECOND // 10)
    busy.stop()
    other_receive = out[1].recv(size, plain=True)
    back[0].send(size)
    cluster.run(SECOND // 10)
    busy.resume()
    cluster.until(lambda: busy_receive.done or other_receive.done)
    assert (busy_receive.status, other_receive.status) == (None, Status.OK)
    cluster.run(SECOND // 10)
    assert busy_receive.status == Status.OK


@pytest.mark.parametrize("seed", range(40))
def test_garbage__fails_the_peer_and_nothing_else(seed):
    rng = random.Random(seed)
    cluster, flow, memory = joined()
    receive = flow[1].recv(4096)
    cluster.run(SECOND // 10)
    length = rng.choice([0, 7, 12, 64, 1000, FIFO_BYTES + 64, 1 << 40])
    head = (length << 8 | rng.choice([2, 3, 4, 9])).to_bytes(8, "little")
    memory.scribble(1, 0, (head + rng.randbytes(56)) * (FIFO_BYTES // 64))
    cluster.run(SECOND // 10)
    assert receive.status in (Status.PROTOCOL, None)
    assert receive.status is not None or length == 64, "a part for no buffer is passed over"
