"""The packet format, written out a second time so that tests do not take the core's word for it."""

import struct
from enum import IntEnum, IntFlag
from types import SimpleNamespace


class Kind(IntEnum):
    HELLO = 1
    WELCOME = 2
    RESET = 3
    CONTROL = 4
    DATA = 5


class Flag(IntFlag):
    PROBE = 1
    LAST = 2
    CANCELLED = 4
    RESENT = 8
    STARVED = 16
    BYE = 32
    CREDIT_PENDING = 64
    MORE = 128


class FrameKind(IntEnum):
    OPEN = 1
    ACCEPT = 2
    CTS = 3
    EAGER = 4
    OVERSIZE = 5
    DROPPED = 6
    CLOSE = 7
    OFFER = 8
    JOIN = 9
    FENCE = 10
    FENCED = 11
    CANCEL = 12
    CANCELLED = 13


class Layout:
    def __init__(self, **fields):
        self.fields = fields
        self.struct = struct.Struct("<" + "".join(fields.values()))
        self.size = self.struct.size

    def read(self, content, offset=0):
        return dict(zip(self.fields, self.struct.unpack_from(content, offset), strict=True))

    def write(self, **values):
        blank = self.read(bytes(self.size))
        return self.struct.pack(*{**blank, **values}.values())

    def edit(self, content, at=0, /, **values):
        changed = self.write(**{**self.read(content, at), **values})
        return content[:at] + changed + content[at + self.size :]


# fmt: off
ADDRESS = Layout(ip="16s", port="I", lid="H", rail="H")
# A handle, a hello and a CTS are shown as they are for one port.
HANDLE = Layout(magic="I", version="B", wire="B", ports="B", striped="B", engine="Q", token="Q",
                address="24s", name="48s")
HEADER = Layout(version="B", kind="B", path="B", flags="B", number="I", session="Q", demand="I",
                window="H", rivals="H", priority="B", heard_path="B")
DATA = Layout(buffer="Q", sequence="I", offset="I", delay_ns="I")
CONTROL = Layout(reply_session="Q", reply_port="I", acknowledged="I", segments_applied="I",
                 close_barrier="I", grant="I", gap_ns="I", clock_ns="I", segments_early="I",
                 eager_bytes="H", late_us="H", doubt_us="H", span="B", echoes="B",
                 sack_words="B")
ECHO = Layout(id="I", clock_ns="I", path="B", flags="B")
HELLO = Layout(engine="Q", own_session="Q", incarnation="Q", origin="I", packet_bytes="I",
               copy_bytes="I", address="24s", name="48s", wire="B", ports="B", striped="B",
               round="B")
FRAME = Layout(kind="B", priority="B", length="H", flow="Q")
OPEN = Layout(token="Q", label="Q")
CTS = Layout(buffer="Q", tag="Q", capacity="Q", address="Q", memory="B", note="I", rkey="I")
EAGER = Layout(tag="Q", posts_seen="I")
OVERSIZE = Layout(buffer="Q", length="Q")
CLOSE = Layout(detail="q", code="i")
QPINFO = Layout(number="I", sequence="I", mtu="I", ece_vendor="I", ece_options="I")
OFFER = Layout(qp="20s", flow_label="H", sending_port="B", receiving_port="B", index="B")
# fmt: on

DATA_HEADER_BYTES = HEADER.size + DATA.size


def chunk_bytes(packet_bytes):
    return (packet_bytes - DATA_HEADER_BYTES) // 128 * 128


def decode(content):
    """All the fields of a well-formed packet, as attributes."""
    packet = SimpleNamespace(**HEADER.read(content), frames=[])
    packet.port, packet.priority = divmod(packet.priority, 16)
    packet.kind, packet.flags = Kind(packet.kind), Flag(packet.flags)
    if packet.kind in (Kind.HELLO, Kind.WELCOME):
        vars(packet).update(HELLO.read(content, HEADER.size))
    elif packet.kind == Kind.DATA:
        vars(packet).update(DATA.read(content, HEADER.size))
        packet.payload_bytes = len(content) - DATA_HEADER_BYTES
    elif packet.kind == Kind.CONTROL:
        vars(packet).update(CONTROL.read(content, HEADER.size))
        at = HEADER.size + CONTROL.size + packet.echoes * ECHO.size + packet.sack_words * 8
        if at < len(content):
            packet.segment = int.from_bytes(content[at : at + 4], "little")
            packet.frames = list(_frames(content, at + 4))
    return packet


def _frames(content, at):
    while at < len(content):
        frame = SimpleNamespace(**FRAME.read(content, at))
        frame.kind = FrameKind(frame.kind)
        at += FRAME.size + frame.length
        frame.body = content[at - frame.length : at]
        yield frame


def record(net, drop=lambda packet: False):
    """A list that grows with each packet sent from now on, dropped by the predicate or not."""
    log = []

    def tap(source, destination, content):
        packet = decode(content)
        vars(packet).update(
            source=source, destination=destination, content=content, at_ns=net.now_ns
        )
        packet.dropped = bool(drop(packet))
        log.append(packet)
        return packet.dropped

    net.set_tap(tap)
    return log


def describe(packet):
    shown = (
        "number path sequence offset payload_bytes demand grant acknowledged segments_applied "
        "close_barrier gap_ns segment"
    )
    words = [f"{name}={getattr(packet, name)}" for name in shown.split() if hasattr(packet, name)]
    words += [flag.name for flag in Flag if flag & packet.flags]
    words += [frame.kind.name for frame in packet.frames]
    return f"{packet.kind.name} session={packet.session:x} {' '.join(words)}"
