"""One context of a net table, with NCCL's calls as methods that raise on an error.

Comms, requests and memory handles are the plugin's pointers, as integers; 0 is NULL.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from uccl_bench.errors import BenchError
from uccl_bench.nccl.library import Table
from uccl_bench.nccl.proxy_emulator import _emulator, properties

HANDLE_BYTES = 128
LOG_WARN = 2
UNSET = -1  # NCCL's value for an attribute that it does not give
HOST, CUDA, DMABUF = 1, 2, 4  # kinds of memory, and bits of ptrSupport
RESULTS = (
    "ncclSuccess",
    "ncclUnhandledCudaError",
    "ncclSystemError",
    "ncclInternalError",
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "ncclRemoteError",
    "ncclInProgress",
    "ncclTimeout",
)

# An entry has the same index in every version that has it. The data path's entries are called
# from cext/nccl/proxy_emulator/table_calls.pxd.
_ENTRIES = {
    "init": 1,
    "devices": 2,
    "getProperties": 3,
    "listen": 4,
    "connect": 5,
    "accept": 6,
    "regMr": 7,
    "regMrDmaBuf": 8,
    "deregMr": 9,
    "closeSend": 14,
    "closeRecv": 15,
    "closeListen": 16,
    "makeVDevice": 19,
    "finalize": 20,
    "setNetAttr": 21,
}
_init_lock = threading.Lock()  # NCCL never runs init or finalize twice at once


class NetError(BenchError):
    """A call returned an error. `result` is NCCL's name for it."""

    def __init__(self, message: str, result: str) -> None:
        super().__init__(message)
        self.result = result


class Buffer(NamedTuple):
    address: int
    size: int
    tag: int
    mhandle: int


class Handle:
    """A connection handle as `connect` gets it: a writable, unaligned copy, with guard bytes."""

    def __init__(self, content: bytes) -> None:
        self._storage = ctypes.create_string_buffer(b"\xa5" + content + b"\xa5" * HANDLE_BYTES)
        self.address = ctypes.addressof(self._storage) + 1

    def read(self) -> bytes:
        if ctypes.string_at(self.address + HANDLE_BYTES, HANDLE_BYTES) != b"\xa5" * HANDLE_BYTES:
            raise BenchError(f"the plugin wrote past the {HANDLE_BYTES} bytes of a handle")
        return ctypes.string_at(self.address, HANDLE_BYTES)

    def destroy(self) -> None:
        """Overwrites it, because NCCL frees its copy once connect succeeds."""
        self.read()
        ctypes.memset(self.address, 0xA5, HANDLE_BYTES)


