"""NCCL's collectives, replayed by the progress thread with an emulated GPU checking every byte."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from nccl.contract import connections
from nccl.contract.setups import DIRECT, IB, OURS, PLAIN, SOCKET, UD, VERBS, under
from uccl_bench.nccl.proxy_emulator import array_calls, traffic
from uccl_bench.nccl.proxy_emulator.replay import Options
from uccl_bench.nccl.proxy_emulator.traffic import Message, Protocol

MIB = 1 << 20


def replay(rig, ranks, operations, **options):
    """`operations(rank)` yields each operation's transfers."""

    def work(communicator, barrier):
        for transfers in operations(communicator.rank):
            communicator.connect(transfers)
            outcome = communicator.run(transfers, Options(rounds=2, idle_seconds=1e-5, **options))
            assert outcome.wrong == 0
        barrier()

    rig.ranks(ranks, work)


def protocols(rig):
    # The kernel's copy out of a socket promises no order, which LL128 needs.
    return [p for p in Protocol if rig.setup.ours or p is not Protocol.LL128]


@under(OURS, SOCKET, VERBS, IB)
def test_ring__each_protocol_on_the_same_connections(rig):
    def operations(rank):
        for size in (4, 70_004, rig.scaled(MIB)):
            for protocol in protocols(rig):
                yield traffic.ring(rank, 3, size, protocol)

    replay(rig, 3, operations, flush=rig.setup.ours)


@under(OURS, SOCKET)
def test_ring__full_slots_reused(rig):
    replay(rig, 2, lambda rank: [traffic.ring(rank, 2, 4 * MIB + 4, channels=1)])


@under(OURS, SOCKET, UD, DIRECT)
def test_tree__each_protocol(rig):
    def operations(rank):
        for protocol in protocols(rig):
            yield traffic.tree(rank, 4, rig.scaled(600_000), protocol)

    replay(rig, 4, operations)


@under(OURS, SOCKET)
def test_all_to_all__through_the_shared_pool(rig):
    sizes = (0, 4, 4 * 32_769, rig.scaled(MIB))
    replay(rig, 4, lambda rank: (traffic.all_to_all(rank, 4, size, 2) for size in sizes))


@under(OURS, SOCKET, VERBS, IB)
def test_shared_comm__groups_of_each_size_with_shuffled_tags(rig):
    groups = [
        [(local, rig.random.randrange(rig.scaled(150_000))) for local in range(count)]
        for count in range(1, 9)
    ]
    orders = [[rig.random.sample(group, len(group)) for group in groups] for _ in range(2)]

    def operations(rank):
        for group in orders[rank]:
            messages = [Message(rank == 0, 1 - rank, size, local=local) for local, size in group]
            yield traffic.point_to_point(rank, 2, messages, locals_=8)

    replay(rig, 2, operations)


@under(OURS, SOCKET)
def test_service_thread__registers_and_connects_during_traffic(rig):
    def work(communicator, barrier):
        ring = traffic.ring(communicator.rank, 2, 100_000, channels=1)
        communicator.connect(ring)
        running = communicator.start(ring, Options(rounds=1 << 20, idle_seconds=1e-5))
        sub, net = running.subs[0], communicator.net
        for channels in range(1, 6):
            before = running.completions
            exchange = traffic.all_to_all(communicator.rank, 2, 65_536, channels)
            communicator.connect(exchange)
            while running.completions < before + 4:
                net.deregister(sub.comm, net.register(sub.comm, sub.address + 8, 4096))
        barrier()
        running.abort()
        assert running.bad_bytes() == 0
        assert communicator.run(exchange, Options(idle_seconds=1e-5)).wrong == 0
        barrier()

    rig.ranks(2, work)


@under(OURS, SOCKET)
def test_contexts__several_share_each_device(rig):
    rig.check_connection()

    def communicator(size):
        replay(
            rig, 2, lambda rank: [traffic.ring(rank, 2, size), traffic.all_to_all(rank, 2, size)]
        )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(communicator, (100, 50_000, 400_000)))


@under(OURS, SOCKET, IB)
def test_bootstrap__null_arguments_and_unaligned_memory(rig):
    part = 77
    for ranks in (1, 3):
        nets = [rig.net(host) for host in range(ranks)]
        hops = [rig.connect(nets[rank], nets[(rank + 1) % ranks]) for rank in range(ranks)]
        for turn in range(max(1, ranks - 1)):
            offset = 1 + turn * part
            pending, parts = [], [rig.random.randbytes(part) for _ in hops]
            for (sender, receiver), data in zip(hops, parts, strict=True):
                sender.bytes[offset : offset + part] = data
                buffers = [receiver.buffer(offset, part, turn)]
                request = connections.until(
                    partial(receiver.net.irecv, receiver.comm, buffers, 0, bootstrap=True)
                )
                send = partial(sender.net.isend, sender.comm, sender.buffer(offset, part, turn))
                pending += [(receiver.net, request), (sender.net, connections.until(send))]
            connections.finish(pending)
            for (_, receiver), data in zip(hops, parts, strict=True):
                assert receiver.holds(offset, data, 2 * part)


@under(PLAIN, SOCKET)
def test_array_calls__move_the_callers_arrays(rig):
    values = np.arange(1_300_003, dtype=np.float32) % 1021

    def work(communicator, barrier):
        rank = communicator.rank
        array = values * (rank + 1)
        plan = array_calls.all_reduce(communicator, 3, array)
        for total in (6, 18):
            plan.run(idle_seconds=1e-5)
            assert np.array_equal(array, values * total)
        array_calls.all_reduce(communicator, 3, array, tree=True).run(idle_seconds=1e-5)
        assert np.array_equal(array, values * 54)
        inboxes = [(peer, np.zeros_like(values)) for peer in (1, 2, 1) if rank == 0]
        sends = [(0, values + rank)] * (0, 2, 1)[rank]
        array_calls.exchange(communicator, 3, sends, inboxes).run()
        assert all(np.array_equal(inbox, values + peer) for peer, inbox in inboxes)
        barrier()

    rig.ranks(3, work)
