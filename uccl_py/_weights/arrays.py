"""Reads and writes regions of NumPy, PyTorch and CuPy arrays, as bits, whatever their type."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uccl_py._errors import UsageError
from uccl_py._weights import boxes
from uccl_py._weights.boxes import Box

LIBRARIES = ("numpy", "torch", "cupy")
# Every library can copy these types, so elements travel as whichever has their size.
_WORDS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}

Bytes = NDArray[np.uint8]


@cache
def word_type(itemsize: int) -> np.dtype[Any]:
    return np.dtype(_WORDS.get(itemsize, f"V{itemsize}"))


class Part(ABC):
    """Memory that holds one box of a tensor. Every box is in the whole tensor's coordinates."""

    def __init__(self, words: Any, box: Box) -> None:
        self.words, self.box = words, box

    def _select(self, box: Box) -> Any:
        return self.words if box == self.box else self.words[boxes.index(box, self.box)]

    def moved(self, inner: Box, box: Box) -> Part:
        """The part that holds this one's region `inner`, and calls it `box`."""
        return self if inner == box == self.box else type(self)(self._select(inner), box)

    def view(self, box: Box) -> Any:
        """The box's own memory, if that can be sent or received into, and otherwise None."""
        view = self._select(box)
        return view if view.flags.c_contiguous else None

    def copy(self, box: Box) -> Part:
        return type(self)(self._select(box).copy(order="C"), box)

    @abstractmethod
    def read(self, box: Box, out: NDArray[Any]) -> None:
        """Copies the box into contiguous words on the host, of its shape."""

    @abstractmethod
    def write(self, box: Box, values: NDArray[Any]) -> None:
        """The reverse of `read`. Every stream sees the values once it returns."""

    @abstractmethod
    def span(self) -> tuple[int, int]:
        """The addresses between which its memory lies."""


def _span(address: int, shape: Sequence[int], strides: Iterable[int], size: int) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return address + below, address + sum(reaches) - below + size


class _HostPart(Part):
    def read(self, box: Box, out: NDArray[Any]) -> None:
        out[...] = self._select(box)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        self._select(box)[...] = values

    def span(self) -> tuple[int, int]:
        words = self.words
        return _span(words.ctypes.data, words.shape, words.strides, words.itemsize)


class GpuPart(Part):
    def copy(self, box: Box) -> GpuPart:
        return type(self)(self._select(box).copy(order="C"), box)

    def paste(self, box: Box, source: GpuPart) -> None:
        """Queues a copy of the box from another part on the same GPU."""
        self._select(box)[...] = source._select(box)

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for this thread's current stream."""

    @abstractmethod
    def on_own_stream(self) -> AbstractContextManager[object]:
        """Within this, work on the GPU does not queue behind the program's."""

    @abstractmethod
    def upload(self, values: NDArray[Any]) -> Any:
        """An array of this library, on this GPU."""

    @abstractmethod
    def integers(self) -> Any:
        """A contiguous part's bits, as a row of integers of at most 32 bits."""


@cache
def _own_stream(library: str, gpu: int) -> Any:
    cuda = sys.modules[library].cuda
    return cuda.Stream(gpu) if library == "torch" else cuda.Stream(non_blocking=True)


class _TorchPart(GpuPart):
    def view(self, box: Box) -> Any:
        view = self._select(box)
        return view if view.is_contiguous() else None

    def copy(self, box: Box) -> GpuPart:
        layout = sys.modules["torch"].contiguous_format
        return _TorchPart(self._select(box).clone(memory_format=layout), box)

    def read(self, box: Box, out: NDArray[Any]) -> None:
        sys.modules["torch"].from_numpy(out).copy_(self._select(box))

    def write(self, box: Box, values: NDArray[Any]) -> None:
        torch = sys.modules["torch"]
        # A tensor that was made in inference mode can only be written in that mode.
        with torch.inference_mode():
            self._select(box).copy_(torch.from_numpy(values))
        self.synchronize()

    def span(self) -> tuple[int, int]:
        words, size = self.words, self.words.element_size()
        return _span(words.data_ptr(), words.shape, [n * size for n in words.stride()], size)

    def synchronize(self) -> None:
        if self.words.is_cuda:
            sys.modules["torch"].cuda.current_stream(self.words.device).synchronize()

    def on_own_stream(self) -> AbstractContextManager[object]:
        stream = _own_stream("torch", self.words.device.index) if self.words.is_cuda else None
        return nullcontext() if stream is None else sys.modules["torch"].cuda.stream(stream)

    def upload(self, values: NDArray[Any]) -> Any:
        return sys.modules["torch"].from_numpy(values).to(self.words.device)

    def integers(self) -> Any:
        row = self.words.reshape(-1)
        return row.view(sys.modules["torch"].int32) if row.element_size() > 4 else row


