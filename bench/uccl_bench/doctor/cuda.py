"""The few calls of the CUDA driver that it takes to offer a NIC some GPU memory."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from uccl_bench.errors import BenchError

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_DMA_BUF = 1  # CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD


class CudaError(BenchError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Driver:
    """Loads and initialises libcuda. Raises OSError if it is not installed."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def bus_ids(self) -> list[str]:
        """The PCI bus id of each visible GPU, in CUDA's order."""
        count, text = c_int(), ctypes.create_string_buffer(32)
        self._call("cuDeviceGetCount", byref(count))
        found = []
        for ordinal in range(count.value):
            self._call("cuDeviceGetPCIBusId", text, len(text), self._device(ordinal))
            found.append(text.value.decode().lower())
        return found

    @contextmanager
    def memory(self, ordinal: int, size: int) -> Iterator[int]:
        """Allocates GPU memory and yields its address. The GPU's context is current meanwhile."""
        device, context, address = self._device(ordinal), c_void_p(), c_uint64()
        with ExitStack() as stack:
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            stack.callback(self._library.cuDevicePrimaryCtxRelease_v2, device)
            self._call("cuCtxPushCurrent_v2", context)
            stack.callback(self._library.cuCtxPopCurrent_v2, byref(c_void_p()))
            self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
            stack.callback(self._library.cuMemFree_v2, address)
            yield address.value

    @contextmanager
    def dmabuf(self, address: int, size: int) -> Iterator[int]:
        descriptor = c_int()
        span = c_uint64(address), c_size_t(size)
        self._call("cuMemGetHandleForAddressRange", byref(descriptor), *span, _DMA_BUF, c_uint64(0))
        try:
            yield descriptor.value
        finally:
            os.close(descriptor.value)

    def read(self, address: int, size: int) -> bytes:
        target = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", target, c_uint64(address), c_size_t(size))
        return target.raw

    def _device(self, ordinal: int) -> c_int:
        device = c_int()
        self._call("cuDeviceGet", byref(device), ordinal)
        return device

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._library, name):
            raise CudaError(f"this CUDA driver is too old to have {name}", 0)
        if code := getattr(self._library, name)(*arguments):
            text = c_char_p(b"")
            self._library.cuGetErrorString(code, byref(text))
            raise CudaError(f"{name} gave error {code} ({(text.value or b'').decode()})", code)
