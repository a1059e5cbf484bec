"""An array library for the stand-in for CUDA. It shares its arrays as PyTorch and CuPy do."""

import ctypes

import numpy as np

from support.fake_cuda import LEGACY_STREAM, Stream

_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}  # that NumPy cannot export
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Array:
    """Its library's current stream fills it, some time after it is made."""

    stream = None

    def __init__(self, driver, values, gpu=0, address=None, **kind):
        values = np.ascontiguousarray(values)
        self.driver, self.gpu, self.managed = driver, gpu, kind.get("managed", False)
        self.dtype, self.shape, self.nbytes = values.dtype, values.shape, values.nbytes
        # Libraries cut arrays out of larger allocations.
        self.address = address or driver.allocate(self.nbytes + 1024, gpu, **kind) + 512
        self.stream = self.stream or driver.handle(Stream())
        self.fill(values)

    def queue(self, operation):
        with self.driver.lock:
            self.driver.handles[self.stream].push(operation)

    def fill(self, values):
        data = values.tobytes()
        self.queue(lambda: self.driver.write(self.address, data))

    def peek(self):
        """What a kernel on an unrelated stream would see now."""
        data = self.driver.read(self.address, self.nbytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)

    def synchronize(self):
        with self.driver.lock:
            self.driver.cuStreamSynchronize(self.stream)
        return self

    def new_empty(self, shape):
        return type(self)(self.driver, np.full(shape, 77, self.dtype), self.gpu)

    def interface(self):
        data = (self.address if self.nbytes else 0, False)
        kind = {"typestr": self.dtype.str, "descr": self.dtype.descr}
        return kind | {"shape": self.shape, "data": data, "strides": None}


class Tensor(Array):
    """Offers DLPack."""

    def current_gpu(self):
        return self.driver.current_gpu()

    def __dlpack_device__(self):
        return 13 if self.managed else 2, self.gpu

    def __dlpack__(self, *, stream, max_version):
        if self.current_gpu() != self.gpu:
            raise BufferError("the array is not on the current device")
        with self.driver.lock:
            ours, theirs = self.driver.handles[self.stream], self.driver.handles[stream]
            theirs.push(ours.mark())
            theirs.capturing |= ours.capturing
        code = _CODES.get(self.dtype.name)
        memory = (ctypes.c_char * self.nbytes).from_address(self.address)
        view = np.frombuffer(memory, f"u{self.dtype.itemsize}" if code else self.dtype)
        view = view.reshape(self.shape)
        capsule = view.__dlpack__(max_version=max_version)
        tensor = _pointer(capsule, b"dltensor_versioned") + 32
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        if code:
            ctypes.c_uint8.from_address(tensor + 20).value = code
        return capsule


class Described(Array):
    """Offers __cuda_array_interface__, with its stream."""

    @property
    def __cuda_array_interface__(self):
        return self.interface() | {"version": 3, "stream": self.stream}


class OnDefaultStream(Array):
    """Names no stream for the default one, as Numba does."""

    stream = LEGACY_STREAM

    @property
    def __cuda_array_interface__(self):
        return self.interface() | {"version": 3, "stream": None}


class Streamless(Array):
    """Offers a version of it that names no stream."""

    @property
    def __cuda_array_interface__(self):
        return self.interface() | {"version": 2}
