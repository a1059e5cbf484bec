"""An average is the mean wherever the mean fits the type, among real processes."""

import ml_dtypes
import numpy as np
import pytest

from support.ranks import run_job
from support.reductions import DTYPES, FLOATS, SCALED, exact_values, mean
from uccl_scheduler import ALGORITHMS

EVERY = [(c, a) for c in ("all_reduce", "reduce", "reduce_scatter") for a in ALGORITHMS[c]]


def averages(comm, array):
    """Yields each algorithm's name, result, and the part of the whole result that this is."""
    for collective, algorithm in EVERY:
        result = getattr(comm, collective)(array.copy(), op="avg", algorithm=algorithm)
        if result is not None:
            first = comm.rank * len(result) if collective == "reduce_scatter" else 0
            yield (collective, algorithm, array.dtype), result, slice(first, first + len(result))


def extremes(dtype):
    if dtype not in FLOATS:
        info = np.iinfo(dtype)
        return np.array([info.min, info.max, info.max - 1, info.min + 1], dtype)
    info = ml_dtypes.finfo(dtype)
    return np.array([info.max, info.min, info.smallest_normal, -info.smallest_normal], dtype)


@pytest.mark.parametrize("size", [2, 7])
def test_average__of_the_largest_and_the_smallest_values(size):
    def body(comm):
        for dtype in DTYPES:
            array = np.tile(extremes(dtype), size)
            for where, result, part in averages(comm, array):
                if dtype in SCALED and size > 2:
                    # Partial sums of the largest value need more bits than it has.
                    error = result.astype(float) / array[part].astype(float) - 1
                    assert abs(error).max() <= 2 * float(ml_dtypes.finfo(dtype).eps), where
                    assert np.array_equal(result[2::4], array[part][2::4]), where
                else:
                    assert np.array_equal(result, array[part]), where

    run_job(body, size)


def test_average__weighs_ranks_alike_on_hosts_of_unequal_sizes(monkeypatch):
    def host(rank):
        monkeypatch.setattr("uccl_py._planning.host_id", lambda: "abacab"[rank])
        return {}

    def body(comm):
        for dtype in map(np.dtype, ("int8", "uint64", "float16", ml_dtypes.float8_e5m2)):
            inputs = [exact_values(rank, 1200, dtype) for rank in range(6)]
            for where, result, part in averages(comm, inputs[comm.rank]):
                assert np.array_equal(result, mean(inputs)[part]), where

    run_job(body, 6, settings=host)


def test_average__of_integers_in_more_parts_than_are_widened_at_once():
    inputs = [exact_values(rank, 3 * 400_001, np.dtype(np.int16)) for rank in range(3)]
    expected = np.trunc(np.mean(inputs, axis=0))

    def body(comm):
        for where, result, part in averages(comm, inputs[comm.rank]):
            assert np.array_equal(result, expected[part]), where

    run_job(body, 3)
