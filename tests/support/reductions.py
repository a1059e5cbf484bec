"""The types and operations of AllReduce, with NumPy as the reference."""

import ml_dtypes
import numpy as np

INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOAT8 = [np.dtype(kind) for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
# An average scales these, and widens the others.
SCALED = [np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
WIDENED = INTEGERS + FLOAT8
FLOATS = SCALED + FLOAT8
DTYPES = INTEGERS + FLOATS
OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}


def mean(arrays):
    """Integers round towards zero."""
    dtype, ranks = arrays[0].dtype, len(arrays)
    if dtype in FLOATS:
        total = np.add.reduce([array.astype(np.longdouble) for array in arrays], initial=-0.0)
        return (total / ranks).astype(np.float64).astype(dtype)
    total = sum(array.astype(object) for array in arrays)
    return (abs(total) // ranks * np.where(total < 0, -1, 1)).astype(dtype)


def combine(a, b, op):
    if a.dtype not in FLOAT8:
        return OPS[op](a, b)
    exact, largest = OPS[op](a.astype(float), b.astype(float)), float(ml_dtypes.finfo(a.dtype).max)
    return np.where(np.isinf(exact), exact, exact.clip(-largest, largest)).astype(a.dtype)


def reference(arrays, op):
    if op == "avg":
        return mean(arrays)
    total = arrays[0]
    for array in arrays[1:]:
        total = combine(total, array, op)
    return total


def exact_values(rank, count, dtype):
    """Values whose reduction over three ranks is the same in any order."""
    random = np.random.default_rng([rank, count])
    if dtype in FLOATS:
        most = 1 if dtype in FLOAT8 else 6
        return random.integers(-most, most + 1, count).astype(dtype)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
