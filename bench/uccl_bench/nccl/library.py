"""The real NCCL, from NVIDIA's wheels, opened without a GPU.

The wheels keep their full symbol table. That makes NCCL's own transports, which it does not
export, usable as baselines, and lets the statically linked CUDA runtime be replaced in memory.
"""

import ctypes
import mmap
import os
import platform
import struct
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from uccl_bench.errors import BenchError

TESTED_REQUIREMENT = "nvidia-nccl-cu13==2.30.7"
TRANSPORTS = {"Socket": "ncclNetSocket", "IB": "ncclNetIb"}
JUMP_BYTES = 13  # the length of the code that `redirect` writes

_INSTALL = f"pip install --no-deps {TESTED_REQUIREMENT}"
_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_SYMBOL = struct.Struct("<IBxHQQ")  # name, info, section, value, size
_SHT_SYMTAB = 2
_STT_FUNC = 2
_RETURN_DEVICE_ZERO = bytes.fromhex("c70700000000 31c0 c3")  # *(int*)rdi = 0; return 0


class NcclLibraryError(BenchError):
    """NCCL is missing, or is not a build that can be used this way."""


@dataclass(frozen=True)
class Symbol:
    offset: int  # from the library's load address
    size: int
    is_function: bool


@dataclass(frozen=True)
class Table:
    """A net plugin table in this process's memory."""

    address: int
    version: int

    @property
    def name(self) -> str:
        """The name by which NCCL_NET selects it. Reading it does not call init."""
        return (ctypes.c_char_p.from_address(self.address).value or b"").decode(errors="replace")


def find_library() -> Path:
    """Return the libnccl.so.2 of the installed nvidia-nccl wheel."""
    for folder in sys.path:
        path = Path(folder, "nvidia", "nccl", "lib", "libnccl.so.2")
        if path.is_file():
            return path.resolve()
    raise NcclLibraryError(f"NCCL's wheel is not installed; run: {_INSTALL}")


def read_symbols(path: Path) -> dict[str, Symbol]:
    """Return every symbol that the file defines, private ones included, without loading it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            symbols = _parse_symbols(image)
    except OSError as error:
        raise NcclLibraryError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise NcclLibraryError(
            f"{path} is not a whole 64-bit ELF library; for one that is, run: {_INSTALL}"
        ) from error
    if not symbols:
        raise NcclLibraryError(f"{path} has no symbol table; for one that has, run: {_INSTALL}")
    return symbols


def _parse_symbols(image: mmap.mmap) -> dict[str, Symbol]:
    if image[: len(_ELF64_LITTLE_ENDIAN)] != _ELF64_LITTLE_ENDIAN:
        raise ValueError("wrong magic number")
    start, count = struct.unpack_from("<40xQ12xH", image)
    sections = [_SECTION.unpack_from(image, start + i * _SECTION.size) for i in range(count)]
    symbols = {}
    for kind, offset, size, link in sections:
        if kind != _SHT_SYMTAB:
            continue
        _, names_offset, names_size, _ = sections[link]
        names = image[names_offset : names_offset + names_size].decode("latin-1")
        for name, info, section, value, length in _SYMBOL.iter_unpack(
            image[offset : offset + size]
        ):
            if section:
                text = names[name : names.index("\0", name)]
                symbols[text] = Symbol(value, length, info & 0xF == _STT_FUNC)
    return symbols


def newest_table_version(nccl_version: int) -> int:
    """Return the newest net table that a release knows, which its own transports use."""
    for first_release, table in ((23000, 12), (22800, 11), (22600, 10), (22400, 9), (22000, 8)):
        if nccl_version >= first_release:
            return table
    raise NcclLibraryError(f"NCCL releases before 2.20 are not supported; run: {_INSTALL}")


class NcclLibrary:
    """A loaded libnccl.so.2. Changes to its code last for the process, and never reach the file."""

    def __init__(self, path: Path | None = None) -> None:
        if platform.machine() != "x86_64":
            raise NcclLibraryError("NCCL can be run without a GPU only on x86-64")
        self.path = (path or find_library()).resolve()
        self.symbols = read_symbols(self.path)
        if "ncclGetVersion" not in self.symbols:
            raise NcclLibraryError(f"{self.path} is not NCCL: it has no ncclGetVersion")
        try:
            self.api = ctypes.CDLL(str(self.path), os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            raise NcclLibraryError(f"cannot load NCCL: {error}") from error
        exported = ctypes.cast(self.api.ncclGetVersion, ctypes.c_void_p).value or 0
        self.base = exported - self.symbols["ncclGetVersion"].offset
        version = ctypes.c_int()
        self.api.ncclGetVersion(ctypes.byref(version))
        self.version = version.value  # 23007 is 2.30.7

    @property
    def release(self) -> str:
        return f"{self.version // 10000}.{self.version // 100 % 100}.{self.version % 100}"

    def address(self, name: str) -> int:
        if name not in self.symbols:
            raise NcclLibraryError(
                f"NCCL {self.release} has no symbol {name}; for one that has, run: {_INSTALL}"
            )
        return self.base + self.symbols[name].offset

    def redirect(self, name: str, target: int) -> None:
        """Make every call of a function go to the address `target`. No thread may be inside it."""
        self._overwrite(name, b"\x49\xbb" + struct.pack("<Q", target) + b"\x41\xff\xe3")  # via r11

    def transport(self, name: str) -> Table:
        """Return NCCL's own "Socket" or "IB" transport, ready to be called without a GPU."""
        if name not in TRANSPORTS:
            raise NcclLibraryError(f"NCCL has no transport {name!r}; choose Socket or IB")
        if name == "Socket":
            self._overwrite("cudaGetDevice", _RETURN_DEVICE_ZERO)
        return Table(self.address(TRANSPORTS[name]), newest_table_version(self.version))

    def _overwrite(self, name: str, code: bytes) -> None:
        address = self.address(name)
        if not self.symbols[name].is_function or self.symbols[name].size < len(code):
            raise NcclLibraryError(f"{name} is not a function of at least {len(code)} bytes")
        with _patching:  # or one thread would protect the page while another writes to it
            if ctypes.string_at(address, len(code)) == code:
                return
            _protect(address, len(code), mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
            ctypes.memmove(address, code, len(code))
            _protect(address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)


_patching = threading.Lock()
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _protect(address: int, size: int, protection: int) -> None:
    start = address - address % mmap.PAGESIZE
    if _mprotect(start, address + size - start, protection) != 0:
        reason = os.strerror(ctypes.get_errno())
        raise NcclLibraryError(f"this system does not let NCCL's code be changed: {reason}")
