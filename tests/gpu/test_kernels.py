"""The reduction kernels on a GPU, with NaNs, infinities, signed zeros, subnormals and ties."""

import numpy as np
import pytest

from gpu.kernels import launch

pytest.importorskip("ml_dtypes", reason="needs ml_dtypes")
from support.kernel_cases import cases
from support.reductions import DTYPES


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels__give_the_bits_of_the_host(cupy, dtype):
    for case in cases(dtype):
        expected = np.frombuffer(case.expected + b"?" * 16, np.uint8)
        target = cupy.full(expected.size, ord("?"), np.uint8)
        a, b = (cupy.asarray(np.frombuffer(data, np.uint8)) for data in (case.a, case.b))
        launch(case.kernel, target, a, b, case.count, case.weights)
        np.testing.assert_array_equal(target.get(), expected, case.kernel)
