"""What `direct` promises the core of its pipes: their sizes, and the order and truth of reports."""

import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import uccl_py
from nccl.contract.connections import carry, drive, until
from support.extension import needs_build
from wire.nics import DIRECT, endpoint, on
from wire.probes import of_kind, open_pair, probe, wait_for

pytestmark = needs_build

BATCH = 64  # the completions that the wire takes at once
HELLO, WELCOME, RESET, CONTROL = range(1, 5)
CTS, CLOSE, FENCE = 3, 7, 10


def header(kind):
    return struct.pack("<BB24x", 3, kind)


def control(*frames, echoes=2):
    """A control packet with two echoes and a SACK word. Its filling looks like Close frames."""
    fill = bytes([CLOSE])
    start = header(CONTROL) + fill * 47 + bytes([echoes, 1]) + fill * (2 * 10 + 8 + 4)
    return start + b"".join(struct.pack("<BxH8x", kind, 20) + fill * 20 for kind in frames)


ENDING = {
    "hello": header(HELLO),
    "welcome": header(WELCOME),
    "reset": header(RESET),
    "close": control(CTS, CLOSE),
}
ORDINARY = {
    "ack": control()[:-4],
    "frames": control(CTS, FENCE),
    "cut-header": header(RESET)[:-1],
    "cut-frame": control(CLOSE)[:-21],
    "too-many-echoes": control(CLOSE, echoes=255),
}


class Store(dict):
    set = dict.__setitem__

    def get(self, key):
        until(lambda: key in self)
        return self[key]


def released(sender):
    sender.poll()
    return sum(event.number for event in of_kind(sender, "released"))


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, {}),
        ({"chunk_bytes": "1M"}, {"chunk_bytes": 1 << 20}),
        ({"chunk_bytes": 5000}, {"chunk_bytes": 4992, "copy_bytes": 4992}),
        ({"qps_per_peer": 1}, {"pipe_depth": 255}),
        ({"qps_total": 65536}, {}),  # the NIC's share is less
    ],
)
@on("mlx5")
def test_sizes__cover_a_host_that_is_a_millisecond_late(rig, settings, changes):
    end = probe(0, **settings)
    usual = {"chunk_bytes": 65536, "copy_bytes": 16384, "pipe_chunks": 2048, "pipe_capacity": 8192}
    assert end.sizes == usual | {"pipe_depth": 63, "pipes_total": 16384} | changes
    assert rig.verbs.nics[0].srq_wrs == 4096


@pytest.mark.parametrize(("mebibytes", "copy_bytes"), [(64, 16384), (8, 8192), (2, 4096)])
@on("mlx5")
def test_sizes__a_memlock_limit_shrinks_slots_but_not_registered_chunks(rig, mebibytes, copy_bytes):
    os.environ["FAKE_VERBS_MEMLOCK"] = str(mebibytes << 20)
    end = probe(0)
    sizes, slots = end.sizes, rig.verbs.nics[0].srq_wrs
    assert (sizes["chunk_bytes"], sizes["copy_bytes"]) == (65536, copy_bytes)
    assert sizes["pipe_capacity"] == 2 * slots == 4 * sizes["pipe_chunks"]
    assert mebibytes << 16 < (slots + sizes["pipe_chunks"]) * copy_bytes < mebibytes << 18


