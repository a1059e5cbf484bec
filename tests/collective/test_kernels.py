import ml_dtypes
import numpy as np
import pytest

from support.reductions import DTYPES, FLOAT8, FLOATS, INTEGERS, OPS, SCALED, WIDENED, reference
from uccl_py import _native

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands(dtype):
    """Random bits, every 16-bit float, and all pairs of float8 and of special values."""
    random = np.random.default_rng(dtype.num)
    a, b = (np.frombuffer(random.bytes(5003 * dtype.itemsize), dtype) for _ in range(2))
    if dtype not in FLOATS:
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    else:
        info = ml_dtypes.finfo(dtype)
        special = [0.0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal]
        special = np.array([sign * float(x) for x in special for sign in (1, -1)]).astype(dtype)
    if dtype in FLOAT8:
        special = np.arange(256, dtype=np.uint8).view(dtype)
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
    _native.reduce(target, target, misaligned(b, 3), op, portable)
    return target


@pytest.mark.parametrize(
    ("dtype", "op"), [(d, op) for d in DTYPES for op in OPS if op != "avg" or d in SCALED], ids=str
)
def test_kernels__match_numpy_commute_and_agree(dtype, op):
    a, b = operands(dtype)
    expected = reference([a, b], op)
    if op == "avg" and dtype == np.float64:
        # A long double would round twice.
        expected = np.where(np.isinf(a + b), a / 2 + b / 2, (a + b) / 2)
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
        _native.reduce(memory[1:-1], twos, twos, "sum", portable)
        assert memory.tolist() == [7, *[4] * count, 7]
        if dtype in SCALED:
            _native.reduce(memory[1:-1], twos, twos, "avg", portable)
            assert memory.tolist() == [7, *[2] * count, 7]


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("dtype", SCALED, ids=str)
def test_average__weighs_its_operands_and_stays_finite(dtype, portable):
    def average(a, b, ranks, last):
        target = np.full(40, a, dtype)
        _native.reduce(target, target, np.full(40, b, dtype), "avg", portable, ranks, last)
        return set(target.astype(float))

    # Five ranks with a sum of 24 hold 3, and two with a sum of 4 hold 2.
    assert average(3, 2, (5, 2), last=False) == {28 / 8}
    assert average(3, 2, (5, 2), last=True) == {28 / 7}
    largest = float(ml_dtypes.finfo(dtype).max)
    for value in (largest, -largest, np.inf):
        assert average(value, value, (3, 1), last=False) == {value}
        assert average(value, value, (5, 2), last=True) == {value}


@pytest.mark.parametrize("ranks", [(1, 1), (5, 2), (1_048_575, 1)])
@pytest.mark.parametrize("dtype", SCALED, ids=str)
def test_average__has_the_same_bits_beside_large_values_as_without(dtype, ranks):
    a, b = operands(dtype)
    order = np.argsort(np.maximum(abs(a.astype(float)), abs(b.astype(float))))
    mixed, apart = a.copy(), a[order]
    _native.reduce(mixed, mixed, b, "avg", False, ranks)
    _native.reduce(apart, apart, b[order], "avg", False, ranks)
    assert apart.tobytes() == mixed[order].tobytes()


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("ranks", [2, 7, 1_048_575, 1_048_576])
@pytest.mark.parametrize("dtype", WIDENED, ids=str)
def test_widened_average__is_exact(dtype, ranks, portable):
    """One rank has `a`, and the others `b`."""
    a, b = operands(dtype)
    wide = "f4" if dtype in FLOAT8 else "i4" if dtype.itemsize == 1 else "i8"
    x, y = (np.frombuffer(_native.widen(each, portable), wide) for each in (a, b))
    result = np.empty_like(a)
    _native.narrow(result, (x + y * (ranks - 1)).tobytes(), ranks, portable)
    if dtype in INTEGERS:
        totals = [p + q * (ranks - 1) for p, q in zip(a.tolist(), b.tolist(), strict=True)]
        assert result.tolist() == [t // ranks if t > 0 else -(-t // ranks) for t in totals]
    else:
        expected = (a.astype("f4") + b.astype("f4") * (ranks - 1)) / ranks
        np.testing.assert_array_equal(result.astype(float), expected.astype(dtype).astype(float))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_max__order_the_zeros(dtype):
    zeros = np.array([0.0, -0.0]).astype(dtype)
    assert np.signbit(reduce(zeros, zeros[::-1], "min", False)).all()
    assert not np.signbit(reduce(zeros, zeros[::-1], "max", False)).any()
