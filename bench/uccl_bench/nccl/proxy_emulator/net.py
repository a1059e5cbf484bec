"""One context of a net table, with NCCL's calls as methods that raise on an error.

Comms, requests and memory handles are the plugin's pointers, as integers; 0 is NULL.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
        self.name = self.table.name()
        self._log_start = self._reported = _emulator.logged(2**62)[0]  # only the count
        # As in NCCL, the thread that calls init ends soon afterwards.
        with _init_lock, ThreadPoolExecutor(1) as thread:
            result, self._context = thread.submit(self.table.init, comm_id).result()
        self.check("init", result)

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
        return self._output("devices", *self.table.devices())

    def properties(self, device: int) -> properties.Properties:
        raw = ctypes.create_string_buffer(bytes([properties.GARBAGE]) * properties.STRUCT_BYTES_MAX)
        self.check("getProperties", self.table.properties(device, ctypes.addressof(raw)))
        return properties.decode(raw.raw[: properties.STRUCT_BYTES_MAX], self.version)

    def listen(self, device: int = 0) -> tuple[int, bytes]:
        handle = Handle(b"\xa5" * HANDLE_BYTES)
        listener = self._output("listen", *self.table.listen(self._context, device, handle.address))
        if not listener or not any(handle.read()):
            raise BenchError(f"{self.name}: listen gave a NULL comm, or a handle of zeros")
        return listener, handle.read()

    def connect(self, handle: Handle, device: int = 0) -> int:
        """Returns 0 for "call again with the same handle"."""
        result, comm = self.table.connect(self._context, device, handle.address)
        if result and comm:
            self.table.close_send(comm)
        self.check("connect", result)
        if comm:
            handle.destroy()
        return comm

    def accept(self, listener: int) -> int:
        return self._output("accept", *self.table.accept(listener))

    def register(
        self, comm: int, address: int, size: int, kind: int = HOST, dmabuf: int = -1
    ) -> int:
        # NCCL's Socket transport never writes the mhandle.
        result, mhandle = self.table.register(comm, address, size, kind, dmabuf)
        self.check("regMr", result)
        return 0 if mhandle == _emulator.UNWRITTEN else mhandle

    def deregister(self, comm: int, mhandle: int) -> None:
        self.check("deregMr", self.table.deregister(comm, mhandle))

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
        self.table.set_net_attr(
            self._context, struct.pack("11i", *limits, *limits, operations, algorithms, UNSET)
        )

    def close_send(self, comm: int) -> None:
        self.check("closeSend", self.table.close_send(comm))

    def close_recv(self, comm: int) -> None:
        self.check("closeRecv", self.table.close_recv(comm))

    def close_listen(self, listener: int) -> None:
        self.check("closeListen", self.table.close_listen(listener))

    def finalize(self) -> None:
        with _init_lock:
            self.check("finalize", self.table.finalize(self._context))
