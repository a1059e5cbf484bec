"""Launches the reduction kernels through CuPy. As a script, it prints their bandwidth."""

import functools
import statistics
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from uccl_py import _ptx

ARRAY_BYTES = 1 << 28
ROUNDS = 11
TYPES = {"int8": 1, "float8_e4m3fn": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@functools.cache
def module():
    import cupy

    loaded = cupy.cuda.function.Module()
    loaded.load(_ptx.module())
    return loaded


def launch(name, target, a, b, count, weights):
    arguments = (target, a, b, np.uint64(count), *map(np.float32, weights))
    blocks = -(-count // _ptx.BLOCK_ELEMENTS)
    module().get_function(name)((blocks,), (_ptx.THREADS,), arguments)


def print_bandwidth():
    import cupy

    def rate(work, arrays):
        times = []
        for _ in range(ROUNDS + 1):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end))
        return arrays * ARRAY_BYTES / statistics.median(times[1:]) / 1e6

    # These bytes make ordinary finite numbers in every type.
    target, a, b = (cupy.random.randint(0x30, 0x48, ARRAY_BYTES, np.uint8) for _ in range(3))
    copy = rate(lambda: target.data.copy_from_device_async(a.data, ARRAY_BYTES), 2)
    gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{gpu}: GB/s read and written, {ARRAY_BYTES >> 20} MiB arrays, median of {ROUNDS}")
    print(f"{'device copy':20} {copy:6.0f}")
    for dtype, size in TYPES.items():
        for name in [f"sum_{dtype}", f"avg_{dtype}"][:size]:
            work = functools.partial(launch, name, target, a, b, ARRAY_BYTES // size, (2, 1, 3))
            found = rate(work, 3)
            print(f"{name:20} {found:6.0f}  {found / copy:.2f} of the copy")


if __name__ == "__main__":
    if Path("/dev/nvidiactl").exists() and find_spec("cupy"):
        print_bandwidth()
    else:
        print("The kernels' bandwidth is not measured, as that needs a GPU and CuPy")
