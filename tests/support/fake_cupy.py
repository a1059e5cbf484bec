"""What uccl-bench uses of CuPy, on the stand-in for CUDA whose library FAKE_CUDA names."""

import copy
import os
from types import SimpleNamespace

import numpy as np

from support.fake_arrays import Tensor
from support.fake_cuda import GPUS, Driver

_driver = Driver(os.environ["FAKE_CUDA"])
_current = SimpleNamespace(gpu=None)


class Array(Tensor):
    """Of one dimension."""

    @property
    def size(self):
        return self.shape[0]

    def __getitem__(self, part):
        indices, view = range(self.size)[part], copy.copy(self)
        view.address += indices.start * self.dtype.itemsize
        view.shape, view.nbytes = (len(indices),), len(indices) * self.dtype.itemsize
        return view

    def __setitem__(self, part, source):
        self[part].set(source.synchronize().peek())

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        self.fill(values)

    def get(self, out):
        out[:] = self.synchronize().peek()


def empty(size, dtype):
    assert _current.gpu is not None
    return Array(_driver, np.full(size, 77, dtype), _current.gpu)


cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDeviceCount=lambda: GPUS),
    Device=lambda gpu: SimpleNamespace(use=lambda: setattr(_current, "gpu", gpu)),
)
