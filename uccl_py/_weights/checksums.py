"""Notices that a published array has changed, before any of the change is sent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from uccl_py._weights import boxes
from uccl_py._weights.arrays import GpuPart, Part
from uccl_py._weights.boxes import Box

# Reading any of a block costs all of it, and each block costs some microseconds of Python.
_BLOCK_BYTES = 128 << 10
_SUM_BYTES = 8
_GPU_BLOCK_INTEGERS = 1 << 20  # Each block there costs a few kernels, and a wait for them.
_multipliers: dict[tuple[type, str], Any] = {}  # for each library and GPU


class ChangedError(Exception):
    """The named tensor is no longer what was published."""


def _contiguous(part: Part, block: Box) -> Any:
    view = part.view(block)
    return part.copy(block).words if view is None else view


class CheckedPart:
    """Stands for a part on the host, and gives only the values that it had at the start.

    It is the copy that is checked, so a write at any moment is either missed by the copy or caught.
    """

    def __init__(self, name: str, part: Part) -> None:
        self._name, self._part, self.box = name, part, part.box
        self._limit = _BLOCK_BYTES // part.words.itemsize
        blocks = boxes.tiles(self.box, self._limit)
        self._sums = b"".join([xxh3_64_digest(_contiguous(part, block)) for _, block in blocks])

    def view(self, box: Box) -> None:
        return None

    def read(self, box: Box, out: NDArray[Any]) -> None:
        if box == self.box and len(self._sums) == _SUM_BYTES:
            self._read_block(0, box, out)
            return
        for number, block in boxes.tiles(self.box, self._limit, touching=box):
            both = boxes.overlap(block, box)
            assert both is not None
            target = out[boxes.index(both, box)]
            if both == block and target.flags.c_contiguous:
                self._read_block(number, block, target)
            else:
                copy = np.empty(boxes.shape_of(block), out.dtype)
                self._read_block(number, block, copy)
                target[...] = copy[boxes.index(both, block)]

    def _read_block(self, number: int, block: Box, out: NDArray[Any]) -> None:
        self._part.read(block, out)
        if not self._sums.startswith(xxh3_64_digest(out.data), number * _SUM_BYTES):
            raise ChangedError(self._name)


def _gpu_sum(block: GpuPart) -> int:
    """Adds up its integers times random ones, modulo 2**64. It misses under one change in 2**32."""
    key = type(block), str(block.words.device)
    if key not in _multipliers:
        random = np.random.PCG64().random_raw(_GPU_BLOCK_INTEGERS).view(np.int64)
        _multipliers.setdefault(key, block.upload(random))
    integers = block.integers()
    return int((integers * _multipliers[key][: len(integers)]).sum())


class CheckedGpuPart:
    """The same for a part on a GPU, where the copies are made and checked."""

    def __init__(self, name: str, part: GpuPart) -> None:
        self._name, self._part, self.box = name, part, part.box
        self._limit = _GPU_BLOCK_INTEGERS // max(part.words.itemsize // 4, 1)
        with part.on_own_stream():
            blocks = boxes.tiles(self.box, self._limit)
            self._sums = [_gpu_sum(part.copy(block)) for _, block in blocks]

    def view(self, box: Box) -> Any:
        with self._part.on_own_stream():
            copy = self._checked_copy(box)
            copy.synchronize()
        return copy.words

    def read(self, box: Box, out: NDArray[Any]) -> None:
        with self._part.on_own_stream():
            self._checked_copy(box).read(box, out)

    def _checked_copy(self, box: Box) -> GpuPart:
        result = self._part.copy(box)  # Checked values replace all of these.
        for number, block in boxes.tiles(self.box, self._limit, touching=box):
            copy, both = self._part.copy(block), boxes.overlap(block, box)
            if _gpu_sum(copy) != self._sums[number]:
                raise ChangedError(self._name)
            assert both is not None
            result.paste(both, copy)
        return result


def checked(name: str, part: Part) -> CheckedPart | CheckedGpuPart:
    return CheckedGpuPart(name, part) if isinstance(part, GpuPart) else CheckedPart(name, part)
