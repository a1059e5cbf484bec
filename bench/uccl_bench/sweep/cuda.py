"""`--device cuda`: a case whose buffers are CuPy arrays."""

import copy
import importlib
from typing import Any

from uccl_bench.errors import BenchError
from uccl_bench.payload import Array
from uccl_bench.sweep.cases import Case
from uccl_bench.transports.base import Operation, Transport
from uccl_py import _launchers


def select_gpu() -> None:
    """Takes the GPU at this rank's local rank. It comes first, because it decides the NIC."""
    job = _launchers.detect()
    try:
        cupy = importlib.import_module("cupy")
        count = cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device((job.rank if job.local_rank is None else job.local_rank) % count).use()
    except (ImportError, RuntimeError) as error:
        raise BenchError(
            f"--device cuda found no usable GPU: {error}; check nvidia-smi, and that CuPy is the "
            "build for this CUDA"
        ) from None


class OnGpu(Case):
    """Runs another case's operation on GPU buffers. That one still makes and checks the data."""

    def __init__(self, host: Case) -> None:
        vars(self).update(vars(host))
        self._host, self._device = host, copy.copy(host)
        self._pairs: list[tuple[Array, Any]] = []
        self._lay_out()

    def _lay_out(self) -> None:
        cupy = importlib.import_module("cupy")
        for name in {"source", "target"} & vars(self._host).keys():
            array = getattr(self._host, name)
            offset = self.options.unalign * self.dtype.itemsize // array.itemsize
            try:
                twin = cupy.empty(offset + array.size, array.dtype)[offset:]
            except MemoryError:
                raise BenchError(f"size {self.size} does not fit the GPU; lower -e") from None
            setattr(self._device, name, twin)
            if array.size:
                self._pairs.append((array, twin))
        self._upload()

    def _upload(self) -> None:
        for array, twin in self._pairs:
            twin.set(array)

    def operation(self, transport: Transport, in_place: bool) -> Operation:
        return self._device.operation(transport, in_place)

    def fill(self, seed: int, in_place: bool) -> None:
        self._host.fill(seed, in_place)
        self._upload()

    def count_wrong(self, seed: int) -> int:
        for array, twin in self._pairs:
            twin.get(out=array)
        return self._host.count_wrong(seed)
