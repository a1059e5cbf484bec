"""What calls cost while they wait their turn, and while they copy."""

import queue
import time
from functools import partial
from pathlib import Path

import numpy as np

from support.ranks import TIMEOUT, eventually, fork, run_job


def address_space_mib():
    return int(Path("/proc/self/statm").read_text().split()[0]) >> 8


def test_queued_calls__share_scratch():
    queued = fork.Event()

    def body(comm):
        array, out = np.ones(3 << 18, np.float32), np.empty(1 << 18, np.float32)
        comm.reduce_scatter(array, out=out)
        assert comm.rank == 0 or queued.wait(TIMEOUT)
        before = address_space_mib()
        works = [comm.ireduce_scatter(array, out=out) for _ in range(40)]
        grown = address_space_mib() - before
        queued.set()
        assert (works[-1].wait() == 3).all()
        return grown

    assert run_job(body, 3)[0] < 20


def test_queued_calls__open_their_flows_before_their_turn():
    """Among 6 ranks, those 3 apart have no flow at first."""
    connected = fork.Event()

    def body(comm):
        def has_opposite():
            return any(peer["rank"] == (comm.rank + 3) % 6 for peer in comm.stats()["peers"])

        assert comm.rank == 0 or connected.wait(TIMEOUT)
        first = comm.ibarrier()
        assert comm.rank != 0 or not has_opposite()
        second = comm.iall_to_all(np.full(6, comm.rank))
        eventually(has_opposite)
        assert comm.rank != 0 or not first.test()
        connected.set()
        return second.wait().tolist()

    assert run_job(body, 6) == [[*range(6)]] * 6


def test_queued_messages__cost_time_in_proportion_and_keep_their_order():
    def seconds(comm, count):
        began, done = time.process_time(), queue.SimpleQueue()
        slots = np.zeros((count, 1), np.int64)
        for index in range(count):
            work = comm.irecv(slots[index], 0, index % 500)
            work.add_done_callback(partial(lambda index, _: done.put(index), index))
        for tag in reversed(range(500)):
            for index in range(tag, count, 500):
                comm.isend(np.array([index]), 0, tag)
        assert {done.get(timeout=TIMEOUT) for _ in range(count)} == set(range(count))
        assert (slots.ravel() == np.arange(count)).all()
        return time.process_time() - began

    few, many = run_job(lambda comm: (seconds(comm, 1000), seconds(comm, 16_000)), 1)[0]
    assert many < 16 * 5 * few


def test_own_block__is_copied_after_the_call_returns_and_lets_others_by():
    def body(comm):
        array = np.arange(16 << 20)
        out = np.zeros_like(array)
        # A thread that starts the call and looks at once could be descheduled, but not every time.
        for _ in range(20):
            out[-1] = 0
            work = comm.iall_to_all(array, out)
            comm.barrier(priority="high")
            overtaken = out[-1] == 0
            eventually(lambda: out[-1] != 0)
            assert np.array_equal(work.wait(), array)
            if overtaken:
                return True
        return False

    assert run_job(body, 1) == [True]
