"""Collectives that fail: every rank must raise, and say why."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, fork, job, job_outcomes, run_job


def reduce_until_it_fails(comm, count):
    array = np.zeros(count, np.float32)
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        comm.all_reduce(array)


def assert_all_name(errors, failed_rank, text=""):
    for rank, error in enumerate(errors):
        if rank != failed_rank:
            assert isinstance(error, uccl_py.PeerError), error
            assert error.rank == failed_rank, error
            assert f"rank {failed_rank} {text}" in str(error)


@pytest.mark.usefixtures("each_carrier")
@pytest.mark.parametrize(("size", "victim", "count"), [(2, 0, 2), (3, 1, 1 << 20), (8, 5, 5000)])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_killed_rank__is_named_by_every_other(size, victim, count, ending):
    def body(comm):
        comm.barrier()
        if comm.rank == victim:
            threading.Timer(0.1, os.kill, (os.getpid(), ending)).start()
        reduce_until_it_fails(comm, count)

    start = time.monotonic()
    with job(body, size, peer_timeout=2) as ranks:
        errors = [None if rank is ranks[victim] else rank.outcome() for rank in ranks]
    assert_all_name(errors, victim, "failed")
    assert time.monotonic() - start < 29, "the default timeout applied, not the setting"


@pytest.mark.usefixtures("each_carrier")
def test_killed_rank__is_named_in_a_barrier_and_ever_after():
    ready = fork.Barrier(5)

    def body(comm):
        ready.wait(TIMEOUT)
        if comm.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(uccl_py.PeerError, match="rank 3 failed"):
            comm.barrier()
        comm.all_reduce(np.zeros(1))

    assert_all_name(job_outcomes(body, 5, peer_timeout=2), 3, "failed")


def test_slow_rank__is_not_failed():
    def body(comm):
        time.sleep(3 * comm.rank)
        return comm.all_reduce(np.ones(1)).item()

    assert run_job(body, 2, peer_timeout=1.5) == [2, 2]


@pytest.mark.usefixtures("each_carrier")
def test_rank_that_leaves__is_named():
    errors = job_outcomes(lambda comm: comm.rank == 2 or comm.all_reduce(np.ones(9)), 4)
    assert_all_name(errors, 2, "closed its communicator or exited")


DISAGREEMENTS = {
    "count 101": lambda comm: comm.all_reduce(np.ones(101, np.float32)),
    "count 0": lambda comm: comm.all_reduce(np.ones(0, np.float32)),
    "count 3000000": lambda comm: comm.all_reduce(np.ones(3_000_000, np.float32)),
    "dtype int32": lambda comm: comm.all_reduce(np.ones(100, np.int32)),
    "dtype float64": lambda comm: comm.all_reduce(np.ones(50, np.float64)),
    "op max": lambda comm: comm.all_reduce(np.ones(100, np.float32), "max"),
    "called barrier": lambda comm: comm.barrier(),
}


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("difference", DISAGREEMENTS)
def test_disagreement__every_rank_raises(difference, size):
    # A failure also ends an earlier collective, on a rank that is still in it.
    ready = fork.Barrier(size)

    def body(comm):
        comm.barrier()
        ready.wait(TIMEOUT)
        array = np.ones(100, np.float32)
        call = DISAGREEMENTS[difference] if comm.rank == 1 else lambda comm: comm.all_reduce(array)
        with pytest.raises(uccl_py.MismatchError) as raised:
            call(comm)
        assert size > 2 or (array == 1).all()
        return str(raised.value)

    for text in run_job(body, size):
        assert difference in text
        assert "count 100, dtype float32 and op sum" in text
        assert "rank 1 " in text


def test_disagreement__about_the_first_call_fails_no_constructor():
    def body(comm):
        with pytest.raises(uccl_py.MismatchError):
            comm.all_reduce(np.ones(1 + comm.rank))

    for _ in range(10):
        run_job(body, 5)


def bad_calls():
    good, frozen = np.ones(8), np.ones(8)
    frozen.flags.writeable = False
    usage = uccl_py.UsageError
    return [
        (usage, "the array is read-only", (frozen,)),
        (usage, "out is read-only", (good, "sum", frozen)),
        (usage, "not C-contiguous", (np.ones(16)[::2],)),
        (usage, "not C-contiguous", (np.ones((2, 4)).T,)),
        (usage, "out is not C-contiguous", (good, "sum", np.ones(8)[::-1])),
        (usage, "dtype complex128", (np.ones(8, complex),)),
        (usage, "dtype bool", (np.ones(8, bool),)),
        (usage, "dtype object", (np.ones(8, object),)),
        (usage, "native byte order", (np.ones(8, ">f4"),)),
        (usage, "op must be one of 'sum'", (good, "mean")),
        (usage, "op must be one of 'sum'", (good, good)),
        (usage, "out must match", (good, "sum", np.ones(9))),
        (usage, "out must match", (good, "sum", np.ones(8, np.int64))),
        (usage, "out overlaps", (good[1:], "sum", good[:-1])),
        (TypeError, "must be a NumPy array, not a list", ([1.0],)),
    ]


@pytest.mark.parametrize("size", [1, 3])
def test_bad_arguments__on_every_rank_leave_the_communicator_usable(size):
    def body(comm):
        for kind, text, arguments in bad_calls():
            with pytest.raises(kind, match=text):
                comm.all_reduce(*arguments)
        return comm.all_reduce(np.ones(3)).tolist()

    assert run_job(body, size) == [[size] * 3] * size


@pytest.mark.parametrize("size", [2, 4])
def test_bad_arguments__on_one_rank_fail_the_others_while_it_idles(size):
    told = fork.Barrier(size)

    def body(comm):
        told.wait(TIMEOUT)
        array = np.ones(8)
        array.flags.writeable = comm.rank != 1
        with pytest.raises(uccl_py.UsageError if comm.rank == 1 else uccl_py.MismatchError):
            comm.all_reduce(array)
        told.wait(TIMEOUT)
        with pytest.raises(
            uccl_py.MismatchError, match="rank 1 made a call that failed on its own"
        ):
            comm.all_reduce(np.ones(8))

    run_job(body, size)


@pytest.mark.parametrize("collective", ["barrier", "all_reduce"])
@pytest.mark.usefixtures("each_carrier")
def test_ctrl_c__interrupts_and_tells_the_others(collective):
    interrupted = fork.Event()

    def body(comm):
        arguments = [np.ones(1 << 18)] if collective == "all_reduce" else []
        if comm.rank == 0:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        elif comm.rank == 2:
            assert interrupted.wait(TIMEOUT)
        getattr(comm, collective)(*arguments)

    with job(body, 3) as ranks:
        assert isinstance(ranks[0].outcome(), KeyboardInterrupt)
        interrupted.set()
        assert_all_name([None, ranks[1].outcome(), ranks[2].outcome()], 0, "was interrupted")
