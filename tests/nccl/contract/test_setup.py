"""Devices, and making connections."""

import ctypes
import os
import resource
import socket
from array import array

import pytest

from nccl.contract import network, resources
from nccl.contract.connections import carry, finish, join, until
from nccl.contract.setups import ADDRESS, DIRECT, IB, OURS, PLAIN, SOCKET, TABLES, UD, VERBS, under
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import Buffer, Handle, NetError

DESCRIPTORS_MAX = 256


def describe(net):
    return [net.properties(device).fields for device in range(net.devices())]


@under(TABLES, SOCKET, UD, DIRECT, IB)
def test_properties__are_complete_and_in_range(rig):
    net = rig.net()
    (fields,) = describe(net)
    device = "ucclpy-" * rig.setup.ours + os.environ["SOFT_ROCE_DEVICE"] if rig.setup.rdma else "lo"
    assert fields["name"] == device
    assert fields["maxRecvs"] == (1 if rig.setup.transport == "socket" else 8)
    assert fields["ptrSupport"] & 1
    assert fields["speed"] > 0
    assert fields["netDeviceType"] == 0
    assert 1 <= fields.get("maxP2pBytes", 1) <= 1 << 40
    assert fields.get("maxMultiRequestSize", 1) == 1
    if rig.setup.ours:
        assert net.name == "UCCLpy"
        assert net.properties(0).unwritten == ()
        assert (fields.get("vProps.ndevs", 1), fields.get("vProps.devs", [0])) == (1, [0])
        assert (fields.get("railId", -1), fields.get("planeId", -1)) == (-1, -1)


@under(PLAIN)
def test_devices__are_distinct_and_keep_their_identity(rig):
    # Four ports with no PCI parent, made in any order; two of them have one MAC address.
    script = "".join(
        f"link add rail{i} address 02:00:00:00:00:0{min(i, 2)} type veth peer name far{i}\n"
        f"address add 192.0.2.{16 * i + 1}/28 dev rail{i}\n"
        f"link set far{i} up\nlink set rail{i} up\n"
        for i in rig.random.sample(range(4), 4)
    )
    network.command("ip", "-batch", "-", text=script)
    until(lambda: network.command("ip", "-br", "link").count(" UP ") == 8)
    names, listings = [f"rail{i}" for i in range(4)], []
    for host in range(3):
        os.environ["NCCL_SOCKET_IFNAME"] = ",".join(rig.random.sample(names, 4))
        net = rig.net(host)
        listings += [describe(net), describe(net)]
    assert sorted(fields["name"] for fields in listings[0]) == names
    assert len({(fields["guid"], fields["port"]) for fields in listings[0]}) == 4
    assert all(fields["pciPath"] is None for fields in listings[0])
    assert all(listing == listings[0] for listing in listings)


@under(OURS, SOCKET, VERBS, IB)
def test_self_connection__on_one_thread(rig):
    net = rig.net()
    rig.check_connection(net, net)


@under(OURS, SOCKET)
def test_connect_and_accept__ring_of_64_in_random_order_on_one_thread(rig):
    nets = [rig.net(host) for host in range(4)]
    listeners = [nets[rank % 4].listen() for rank in range(64)]
    handles = [Handle(handle) for _, handle in listeners]
    calls = {}
    for rank in range(64):
        calls[True, rank] = lambda rank=rank: nets[(rank - 1) % 4].connect(handles[rank])
        calls[False, rank] = lambda rank=rank: nets[rank % 4].accept(listeners[rank][0])
    comms = {}

    def all_made():
        for key in rig.random.sample(list(calls), len(calls)):
            if comm := calls[key]():
                comms[key] = comm
                del calls[key]  # NCCL never calls again
        return not calls

    until(all_made)
    for rank, (listener, _) in enumerate(listeners):
        nets[rank % 4].close_listen(listener)
        sender = rig.end(nets[(rank - 1) % 4], comms[True, rank], True, 64)
        carry(sender, rig.end(nets[rank % 4], comms[False, rank], False, 64), bytes([rank]) * 9)


@under(PLAIN)
def test_connect_and_accept__return_while_the_network_is_down(rig):
    """A call that waited for its peer would never come back here."""
    sender, receiver = rig.net(0), rig.net(1)
    network.drop("")
    listener, handle = receiver.listen()
    copy = Handle(handle)
    assert not any(sender.connect(copy) or receiver.accept(listener) for _ in range(1000))
    network.drop()
    sending = rig.end(sender, until(lambda: sender.connect(copy)), True)
    carry(sending, rig.end(receiver, until(lambda: receiver.accept(listener)), False), b"late")
    receiver.close_listen(listener)


@under(OURS)
def test_listener__takes_several_connections_or_none(rig):
    sender, receiver = rig.net(0), rig.net(1)
    (listener, handle), (spare, _) = receiver.listen(), receiver.listen()
    made = [join(sender, receiver, listener, handle) for _ in range(3)]
    assert not receiver.accept(spare)
    receiver.close_listen(spare)
    receiver.close_listen(listener)
    for sending, receiving in made:
        ends = rig.end(sender, sending, True), rig.end(receiver, receiving, False)
        carry(*ends, rig.random.randbytes(5000))


