"""A stand-in for libcuda.so.1, as unhelpful as CUDA's rules allow.

GPU memory is an inaccessible mapping, so the CPU faults if it touches any. A stream does nothing
until something waits for it, so whatever lacks a wait sees old data. Broken rules fail the call,
and are listed in `complaints`. Install it only in a process of the test's own.
"""

import ctypes
import itertools
import mmap
import os
import subprocess
import threading
import traceback
from collections import Counter, deque
from ctypes import c_int, c_uint64
from dataclasses import dataclass, replace

from support.ptx import Kernel

INVALID_VALUE, OUT_OF_MEMORY, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = (
    1, 2, 500, 600, 700, 801
)  # fmt: skip
INVALID_CONTEXT = 201
GPUS = 2
LEGACY_STREAM = 1
_CONTEXT = 0x1000
_MAP_FIXED = 0x10
_NEED_NO_CONTEXT = ("cuInit", "cuGetError", "cuDevice", "cuCtxPush", "cuCtxGet", "cuPointer")
# What CUDA forbids during a capture in global mode, unless the thread has relaxed its own mode.
_SPOIL_CAPTURES = ("cuMemAlloc", "cuMemHost", "cuMemFree", "cuModule", "cuStreamQ", "cuStreamSync")
_RELAXED = 2
_Call = ctypes.CFUNCTYPE(c_int, c_int, ctypes.POINTER(c_uint64))
_libc = ctypes.CDLL(None)
_libc.mmap.restype = c_uint64
_libc.mmap.argtypes = [c_uint64, c_uint64, c_int, c_int, c_int, c_uint64]


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(value):
    return c_int(value).value  # The rest of its register is junk.


@dataclass
class Allocation:
    address: int
    size: int
    number: int
    gpu: int | None  # None for pinned host memory
    file: int = -1
    managed: bool = False
    block: int = 0  # the physical allocation's number, if it was mapped with cuMemMap
    rdma_capable: bool = True
    start: int = 0  # in its file


class Stream:
    def __init__(self):
        self.work, self.queued, self.finished = deque(), 0, 0
        self.capturing = False

    def push(self, operation):
        """An operation that returns False is still running."""
        self.work.append(operation)
        self.queued += 1

    def advance(self, until):
        while self.finished < until:
            if self.work[0]() is False:
                return False
            self.work.popleft()
            self.finished += 1
        return True

    def mark(self):
        until = self.queued
        return lambda: self.advance(until)


