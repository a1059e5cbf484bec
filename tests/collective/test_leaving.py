"""A rank that leaves in good order, and a call that is interrupted, strand nothing."""

import ctypes
import time

import numpy as np
import pytest

import uccl_py
from support.interrupts import every_instant
from support.ranks import TIMEOUT, Child, fork, job, run_job


def assert_left(work, rank):
    with pytest.raises(uccl_py.PeerError, match=f"rank {rank} closed its comm") as raised:
        work.wait(TIMEOUT / 3)
    assert raised.value.rank == rank


@pytest.mark.parametrize("how", ["close", "exit"])
@pytest.mark.usefixtures("each_carrier")
def test_leaving__is_known_to_a_rank_that_had_no_flow_with_it(how):
    """Among 6 ranks, those 3 apart have no flow."""
    gone, sent, finished = fork.Event(), fork.Event(), fork.Event()

    def body(comm):
        if comm.rank == 3 and how == "exit":
            ctypes.CDLL(None).exit(0)
        if comm.rank == 0:
            assert gone.wait(TIMEOUT)
            assert_left(comm.irecv(bytearray(1), 3), 3)
            assert_left(comm.isend(b"x", 3), 3)
            assert comm.recv(bytearray(2), 2) == 2
            assert sent.wait(TIMEOUT)  # The next line fails every call that has not ended.
            assert_left(comm.igather(np.ones(1)), 3)
        elif comm.rank == 2:
            comm.send(b"xy", 0)
            sent.set()
        if comm.rank != 3:
            finished.set() if comm.rank == 0 else finished.wait(TIMEOUT)

    with job(body, 6) as ranks:
        ranks[3].outcome()
        gone.set()
        for rank in (0, 1, 2, 4, 5):
            ranks[rank].result()


@pytest.mark.parametrize("pause", [0, 0.5])
@pytest.mark.usefixtures("each_carrier")
def test_leaving__all_at_once_while_or_before_one_rank_connects(pause):
    def body(comm):
        if comm.rank == 0:
            time.sleep(pause)
            for peer, work in enumerate([comm.irecv(bytearray(1), r) for r in range(1, 10)], 1):
                assert_left(work, peer)

    run_job(body, 10)


@pytest.mark.parametrize("blocking", [True, False])
def test_interruption__never_leaves_a_receive_that_nobody_holds(blocking):
    def attempt(interruption, endpoint):
        store = type("Store", (dict,), {"set": dict.__setitem__})()
        with uccl_py.Communicator.from_store(store, 0, 1, endpoint=endpoint) as comm:
            first, second = bytearray(1), bytearray(1)
            comm.isend(b"x", 0)
            with interruption:
                comm.recv(first, 0) if blocking else comm.irecv(first, 0)
            if not interruption.happened:
                return "done"
            first.append(0)  # This raises if its buffer is still in use.
            try:
                comm.irecv(second, 0).wait(TIMEOUT / 3)
            except uccl_py.PeerError as error:
                return str(error)
            assert second == b"x"
            return "not started"

    def main():
        with uccl_py.Endpoint() as endpoint:
            return {attempt(interruption, endpoint) for interruption in every_instant()}

    with Child(main) as child:
        aborted = "rank 0 was interrupted in a send or receive"
        assert child.result() == {"not started", aborted, "done"}


def test_interruption__while_planning_is_reported_as_an_interruption():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    ready = fork.Barrier(2)

    def body(comm):
        ready.wait(TIMEOUT)
        if comm.rank == 0:
            uccl_py._planning.uccl_scheduler.plan = interrupt
        expected = KeyboardInterrupt if comm.rank == 0 else uccl_py.PeerError
        with pytest.raises(expected) as raised:
            comm.all_reduce(np.ones(3))
        return str(raised.value)

    assert run_job(body, 2)[1] == "rank 0 was interrupted in a collective"
