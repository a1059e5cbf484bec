"""What the tests need of each library of GPU arrays."""

import contextlib
import importlib
import warnings

import numpy as np

from support.reductions import DTYPES

# About a quarter of a second.
SPIN_CYCLES = 500_000_000


class CuPy:
    types = tuple(dtype for dtype in DTYPES if dtype.isbuiltin == 1)

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        source = """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {} }"""
        self._spin = self.cupy.RawKernel(source, "spin")

    def upload(self, values):
        return self.cupy.asarray(values)

    def download(self, array):
        return array.get().tobytes()

    def side_stream(self):
        self.cupy.cuda.Device().synchronize()
        return self.stream

    def spin(self, cycles=SPIN_CYCLES):
        self._spin((1,), (1,), (np.int64(cycles),))

    def is_busy(self):
        return not self.cupy.cuda.get_current_stream().done

    def copy(self, target, source):
        target[:] = source

    def free_cache(self):
        self.cupy.get_default_memory_pool().free_all_blocks()

    @contextlib.contextmanager
    def capture(self):
        """Yields a function that replays the graph."""
        with self.side_stream() as stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            yield lambda: graph.launch()
            graph = stream.end_capture()


class Torch:
    types = tuple(dtype for dtype in DTYPES if dtype.kind != "u" or dtype.itemsize == 1)

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def upload(self, values):
        array = self.torch.empty(values.size, dtype=getattr(self.torch, values.dtype.name))
        if values.size:
            array.view(self.torch.uint8).numpy()[:] = values.view(np.uint8)
        return array.cuda()

    def download(self, array):
        flat = array.cpu().reshape(-1)
        return flat.view(self.torch.uint8).numpy().tobytes() if flat.numel() else b""

    def side_stream(self):
        self.torch.cuda.synchronize()
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def spin(self, cycles=SPIN_CYCLES):
        self.torch.cuda._sleep(cycles)

    def is_busy(self):
        return not self.torch.cuda.current_stream().query()

    def copy(self, target, source):
        target[:] = source

    def free_cache(self):
        self.torch.cuda.empty_cache()

    @contextlib.contextmanager
    def capture(self):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            yield graph.replay


class Numba(CuPy):
    """Arrays on the default stream, for which Numba names no stream. CuPy supplies the delay."""

    def __init__(self):
        super().__init__()
        np.row_stack = np.vstack  # NumPy 2.5 dropped this name, which numba-cuda looks up.
        self.cuda = importlib.import_module("numba.cuda")
        warnings.simplefilter("ignore")

    def upload(self, values):
        return self.cuda.to_device(values)

    def download(self, array):
        return array.copy_to_host().tobytes()

    def side_stream(self):
        self.cuda.synchronize()
        return contextlib.nullcontext()

    def copy(self, target, source):
        self.cupy.asarray(target)[:] = self.cupy.asarray(source)


LIBRARIES = {"cupy": CuPy, "torch": Torch, "numba": Numba}


class Described:
    """Hides DLPack, so that __cuda_array_interface__ is used."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__
