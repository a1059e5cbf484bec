"""The GPU's reduction kernels, without a GPU."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from collective.test_kernels import operands, reduce
from support.ptx import Kernel
from support.reductions import DTYPES, OPS
from uccl_py import _ptx


class Memory(bytearray):
    def read(self, address, size):
        return bytes(self[address : address + size])

    def write(self, address, data):
        self[address : address + len(data)] = data


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels__give_the_bits_of_the_host(dtype):
    a, b = operands(dtype)
    places = {"a": 0, "b": a.nbytes, "target": 2 * a.nbytes, "count": a.size, "divisor": 3}
    for op in OPS:
        memory = Memory(a.tobytes() + b.tobytes() + bytes(a.nbytes))
        kernel = Kernel(_ptx.reduction(str(dtype), dtype.itemsize, op).decode())
        kernel.run(a.size // 256 + 1, 256, places, memory)
        expected = reduce(a, b, op, portable=True).view(np.uint8)
        assert np.array_equal(np.frombuffer(memory[2 * a.nbytes :], np.uint8), expected), op


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's ptxas on the PATH")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_kernels__assemble(tmp_path, architecture):
    source = tmp_path / "reduce.ptx"
    for dtype in DTYPES:
        for op in OPS:
            source.write_bytes(_ptx.reduction(str(dtype), dtype.itemsize, op))
            command = ["ptxas", "-Werror", f"-arch={architecture}", source, "-o", os.devnull]
            subprocess.run(command, check=True)
