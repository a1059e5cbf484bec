"""The GPU's reduction kernels, without a GPU."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from support.kernel_cases import cases
from support.ptx import Kernel
from support.reductions import DTYPES
from uccl_py import _ptx


class Memory(bytearray):
    def read(self, address, size):
        return bytes(self[address : address + size])

    def write(self, address, data):
        self[address : address + len(data)] = data


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels__give_the_bits_of_the_host(dtype):
    module = _ptx.module().decode()
    for case in cases(dtype):
        start = (len(case.a) + len(case.b)) // 16 * 16 + 16
        memory = Memory((case.a + case.b).ljust(start) + b"?" * (len(case.expected) + 16))
        weights = np.array(case.weights, np.float32).view(np.uint32)
        kernel = Kernel(module, case.kernel)
        values = [start, 0, len(case.a), case.count, *weights]
        arguments = {name: x for (_, name), x in zip(kernel.parameters, values, strict=True)}
        kernel.run(case.count // _ptx.BLOCK_ELEMENTS + 1, _ptx.THREADS, arguments, memory)
        expected = np.frombuffer(case.expected + b"?" * 16, np.uint8)
        assert np.array_equal(np.frombuffer(memory[start:], np.uint8), expected), case.kernel


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's ptxas on the PATH")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_kernels__assemble(tmp_path, architecture):
    source = tmp_path / "reduce.ptx"
    source.write_bytes(_ptx.module())
    subprocess.run(
        ["ptxas", "-Werror", f"-arch={architecture}", source, "-o", os.devnull], check=True
    )
