"""A device's properties, decoded from each table version's layout."""

import ctypes
import struct
from dataclasses import dataclass
from typing import Any

from uccl_bench.errors import BenchError

GARBAGE = 0xA5  # NCCL passes uninitialised memory
STRUCT_BYTES_MAX = 256  # more than any version's, so that an overrun shows

# Field, format, and offset in v8, in v9 and v10, in v11 and in v12.
_FIELDS = (
    ("name", "Q", (0, 0, 0, 0)),
    ("pciPath", "Q", (8, 8, 8, 8)),
    ("guid", "Q", (16, 16, 16, 16)),
    ("ptrSupport", "i", (24, 24, 24, 24)),
    ("regIsGlobal", "i", (28, 28, 28, 28)),
    ("forceFlush", "i", (None, 32, 32, 32)),
    ("speed", "i", (32, 36, 36, 36)),
    ("port", "i", (36, 40, 40, 40)),
    ("latency", "f", (40, 44, 44, 44)),
    ("maxComms", "i", (44, 48, 48, 48)),
    ("maxRecvs", "i", (48, 52, 52, 52)),
    ("netDeviceType", "i", (52, 56, 56, 56)),
    ("netDeviceVersion", "i", (56, 60, 60, 60)),
    ("vProps.ndevs", "i", (None, 64, 64, 64)),
    ("maxP2pBytes", "Q", (None, 88, 88, 104)),
    ("maxCollBytes", "Q", (None, 96, 96, 112)),
    ("maxMultiRequestSize", "i", (None, None, 104, 120)),
    ("railId", "h", (None, None, None, 124)),
    ("planeId", "h", (None, None, None, 126)),
)
_COLUMN_AND_SIZE = {8: (0, 64), 9: (1, 104), 10: (1, 104), 11: (2, 112), 12: (3, 128)}
_MEMBERS_OFFSET = 68  # of vProps.devs
_NEEDED = ("name", "pciPath", "ptrSupport", "maxRecvs", "netDeviceType")


@dataclass(frozen=True)
class Properties:
    fields: dict[str, Any]  # by NCCL's names; those that the plugin wrote
    unwritten: tuple[str, ...]


def members_max(version: int) -> int:
    """How many devices a virtual one may have."""
    return 8 if version >= 12 else 4


def decode(raw: bytes, version: int) -> Properties:
    """`raw` is STRUCT_BYTES_MAX bytes that held GARBAGE before getProperties."""
    column, size = _COLUMN_AND_SIZE[version]
    if set(raw[size:]) != {GARBAGE}:
        raise BenchError(f"getProperties wrote past the {size} bytes of a v{version} structure")
    fields: dict[str, Any] = {}
    unwritten = []
    for name, form, offsets in _FIELDS:
        if (offset := offsets[column]) is None:
            continue
        if set(raw[offset : offset + struct.calcsize(form)]) != {GARBAGE}:
            (fields[name],) = struct.unpack_from(form, raw, offset)
        elif name in _NEEDED:
            raise BenchError(f"getProperties left {name} unwritten")
        else:
            unwritten.append(name)
    if "vProps.ndevs" in fields:
        count = max(0, min(fields["vProps.ndevs"], members_max(version)))
        fields["vProps.devs"] = list(struct.unpack_from(f"{count}i", raw, _MEMBERS_OFFSET))
    for name in ("name", "pciPath"):
        address = fields[name]
        fields[name] = ctypes.string_at(address).decode(errors="replace") if address else None
    return Properties(fields, tuple(unwritten))