@under(PLAIN, ADDRESS)
def test_stray_clients__do_not_wedge_a_listener(rig):
    relay = network.Relay()
    rig.check_connection()
    hello = relay.seen[0].ip[28:]  # for another engine
    network.drop()
    relay.rule = lambda packet: []
    sender, receiver = rig.net(2), rig.net(3)
    listener, handle = receiver.listen()
    with socket.socket(type=socket.SOCK_DGRAM) as stray:
        before = resources.held(rig)
        for text in (b"", b"GET / HTTP/1.0\r\n\r\n", bytes(1200), hello[:12], hello[:30], hello):
            stray.sendto(text, ("127.0.0.1", network.port_of(handle)))
            assert not any(receiver.accept(listener) for _ in range(20))
        assert resources.held(rig) == before
    sending, receiving = join(sender, receiver, listener, handle)
    receiver.close_listen(listener)
    carry(rig.end(sender, sending, True), rig.end(receiver, receiving, False), b"the real one")


@under(ADDRESS)
@pytest.mark.parametrize("side", ["connect", "accept"])
def test_failed_setup__at_each_allocation_and_system_call_can_be_retried(rig, side):
    failing, healthy = 0, rig.net(1)
    injected = ctypes.CDLL(rig.source(failing))

    def retried(call, *arguments):
        try:
            return call(*arguments)
        except NetError as error:
            assert error.result == "ncclSystemError"  # noqa: PT017 (some failures are absorbed)
            errors.append(error)
            return None

    def attempt(nth):
        """Returns whether the n-th call was reached."""
        net = rig.net(failing)
        sender, receiver = (net, healthy) if side == "connect" else (healthy, net)
        injected.injected_fail_at(nth)
        listener, handle = until(lambda: retried(receiver.listen))
        copy = Handle(handle)
        sending = until(lambda: retried(sender.connect, copy))
        receiving = retried(until, lambda: receiver.accept(listener))
        reached = injected.injected_fail_at(0) == 0
        receiver.close_listen(listener)
        ends = [rig.end(sender, sending, True)]
        if receiving:
            ends.append(rig.end(receiver, receiving, False))
            carry(*ends, b"retried")
        rig.check_connection(sender, receiver)
        for end in ends:
            end.close()
        rig.finalize(net)
        return reached

    os.environ["UCCL_PY_PATHS"] = "2"
    errors = []
    attempt(1 << 30)
    before, allocations = resources.held(rig), injected.injected_allocations()
    nth = 1
    while attempt(nth):
        assert injected.injected_allocations() == allocations, f"leaked when call {nth} failed"
        nth += 1
    assert len(errors) >= 5
    assert resources.held(rig) == before


@under(PLAIN, slow=UD)
def test_10000_connections__cost_no_more_than_10_and_16_kib_each(rig):
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS_MAX, DESCRIPTORS_MAX))
    sender, receiver = rig.net(0), rig.net(1)
    count = 10_000
    memory, comms = Memory(16), array("Q")

    def open_some(number):
        memory.bytes[:8] = rig.random.randbytes(8)
        listeners = [receiver.listen() for _ in range(number)]
        copies = [Handle(handle) for _, handle in listeners]
        early = [sender.connect(copy) for copy in copies]
        pending = []
        for (listener, _), copy, sending in zip(listeners, copies, early, strict=True):
            sending = sending or until(lambda copy=copy: sender.connect(copy))
            receiving = until(lambda listener=listener: receiver.accept(listener))
            receiver.close_listen(listener)
            source = Buffer(memory.address, 8, 0, sender.register(sending, memory.address, 8))
            target = Buffer(
                memory.address + 8, 8, 0, receiver.register(receiving, memory.address, 16)
            )
            pending.append((receiver, receiver.irecv(receiving, [target])))
            pending.append((sender, sender.isend(sending, source)))
            comms.extend((sending, source.mhandle, receiving, target.mhandle))
        finish(pending)
        assert memory.bytes[8:] == memory.bytes[:8]

    open_some(10)
    rig.check_connection(sender, receiver)
    with_ten, before = resources.held(rig), resources.memory_bytes()
    for _ in range(count // 100):
        open_some(100)
    each = resources.growth(before) / count
    print(f"{count} connections: {with_ten}; {each:.0f} bytes each, both ends together")
    assert resources.held(rig) == with_ten
    assert with_ten.queue_pairs > 0 or not rig.setup.rdma
    assert 0 < each <= 16 * 1024
    for at in range(0, len(comms), 4):
        sender.deregister(*comms[at : at + 2])
        sender.close_send(comms[at])
        receiver.deregister(*comms[at + 2 : at + 4])
        receiver.close_recv(comms[at + 2])


@under(PLAIN)
def test_descriptors__exhausted_gives_an_error_that_says_so(rig):
    net = rig.net()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(NetError, match=r"ncclSystemError.*[Tt]oo many open files"):
            net.listen()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    rig.check_connection(net, net)
