"""The format on the wire. A change that fails these tests needs a new protocol version."""

import pytest

from core import packets
from core.harness import FAST, Cluster, Status
from uccl_py import _sim

SIZES = {
    "Address": 24,
    "Handle": 96,
    "Header": 26,
    "Data": 20,
    "Control": 49,
    "Echo": 10,
    "Hello": 112,
    "Frame": 12,
    "Open": 16,
    "Cts": 41,
    "QpInfo": 20,
    "Offer": 25,
    "Eager": 12,
    "Oversize": 16,
    "Close": 12,
}


def test_structs__sizes():
    assert _sim.STRUCT_BYTES == SIZES
    assert {name: getattr(packets, name.upper()).size for name in SIZES} == SIZES


class Puppet:
    """Host 1, played in literal bytes against a real core at host 0.

    In a pattern, a word `name:N` stands for N bytes: those that the name met first, or any if the
    name is `_`. That leaves out random ids and measured times.
    """

    def __init__(self):
        self.cluster = Cluster(FAST)
        self.host = self.cluster.host(origin=0x0A0B0C00, paths=1)
        self.cluster.net.add_host()
        self.cluster.net.waive("bytes", "outcome")
        self.log = packets.record(self.cluster.net)
        self.names = {}

    def spell(self, pattern, content=b""):
        spelt = b""
        for word in pattern.split():
            name, _, length = word.partition(":")
            if length:
                found = content[len(spelt) :][: int(length)]
                spelt += found if name == "_" else self.names.setdefault(name, found)
            else:
                spelt += bytes.fromhex(word)
        return spelt

    def say(self, pattern):
        self.log.clear()
        self.cluster.net.inject(1, 0, self.spell(pattern))

    def match(self, content, pattern):
        assert content.hex(" ") == self.spell(pattern, content).hex(" ")

    def hear(self, kind, pattern):
        self.cluster.run(FAST.rtt_ns)
        self.match(next(p for p in self.log if p.kind == kind).content, pattern)

    def hear_frames(self, index, pattern):
        self.cluster.run(FAST.rtt_ns)
        packet = next(p for p in self.log if p.frames)
        start = 26 + 49 + 10 * packet.echoes + 8 * packet.sack_words
        self.match(packet.content[start:], f"{index} {pattern}")
        self.log.clear()


def address(host):
    return f"fd0000000000000000000000 {host:02x}000000 b7120000 0000 0000"


def name(text):
    return text.encode().ljust(48, b"\0").hex()


def hello(kind, to):
    return (
        f"04 {kind} 00 00 00000010 {to} 00000010 0800 0000 04 00 "
        f"e1e2e3e4e5e6e7e8 5152535455565758 0100000000000000 00000010 00040000 00040000 "
        f"{address(1)} {name('puppet')} ff 010100"
    )


def control(turn, applied, grant="000c0b0a"):
    """The puppet's packet that carries its segment number `turn`."""
    return (
        f"04 04 00 00 {turn + 1:02x}000010 session:8 00000010 0800 0000 04 00 "
        f"5152535455565758 b7120000 000c0b0a {applied} 00000010 {grant} 00000000 00000000 "
        f"00000000 0004 0000 0000 10 00 00 {turn:02x}000010"
    )


def core_hello(kind, to):
    return (
        f"04 {kind} 00 00 000c0b0a {to} 00000000 0000 0000 00 00 "
        f"engine:8 session:8 0100000000000000 000c0b0a 00100000 00100000 "
        f"{address(0)} {name('host0')} ff 010100"
    )


@pytest.fixture
def puppet():
    return Puppet()