class Driver:
    def __init__(self, library):
        self.calls, self.failures, self.complaints = Counter(), {}, []
        self.allocations, self.handles = {}, {LEGACY_STREAM: Stream()}
        self.capturing, self._capture_modes = False, {}
        self.running = 0  # kernels that wait for a peer, as NCCL's do
        self.lock = threading.RLock()
        self._numbers = itertools.count(0x10000)
        self._contexts = {}  # by thread; a threading.local would not outlast a native one's call
        self._error_text = ctypes.create_string_buffer(b"as arranged")
        self._callback = _Call(self._dispatch)
        self._library = ctypes.CDLL(str(library))
        # While set, every stream is busy and asking brings Ctrl-C, which a callback would swallow.
        self.interrupting = c_int.in_dll(self._library, "interrupting")
        _put(
            ctypes.addressof(c_uint64.in_dll(self._library, "dispatch")),
            ctypes.cast(self._callback, ctypes.c_void_p).value,
        )

    @property
    def contexts(self):
        return self._contexts.setdefault(threading.get_ident(), [])

    def _dispatch(self, index, arguments):
        name = FUNCTIONS[index]
        method = getattr(self, name)
        try:
            assert self.contexts or name.startswith(_NEED_NO_CONTEXT), "no context is current"
            with self.lock:
                self.calls[name] += 1
                if self.capturing and name.startswith(_SPOIL_CAPTURES):
                    assert self._capture_modes.get(threading.get_ident()) == _RELAXED
                if self.running and name.startswith(("cuMemFree", "cuModule")):
                    raise AssertionError("this would wait for every kernel on the GPU")
                if name in self.failures:
                    return self.failures[name]
                count = getattr(Driver, name).__code__.co_argcount - 1
                return method(*arguments[:count]) or 0
        except Exception:
            self.complaints.append(f"{name}: {traceback.format_exc()}")
            return INVALID_VALUE

    def handle(self, thing):
        number = next(self._numbers)
        self.handles[number] = thing
        return number

    # ---- Memory

    def allocate(self, size, gpu=0, at=0, **kind):
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        file = os.memfd_create("gpu")
        os.ftruncate(file, size)
        access = mmap.PROT_READ | mmap.PROT_WRITE if gpu is None else 0
        address = _libc.mmap(at, size, access, mmap.MAP_SHARED | _MAP_FIXED * bool(at), file, 0)
        self.allocations[address] = Allocation(
            address, size, next(self._numbers), gpu, file, **kind
        )
        return address

    def map_pieces(self, size, count):
        """Adjacent mappings, as PyTorch's expandable segments are."""
        whole = self.allocations.pop(self.allocate(size * count))
        for start in range(0, whole.size, size):
            number = next(self._numbers)
            piece = replace(whole, address=whole.address + start, size=size, number=number)
            piece.file, piece.start, piece.block = os.dup(whole.file), start, number
            self.allocations[piece.address] = piece
        os.close(whole.file)
        return whole.address

    def release(self, address):
        gone = self.allocations.pop(address)
        _libc.mmap(address, gone.size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
        os.close(gone.file)

    def find(self, address):
        held = list(self.allocations.values())
        return next((x for x in held if x.address <= address < x.address + x.size), None)

    def _pieces(self, address, size):
        while size:
            found = self.find(address)
            assert found, "this is neither GPU memory nor pinned"
            part = min(size, found.address + found.size - address)
            yield found.file, found.start + address - found.address, part
            address, size = address + part, size - part

    def read(self, address, size):
        return b"".join(os.pread(file, part, at) for file, at, part in self._pieces(address, size))

    def write(self, address, data):
        data = memoryview(data)
        for file, at, part in self._pieces(address, len(data)):
            data = data[os.pwrite(file, data[:part], at) :]

    def cuMemAlloc_v2(self, out, size):
        _put(out, self.allocate(size, self.contexts[-1] - _CONTEXT))

    def cuMemHostAlloc(self, out, size):
        _put(out, self.allocate(size, None))

    def cuMemFree_v2(self, address):
        assert self.allocations[address].gpu is not None
        self.release(address)

    def cuMemFreeHost(self, address):
        assert self.allocations[address].gpu is None
        self.release(address)

    def cuMemcpyHtoD_v2(self, target, source, size):
        self.write(target, ctypes.string_at(source, size))

    def cuMemcpyDtoH_v2(self, target, source, size):
        ctypes.memmove(target, self.read(source, size), size)

    def cuPointerGetAttribute(self, out, attribute, address):
        if not (found := self.find(address)):
            return INVALID_VALUE
        value, kind = {
            2: (1 if found.gpu is None else 2, c_int),
            7: (1 if found.block else found.number, c_uint64),
            8: (found.managed, c_int),
            9: (found.gpu or 0, c_int),
            10: (not found.block, c_int),
            15: (found.rdma_capable, c_int),
            20: (found.block, c_uint64),
        }[_int(attribute)]
        return _put(out, value, kind)

    def cuMemGetAddressRange_v2(self, base, size, address):
        if not (found := self.find(address)):
            return NOT_FOUND
        _put(base, found.address)
        return _put(size, found.size)

    def cuMemGetHandleForAddressRange(self, out, address, size, kind, flags):
        found = self.find(address)
        assert (address % mmap.PAGESIZE, size % mmap.PAGESIZE, _int(kind), flags) == (0, 0, 1, 0)
        if found.address != address or found.start or os.fstat(found.file).st_size < size:
            return NOT_SUPPORTED  # by a memfd
        return _put(out, os.dup(found.file), c_int) if found.rdma_capable else NOT_SUPPORTED

    # ---- Contexts

    def cuInit(self, flags):
        assert _int(flags) == 0

    def cuGetErrorString(self, error, out):
        _put(out, ctypes.addressof(self._error_text))

    def cuDeviceGet(self, out, ordinal):
        assert _int(ordinal) < GPUS
        _put(out, _int(ordinal), c_int)

    def cuDeviceGetCount(self, out):
        _put(out, GPUS, c_int)

    def cuDeviceGetPCIBusId(self, out, length, device):
        text = f"0000:{0xA0 + _int(device):02X}:00.0\0".encode()
        assert _int(length) >= len(text)
        ctypes.memmove(out, text, len(text))

    def cuDevicePrimaryCtxRelease_v2(self, device):
        assert _int(device) < GPUS

    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, _CONTEXT + _int(device))

    def cuCtxPushCurrent_v2(self, context):
        assert 0 <= context - _CONTEXT < GPUS
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, out):
        _put(out, self.contexts.pop())

    def cuCtxGetDevice(self, out):
        return _put(out, self.current_gpu(), c_int) if self.contexts else INVALID_CONTEXT

    def cuThreadExchangeStreamCaptureMode(self, mode):
        wanted, thread = c_int.from_address(mode).value, threading.get_ident()
        _put(mode, self._capture_modes.get(thread, 0), c_int)
        self._capture_modes[thread] = wanted

    def current_gpu(self):
        return self.contexts[-1] - _CONTEXT if self.contexts else 0

    def cuCtxSynchronize(self):
        for number, thing in list(self.handles.items()):
            if isinstance(thing, Stream):
                self.cuStreamSynchronize(number)

    # ---- Streams

    def cuStreamCreateWithPriority(self, out, flags, priority):
        assert _int(priority) <= -5, "its kernels would queue behind the program's"
        assert _int(flags) == 1, "it would wait for the default stream"
        _put(out, self.handle(Stream()))

    def cuStreamDestroy_v2(self, number):
        del self.handles[number]

    def cuStreamIsCapturing(self, number, out):
        _put(out, self.handles[number].capturing, c_int)

    def cuStreamQuery(self, number):
        stream = self.handles[number]
        assert not stream.capturing, "this spoils the capture"
        if not stream.work:
            return 0
        stream.advance(stream.finished + 1)
        return NOT_READY

    def cuStreamSynchronize(self, number):
        assert self.handles[number].mark()(), "this would block for as long as a kernel runs"

    def cuEventCreate(self, out):
        _put(out, self.handle(None))

    def cuEventRecord(self, event, stream):
        assert not self.handles[stream].capturing, "its waiter would join the capture"
        self.handles[event] = self.handles[stream].mark()

    def cuStreamWaitEvent(self, stream, event):
        self.handles[stream].push(self.handles[event])

    def cuEventDestroy_v2(self, event):
        del self.handles[event]

    def cuMemcpyAsync(self, target, source, size, stream):
        self.handles[stream].push(lambda: self.write(target, self.read(source, size)))

    # ---- Kernels

    def cuModuleLoadData(self, out, text):
        _put(out, self.handle(ctypes.string_at(text).decode()))

    def cuModuleGetFunction(self, out, module, name):
        _put(out, self.handle(Kernel(self.handles[module], ctypes.string_at(name).decode())))

    def cuLaunchKernel(
        self, function, x, y, z, width, height, depth, shared, stream, values, extra
    ):
        kernel, blocks, width = self.handles[function], _int(x), _int(width)
        assert [*map(_int, (y, z, height, depth, shared)), extra] == [1, 1, 1, 1, 0, 0]
        assert blocks > 0
        assert 0 < width <= 1024
        places = (c_uint64 * len(kernel.parameters)).from_address(values)
        arguments = {
            name: int.from_bytes(ctypes.string_at(place, int(kind[1:]) // 8), "little")
            for (kind, name), place in zip(kernel.parameters, places, strict=True)
        }
        self.handles[stream].push(lambda: kernel.run(blocks, width, arguments, self))


FUNCTIONS = [name for name in vars(Driver) if name.startswith("cu") and name[2].isupper()]
_PRELUDE = f"""
#include <signal.h>
int (*dispatch)(int, unsigned long*);
int interrupting;
static int call(int index, unsigned long* all) {{
    if (!interrupting || index != {FUNCTIONS.index("cuStreamQuery")}) return dispatch(index, all);
    raise(SIGINT);
    return {NOT_READY};
}}
"""


def build(folder):
    """Compiles a library whose functions pass their arguments to a `Driver`."""
    names = [f"a{i}" for i in range(11)]
    declared = ", ".join(f"unsigned long {name}" for name in names)
    source = _PRELUDE + "".join(
        f"int {function}({declared}) {{ unsigned long all[] = {{{', '.join(names)}}}; "
        f"return call({index}, all); }}\n"
        for index, function in enumerate(FUNCTIONS)
    )
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path
