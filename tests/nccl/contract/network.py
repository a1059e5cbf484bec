"""Control of the loopback interface in the worker's private network namespace."""

import heapq
import itertools
import json
import os
import select
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass

KIND_CONTROL, KIND_DATA = 4, 5
FLAG_LAST = 2
DATA_HEADER_BYTES = 46
SMALL_MTU = 1283  # odd, and just enough to keep IPv6 configured

_RELAYED_TTL = 7
_ETH_P_IP = 0x0800


def command(*words, text=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["PATH"] += ":/usr/sbin:/sbin"
    return subprocess.check_output(list(map(str, words)), input=text, text=True, env=environment)


def set_mtu(mtu=None):
    """With an MTU, each packet is also passed on its own, rather than in batches."""
    limits = ("mtu", mtu, "gso_max_segs", 1) if mtu else ("mtu", 65536, "gso_max_segs", 65535)
    command("ip", "link", "set", "lo", "up", *limits)


def drop(*matches):
    """From now on, drops the UDP packets that any of these nftables expressions matches."""
    rules = "".join(f"meta l4proto udp {match} counter drop;" for match in matches)
    chain = f"chain arriving {{ type filter hook input priority 0; {rules} }}"
    table = f"table inet test {{ {chain}; }}" if matches else ""
    command("nft", "-f", "-", text=f"flush ruleset\n{table}\n")


def dropped():
    listing = json.loads(command("nft", "-j", "list", "ruleset"))["nftables"]
    steps = [step for item in listing if "rule" in item for step in item["rule"]["expr"]]
    return sum(step["counter"]["packets"] for step in steps if "counter" in step)


def port_of(handle):
    """The UDP port in one of our handles."""
    return struct.unpack_from("<40xI", handle)[0]


@dataclass(frozen=True)
class Packet:
    ip: bytes

    def _field(self, offset, form):
        return struct.unpack_from(form, self.ip, offset)[0]

    source = property(lambda self: self._field(20, ">H"))
    target = property(lambda self: self._field(22, ">H"))
    kind = property(lambda self: self._field(29, "B"))
    path = property(lambda self: self._field(30, "B"))
    flags = property(lambda self: self._field(31, "B"))
    # Of a chunk
    sequence = property(lambda self: self._field(60, "<I"))
    payload_bytes = property(lambda self: len(self.ip) - 28 - DATA_HEADER_BYTES)


class Relay:
    """Takes every UDP packet off the network, and puts it back after each delay in `rule(packet)`.

    So `[]` loses a packet, and `[0, 0.01]` duplicates it. `seen` keeps them all.
    """

    def __init__(self, mtu=SMALL_MTU):
        set_mtu(mtu)
        drop(f"ip ttl != {_RELAYED_TTL}")
        self.rule = self.deliver_at_once
        self.seen = []
        self._tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_IP))
        self._tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
        self._tap.bind(("lo", _ETH_P_IP))
        self._out = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        threading.Thread(target=self._serve, daemon=True).start()

    @staticmethod
    def deliver_at_once(packet):
        return [0]

    def chunks(self):
        return [packet for packet in list(self.seen) if packet.kind == KIND_DATA]

    def deliver(self, packet):
        ip = bytearray(packet.ip)
        ip[8] = _RELAYED_TTL
        ip[26:28] = b"\0\0"  # loopback leaves the UDP checksum unfinished, so go without
        self._out.sendto(ip, ("127.0.0.1", 0))

    def _serve(self):
        due, order = [], itertools.count()
        while True:
            wait = max(0, due[0][0] - time.monotonic()) if due else None
            if select.select([self._tap], [], [], wait)[0]:
                packet = Packet(self._tap.recv(65536))
                if packet.ip[9] == socket.IPPROTO_UDP and packet.ip[8] != _RELAYED_TTL:
                    for delay in self.rule(packet):
                        heapq.heappush(due, (time.monotonic() + delay, next(order), packet))
                    self.seen.append(packet)
            while due and due[0][0] <= time.monotonic():
                self.deliver(heapq.heappop(due)[2])


def disorder(random):
    """A rule that loses, duplicates and reorders."""

    def rule(packet):
        (copies,) = random.choices((0, 1, 2), (3, 87, 10))
        return [random.choice((0, 0, random.uniform(0, 0.004))) for _ in range(copies)]

    return rule
