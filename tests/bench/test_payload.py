from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from uccl_bench import payload


@pytest.mark.parametrize("position", [0, 65_521, 199_999])
def test_count_wrong__finds_one_byte(position):
    tile, array = payload.message(0, 1, seed=1), np.zeros(200_000, np.uint8)
    payload.fill(array, tile)
    assert array.all()
    assert payload.count_wrong(array, tile) == 0
    array[position] ^= 1
    assert payload.count_wrong(array, tile) == payload.count_wrong(array, tile, group=4) == 1


@pytest.mark.parametrize("shift", [128, 8192, 65_536])
def test_count_wrong__misplaced_data(shift):
    tile, array = payload.message(0, 1, seed=1), np.zeros(2**18, np.uint8)
    payload.fill(array, tile)
    assert payload.count_wrong(np.roll(array, shift), tile) > 0.9 * array.size


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("ranks", [2, 8, 100])
def test_reduced__fits_every_type_and_needs_every_rank(op, ranks):
    operands = np.array([payload.operand(rank, ranks, op, 3, 5000) for rank in range(ranks)])
    expected = payload.reduced(ranks, op, 3, np.dtype(np.int8), 5000)
    assert np.array_equal(getattr(operands, op)(axis=0), expected)
    assert payload.UNWRITTEN not in expected
    assert not np.array_equal(getattr(operands[1:], op)(axis=0), expected)


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mulsum"])
@pytest.mark.parametrize("kind", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8])
def test_reduced__is_exact_in_the_narrowest_types_in_any_order(op, kind):
    dtype, ranks = np.dtype(kind), 11
    limit = payload.exact_in(dtype)
    tiles = [payload.operand(rank, ranks, op, 3, 500, limit) for rank in range(ranks)]
    if op == "mulsum":
        tiles = [tile * (2 if rank % 2 else 1) for rank, tile in enumerate(tiles)]
    combine = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}.get(op, np.add)
    exact, expected = reduce(combine, tiles), payload.reduced(ranks, op, 3, dtype, 500)
    assert np.array_equal(expected.astype(float), exact)
    for order in (tiles, tiles[::-1], tiles[::2] + tiles[1::2]):
        assert np.array_equal(reduce(combine, [tile.astype(dtype) for tile in order]), expected)
    assert dtype.type(payload.UNWRITTEN) not in expected
