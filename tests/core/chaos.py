"""One seed, one random job on a hostile network.

    PYTHONPATH=tests .venv/bin/python -m core.chaos SEED [--count N] [--trace]

The checkers in cext/sim watch every packet and every write. This module adds what only the script
knows: how each request must end, and that nothing is left once the network has healed.
"""

import argparse
import heapq
import itertools
import random
from dataclasses import dataclass, field

from core import packets
from core.harness import MS, SECOND, US, Cluster, Memory, Speed, Status
from uccl_py._sim import CoreError, SharedMemory

PACKET_SIZES = (1024, 1100, 1472, 4096, 8972)
PIPE_PACKET_SIZES = (*PACKET_SIZES, packets.DATA_HEADER_BYTES + 16384)
TOLD_RATE_FACTORS = (0, 0, 1, 1, 1, 1 / 50, 1 / 2, 8, 50)
FATES = ("close", "close and release", "abort", "deregister", "release")
ENDINGS = {Status.CLOSED, Status.ABORTED, Status.CANCELLED, Status.REFUSED, None}
LOST_PEER = {Status.PEER_FAILED, Status.UNREACHABLE, Status.DEVICE}
TIMEOUT_NS = 600 * SECOND
NIC_TRIES, NIC_RETRY_MAX_RTTS = 8, 10_000


@dataclass
class Channel:
    """The script of one flow."""

    sender: object
    receiver: object
    sends: list  # (tag, length, capacity)
    receives: list  # groups of the same
    excuses: set = field(default_factory=set)  # statuses allowed besides each request's own
    ends: dict = field(default_factory=dict)  # flows, by whether they send
    expected: list = field(default_factory=list)  # (transfer, its messages)
    to_host: bool = False  # no buffer is in a GPU
    last_act: str = ""  # what the sender does as soon as its sends are done
    sender_finished: bool = False


