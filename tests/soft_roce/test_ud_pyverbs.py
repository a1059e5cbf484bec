"""An independent verbs client speaks the protocol to an engine, from the packet format alone."""

import contextlib
import json
import struct
import subprocess
from collections import namedtuple
from pathlib import Path

import pytest

from soft_roce.rig import DEVICE, TIMEOUT, eventually, only_peer

pytestmark = [pytest.mark.soft_roce, pytest.mark.usefixtures("guest")]

HANDLE = struct.Struct("<IBBxxQQ16sIxxxx48sxx")
HEADER = struct.Struct("<BBBBIQIHxxBx")
HELLO = struct.Struct("<QQQIII16sIxxxx48sBBBB")
CONTROL = struct.Struct("<QIIIIIIIIHHHBBB")
DATA = struct.Struct("<QIII")
ECHO = struct.Struct("<IIBB")
KIND_HELLO, KIND_WELCOME, KIND_RESET, KIND_CONTROL, KIND_DATA = range(1, 6)
FLAG_CANCELLED, ECHO_PROBE, ECHO_MARKED = 4, 1, 2
ECN_CAPABLE, ECN_CONGESTED = 2, 3
WIRE_UD, OUR_ENGINE, OUR_SESSION = 2, 0x1111, 0x2222
ONE_PORT = [1, 1]  # in all, and striped

Packet = namedtuple("Packet", "traffic_class kind session body")


class Client:
    def __init__(self, process, handle):
        self.process = process
        self.qpn = int(process.stdout.readline())
        _, self.version, _, self.engine, _, self.gid, self.engine_qpn, _ = HANDLE.unpack(handle)
        self.number = 0

    def call(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def send_raw(self, data, traffic_class=0):
        self.call("send", self.gid.hex(), self.engine_qpn, traffic_class, data.hex())

    def send(self, kind, session, body, flags=0, traffic_class=0):
        self.number += 1
        header = HEADER.pack(self.version, kind, 0, flags, self.number, session, 0, 8, 0)
        self.send_raw(header + body, traffic_class)

    def packets(self, seconds=TIMEOUT):
        while text := self.call("receive", seconds):
            raw = bytes.fromhex(text)
            is_ipv4 = self.gid.startswith(bytes(10) + b"\xff\xff")
            traffic_class = raw[21] if is_ipv4 else int.from_bytes(raw[:2], "big") >> 4 & 0xFF
            _, kind, _, _, _, session, *_ = HEADER.unpack_from(raw, 40)
            yield Packet(traffic_class, kind, session, raw[40 + HEADER.size :])

    def expect(self, kind):
        return next(packet for packet in self.packets() if packet.kind == kind)

    def handshake(self):
        identity = (OUR_ENGINE, OUR_SESSION, 1, 0, 2048, 2048, self.gid, self.qpn, b"pyverbs")
        self.send(KIND_HELLO, self.engine, HELLO.pack(*identity, WIRE_UD, *ONE_PORT, 0))
        return self.expect(KIND_WELCOME)

    def echo_flags(self, sequence):
        for packet in self.packets():
            count = CONTROL.unpack_from(packet.body)[-2] if packet.kind == KIND_CONTROL else 0
            echoes = ECHO.iter_unpack(packet.body[CONTROL.size :][: count * ECHO.size])
            for number, _, _, flags in echoes:
                if number == sequence and not flags & ECHO_PROBE:
                    return flags
        raise AssertionError(f"chunk {sequence} was never acknowledged")


@contextlib.contextmanager
def client_of(endpoint, gid_index):
    script = Path(__file__).with_name("verbs_client.py")
    command = ["/usr/bin/python3", script, DEVICE, str(gid_index)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
        yield Client(process, endpoint.listen().handle)


@pytest.mark.parametrize("gid_index", [1, 2], ids=["ipv4", "ipv6"])
def test_pyverbs__exchanges_packets_with_the_engine(engine, gid_index):
    endpoint = engine(gid_index=gid_index, tc=104, control_tc=192)
    with client_of(endpoint, gid_index) as client:
        stale = CONTROL.pack(0x3333, client.qpn, *[0] * 13)

        # Rubbish is counted, and an unknown sender gets no reply that would need a new AH.
        client.send_raw(b"not a packet")
        client.send(KIND_CONTROL, 0x4444, stale)
        eventually(lambda: endpoint.stats()["packets_unknown"] == 1)
        assert endpoint.stats()["packets_malformed"] == 1
        assert list(client.packets(seconds=0.5)) == []

        # One hello is enough: the welcome waits in the AH cache's backlog.
        welcome = client.handshake()
        hello = HELLO.unpack(welcome.body)
        identity, session, _, _, packet_bytes, _, gid, qpn, _, wire, *ports, _ = hello
        assert (welcome.session, welcome.traffic_class) == (OUR_SESSION, 192 | ECN_CAPABLE)
        assert (identity, gid, qpn) == (client.engine, client.gid, client.engine_qpn)
        assert (packet_bytes, wire, ports) == (4096, WIRE_UD, ONE_PORT)
        assert (only_peer(endpoint)["name"], only_peer(endpoint)["chunk_bytes"]) == (
            "pyverbs",
            1920,
        )

        for sequence, ecn in enumerate([ECN_CAPABLE, ECN_CONGESTED]):
            client.send(KIND_DATA, session, DATA.pack(0, sequence, 1, 0), FLAG_CANCELLED, ecn)
            assert bool(client.echo_flags(sequence) & ECHO_MARKED) == (ecn == ECN_CONGESTED)

        # The reset's destination comes from the GRH.
        client.send(KIND_CONTROL, 0x4444, stale)
        assert client.expect(KIND_RESET).session == 0x3333
