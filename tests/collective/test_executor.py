"""Collectives that succeed, among real processes."""

import hashlib
import random
import time

import numpy as np
import pytest

from support.ranks import TIMEOUT, eventually, fork, has_ipv6, run_job
from support.reductions import DTYPES, OPS, exact_values, reference
from uccl_py import _native, _planning
from uccl_scheduler import Action, Area, Call, Plan, Step

INT32 = np.dtype(np.int32)


def check(comm, count, dtype=INT32, op="sum"):
    inputs = [exact_values(rank, count, dtype) for rank in range(comm.world_size)]
    expected = reference(inputs, op)
    array, out = inputs[comm.rank].copy(), np.ones(count, dtype)
    array.flags.writeable = False
    assert comm.all_reduce(array, op, out) is out
    assert np.array_equal(out, expected), (count, dtype, op)
    assert array.tobytes() == inputs[comm.rank].tobytes()
    array.flags.writeable = True
    assert comm.all_reduce(array, op) is array
    assert array.tobytes() == out.tobytes(), (count, dtype, op)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_all_reduce__any_count(size):
    counts = (0, 1, 2, 7, 129, 1001, 16384, 16385, 300_007)
    run_job(lambda comm: [check(comm, count) for count in counts], size)


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduce__many_rounds(size):
    run_job(lambda comm: check(comm, 4_000_037), size)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_all_reduce__every_type_and_op(size):
    run_job(lambda comm: [check(comm, 1531, d, op) for d in DTYPES for op in OPS], size)


def test_all_reduce__average_of_many_chunks():
    run_job(lambda comm: check(comm, 500_009, np.dtype(np.float16), "avg"), 3)


@pytest.mark.parametrize("mtus", [(1500, 1500), (1500, 9000, None)], ids=str)
def test_all_reduce__ends_agree_on_the_smaller_mtu(mtus):
    def body(comm):
        check(comm, 400_003)
        peers = comm.stats()["peers"]
        comm.barrier()
        return {peer["rank"]: peer["chunk_bytes"] for peer in peers}

    chunks = run_job(body, len(mtus), settings=lambda rank: {"mtu": mtus[rank]})
    for rank, peers in enumerate(chunks):
        assert len(peers) == len(mtus) - 1
        for peer, chunk in peers.items():
            smaller = min(mtus[rank] or 65536, mtus[peer] or 65536)
            assert smaller - 256 < chunk < smaller


@pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address")
@pytest.mark.parametrize("mtu", [None, 1500])
def test_all_reduce__ipv6(mtu):
    def body(comm):
        check(comm, 100_003)
        return comm.stats()["address"]

    assert run_job(body, 2, address="::1", socket_family="AF_INET6", mtu=mtu) == ["::1"] * 2


@pytest.mark.soft_roce
@pytest.mark.parametrize("wire", ["ud", "direct"])
def test_all_reduce__soft_roce(wire):
    def body(comm):
        check(comm, 5003, np.dtype(np.float16), "avg")
        return comm.stats()["wire"]

    assert run_job(body, 3, wire=wire) == [wire] * 3


@pytest.mark.soft_roce
def test_all_reduce__direct_with_arrays_large_enough_to_register():
    def body(comm):
        check(comm, 70_001)
        return comm.stats()["wire"]

    assert run_job(body, 2, wire="direct") == ["direct"] * 2


@pytest.mark.parametrize(("size", "count"), [(2, 1000), (2, 200_001), (4, 200_001)])
def test_all_reduce__same_bits_on_every_rank_and_run(size, count):
    def body(comm):
        values = np.random.default_rng(comm.rank).standard_normal(count, np.float32)
        values.view(np.uint32)[::97] = 0x7FC00001 + comm.rank  # NaNs that differ
        digests = set()
        for _ in range(4):
            time.sleep(random.SystemRandom().random() / 100)
            digests.add(hashlib.sha256(comm.all_reduce(values.copy())).digest())
        return digests

    runs = run_job(body, size) + run_job(body, size, mtu=1500)
    assert len(set().union(*runs)) == 1


def test_all_reduce__any_shape_and_alignment():
    def body(comm):
        unaligned = np.zeros(8 * 20_001 + 1, np.uint8)[1:].view(np.float64)
        for array in (np.zeros(()), np.zeros((3, 0, 2)), np.zeros((5, 4, 3)), unaligned):
            array += comm.rank + 1
            assert (comm.all_reduce(array) == 3).all()
        assert (comm.all_reduce(unaligned, out=unaligned[:]) == 6).all()

    run_job(body, 2)


@pytest.mark.parametrize("size", [2, 5])
def test_barrier__nobody_leaves_before_the_last_arrives(size):
    arrived = fork.Array("i", size)

    def body(comm):
        for late in range(size):
            time.sleep(0.05 if comm.rank == late else 0)
            arrived[comm.rank] += 1
            comm.barrier()
            assert min(arrived) > late

    run_job(body, size)


@pytest.mark.parametrize("depth", [1, 3, 25])
def test_program__has_as_many_sends_inflight_as_its_plan_says(depth):
    looked = fork.Event()

    def sent(comm):
        return comm.stats()["peers"][0]["eager_sent"]

    def body(comm):
        action = Action.SEND if comm.rank else Action.RECEIVE
        steps = [Step(action, 1 - comm.rank, i, i + 1) for i in range(30)]
        plan = Plan(Call("all_reduce", 30, 8), comm.rank, 2, steps, queue_depth=depth)
        _planning.uccl_scheduler.plan = lambda *arguments: plan
        before = sent(comm)
        assert comm.rank == 1 or looked.wait(TIMEOUT)
        work = comm.iall_reduce(np.arange(30) * comm.rank)
        if comm.rank == 1:
            # Small sends leave at once, but finish only when rank 0 receives. One is the signature.
            eventually(lambda: sent(comm) - before > depth)
            assert sent(comm) - before == depth + 1
            looked.set()
        assert work.wait().tolist() == [*range(30)]

    run_job(body, 2)


@pytest.mark.parametrize(
    "step",
    [
        Step(Action.COPY, 0, 0, 5, Area.INPUT),
        Step(Action.COPY, 0, 0, 4, Area.INPUT, Area.SCRATCH),
        Step(Action.COPY, 0, 0, 4, Area.OUTPUT, Area.INPUT),
        Step(Action.SEND, 1, 0, 4),
        Step(Action.WIDEN, 0, 0, 4, Area.INPUT),
        Step(Action.COPY, 0, 0, 4, Area.INPUT, origin=1),
        Step(Action.COPY, 0, 0, 4, after=(0,)),
    ],
)
def test_program__impossible_step_is_refused(step):
    with pytest.raises(ValueError, match="step 0 of the plan is impossible"):
        _native.Program(Plan(Call("all_reduce", 4, 8), 0, 1, (step,)))
