"""`--device cuda`: a case whose buffers are CuPy arrays."""

import copy
import importlib
from dataclasses import replace
from typing import Any

from uccl_bench.errors import BenchError, UsageError
from uccl_bench.payload import Array
from uccl_bench.sweep.cases import Case
from uccl_bench.sweep.options import Options
from uccl_bench.transports.base import Call, Transport


def select_gpu(number: int, null_stream: bool) -> None:
    """Makes a GPU current. This precedes the rendezvous, because the GPU decides the NIC."""
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.Device(number % cupy.cuda.runtime.getDeviceCount()).use()
        if not null_stream:
            cupy.cuda.Stream(non_blocking=True).use()
    except (ImportError, RuntimeError) as error:
        raise BenchError(
            f"--device cuda found no usable GPU: {error}; check nvidia-smi, and that CuPy is the "
            "build for this CUDA"
        ) from None


def limit_types(options: Options) -> Options:
    """Takes the types that CuPy lacks out of `-d all`, and refuses one that was named."""
    version = importlib.import_module("cupy").__version__
    lacking = ["bfloat16"] * (int(version.partition(".")[0]) < 14) + ["f8e4m3", "f8e5m2"]
    types = [name for name in options.types if name not in lacking]
    if types == options.types:
        return options
    reason = f"CuPy {version} has no arrays of {', '.join(lacking)}"
    if not types:
        raise UsageError(
            f"-d {options.types[0]}: {reason}; leave out --device, or try -d half"
            + " or CuPy 14" * (options.types == ["bfloat16"])
        )
    return replace(
        options, types=types, remarks=[*options.remarks, f"-d all is cut short: {reason}"]
    )


class OnGpu(Case):
    """Runs a host case's call on GPU copies of its buffers. The host makes and checks the data."""

    def __init__(self, host: Case) -> None:
        vars(self).update(vars(host))
        self._host, self._device = host, copy.copy(host)
        self._pairs: list[tuple[Array, Any]] = []
        self._lay_out()

    def _lay_out(self) -> None:
        cupy = importlib.import_module("cupy")
        for name, array in self._host.buffers.items():
            offset = self.options.unalign * self.dtype.itemsize // array.itemsize
            try:
                on_gpu = cupy.empty(offset + array.size, array.dtype)[offset:]
            except MemoryError:
                raise BenchError(f"size {self.size} does not fit the GPU; lower -e") from None
            setattr(self._device, name, on_gpu)
            if array.size:
                self._pairs.append((array, on_gpu))
        self._upload()

    @property
    def buffers(self) -> dict[str, Array]:
        return self._device.buffers

    def _upload(self) -> None:
        for array, on_gpu in self._pairs:
            on_gpu.set(array)

    def prepare(self, transport: Transport, in_place: bool) -> Call:
        return self._device.prepare(transport, in_place)

    def fill(self, seed: int, in_place: bool) -> None:
        self._host.fill(seed, in_place)
        self._upload()

    def count_wrong(self, seed: int) -> int:
        for array, on_gpu in self._pairs:
            on_gpu.get(out=array)
        return self._host.count_wrong(seed)