@pytest.mark.parametrize("mebibytes", [8, 2])
@on("mlx5")
def test_sizes__few_slots_make_short_send_queues(rig, mebibytes):
    os.environ["FAKE_VERBS_MEMLOCK"] = str(mebibytes << 20)
    sizes = probe(0).sizes
    assert sizes["pipe_depth"] == max(sizes["pipe_chunks"] // 4 - 1, 7)


@pytest.mark.parametrize("name", [*ENDING, *ORDINARY])
@on(*DIRECT)
def test_order__all_acknowledged_chunks_come_first_if_a_datagram_may_end_a_flow(rig, name):
    far, count = rig.verbs.nics[1], 200  # several of the wire's batches
    sender, receiver = open_pair(1, qps_per_peer=1)
    for number in range(count):
        sender.send(receiver, number, pipe=1)
    until(lambda: released(sender) == count)
    before = far.completions
    sender.send_datagram(receiver, (ENDING | ORDINARY)[name])
    until(lambda: far.completions > before)
    receiver.poll()
    *chunks, last = receiver.events
    assert last.kind == "datagram"
    assert [chunk.number for chunk in chunks] == list(range(count if name in ENDING else BATCH))


@on(*DIRECT)
def test_order__a_release_does_not_overtake_an_earlier_datagram(rig):
    near = rig.verbs.nics[0]
    sender, receiver = open_pair(1)
    receiver.send(sender, 0)
    until(lambda: receiver.poll() or sender.poll() or sender.events)
    sender.events.clear()
    before = near.completions
    receiver.send(sender, 1)
    until(lambda: near.completions == before + 1)
    sender.send(receiver, 2, pipe=1)
    until(lambda: near.completions == before + 2)
    sender.poll()
    assert [event.kind for event in sender.events] == ["datagram", "released"]


@on("mlx5")
def test_refusal__counts_the_chunks_whose_release_is_still_to_be_reported(rig):
    near = rig.verbs.nics[0]
    sender, receiver = open_pair(1)
    before = near.completions
    for number in range(4):
        sender.send(receiver, number, pipe=1, bad_write=number == 3)
    until(lambda: near.completions >= before + 4)
    sender.poll()
    reports = [(event.kind, event.number) for event in sender.events]
    assert reports == [("refused", 3), ("broke", 0), ("released", 3)]


@on("mlx5")
def test_goodbye__opens_no_pipe(rig):
    """Among 6 ranks, those 3 apart have no flow."""
    store = Store()
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        ends = [stack.enter_context(endpoint(rank % 2)) for rank in range(6)]

        def join(rank):
            return uccl_py.Communicator.from_store(store, rank, 6, endpoint=ends[rank])

        def pipes_opened():
            return sorted(peer["pipes_opened"] for peer in ends[0].stats()["peers"])

        comms = [stack.enter_context(comm) for comm in pool.map(join, range(6))]
        until(lambda: pipes_opened() == [1] * 4)
        comms[0].close()
        time.sleep(0.2)  # for any pipe that was asked for to be made
        assert pipes_opened() == [0] + [1] * 4


@on(*DIRECT)
def test_order__a_close_does_not_overtake_a_message_that_a_paused_receiver_holds(rig):
    far, near_net = rig.verbs.nics[1], rig.net(0)
    os.environ["NCCL_IB_HCA"] = "=fake1"
    sender, receiver = rig.connect(near_net, rig.net(1))
    carry(sender, receiver, bytes(20_000))
    message = rig.random.randbytes(20_000)
    receiver.receive(receiver.buffer(0, len(message)))
    receiver.step()
    far.paused = 1
    sender.put(0, message)
    drive(sender)  # the NIC's acknowledgement is enough
    until(lambda: far.pausing)
    before = far.completions
    sender.close()
    until(lambda: far.completions > before)
    far.paused = 0
    drive(receiver)
    assert receiver.holds(0, message, len(message))


@on(*DIRECT)
def test_release__waits_for_the_peers_nic_and_never_follows_a_failure(rig):
    far = rig.verbs.nics[1]
    sender, receiver = open_pair(1)
    sender.send(receiver, 0, pipe=1)
    until(lambda: released(sender) == 1)
    far.held_spines = 0b1111
    for number in range(1, 10):
        sender.send(receiver, number, pipe=1)
    assert released(sender) == 1
    far.host_blocked, far.held_spines = 1, 0
    until(lambda: sender.poll() or of_kind(sender, "broke"))
    assert released(sender) == 1


@on(*DIRECT)
def test_full_srq__only_delays_chunks_for_however_long(rig):
    far = rig.verbs.nics[1]
    far.max_qp_wr = 128
    sender, receiver = open_pair(1, qps_per_peer=1, retry_count=0)
    slots, count = far.srq_wrs, receiver.sizes["pipe_capacity"]
    for number in range(count):
        sender.send(receiver, number, pipe=1)
    until(lambda: far.rnr_naks > 20)  # any limit on retries would be below 7
    until(lambda: released(sender) >= slots)
    assert released(sender) == slots < count
    assert [chunk.number for chunk in wait_for(receiver, "chunk", count)] == list(range(count))
    until(lambda: released(sender) == count)
    assert not of_kind(sender, "broke")


@on("mlx5")
def test_many_pipes__fill_every_send_slot_and_are_told_apart(rig):
    pipes = range(1, 2049)
    sender, receiver = open_pair(len(pipes))
    for pipe in pipes:
        sender.send(receiver, pipe, pipe=pipe)
    until(lambda: rig.verbs.nics[1].srq_wrs == 4096 - len(pipes))
    assert {(chunk.pipe, chunk.number) for chunk in wait_for(receiver, "chunk", len(pipes))} == {
        (pipe, pipe) for pipe in pipes
    }
    until(lambda: released(sender) == len(pipes))


@on("mlx5")
def test_priority__first_pipes_go_before_others_and_the_shared_qp_before_both(rig):
    near = rig.verbs.nics[0]
    sender, receiver = open_pair()
    near.command_microseconds = 20_000
    for pipe in range(1, 101):
        sender.command("create", pipe, receiver, first=pipe > 50)
    near.refuse_inline = 1
    sender.send(receiver, 0)  # which breaks the shared QP
    near.refuse_inline = 0
    until(lambda: sender.poll() or sender.send(receiver, 1) or receiver.poll() or receiver.events)
    assert near.rc_qps < 25
    near.command_microseconds = 0
    order = [event.pipe for event in wait_for(sender, "done", 100)]
    assert order.index(100) < order.index(25)