def test_golden__the_core_receives(puppet):
    listener = puppet.host.listen()
    puppet.match(
        listener.handle, f"55435059 04 ff 0101 engine:8 token:8 {address(0)} {name('host0')}"
    )
    puppet.say(hello("01", "engine:8"))
    puppet.hear(packets.Kind.WELCOME, core_hello("02", "5152535455565758"))

    puppet.say(f"{control(0, '000c0b0a')} 01 00 1000 f1f2f3f4f5f6f7f8 token:8 2a00000000000000")
    puppet.hear_frames("000c0b0a", "02 00 0800 f1f2f3f4f5f6f7f8 flow:8")
    into = listener.accept()
    assert into.label == 42

    receive = into.recv((0x300, 0x77), priority=2, note=0xD4D3D2D1)
    puppet.hear_frames(
        "010c0b0a",
        "03 02 2900 f1f2f3f4f5f6f7f8 buffer:8 7700000000000000 0003000000000000 "
        "0000000000000000 00 d1d2d3d4 00000000",
    )

    # The last chunk comes first, so the ACK has an echo and a selective acknowledgement.
    chunk = "04 05 00 {} session:8 02000010 0800 0000 04 00 buffer:8 {} {} 00000000 {}".format
    puppet.say(chunk("02 06000010", "01000010", "01000000", "abcdef"))
    puppet.hear(
        packets.Kind.CONTROL,
        "04 04 00 _:1 _:4 5152535455565758 000c0b0a _:2 0000 04 00 "
        "session:8 b7120000 00000010 01000010 000c0b0a _:4 _:4 _:4 00000000 _:2 0000 0000 10 01 01 "
        "01000010 _:4 00 00 0200000000000000",
    )
    puppet.say(chunk("00 05000010", "00000010", "00000000", "11" * 128))
    puppet.cluster.finish(receive)
    assert receive.sizes == [131]

    into.recv(8)
    puppet.hear_frames("020c0b0a", "03 04 2900 f1f2f3f4f5f6f7f8 spare:8 _:33")
    into.abort(-2, "no")
    puppet.hear_frames(
        "030c0b0a",
        "06 00 0800 f1f2f3f4f5f6f7f8 spare:8 "
        "07 00 0e00 f1f2f3f4f5f6f7f8 feffffffffffffff 0a000000 6e6f",
    )


def connect_to(puppet):
    """A flow that the puppet has been asked to accept."""
    out = puppet.host.connect(
        puppet.spell(
            f"55435059 04 ff 0101 e1e2e3e4e5e6e7e8 7172737475767778 {address(1)} {name('puppet')}"
        )
    )
    puppet.hear(packets.Kind.HELLO, core_hello("01", "e1e2e3e4e5e6e7e8"))
    puppet.say(hello("02", "session:8"))
    puppet.hear_frames("000c0b0a", "01 00 1000 flow:8 7172737475767778 0100000000000000")
    return out


def test_golden__the_core_sends(puppet):
    out = connect_to(puppet)
    cts = (
        "03 04 2900 flow:8 {} {}00000000000000 {}000000000000 0000000000000000 0000000000 d1d2d3d4"
    ).format
    puppet.say(
        f"{control(0, '010c0b0a', grant='010c0b0a')} 02 00 0800 flow:8 f1f2f3f4f5f6f7f8 "
        f"{cts('b1b2b3b4b5b6b7b8', '01', '0003')} {cts('c1c2c3c4c5c6c7c8', '02', '0100')}"
    )
    puppet.cluster.run(FAST.rtt_ns)
    out.send(3, tag=9)
    puppet.hear_frames("010c0b0a", "04 00 0f00 f1f2f3f4f5f6f7f8 0900000000000000 02000000 _:3")
    out.send(0x280, tag=2)
    puppet.hear_frames("020c0b0a", "05 00 1000 f1f2f3f4f5f6f7f8 c1c2c3c4c5c6c7c8 8002000000000000")
    send = out.send(0x280, tag=1)
    puppet.hear(
        packets.Kind.DATA,
        "04 05 00 02 _:4 5152535455565758 010c0b0a _:2 0000 04 00 "
        "b1b2b3b4b5b6b7b8 000c0b0a 00000000 00000000 _:640",
    )

    puppet.say("04 03 00 20 00000000 session:8 00000000 0000 0000 00 00")
    puppet.cluster.finish(send, status=Status.CLOSED)
    puppet.say(control(1, "010c0b0a"))
    puppet.hear(
        packets.Kind.RESET, "04 03 00 00 00000000 5152535455565758 00000000 0000 0000 00 00"
    )


def test_sequence__half_a_wrap_away_is_a_duplicate(puppet):
    connect_to(puppet)
    for offset in (1, 2**31, 2**31 + 16000):
        sequence = (0x10000000 + offset).to_bytes(4, "little").hex()
        puppet.say(
            f"04 05 00 04 01000010 session:8 00000010 0800 0000 04 00 "
            f"0000000000000000 {sequence} 01000000 00000000"
        )
        puppet.cluster.run(FAST.rtt_ns)
        assert {packet.sack_words for packet in puppet.log} == {1}
    assert puppet.host.peers["puppet"]["duplicates"] == 2


def test_frames__a_cts_before_the_accept_breaks_the_protocol(puppet):
    send = connect_to(puppet).send(4096, tag=1)
    puppet.say(
        f"{control(0, '010c0b0a')} 03 04 2900 flow:8 b1b2b3b4b5b6b7b8 0100000000000000 "
        "0010000000000000 0000000000000000 0000000000 d1d2d3d4"
    )
    puppet.cluster.finish(send, status=Status.PROTOCOL, within_ns=FAST.rtt_ns)