class Net:
    def __init__(self, table: Table, comm_id: int = 1) -> None:
        self.table = _emulator.Table(table.address, table.version)
        self.version = table.version
        self.name = table.name
        self._entries = ctypes.cast(table.address, ctypes.POINTER(c_void_p))
        self._context = c_void_p()
        self._log_start = self._reported = _emulator.logged(2**62)[0]  # only the count
        config = c_int(UNSET)  # an ncclNetCommConfig_t, which holds only a traffic class
        logger, profiler = c_void_p(_emulator.LOGGER), c_void_p(_emulator.PROFILER)
        arguments: list[object] = [logger, profiler] if self.version >= 10 else [logger]
        if self.version >= 11:
            arguments = [byref(self._context), c_uint64(comm_id), byref(config), *arguments]
        # As in NCCL, the thread that calls init ends soon afterwards.
        with _init_lock, ThreadPoolExecutor(1) as thread:
            result = thread.submit(self._call, "init", *arguments).result()
        self.check("init", result)

    def _call(self, entry: str, *arguments: object) -> int:
        """Calls an entry without the GIL, and returns its result. A Python int becomes a C int."""
        return int(ctypes.CFUNCTYPE(c_int)(self._entries[_ENTRIES[entry]])(*arguments))

    def _call_checked(self, entry: str, *arguments: object) -> None:
        self.check(entry, self._call(entry, *arguments))

    def log(self) -> list[tuple[int, str]]:
        """The level and text of the latest lines that plugins have logged since `init`."""
        return _emulator.logged(self._log_start)[1]

    def check(self, call: str, result: int) -> None:
        if result == 0:
            return
        self._reported, lines = _emulator.logged(self._reported)
        name = RESULTS[result] if 0 < result < len(RESULTS) else f"the unknown result {result}"
        warnings = dict.fromkeys(text for level, text in lines if level == LOG_WARN)
        reason = "; ".join(list(warnings)[-3:]) or "it logged no reason; try NCCL_DEBUG=INFO"
        raise NetError(f"{self.name}: {call} returned {name}: {reason}", name)

    def _output(self, call: str, result: int, value: int) -> int:
        self.check(call, result)
        if value == _emulator.UNWRITTEN:
            raise BenchError(f"{self.name}: {call} left its output unwritten")
        return value

    def devices(self) -> int:
        count = c_int(_emulator.UNWRITTEN)
        result = self._call("devices", byref(count))
        return self._output("devices", result, count.value)

    def properties(self, device: int) -> properties.Properties:
        raw = ctypes.create_string_buffer(bytes([properties.GARBAGE]) * properties.STRUCT_BYTES_MAX)
        self._call_checked("getProperties", device, raw)
        return properties.decode(raw.raw[: properties.STRUCT_BYTES_MAX], self.version)

    def make_virtual_device(self, *members: int) -> int:
        """Fuses these devices, and returns the index of the new one."""
        if self.version < 9 or not self._entries[_ENTRIES["makeVDevice"]]:
            raise BenchError(f"{self.name} has no makeVDevice in its v{self.version} table")
        room = properties.members_max(self.version)
        group = (c_int * (1 + room))(len(members), *members[:room])
        device = c_int(_emulator.UNWRITTEN)
        result = self._call("makeVDevice", byref(device), group)
        return self._output("makeVDevice", result, device.value)

    def listen(self, device: int = 0) -> tuple[int, bytes]:
        handle = Handle(b"\xa5" * HANDLE_BYTES)
        comm = c_void_p(_emulator.UNWRITTEN)
        context = [self._context] if self.version >= 11 else []
        result = self._call("listen", *context, device, c_void_p(handle.address), byref(comm))
        listener = self._output("listen", result, comm.value or 0)
        if not listener or not any(handle.read()):
            raise BenchError(f"{self.name}: listen gave a NULL comm, or a handle of zeros")
        return listener, handle.read()

    def connect(self, handle: Handle, device: int = 0) -> int:
        """Returns 0 for "call again with the same handle"."""
        comm, device_comm = c_void_p(), c_void_p()
        context = [self._context] if self.version >= 11 else []
        config = [byref(c_int(UNSET))] if self.version == 10 else []
        arguments = (c_void_p(handle.address), byref(comm), byref(device_comm))
        result = self._call("connect", *context, device, *config, *arguments)
        if result and comm:
            self._call("closeSend", comm)
        self.check("connect", result)
        if comm:
            handle.destroy()
        return comm.value or 0

    def accept(self, listener: int) -> int:
        comm, device_comm = c_void_p(), c_void_p()
        self._call_checked("accept", c_void_p(listener), byref(comm), byref(device_comm))
        return comm.value or 0

    def register(
        self, comm: int, address: int, size: int, kind: int = HOST, dmabuf: int = -1
    ) -> int:
        mhandle = c_void_p(_emulator.UNWRITTEN)
        memory = (c_void_p(comm), c_void_p(address), c_size_t(size), kind)
        if dmabuf < 0:
            result = self._call("regMr", *memory, byref(mhandle))
        else:
            result = self._call("regMrDmaBuf", *memory, c_uint64(0), dmabuf, byref(mhandle))
        self.check("regMr", result)
        # NCCL's Socket transport never writes the mhandle.
        return 0 if mhandle.value == _emulator.UNWRITTEN else mhandle.value or 0

    def deregister(self, comm: int, mhandle: int) -> None:
        self._call_checked("deregMr", c_void_p(comm), c_void_p(mhandle))

    def isend(self, comm: int, buffer: Buffer) -> int:
        return self._output("isend", *self.table.isend(comm, *buffer))

    def irecv(
        self,
        comm: int,
        buffers: Sequence[Buffer],
        preset: int = _emulator.UNWRITTEN,
        bootstrap: bool = False,
    ) -> int:
        return self._output("irecv", *self.table.irecv(comm, buffers, preset, bootstrap))

    def iflush(self, comm: int, buffers: Sequence[Buffer]) -> int:
        return self._output("iflush", *self.table.iflush(comm, buffers))

    def test(self, request: int, count: int = 1) -> list[int] | None:
        """Returns `count` sizes if the request is done, or None. A count of 0 passes NULL."""
        result, done, sizes = self.table.test(request, count)
        return sizes if self._output("test", result, done) else None

    def set_net_attr(
        self, peers: int, flows: int, operations: int = UNSET, algorithms: int = UNSET
    ) -> None:
        """Calls setNetAttr if the table has it. `operations` and `algorithms` are bit masks."""
        limits = (peers, 1, flows, 1)
        if self.version >= 11 and self._entries[_ENTRIES["setNetAttr"]]:
            attributes = struct.pack("11i", *limits, *limits, operations, algorithms, UNSET)
            self._call("setNetAttr", self._context, attributes)

    def close_send(self, comm: int) -> None:
        self._call_checked("closeSend", c_void_p(comm))

    def close_recv(self, comm: int) -> None:
        self._call_checked("closeRecv", c_void_p(comm))

    def close_listen(self, listener: int) -> None:
        self._call_checked("closeListen", c_void_p(listener))

    def finalize(self) -> None:
        if self.version >= 11:
            with _init_lock:
                self._call_checked("finalize", self._context)