class _CupyPart(GpuPart):
    def copy(self, box: Box) -> GpuPart:
        with self.words.device:
            return super().copy(box)

    def read(self, box: Box, out: NDArray[Any]) -> None:
        with self.words.device:
            self._select(box).get(out=out)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        with self.words.device:
            self._select(box)[...] = self.upload(values)
        self.synchronize()

    def span(self) -> tuple[int, int]:
        words = self.words
        return _span(words.data.ptr, words.shape, words.strides, words.itemsize)

    def synchronize(self) -> None:
        with self.words.device:
            sys.modules["cupy"].cuda.get_current_stream().synchronize()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        with self.words.device, _own_stream("cupy", self.words.device.id):
            yield

    def upload(self, values: NDArray[Any]) -> Any:
        return sys.modules["cupy"].asarray(values)

    def integers(self) -> Any:
        row = self.words.reshape(-1)
        return row.view(np.int32) if row.itemsize > 4 else row


def finish_queued_work(parts: Iterable[Part]) -> None:
    """Waits for this thread's current stream on each GPU that holds one of the parts."""
    on_gpus = [part for part in parts if isinstance(part, GpuPart)]
    for part in {str(part.words.device): part for part in on_gpus}.values():
        part.synchronize()


def is_instance(value: object, module: str, kind: str) -> bool:
    """Tells without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def borrow(array: Any, name: str, writing: bool) -> tuple[Part, str, int, str]:
    """A part that shares the array's memory, with its type's name and size, and its library."""
    if is_instance(array, "torch", "Tensor"):
        part = _borrow_tensor(array, name, writing)
        return part, str(array.dtype).removeprefix("torch."), array.element_size(), "torch"
    kind: Callable[[Any, Box], Part]
    if is_instance(array, "cupy", "ndarray"):
        kind, library = _CupyPart, "cupy"
    elif isinstance(array, np.ndarray | np.generic):
        if isinstance(array, np.ma.MaskedArray):
            raise UsageError(f"{name!r} is masked, and a mask cannot travel; pass its .filled()")
        if writing and not (isinstance(array, np.ndarray) and array.flags.writeable):
            raise UsageError(f"{name!r} is read-only; pull into a writable array, such as a copy")
        kind, library, array = _HostPart, "numpy", np.asarray(array)
    else:
        raise TypeError(
            f"{name!r} is a {type(array).__name__}; weights are NumPy, PyTorch or CuPy arrays, "
            "DTensors or Shards, so convert it or leave it out"
        )
    if (dtype := _type_name(array.dtype)) is None:
        raise UsageError(f"{name!r} has the type {array.dtype}; weights must be plain numbers")
    if writing:
        _refuse_expanded(array.shape, array.strides, name)
    words = array.view(word_type(array.itemsize))
    return kind(words, boxes.whole(array.shape)), dtype, array.itemsize, library


@cache
def _type_name(dtype: np.dtype[Any]) -> str | None:
    plain = dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes")
    return str(dtype) if plain else None


def _refuse_expanded(shape: Sequence[int], strides: Sequence[int], name: str) -> None:
    if 0 not in shape and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise UsageError(f"{name!r} is expanded, so its elements share memory; pass a copy")


def _borrow_tensor(tensor: Any, name: str, writing: bool) -> Part:
    torch = sys.modules["torch"]
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    plain = False
    with suppress(RuntimeError):
        plain = (
            tensor.layout == torch.strided
            and tensor.device.type in ("cpu", "cuda")
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_neg() or tensor.is_conj())
            and (not tensor.numel() or tensor.untyped_storage().data_ptr() != 0)
        )
    if not plain:
        raise UsageError(
            f"{name!r} does not keep its values in plain memory on the host or a GPU, as sparse, "
            "quantized, meta, freed and lazily negated tensors do not; pass a dense one"
        )
    if writing:
        _refuse_expanded(tensor.shape, tensor.stride(), name)
    tensor, size, box = tensor.detach(), tensor.element_size(), boxes.whole(tensor.shape)
    if tensor.is_cuda:
        return _TorchPart(tensor.view(getattr(torch, _WORDS[size])), box)
    if not tensor.numel():
        return _HostPart(np.empty(tensor.shape, word_type(size)), box)
    # Calling `numpy()` would forbid the storage ever to be resized, which FSDP does.
    interface = {"version": 3, "data": (tensor.data_ptr(), False), "typestr": word_type(size).str}
    interface |= {"shape": tuple(tensor.shape), "strides": tuple(n * size for n in tensor.stride())}
    return _HostPart(np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)), box)


def maker(library: str, dtype: str, device: object) -> Callable[[Sequence[int]], Any]:
    """The function that makes empty arrays of this kind, given their shape."""
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        raise UsageError(
            f'new {library} arrays cannot be made ({error}); install it, or pass library="numpy"'
        ) from None
    found = getattr(module, dtype, None) if library == "torch" else _numpy_type(dtype)
    if not isinstance(found, module.dtype if library == "torch" else np.dtype):
        raise UsageError(f"{library} has no type {dtype}; pass another `library`")
    if library == "torch":
        return lambda shape: module.empty(shape, dtype=found, device=device or "cpu")
    if device is not None:
        raise UsageError(f'`device` is for library="torch", but these arrays are {library}\'s')
    return lambda shape: module.empty(shape, found)


def _numpy_type(name: str) -> np.dtype[Any] | None:
    importlib.import_module("ml_dtypes")  # This teaches NumPy the names of bfloat16 and float8.
    with suppress(TypeError, ValueError, SyntaxError):
        if _type_name(dtype := np.dtype(name)) == name:
            return dtype
    return None
