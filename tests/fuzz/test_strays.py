"""Stray, replayed and malformed packets, sent at both ends of a transfer on loopback."""

import random
import select
import socket
from contextlib import suppress

import uccl_py
from core.packets import ADDRESS, CONTROL, DATA_HEADER_BYTES, HANDLE, HEADER, HELLO, Kind
from nccl.contract import resources
from support.ranks import TIMEOUT, Child, fork

WARM_UP = 5_000
STRAYS = 50_000
SIZES = (0, 300, 513, 70_000, 200_001)


def rerouted(layout, content, at, port):
    """The packet or handle with another port in its address, and the port that it had."""
    address = layout.read(content, at)["address"]
    changed = layout.edit(content, at, address=ADDRESS.edit(address, port=port))
    return changed, ADDRESS.read(address)["port"]


def dropped(endpoint):
    stats = endpoint.stats()
    return stats["packets_malformed"] + stats["packets_unknown"]


def transfer(ports, link):
    rng = random.Random(1)
    with (
        uccl_py.Endpoint("udp", mtu=1500, peer_timeout=TIMEOUT) as sender,
        uccl_py.Endpoint("udp", mtu=1500, peer_timeout=TIMEOUT + 1) as receiver,
        receiver.listen() as listener,
    ):
        handle, port = rerouted(HANDLE, listener.handle, 0, ports[0])
        link.send(port)
        outgoing, incoming = sender.connect(handle), listener.accept()

        def until_dropped(count):
            while dropped(sender) + dropped(receiver) < count:
                for size in SIZES:
                    message, room = rng.randbytes(size), bytearray(size + 100)
                    requests = incoming.irecv(room), outgoing.isend(message)
                    assert [request.wait(TIMEOUT) for request in requests] == [size, size]
                    assert room == message + bytes(100)

        until_dropped(WARM_UP)
        heap, _ = resources.memory_bytes()
        until_dropped(WARM_UP + STRAYS)
        growth = resources.memory_bytes()[0] - heap
        link.send("done")
        return growth, sender.stats(), receiver.stats()


def strays(rng, old, port):
    """Whatever answers them goes to `port`."""
    header = HEADER.read(old)
    fixed = {Kind.DATA: DATA_HEADER_BYTES, Kind.CONTROL: HEADER.size + CONTROL.size}
    session = header["session"] ^ 1 << rng.randrange(22, 64)
    yield old
    yield old[: rng.randrange(fixed.get(header["kind"], len(old)))]
    yield bytes([rng.randrange(2, 256)]) + rng.randbytes(rng.randrange(1400))
    yield HEADER.edit(old, kind=rng.randrange(6, 256))
    kind = rng.choice(list(Kind))
    stranger = HEADER.edit(old[: HEADER.size], kind=kind, session=session)
    if kind == Kind.CONTROL:
        yield stranger + CONTROL.write(reply_session=rng.getrandbits(64), reply_port=port)
    else:
        hello = rerouted(HELLO, rng.randbytes(HELLO.size), 0, port)[0]
        yield stranger + hello
    if header["kind"] == Kind.DATA:  # the right buffer, with other bytes
        yield HEADER.edit(old[:DATA_HEADER_BYTES], session=session) + rng.randbytes(128)


def test_strays__change_no_byte_and_grow_no_memory():
    rng = random.Random(0)
    ours, theirs = fork.Pipe()
    with (
        socket.socket(type=socket.SOCK_DGRAM) as forward,
        socket.socket(type=socket.SOCK_DGRAM) as back,
        socket.socket(type=socket.SOCK_DGRAM) as sink,
    ):
        for relay in (forward, back, sink):
            relay.bind(("127.0.0.1", 0))
        ports = [relay.getsockname()[1] for relay in (forward, back, sink)]
        with Child(transfer, ports, theirs) as child:
            theirs.close()
            targets, seen = {forward: ours.recv()}, {forward: [], back: []}
            while ours not in (ready := select.select([forward, back, ours], [], [], TIMEOUT)[0]):
                assert ready, "the transfer hangs"
                for relay in ready:
                    packet = relay.recv(65536)
                    if HEADER.read(packet)["kind"] == Kind.HELLO:
                        packet, targets[back] = rerouted(HELLO, packet, HEADER.size, ports[1])
                    seen[relay].append(packet)
                    old = seen[relay][0] if rng.random() < 0.02 else rng.choice(seen[relay])
                    for content in (packet, *strays(rng, old, ports[2])):
                        with suppress(ConnectionRefusedError):
                            relay.sendto(content, ("127.0.0.1", targets[relay]))
            growth, *ends = child.result()
    assert growth < 4 * STRAYS
    for stats in ends:
        [peer] = stats["peers"]
        assert peer["connected"]
        assert min(stats["packets_malformed"], stats["packets_unknown"], peer["duplicates"]) > 10
