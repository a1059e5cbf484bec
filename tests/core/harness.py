"""Networks, flows and assertions that the core's tests share."""

from dataclasses import dataclass, replace
from enum import IntEnum

from core.packets import DATA_HEADER_BYTES
from uccl_py import _sim

KIB, MIB = 1 << 10, 1 << 20
US, MS, SECOND = 10**3, 10**6, 10**9


class Status(IntEnum):
    OK = 0
    USAGE = 2
    DEVICE = 3
    HANDLE = 5
    UNREACHABLE = 6
    REFUSED = 7
    PEER_FAILED = 8
    CLOSED = 9
    ABORTED = 10
    CANCELLED = 11
    TOO_LARGE = 12
    PROTOCOL = 13


class Memory(IntEnum):
    PLAIN = 0
    REGISTERED = 1
    DEVICE = 2


@dataclass(frozen=True)
class Speed:
    name: str
    bits_per_second: float
    delay_ns: int  # of each of a packet's three ports
    buffer_bytes: int
    packet_bytes: int
    jitter_ns: int
    bulk_bytes: int  # a message long enough to reach a steady state
    told: bool = False  # hosts are told the rate, as by a NIC's port

    def wire_ns(self, length):
        return int(length * 8 * SECOND / self.bits_per_second)

    @property
    def rtt_ns(self):
        """For a full packet and its acknowledgement, with nothing queued."""
        return 6 * self.delay_ns + 3 * self.wire_ns(self.packet_bytes + 200)


SLOW = Speed("10M", 10e6, 50 * US, 64 * KIB, 1024, 100 * US, 2 * MIB)
FAST = Speed("100G", 100e9, 1 * US, 1 * MIB, 4096, 5 * US, 32 * MIB)
TOLD = replace(FAST, name="100G-told", told=True)
DEEP = replace(TOLD, buffer_bytes=32 * MIB)  # nothing is lost, as with PFC

# The settings of hosts whose chunks go by pipes, as on the direct wire.
PIPES = {
    "pipes": 32,
    "packet_bytes": DATA_HEADER_BYTES + 64 * KIB,
    "pipe_depth": 128,
    "pipe_chunks": 4096,
    "stall_ns": 5 * MS,
    "qp_command_ns": 5 * US,
}


class Cluster:
    """A network of one speed. Keyword arguments are the defaults of its hosts."""

    def __init__(self, speed, seed=0, spines=4, **settings):
        self.speed = speed
        self.net = _sim.Network(
            seed,
            bits_per_second=speed.bits_per_second,
            delay_ns=speed.delay_ns,
            buffer_bytes=speed.buffer_bytes,
            spines=spines,
        )
        self.settings = {"packet_bytes": speed.packet_bytes, "jitter_ns": speed.jitter_ns}
        if speed.told:
            self.settings["link_bits_per_second"] = speed.bits_per_second
        self.settings.update(settings)

    @property
    def now_ns(self):
        return self.net.now_ns

    def host(self, **settings):
        return _sim.Host(self.net, **{**self.settings, **settings})

    def hosts(self, count, **settings):
        return [self.host(**settings) for _ in range(count)]

    def run(self, duration_ns):
        until_ns = self.now_ns + int(duration_ns)
        self.net.step(until_ns)
        while self.now_ns < until_ns:
            self.net.step(until_ns)

    def until(self, condition, within_ns=120 * SECOND):
        """Runs until `condition`, asked when a request or flow changes, gives something true."""
        deadline_ns = self.now_ns + int(within_ns)
        while not (result := condition()):
            assert self.now_ns < deadline_ns, f"still waiting after {within_ns} ns"
            self.net.step(deadline_ns)
        return result

    def finish(self, *transfers, status=Status.OK, within_ns=120 * SECOND):
        """Runs until all are done, with this status, and returns how long that took."""
        start_ns = self.now_ns
        for transfer in transfers:
            self.until(lambda t=transfer: t.done, start_ns + within_ns - self.now_ns)
            assert transfer.status == status, f"status {transfer.status}: {transfer.error}"
        return self.now_ns - start_ns

    def flow(self, sender=None, receiver=None):
        """Both ends of an open flow, by default between new hosts, once its handshake is over."""
        sender, listener = sender or self.host(), (receiver or self.host()).listen()
        out = sender.connect(listener.handle)
        into = self.until(listener.accept)
        self.until(lambda: out.open)
        listener.close()
        self.run(10 * self.speed.rtt_ns)
        return out, into

    def incast(self, senders, **settings):
        """A receiver with these settings, and a flow to it from each of so many new hosts."""
        receiver = self.host(**settings)
        return receiver, [self.flow(receiver=receiver) for _ in range(senders)]

    def deliver(self, flow, length):
        """Moves one message, and returns how long that took."""
        return self.finish(*start(flow, length))

    def efficiency(self, length, duration_ns):
        """The fraction of the link rate that `length` bytes of payload in that time amount to."""
        return self.speed.wire_ns(length) / duration_ns

    def share_of_link(self, flows, length, **options):
        """Moves a message on each flow at once, and returns their efficiency together."""
        transfers = [transfer for flow in flows for transfer in start(flow, length, **options)]
        return self.efficiency(len(flows) * length, self.finish(*transfers))

    def drops(self, host):
        """The packets for this host that found a switch's buffer full."""
        ports = self.net.ports(host.number)
        return sum(port["drops"] for port in [ports["downlink"], *ports["spines"]])

    def assert_idle(self, *hosts, within_ns=10 * SECOND):
        """With every flow and listener closed, nothing may be left: record, credit or timer."""
        self.run(within_ns)
        self.net.check_finished_buffers()
        for host in hosts:
            name = f"host{host.number}"
            records = host.records
            kept = ("peers", "pipes", *(("routes",) if records["peers"] else ()))
            leaks = {k: n for k, n in records.items() if n and k not in kept}
            assert not leaks, f"{name} leaks {leaks}"
            assert not host.credit["outstanding"], f"{name} has credit out: {host.credit}"
            pipes = host.pipes
            assert not pipes["chunks"], f"{name} has chunks in its pipes: {pipes}"
            assert records["pipes"] == pipes["incoming"] + pipes["outgoing"], f"{name}: {pipes}"
            assert not host.has_timer, f"{name} is idle but keeps a timer"


def start(flow, length, **options):
    """Posts a receive and its send, and returns the send first."""
    out, into = flow
    receive = into.recv(length, **options)
    return out.send(length, **options), receive


def counters(flow):
    """The sender's view of the receiver."""
    return peer_of(flow[0].host, flow[1].host)


def peer_of(host, other):
    return host.peers[f"host{other.number}"]
