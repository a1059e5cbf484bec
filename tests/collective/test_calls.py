"""Every call of a communicator against NumPy, among real processes."""

import queue
import random
import sys

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, fork, job_outcomes, run_job
from support.reductions import DTYPES, OPS, exact_values, reference
from uccl_scheduler import ALGORITHMS

EVERY = [(name, each) for name, names in ALGORITHMS.items() for each in names if name != "barrier"]
REDUCING = ("all_reduce", "reduce", "reduce_scatter")


def check(comm, collective, algorithm, count, dtype, op="sum", root=0, in_place=False):
    rank, size = comm.rank, comm.world_size
    blocks = size if collective in ("reduce_scatter", "all_to_all", "scatter") else 1
    inputs = [exact_values(each, count * blocks, dtype) for each in range(size)]
    array, own = inputs[rank].copy(), slice(rank * count, (rank + 1) * count)
    options = {"algorithm": algorithm}
    if collective in REDUCING:
        options["op"] = op
        expected = reference(inputs, op)[own if blocks > 1 else slice(None)]
    elif collective in ("broadcast", "scatter"):
        expected = inputs[root][own if blocks > 1 else slice(None)]
    else:
        expected = np.concatenate([each[own] if blocks > 1 else each for each in inputs])
    if collective in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = root
    if collective != "broadcast":
        options["out"] = np.ones_like(expected)
    if in_place and collective in ("all_gather", "gather"):
        options["out"][own] = array
        array = options["out"][own]
    elif in_place and collective not in ("broadcast", "all_to_all"):
        options["out"] = array[own] if blocks > 1 else array
    result = getattr(comm, collective)(array, **options)
    where = collective, algorithm, count, dtype, op, root, in_place
    if collective in ("reduce", "gather") and rank != root:
        assert result is None, where
    else:
        assert np.array_equal(result, expected), where
    if not in_place and collective != "broadcast":
        assert array.tobytes() == inputs[rank].tobytes(), where


@pytest.mark.usefixtures("each_carrier")
def test_every_collective_type_and_op():
    def body(comm):
        for collective, algorithm in EVERY:
            for dtype in DTYPES:
                for op in OPS if collective in REDUCING else ["sum"]:
                    check(comm, collective, algorithm, 131, dtype, op, root=1)

    run_job(body, 3)


@pytest.mark.parametrize(("size", "stagger"), [(1, True), (2, True), (4, False), (7, True)])
def test_random_calls(size, stagger):
    def body(comm):
        rng = random.Random(size)
        for collective, algorithm in 3 * EVERY:
            count = int(10 ** rng.uniform(0, 5)) - 1
            dtype, op, root = rng.choice(DTYPES), rng.choice([*OPS]), rng.randrange(size)
            if op == "prod" and size > 4:  # the product would be rounded
                op = "max"
            check(comm, collective, algorithm, count, dtype, op, root, rng.random() < 0.5)

    run_job(body, size, stagger=stagger)


@pytest.mark.parametrize("stagger", [True, False])
def test_plans_that_follow_a_topology_and_reuse_scratch(tmp_path, stagger):
    path = tmp_path / "topology.yaml"
    path.write_text("version: 1\nrate: 10M\nlatency: 1 us\nracks: [{hosts: 127.0.0.1}]\n")

    def body(comm):
        for collective, algorithm in EVERY:
            if collective in REDUCING:
                check(comm, collective, algorithm, 100_001, np.dtype(np.int64), in_place=stagger)

    run_job(body, 4, topology=str(path), stagger=stagger, wire="udp")


def test_all_to_all__uneven():
    counts = np.array([[0, 3, 70_000], [5, 1, 0], [200_000, 9, 2]])
    finished = fork.Barrier(3)

    def body(comm):
        sends, receives = counts[comm.rank], counts[:, comm.rank]
        array = np.repeat(10 * comm.rank + np.arange(3), sends)
        result = comm.all_to_all(array, None, sends, receives)
        assert np.array_equal(result, np.repeat(10 * np.arange(3) + comm.rank, receives))
        finished.wait(TIMEOUT)
        with pytest.raises(uccl_py.MismatchError, match="what one rank sends must be"):
            comm.all_to_all(array, None, sends, receives + (np.arange(3) != comm.rank))

    run_job(body, 3)


@pytest.mark.usefixtures("each_carrier")
def test_work__many_at_once_of_every_priority():
    def body(comm):
        done = queue.Queue()
        priorities = 4 * ["low", "normal", "high"]
        works = [
            comm.iall_reduce(np.full(9 ** (index % 7), index), priority=priority)
            for index, priority in enumerate(priorities)
        ]
        for work in works:
            work.add_done_callback(done.put)
        assert {done.get(timeout=TIMEOUT) for _ in works} == set(works)
        assert all(work.test() for work in works)
        assert [set(work.wait()) for work in works] == [{3 * i} for i in range(len(works))]

    run_job(body, 3)


def test_callbacks__carry_on_after_one_that_exits():
    def body(comm):
        done = queue.Queue()
        for callback in (sys.exit, done.put):
            work = comm.irecv(bytearray(1), 0)
            work.add_done_callback(callback)
            comm.send(b"x", 0)
        assert done.get(timeout=TIMEOUT) is work

    run_job(body, 1)


def test_work__can_be_waited_for_again_after_a_timeout():
    timed_out = fork.Event()

    def body(comm):
        assert comm.rank == 0 or timed_out.wait(TIMEOUT)
        work = comm.iall_reduce(np.ones(5))
        if comm.rank == 0:
            with pytest.raises(uccl_py.WaitTimeoutError, match="all_reduce did not finish"):
                work.wait(0.05)
            timed_out.set()
        return work.wait().tolist()

    assert run_job(body, 2) == [[2] * 5] * 2


@pytest.mark.usefixtures("each_carrier")
def test_messages__match_by_tag_between_ranks_that_are_not_neighbours():
    def body(comm):
        if comm.rank == 0:
            sends = [comm.isend(np.full(1000 * tag, tag), 3, tag) for tag in (1, 2)]
            assert [send.wait() for send in sends] == [8000, 16000]
        elif comm.rank == 3:
            for tag in (2, 1):
                array = np.zeros(2000, np.int64)
                assert comm.recv(array, 0, tag) == 8000 * tag
                assert array.sum() == 1000 * tag**2
        comm.barrier()

    run_job(body, 6)


@pytest.mark.usefixtures("each_carrier")
def test_abort__fails_the_work_of_every_rank():
    joined = fork.Barrier(4)

    def body(comm):
        joined.wait(TIMEOUT)
        if comm.rank == 2:
            comm.abort("for a test")
        with pytest.raises(uccl_py.PeerError, match=r"rank 2 aborted.*for a test"):
            comm.iall_gather(np.ones(3)).wait()
        joined.wait(TIMEOUT)

    run_job(body, 4)


def test_ranks_that_would_plan_differently__are_refused():
    for error in job_outcomes(lambda comm: None, 2, settings=lambda rank: {"stagger": rank == 0}):
        assert isinstance(error, uccl_py.MismatchError)
        assert "rank 1 has off for UCCL_PY_STAGGER" in str(error)
