"""What small messages and new peers have to wait for. These count work, and never time it."""

import errno
import time

from nccl.contract.connections import connect, drive, finish, until
from soft_roce.rig import open_flow, transfer
from support.fake_verbs import GpuMemory
from uccl_bench.nccl.proxy_emulator.net import CUDA, Buffer
from wire.nics import LONG_QP_TIMEOUT, endpoint, on


@on()
def test_inline__small_datagrams_go_inside_their_work_requests(rig):
    nic = rig.verbs.nics[0]
    with endpoint(0) as sender, endpoint(1) as receiver:
        flow = open_flow(receiver, sender)
        sent, inline = nic.datagrams, nic.inline_datagrams
        for _ in range(20):
            transfer(flow, 8)
        # With less than 188 bytes of room, only bare acknowledgements fit.
        share = 0.9 if nic.max_inline >= 188 else 0
        assert nic.inline_datagrams - inline > share * (nic.datagrams - sent)


@on("mlx5")
def test_inline__a_nic_without_it_still_works(rig):
    rig.verbs.nics[0].max_inline = 0
    with endpoint(0) as both:
        transfer(open_flow(both, both), 100_000)
    assert rig.verbs.nics[0].inline_datagrams == 0


@on("mlx5")
def test_flusher__is_ready_before_the_first_flush(rig):
    nic, receiver, memory = rig.verbs.nics[0], rig.net(1), GpuMemory(4096)
    _, into = connect(rig.net(0), receiver)
    until(lambda: nic.rc_qps == 2)  # the first pipe's two ends
    time.sleep(0.2)  # for the engines to fall asleep
    target = Buffer(memory.address, 4096, 0, receiver.register(into, memory.address, 4096, CUDA))
    until(lambda: nic.rc_qps == 3)
    nic.create_error = errno.EIO
    finish([(receiver, receiver.iflush(into, [target]))])


@on("mlx5")
def test_first_pipe__is_made_ahead_of_further_pipes_to_other_peers(rig):
    with endpoint(0, qp_timeout=LONG_QP_TIMEOUT) as hub, endpoint(1) as busy, endpoint(1) as new:
        flow = open_flow(hub, busy)
        transfer(flow, 16 << 16)
        until(lambda: hub.stats()["queue_pairs"] == 1 + 16)
        rig.verbs.nics[0].command_microseconds = 60_000
        transfer(flow, 32 << 16)
        until(lambda: max(peer["pipes_opened"] for peer in hub.stats()["peers"]) == 32)
        transfer(open_flow(hub, new), 10_000)
        assert hub.stats()["queue_pairs"] < 1 + 32
        rig.verbs.nics[0].command_microseconds = 0


@on("mlx5")
def test_waking__the_progress_thread_leaves_a_post_to_the_caller_who_will_poll(rig):
    nic = rig.verbs.nics[0]
    sender, receiver = rig.connect()
    chances = taken = 0
    while chances < 10:
        time.sleep(0.01)
        receiver.receive(receiver.buffer(0, 8))
        before, began = nic.background_datagrams, time.monotonic()
        receiver.post()
        time.sleep(0.0003)
        after = nic.background_datagrams
        # After a millisecond the progress thread rightly takes over.
        if time.monotonic() - began < 0.0009:
            chances, taken = chances + 1, taken + (after > before)
        sender.put(0, bytes(8))
        drive(sender, receiver)
    assert taken <= 2
