"""Ranks must agree on the type of their elements, unless they pass plain bytes."""

import array
import mmap

import ml_dtypes
import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, fork, run_job
from uccl_py import _native

CALLS = {
    "broadcast": lambda comm, make: comm.broadcast(make(1), 1),
    "all_gather": lambda comm, make: comm.all_gather(
        make(1), make(comm.world_size), algorithm="ring"
    ),
    "direct all_gather": lambda comm, make: comm.all_gather(
        make(1), make(comm.world_size), algorithm="direct"
    ),
    "gather": lambda comm, make: comm.gather(make(1), 1, make(comm.world_size)),
    "scatter": lambda comm, make: comm.scatter(make(comm.world_size), 1, make(1)),
    "all_to_all": lambda comm, make: comm.all_to_all(make(comm.world_size), make(comm.world_size)),
}


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def typed(dtype):
    """Makes arrays of so many blocks of 48 bytes."""
    return lambda blocks: np.zeros(48 * blocks, np.uint8).view(dtype)


def plain(blocks):
    return bytearray(48 * blocks)


def mismatch_errors(call, makers):
    ready = fork.Barrier(len(makers))

    def body(comm):
        ready.wait(TIMEOUT)
        with pytest.raises(uccl_py.MismatchError) as raised:
            call(comm, makers[comm.rank])
        return str(raised.value)

    return run_job(body, len(makers))


@pytest.mark.parametrize("collective", CALLS)
def test_types__that_differ_fail_every_rank_with_plain_bytes_between_them(collective):
    makers = [typed("f4"), plain, plain, typed("i4"), plain, plain]
    for text in mismatch_errors(CALLS[collective], makers):
        for rank, name in (0, "float32"), (3, "int32"):
            assert text.partition(f"rank {rank} called")[2].partition("dtype ")[2].startswith(name)


def test_types__that_match_cost_an_all_to_all_one_signature():
    def body(comm):
        def sent():
            return sum(peer["bytes_sent"] for peer in comm.stats()["peers"])

        before = sent()
        CALLS["all_to_all"](comm, plain if comm.rank % 2 else typed("f4"))
        grown = sent() - before
        comm.barrier()
        return grown - 7 * 48

    assert run_job(body, 8) == [104, 40] * 4


def test_types__that_differ_fail_even_the_leaves_of_a_reduce():
    mismatch_errors(lambda comm, make: comm.reduce(make(1)), [typed("i4"), *[typed("f4")] * 4])


LONG = "a field whose name is longer than a signature has room for"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("<f4", ">f4"),
        ("f4", "f8"),
        ("u1", "?"),
        ("u1", "f4"),
        ("M8[s]", "M8[ns]"),
        ("f2", ml_dtypes.bfloat16),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        ([("x", "f4"), ("y", "i4")], [("x", "i4"), ("y", "f4")]),
        ([(LONG, "f4", 2)], [(LONG, ">f4", 2)]),
    ],
    ids=lambda dtype: str(dtype)[-16:],
)
def test_types__that_differ_in_any_way(ours, theirs):
    mismatch_errors(CALLS["broadcast"], [typed(ours), typed(theirs)])


def test_types__of_other_buffers_and_of_views():
    integers = typed("i4")
    mismatch_errors(CALLS["broadcast"], [lambda n: array.array("f", plain(n)), integers])
    mismatch_errors(CALLS["broadcast"], [lambda n: OnlyDLPack(typed("f4")(n)), integers])
    halves = typed("f4")(1)
    mismatch_errors(
        lambda comm, a: comm.all_reduce(a), [_native.TypedView(halves, "complex64"), halves]
    )


def test_types__that_match_however_they_are_held():
    makers = [
        lambda blocks: mmap.mmap(-1, 48 * blocks),
        typed("f4"),
        lambda blocks: memoryview(plain(blocks)),
        lambda blocks: OnlyDLPack(typed("f4")(blocks)),
        lambda blocks: memoryview(plain(blocks)).cast("f"),
    ]
    fields = [("x", "u1"), ("y", "f8")]
    padded = {"names": ["x", "y"], "formats": ["u1", "f8"], "offsets": [0, 8]}
    records = [np.dtype(fields, align=True), np.dtype(padded), np.dtype((np.record, padded))]

    def body(comm):
        for call in CALLS.values():
            call(comm, makers[comm.rank])
            call(comm, plain)
            call(comm, typed(records[comm.rank % 3]))
        with pytest.raises(uccl_py.UsageError, match="out must match the array"):
            comm.all_gather(array.array("i", [1]), np.zeros(5, "f4"))
        return comm.all_gather(np.float32(comm.rank).tobytes(), np.zeros(5, "f4")).tolist()

    assert run_job(body, 5) == [[0, 1, 2, 3, 4]] * 5
