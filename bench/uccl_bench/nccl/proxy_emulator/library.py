"""Finding a net table: in a plugin, as NCCL would, or inside NCCL itself."""

import ctypes
import os
from functools import cache

from uccl_bench.errors import UsageError
from uccl_bench.nccl.library import TRANSPORTS, NcclLibrary, Table

VERSIONS = (12, 11, 10, 9, 8)  # in the order that NCCL looks for them

_BUILT_IN = {name.lower(): name for name in TRANSPORTS}
_nccl = cache(NcclLibrary)


class Library:
    """`source` is "socket", "ib", or anything that NCCL_NET_PLUGIN accepts as one plugin."""

    def __init__(self, source: str, version: int | None = None) -> None:
        self._loaded: ctypes.CDLL | None = None
        if source.lower() in _BUILT_IN:
            self.table = _nccl().transport(_BUILT_IN[source.lower()])
            self.origin = f"NCCL {_nccl().release}"
            tables = {self.table.version: self.table}
        else:
            self._loaded = _open(source)
            self.origin = self._loaded._name
            tables = _tables(self._loaded)
        if not tables or (version is not None and version not in tables):
            self.close()
            if tables:
                offered = ", ".join(map(str, sorted(tables)))
                raise UsageError(f"{self.origin} has no v{version} net table, only: {offered}")
            raise UsageError(
                f"{self.origin} is not a net plugin that can be driven: it exports none of "
                f"ncclNetPlugin_v{VERSIONS[-1]} to ncclNetPlugin_v{VERSIONS[0]}"
            )
        self.table = tables[version or max(tables)]

    @property
    def name(self) -> str:
        return self.table.name

    def close(self) -> None:
        if self._loaded is not None:
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._loaded._handle))
            self._loaded = None


def _open(source: str) -> ctypes.CDLL:
    if not source:
        raise UsageError("the library's name is empty; give a path, socket or ib")
    names = [source]
    if "/" not in source and not (source.startswith("lib") and source.endswith(".so")):
        names.append(f"libnccl-net-{source}.so")
    reasons = []
    for name in names:
        try:
            return ctypes.CDLL(name, os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            reasons.append(str(error))
    if "/" not in source and os.path.isfile(source):
        advice = f"for the file in this directory, write ./{source}"
    else:
        advice = "give the plugin's path, or socket or ib for NCCL's own transports"
    raise UsageError(f"cannot load {source} ({'; '.join(reasons)}); {advice}")


def _tables(library: ctypes.CDLL) -> dict[int, Table]:
    symbols = {version: getattr(library, f"ncclNetPlugin_v{version}", None) for version in VERSIONS}
    return {
        version: Table(ctypes.cast(symbol, ctypes.c_void_p).value or 0, version)
        for version, symbol in symbols.items()
        if symbol is not None
    }
