"""Buffers that are really unmapped when closed, so that a late access faults."""

import ctypes
import mmap


class Memory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.bytes = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))

    def close(self) -> None:
        self.bytes.close()
