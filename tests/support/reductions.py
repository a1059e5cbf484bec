"""The types and operations of AllReduce, with NumPy as the reference."""

import ml_dtypes
import numpy as np

INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = [np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
DTYPES = INTEGERS + FLOATS
OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}


def divide(total, divisor):
    """As an average does: integers round towards zero."""
    if total.dtype in FLOATS:
        return (total.astype(np.float64) / divisor).astype(total.dtype)
    quotients = [abs(value) // divisor * (-1 if value < 0 else 1) for value in total.tolist()]
    return np.array(quotients, total.dtype)


def reference(arrays, op):
    total = arrays[0]
    for array in arrays[1:]:
        total = OPS[op](total, array)
    return divide(total, len(arrays)) if op == "avg" else total


def exact_values(rank, count, dtype):
    """Values whose reduction over three ranks is the same in any order."""
    random = np.random.default_rng([rank, count])
    if dtype in FLOATS:
        return random.integers(-6, 7, count).astype(dtype)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
