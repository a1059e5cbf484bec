"""The Ray backend's own arrays, for a CuPy array that is not on the current device."""

from types import SimpleNamespace

import numpy as np

from uccl_py.ray import Group

current = [0]


class Device:
    def __init__(self, index):
        self.index = index

    def use(self):
        current[-1] = self.index

    def __enter__(self):
        current.append(self.index)

    def __exit__(self, *exception):
        current.pop()


class Array(np.ndarray):
    """Like CuPy's, it is made on the current device, and copies run there."""

    device = None

    def __array_finalize__(self, source):
        self.device = Device(current[-1]) if self.base is None else getattr(source, "device", None)

    def __setitem__(self, index, source):
        assert self.device.index == source.device.index == current[-1]
        super().__setitem__(index, source)


def on_gpu_1(values):
    array = np.repeat(values, 2).view(Array)
    array.device = Device(1)
    return array[::2]


def gather_and_scatter_stay_on_the_arrays_device():
    def copy(source, target):
        assert source.device.index == target.device.index == 1
        np.copyto(target, source.reshape(target.shape))
        return target

    calls = SimpleNamespace(all_gather=copy, reduce_scatter=lambda rows, op, out: copy(rows, out))
    group, part, result = SimpleNamespace(communicator=calls), on_gpu_1([0, 0]), on_gpu_1([0, 0])
    Group.allgather(group, [[part]], [on_gpu_1([3, 4])])
    Group.reducescatter(group, [result], [[part]])
    assert result.tolist() == [3, 4]
