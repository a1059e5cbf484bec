"""Each GPU kernel's inputs, with the bits that the host's kernel gives for them."""

from typing import NamedTuple

import numpy as np

from collective.test_kernels import operands
from support.reductions import FLOAT8, OPS, SCALED
from uccl_py import _native


class Case(NamedTuple):
    kernel: str
    count: int
    a: bytes
    b: bytes
    weights: tuple
    expected: bytes


def cases(dtype):
    a, b = operands(dtype)

    def reduction(op, weights=(0, 0, 0), **how):
        target = np.empty_like(a)
        _native.reduce(target, a, b, op, True, **how)
        return Case(f"{op}_{dtype}", a.size, a.tobytes(), b.tobytes(), weights, target.tobytes())

    yield from (reduction(op) for op in OPS if op != "avg")
    if dtype in SCALED:
        yield reduction("avg", (1, 1, 2), ranks=(1, 1), last=False)
        yield reduction("avg", (8, 2, 7), ranks=(5, 2), last=True)
        return
    wide = "f4" if dtype in FLOAT8 else "i4" if dtype.itemsize == 1 else "i8"
    x, y = (np.frombuffer(_native.widen(each, True), wide).copy() for each in (a, b))
    if dtype in FLOAT8:
        x[np.isnan(x)] = np.nan  # The host leaves it to the sum to make a NaN canonical.
    yield Case(f"widen_{dtype}", a.size, a.tobytes(), b"", (0, 0, 0), x.tobytes())
    for ranks in (2, 7, 1_048_575):
        with np.errstate(invalid="ignore"):
            sums, target = (x + y * (ranks - 1)).tobytes(), np.empty_like(a)
        _native.narrow(target, sums, ranks, True)
        yield Case(f"narrow_{dtype}", a.size, sums, b"", (0, 0, ranks), target.tobytes())
