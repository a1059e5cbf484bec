"""When the RDMA wires say that a packet came or left, beside when the stand-in knows it did."""

import time

import pytest

from nccl.contract.connections import until
from support.extension import needs_build
from wire.nics import on
from wire.probes import open_pair, probe, wait_for

pytestmark = needs_build

PAUSE = 0.02  # seconds for which a completion waits to be read
ERROR_NS = 20_000  # allowed in a timestamp, whatever the pause
READING_INTERVAL = 0.011  # seconds; a little more than the wire's
SECOND_TICKS = 156_250_000
KINDS = ["datagram", "chunk", "departed"]


class Link:
    """Makes one completion at a time, of one kind, and has it read late."""

    def __init__(self, rig, kind="datagram", **settings):
        self.kind, self.pipe = kind, int(kind == "chunk")
        wire = "direct" if self.pipe else "ud"
        self.sender, self.receiver = open_pair(self.pipe, wire=wire, **settings)
        self.reader = self.sender if kind == "departed" else self.receiver
        self.nic = rig.verbs.nics[kind != "departed"]
        self.settle()

    def settle(self):
        """Lets the wire take enough readings to learn the clock's rate."""
        for _ in range(10):
            time.sleep(READING_INTERVAL)
            self.reader.poll()

    def late_event(self, pause=PAUSE, meanwhile=lambda: None):
        """Returns the event, and its true time."""
        self.sender.poll()
        self.watched_ns = time.monotonic_ns()
        self.reader.poll()
        before = self.nic.completions
        self.sender.send(self.receiver, 0, self.pipe, is_data=self.kind == "departed")
        until(lambda: self.nic.completions > before)
        time.sleep(pause)
        meanwhile()
        self.resumed_ns = time.monotonic_ns()
        (event,) = wait_for(self.reader, self.kind)
        assert event.time_ns <= time.monotonic_ns()
        return event, self.nic.completed_ns

    def check_true_time(self, pause=PAUSE):
        event, true_ns = self.late_event(pause)
        assert event.doubt_ns == 0
        assert abs(event.time_ns - true_ns) < ERROR_NS

    def check_time_of_reading(self, pause=PAUSE, meanwhile=lambda: None):
        event, true_ns = self.late_event(pause, meanwhile)
        assert event.time_ns >= self.resumed_ns
        assert self.watched_ns <= event.time_ns - event.doubt_ns <= true_ns


@pytest.mark.parametrize("kind", KINDS)
@on("mlx5", "infiniband")
def test_paused_reader__gets_the_true_time_from_the_nic(rig, kind):
    link = Link(rig, kind)
    assert link.reader.description.endswith(", NIC timestamps")
    link.check_true_time()


@pytest.mark.parametrize("kind", KINDS)
@on("bnxt_re")
def test_paused_reader__without_timestamps_is_in_doubt_since_it_last_looked(rig, kind):
    link = Link(rig, kind)
    assert link.reader.description.endswith(", no NIC timestamps")
    link.check_time_of_reading()


@pytest.mark.parametrize("lack", ["extended", "clock_hidden", "real_time_only", "setting"])
@on("mlx5")
def test_unusable_timestamps__are_done_without(rig, lack):
    if lack != "setting":
        setattr(rig.verbs.nics[1], lack, lack != "extended")
    link = Link(rig, "chunk", timestamps="off" if lack == "setting" else "on")
    assert link.reader.description.endswith(", no NIC timestamps")
    link.check_time_of_reading()
    del link
    assert rig.verbs.nics[1].queues == 0


@on("bnxt_re")
def test_sleep__is_not_doubt_but_the_time_since_waking_is(rig):
    link = Link(rig)
    link.reader.set_asleep(True)
    assert link.late_event()[0].doubt_ns == 0

    def wake_and_linger():
        link.woke_ns = time.monotonic_ns()
        link.reader.set_asleep(False)
        time.sleep(PAUSE)

    event, _ = link.late_event(meanwhile=wake_and_linger)
    assert PAUSE * 1e9 <= event.doubt_ns <= event.time_ns - link.woke_ns


@on("bnxt_re")
def test_busy_queue__bounds_the_doubt_although_it_is_never_empty(rig):
    far, batch, began_ns = rig.verbs.nics[1], 128, []
    far.max_qp_wr = 256  # so that its CQ holds about four batches
    sender, receiver = open_pair(wire="ud")
    for _ in range(16):
        began_ns.append(time.monotonic_ns())
        expected = far.completions + batch
        for number in range(batch):
            sender.send(receiver, number)
        until(lambda expected=expected: sender.poll() or far.completions == expected)
        event = wait_for(receiver, "datagram", batch)[0]
        assert event.time_ns - event.doubt_ns <= began_ns[-1]
    assert event.time_ns - event.doubt_ns > began_ns[4]


@pytest.mark.parametrize("ppm", [-1000, 1000])
@on("mlx5")
def test_drift__is_followed(rig, ppm):
    rig.verbs.nics[1].clock_ppm = ppm
    Link(rig).check_true_time(pause=0.1)  # in which the clocks move 100 microseconds apart


@on("mlx5")
def test_slow_reads_of_the_clock__do_not_move_the_times(rig):
    link = Link(rig)
    link.nic.clock_read_microseconds = 2000
    link.check_true_time()
    link.check_true_time()


@on("mlx5")
def test_wrap__of_the_nics_counter_goes_unnoticed(rig):
    far = rig.verbs.nics[1]
    probe(1)  # so that building it is over before the clock is set
    far.clock_bits, far.clock_set_ns = 40, time.monotonic_ns() + 400_000_000
    link = Link(rig)
    while time.monotonic_ns() < far.clock_set_ns + 2 * PAUSE * 1e9:
        link.check_true_time()
    link.check_true_time()


@pytest.mark.parametrize("step", [SECOND_TICKS // 200, -SECOND_TICKS // 200, 1 << 61])
@on("mlx5")
def test_stepped_clock__is_not_believed_until_it_is_steady_again(rig, step):
    link = Link(rig)
    link.check_time_of_reading(meanwhile=lambda: setattr(link.nic, "clock_ticks", step))
    link.settle()
    link.check_true_time()


@pytest.mark.parametrize("error", [100 * SECOND_TICKS, -100 * SECOND_TICKS, 1 << 62])
@on("mlx5")
def test_senseless_timestamps__count_as_absent(rig, error):
    link = Link(rig)
    link.nic.timestamp_error = error
    link.check_time_of_reading()
    link.nic.timestamp_error = 0
    link.check_true_time()


@on("mlx5")
def test_senseless_timestamps__are_logged_if_they_last(rig):
    link, output = Link(rig), rig.folder / "output.txt"
    link.nic.timestamp_error = 100 * SECOND_TICKS
    words = "fake1: the NIC's timestamps disagree with this host's clock"
    until(lambda: link.check_time_of_reading(pause=0) or words in output.read_text())


@on("mlx5")
def test_clock__is_read_seldom_however_often_the_wire_is_polled(rig):
    far, end = rig.verbs.nics[1], probe(1)
    reads, began = far.clock_reads, time.monotonic()
    while far.clock_reads < reads + 10:
        end.poll()
    assert time.monotonic() - began > 0.02  # a reading is up to three reads, every 10 ms
