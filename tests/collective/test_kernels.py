import numpy as np
import pytest

from support.reductions import DTYPES, FLOATS, OPS, divide
from uccl_py import _native

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands(dtype):
    """Random bits, which for 16-bit types include every value, and all pairs of special values."""
    random = np.random.default_rng(dtype.num)
    a, b = (np.frombuffer(random.bytes(5003 * dtype.itemsize), dtype) for _ in range(2))
    if dtype not in FLOATS:
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    else:
        special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    if dtype in FLOATS and dtype.itemsize == 2:
        every = np.arange(1 << 16, dtype=np.uint16)
        a = np.concatenate([a, np.tile(every, 2).view(dtype)])
        b = np.concatenate([b, (every + 3).view(dtype), random.permutation(every).view(dtype)])
    pairs = np.repeat(special, len(special)), np.tile(special, len(special))
    return np.concatenate([pairs[0], a, pairs[0]]), np.concatenate([pairs[1], b, pairs[1]])


def misaligned(array, offset):
    copy = np.empty(array.nbytes + offset, np.uint8)[offset:].view(array.dtype)
    copy[:] = array
    return copy


def reduce(a, b, op, portable):
    target = misaligned(a, 1)
    _native.reduce(target, target, misaligned(b, 3), op, 3, portable)
    return target


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels__match_numpy_commute_and_agree(dtype, op):
    a, b = operands(dtype)
    expected = OPS[op](a, b)
    if op == "avg":
        expected = divide(expected, 3)
    result = reduce(a, b, op, portable=False)
    wide = np.float64 if dtype in FLOATS else dtype
    np.testing.assert_array_equal(result.astype(wide), expected.astype(wide))
    assert reduce(b, a, op, portable=False).tobytes() == result.tobytes()
    assert reduce(a, b, op, portable=True).tobytes() == result.tobytes()
    assert reduce(b, a, op, portable=True).tobytes() == result.tobytes()


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels__write_only_their_range(dtype, portable):
    for count in (*range(70), 511, 512, 513):
        memory, twos = np.full(count + 2, 7, dtype), np.full(count, 2, dtype)
        _native.reduce(memory[1:-1], twos, twos, "avg", 4, portable)
        assert memory.tolist() == [7, *[1] * count, 7]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_max__order_the_zeros(dtype):
    zeros = np.array([0.0, -0.0]).astype(dtype)
    assert np.signbit(reduce(zeros, zeros[::-1], "min", False)).all()
    assert not np.signbit(reduce(zeros, zeros[::-1], "max", False)).any()