class Chaos:
    """Its actors are generators, which yield a time to sleep or a condition to wait for."""

    def __init__(self, seed, trace=False, **overrides):
        self.overrides = overrides
        self.rng = rng = random.Random(seed)
        self.trace = trace
        rate, delay_ns = rng.choice([(10e6, 50 * US), (1e9, 10 * US), (100e9, US), (400e9, 2 * US)])
        self.piped = rng.random() < 0.5
        self.packet_sizes = PIPE_PACKET_SIZES if self.piped else PACKET_SIZES
        largest = rng.choice(self.packet_sizes)
        buffer_bytes = largest * rng.choice([4, 16, 256])
        speed = Speed("", rate, delay_ns, buffer_bytes, largest, delay_ns, 0)
        self.cluster = Cluster(speed, seed, spines=rng.choice([1, 2, 4, 8]))
        self.net = self.cluster.net
        self.rtt_ns = speed.rtt_ns
        self.storm_ns = rng.choice([20, 100, 400]) * self.rtt_ns
        self.several_ports = rng.random() < 0.5
        self.isolated_rails = rng.random() < 0.3
        self.sharing = rng.choice([0, 0, 0.5, 1])  # of the sessions, those that get a mailbox
        self.maimed = set()  # the numbers of ports that are dead for good
        self.sleepers, self.waiters, self.order = [], [], itertools.count()
        self.hosts, self.chunk_bytes, self.channels = [], {}, []
        if trace:
            self.note(speed)
            self.net.set_tap(
                lambda a, b, content: self.note(
                    f"{a}>{b}", packets.describe(packets.decode(content))
                )
            )

    def note(self, *words):
        if self.trace:
            print(f"{self.net.now_ns:>13}", *words)

    # ---- Casting

    def draw_pipes(self):
        rng = self.rng
        return {
            "paths": rng.choice([1, 2, 8, 32]),
            "pipes": rng.choice([1, 2, 8, 32]),
            "pipes_total": rng.choice([1, 3, 40, 1024]),
            "pipe_depth": rng.choice([1, 4, 16]),
            "pipe_chunks": rng.choice([2, 16, 256]),
            "pipe_capacity": rng.choice([4, 32, 4096, 4096]),
            "copy_bytes": rng.choice([0, 0, 0, 128, 1000, 4096, 8192]),
            "tuning": {"pipes": {"shared_max": rng.choice([0, 2, 20, 1024])}},
            "stall_ns": rng.choice([1, 4, 40]) * self.rtt_ns,
            "qp_command_ns": rng.choice([0, self.rtt_ns // 4, 2 * self.rtt_ns]),
            "retry_ns": rng.choice([2, 10, NIC_RETRY_MAX_RTTS]) * self.rtt_ns,
            "qp_failure_probability": rng.choice([0, 0, 0.2]),
        }

    def draw_ports(self):
        # Failover's times are those of real hosts, and here they follow the storm's pace.
        rng = self.rng
        unit_ns = rng.choice([1, 4, 20]) * self.rtt_ns
        failover = {"suspect_ns": unit_ns, "first_suspect_ns": 2 * unit_ns, "grace_ns": unit_ns}
        failover |= {"trial_ns": unit_ns, "vain_ns": 12 * unit_ns}
        return {
            "ports": rng.choice([1, 1, 2, 2, 3]),
            "spares": rng.choice([0, 1, 1, 2]),
            "tuning": {"failover": failover},
        }

    def draw_mailboxes(self):
        rng = self.rng
        mailbox = {
            "chunk_bytes": rng.choice([1, 20_000, 1 << 19]),
            "part_bytes": rng.choice([128, 4096]),
            "pull_min_bytes": rng.choice([1, 4096]),
            "unacked_bytes": rng.choice([1, 1 << 21]),
            "pass_bytes": rng.choice([1, 1 << 19]),
        }
        return {"mailbox": mailbox}

    def add_host(self, **overrides):
        rng, speed = self.rng, self.cluster.speed
        packet_bytes = rng.choice([speed.packet_bytes, rng.choice(self.packet_sizes)])
        settings = {
            "packet_bytes": min(packet_bytes, speed.packet_bytes),
            "paths": rng.choice([1, 2, 8, 32, 64]),
            "capacity": rng.choice([4, 32, 4096, 4096]),
            "burst_max": rng.choice([1, 1, 8]),
            "link_bits_per_second": speed.bits_per_second * rng.choice(TOLD_RATE_FACTORS),
            "reaction_ns": rng.choice([0, 0, self.rtt_ns // 4]),
            "lateness_ns": min(rng.choice([0, 0, 0, 1, 16]) * self.rtt_ns // 2, 5 * MS),
            "timestamps": rng.random() < 0.6,
            "refill_ns": rng.choice([0, self.rtt_ns // 4]),
            "poll_ns": rng.choice([0, self.rtt_ns // 50, self.rtt_ns // 2]),
            "origin": rng.choice([1 << 32, 1 << 32, 1 << 31, 1 << 16]) - rng.randint(1, 60),
            "clock_offset_ns": rng.randint(1, 3 << 32),
            "clock_drift": rng.choice([0, 1e-4, -1e-4]),
            "use_window": rng.random() < 0.9,
            "peer_timeout_ns": TIMEOUT_NS,
            "connect_timeout_ns": TIMEOUT_NS,
            **(self.draw_pipes() if self.piped else {}),
        }
        if self.several_ports:
            ports = self.draw_ports()
            settings |= ports | {"tuning": settings.get("tuning", {}) | ports["tuning"]}
        if self.sharing:
            settings["tuning"] = settings.get("tuning", {}) | self.draw_mailboxes()
        settings |= overrides | self.overrides
        host = self.cluster.host(**settings)
        for rail, number in enumerate(host.numbers if self.isolated_rails else ()):
            self.net.set_rail(number, rail)
        self.note("host", host.number, settings)
        self.hosts.append(host)
        # Messages are sized by this, so tiny copies do not make a seed slow.
        self.chunk_bytes[host] = min(
            packets.chunk_bytes(settings["packet_bytes"]),
            4 * (settings.get("copy_bytes") or settings["packet_bytes"]),
        )
        return host

    def draw_message(self, tag, chunk, may_overflow):
        rng = self.rng
        thresholds = [0, 128, 512, chunk, 2 * chunk, 8 * chunk, 16384]
        length = rng.choice(
            [
                0,
                rng.randint(1, 512),
                max(0, rng.choice(thresholds) + rng.randint(-1, 1)),
                max(0, rng.choice(thresholds) + rng.randint(-1, 1)),
                rng.randint(1, rng.choice([4, 4, 40]) * chunk),
            ]
        )
        if may_overflow and length and rng.random() < 0.05:
            return tag, length, rng.choice([0, length - 1, length // 2])
        return tag, length, length + rng.choice([0, 0, 1, 3 * chunk])

    def interleave(self, messages):
        """Shuffles the tags, keeping the order within each."""
        tags = [message[0] for message in messages]
        self.rng.shuffle(tags)
        queues = {tag: iter([m for m in messages if m[0] == tag]) for tag in set(tags)}
        return [next(queues[tag]) for tag in tags]

    def add_channel(self, sender, receiver, excuses=(), fated=False, last_act=""):
        rng = self.rng
        chunk = min(self.chunk_bytes[sender], self.chunk_bytes[receiver])
        tags = rng.sample([0, 1, 7, 1 << 32, (1 << 64) - 1], rng.randint(1, 4))
        count = rng.choice([1, 5, 20, 20, 60, 150])
        messages = [self.draw_message(rng.choice(tags), chunk, not last_act) for _ in range(count)]
        buffers, groups = self.interleave(messages), []
        while buffers:
            size = rng.choice([1, 1, 1, 2, 3, 8])
            groups.append(buffers[:size])
            del buffers[:size]
        channel = Channel(sender, receiver, self.interleave(messages), groups, set(excuses))
        channel.to_host, channel.last_act = rng.random() < 0.3, last_act
        self.channels.append(channel)
        listener = receiver.listen()
        self.spawn(self.send_side(channel, listener.handle), sender)
        self.spawn(self.receive_side(channel, listener), receiver)
        if fated:
            channel.excuses |= ENDINGS
            for sending in rng.choice([[True], [False], [True, False]]):
                self.spawn(self.fate(channel, sending), sender if sending else receiver)

    def cast(self):
        rng = self.rng
        hosts = [self.add_host() for _ in range(rng.choice([1, 2, 2, 2, 3, 4]))]
        pair = (hosts[0], hosts[-1])
        self.add_channel(*pair)
        self.add_channel(*rng.sample(pair, 2), fated=True)
        for _ in range(rng.randint(0, 5)):
            self.add_channel(rng.choice(hosts), rng.choice(hosts), fated=rng.random() < 0.4)
        for host in hosts:
            if len(host.numbers) > 1 and rng.random() < 0.4:
                self.spawn(self.lose_port(host), host)
        if rng.random() < 0.3:
            timeout_ns = rng.choice([self.storm_ns // 4, TIMEOUT_NS])
            victim = self.add_host(peer_timeout_ns=timeout_ns, connect_timeout_ns=timeout_ns)
            for _ in range(rng.randint(1, 3)):
                self.add_channel(*rng.sample([victim, rng.choice(hosts)], 2), ENDINGS | LOST_PEER)
            self.spawn(self.misfortune(victim, rng.choice(hosts)))
        if rng.random() < 0.3:
            last_act = rng.choice(["close", "abort", "shutdown", "kill"])
            self.add_channel(self.add_host(), rng.choice(hosts), last_act=last_act)
            self.spawn(self.naps(self.channels[-1]))
        self.spawn(self.weather())

    # ---- Actors

    def pause(self, steps):
        return self.rng.choice([0, 0, self.rng.randint(0, 2 * self.storm_ns // steps)])

    def options(self, channel, sending):
        memories = list(Memory) if self.piped else [Memory.PLAIN]
        if self.piped and channel.to_host and not sending:
            memories.remove(Memory.DEVICE)
        return {
            "priority": self.rng.choice([4, 4, 4, 0, 7, self.rng.randrange(8)]),
            "memory": self.rng.choice(memories),
            **({"to_host": channel.to_host and self.rng.random() < 0.8} if sending else {}),
        }

    def play(self, channel, flow, sending):
        channel.ends[sending] = flow
        script = [[message] for message in channel.sends] if sending else channel.receives
        hurried = self.rng.random() < 0.3
        for messages in script:
            yield 0 if hurried else self.pause(len(script))
            if flow.closed:
                return
            if flow.error is not None:
                assert flow.error.code in channel.excuses, f"flow {flow.label}: {flow.error}"
                break
            options = {"region": flow.label, **self.options(channel, sending)}
            self.note("flow", flow.label, "send" if sending else "recv", messages)
            if sending:
                tag, length, _ = messages[0]
                unready_bytes = self.rng.randint(0, length) if self.rng.random() < 0.1 else 0
                transfer = flow.send(length, tag=tag, unready_bytes=unready_bytes, **options)
                if unready_bytes:
                    self.spawn(self.send_ready(transfer, unready_bytes), flow.host)
            else:
                buffers = [(capacity, tag) for tag, _, capacity in messages]
                transfer = flow.recv(*buffers, plain=self.rng.random() < 0.25, **options)
            channel.expected.append((transfer, messages))
        for transfer in flow.requests:
            yield lambda transfer=transfer: transfer.done
        if sending and channel.last_act:
            self.leave_at_once(flow, channel.last_act)
            return
        yield self.pause(4)
        if not flow.closed:
            self.note("flow", flow.label, "sender" if sending else "receiver", "closes")
            flow.close(release=self.rng.random() < 0.5)

    def leave_at_once(self, flow, act):
        """The sends have succeeded, perhaps on the NIC's word alone, so the receives must too."""
        self.note("flow", flow.label, "sender", act)
        if act == "abort":
            flow.abort(7, "done")
        if act in ("shutdown", "kill"):
            getattr(flow.host, act)()
            self.spawn(iter([lambda: flow.host.gone]))
        else:
            flow.close()

    def naps(self, channel):
        """Stops the receiver when the last buffer's CTS is on its way, while its NIC works on."""
        yield (
            lambda: (
                channel.sender_finished
                or (
                    False in channel.ends
                    and len(channel.ends[False].requests) == len(channel.receives)
                )
            )
        )
        for _ in range(4):
            yield self.rng.randint(1, self.rtt_ns)
            channel.receiver.stop()
            yield self.rng.randint(1, 30 * self.rtt_ns)
            channel.receiver.resume()

    def send_ready(self, transfer, unready_bytes):
        while unready_bytes:
            yield self.rng.randint(0, 3 * self.rtt_ns)
            unready_bytes = self.rng.choice([0, self.rng.randint(0, unready_bytes)])
            transfer.send_ready(unready_bytes)

    def send_side(self, channel, handle):
        try:
            yield self.pause(4)
            try:
                flow = channel.sender.connect(handle)
            except CoreError as error:
                if error.code == Status.CANCELLED and channel.excuses >= LOST_PEER:
                    return  # its engine is shutting down
                raise
            self.note("flow", flow.label, channel.sender.number, "to", channel.receiver.number)
            yield from self.play(channel, flow, True)
        finally:
            channel.sender_finished = True

    def receive_side(self, channel, listener):
        accepted = []

        def ready():
            flow = listener.accept()
            accepted.extend([flow] if flow else [])
            return accepted or channel.sender_finished

        yield self.pause(4)
        if not (channel.excuses and self.rng.random() < 0.05):
            yield ready
        listener.close()
        for flow in accepted:
            yield from self.play(channel, flow, False)

    def fate(self, channel, sending):
        yield self.rng.randint(0, self.rng.choice([5 * self.rtt_ns, self.storm_ns]))
        flow = channel.ends.get(sending)
        if flow is None or flow.closed:
            return
        fate = self.rng.choice(FATES)
        self.note("flow", flow.label, "sender" if sending else "receiver", fate)
        pending = [transfer for transfer in flow.requests if not transfer.done]
        if fate == "abort":
            flow.abort(7, "why " * self.rng.choice([1, 200]))
        elif fate == "deregister":
            flow.host.deregister(flow.label)
        elif fate != "release":
            flow.close(release=fate != "close")
        elif pending:
            self.rng.choice(pending).release()
        assert all(transfer.done for transfer in pending), f"a request outlived {fate}"

    def share_memory(self, host, session, peer, peer_session):
        """Opens the peer's end of a mailbox and then the host's, perhaps in mid-transfer."""
        rng = self.rng
        memory = SharedMemory(
            host,
            peer,
            rng.choice([4096, 1 << 16]),
            can_pull=rng.random() < 0.8,
            refusals_percent=rng.choice([0, 30]),
        )
        ends = [(1, peer, peer_session), (0, host, session)][host is peer :]
        for side, opener, its_session in ends:
            yield self.pause(8)
            yield lambda opener=opener: opener.gone or not opener.stopped
            self.note("host", opener.number, "opens a mailbox")
            if opener.gone or not memory.open(side, its_session):
                return

    def meet_newcomers(self):
        running = {f"host{host.number}": host for host in self.hosts if not host.gone}
        for host in running.values():
            for session, peer_session, name in host.take_newcomers():
                peer = running.get(name)
                if peer and host.number <= peer.number and self.rng.random() < self.sharing:
                    self.spawn(self.share_memory(host, session, peer, peer_session))

    def lose_port(self, host):
        """Cuts a port, or has its wire die. Where rails are isolated, all hosts keep the first."""
        yield self.rng.randint(0, self.storm_ns)
        index = self.rng.randrange(self.isolated_rails, len(host.numbers))
        self.note("host", host.number, "loses port", index)
        self.maimed.add(host.numbers[index])
        if self.rng.random() < 0.5:
            host.fail_port(index)
        else:
            self.net.plug(host.numbers[index], False)

    def misfortune(self, victim, neighbour):
        yield self.rng.randint(0, self.storm_ns)
        yield lambda: not victim.stopped
        misfortune = self.rng.choice(["kill", "shutdown", "none"])
        self.note("host", victim.number, misfortune)
        if misfortune == "none":
            return
        getattr(victim, misfortune)()
        yield lambda: victim.gone
        if self.rng.random() < 0.7:
            heir = self.add_host(number=victim.number)
            yield lambda: not (heir.stopped or neighbour.stopped)
            self.add_channel(*self.rng.sample([heir, neighbour], 2))

    def weather(self):
        rng, net = self.rng, self.net
        spines = range(len(net.ports(0)["spines"]))
        while net.now_ns < self.storm_ns:
            faults = {
                "drop": rng.choice([0, 0.01, 0.1, 0.3, 0.6]),
                "duplicate": rng.choice([0, 0.02, 0.3]),
                "mark": rng.choice([0, 0, 0.1, 1]),
                "delay": rng.choice([0, 0.05, 0.5]),
                "delay_ns": rng.choice([1, 5, 100]) * self.rtt_ns,
                "dead_spines": [spine for spine in spines if rng.random() < 0.15],
                "largest_bytes": rng.choice([0] * 9 + [600]),
            }
            net.set_faults(**faults)
            host = rng.choice(self.hosts)
            number = rng.choice(host.numbers)
            trouble = rng.choice(["sever", "sever", "unplug", "hold", "stop", "none", "none"])
            self.note(faults, trouble, number)
            if trouble == "sever":
                net.sever(number, rng.sample(range(64), rng.choice([8, 32, 60])))
            if trouble == "unplug":
                net.plug(number, False)
            if trouble == "hold":
                net.hold(number, rng.randint(1, self.storm_ns))
            if trouble == "stop":
                host.stop()
            yield rng.randint(1, self.storm_ns // 3)
            net.sever(number, [])
            net.plug(number, number not in self.maimed)
            net.hold(number, 0)
            host.resume()
        self.note("healed")
        net.set_faults()

    # ---- Running

    def spawn(self, actor, host=None):
        self.waiters.append((lambda: True, actor, host))

    def wake_waiters(self):
        """Gives a turn to each actor that can take one, and says whether any did."""
        waiters, self.waiters, woke = self.waiters, [], False
        for condition, actor, host in waiters:
            if host is not None and host.gone:
                actor.close()
                woke = True
            elif (host is not None and host.stopped) or not condition():
                self.waiters.append((condition, actor, host))
            else:
                woke = True
                self.advance(actor, host)
        return woke

    def advance(self, actor, host):
        for wish in actor:
            if callable(wish):
                if not (host is not None and wish()):
                    self.waiters.append((wish, actor, host))
                    return
            elif wish > 0:
                entry = (self.net.now_ns + wish, next(self.order), actor, host)
                heapq.heappush(self.sleepers, entry)
                return

    def run(self, deadline_ns=3 * TIMEOUT_NS):
        self.cast()
        while True:
            if self.sharing:
                self.meet_newcomers()
            while self.wake_waiters():
                pass
            if not self.sleepers and not self.waiters:
                break
            assert self.net.now_ns < deadline_ns, f"never finished: {self.unfinished()}"
            self.net.step(self.sleepers[0][0] if self.sleepers else deadline_ns)
            while self.sleepers and self.sleepers[0][0] <= self.net.now_ns:
                self.spawn(*heapq.heappop(self.sleepers)[2:])
        self.note("finished")
        for channel in self.channels:
            self.check(channel)
        survivors = [host for host in self.hosts if not host.gone]
        for host in survivors:
            for name, peer in host.peers.items():
                # One sample that is too short would make every later one look like congestion.
                least_ns = 5 * self.cluster.speed.delay_ns * (name != f"host{host.number}")
                assert not 0 < peer["base_rtt_ns"] < least_ns, f"{name}: {peer}"
        # If its own ACK was lost and the peer then died, a NIC holds a chunk until it gives up.
        nic_ns = NIC_TRIES * NIC_RETRY_MAX_RTTS * self.rtt_ns
        self.cluster.assert_idle(*survivors, within_ns=2 * TIMEOUT_NS + nic_ns)

    def unfinished(self):
        return [
            (transfer.flow.label, "send" if transfer.sending else "recv", messages)
            for channel in self.channels
            for transfer, messages in channel.expected
            if not transfer.done and not transfer.flow.host.gone
        ]

    def check(self, channel):
        if not channel.excuses:
            assert len(channel.expected) == len(channel.sends) + len(channel.receives)
        for transfer, messages in channel.expected:
            oversize = any(length > capacity for _, length, capacity in messages)
            status = Status.TOO_LARGE if oversize else Status.OK
            what = f"flow {transfer.flow.label}, {messages}: {transfer.status} {transfer.error}"
            assert transfer.status in {status, *channel.excuses}, what
            if transfer.status == Status.OK and not transfer.sending:
                assert transfer.sizes == [length for _, length, _ in messages], what
            if not channel.excuses:
                # Recovery must come from probing, not from some long timeout.
                assert transfer.done_ns < 4 * self.storm_ns + TIMEOUT_NS / 4, f"late: {what}"


def run_seed(seed, trace=False, **overrides):
    chaos = Chaos(seed, trace, **overrides)
    try:
        chaos.run()
    except (AssertionError, CoreError) as error:
        replay = f"PYTHONPATH=tests .venv/bin/python -m core.chaos {seed} --trace"
        raise AssertionError(f"seed {seed}: {error}\nreplay: {replay}") from error
    return chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds to run")
    parser.add_argument("--trace", action="store_true", help="print every call and packet")
    arguments = parser.parse_args()
    failures = 0
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        try:
            run_seed(seed, arguments.trace)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{arguments.count - failures} of {arguments.count} seeds passed")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
