"""docs/protocol.md has the layouts and numbers of cext/core/packet.pxd."""

import re

from docs.manual import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text()
SOURCE = (ROOT / "cext/core/packet.pxd").read_text()
CONSTANTS = {name: int(n) for name, n in re.findall(r"^ +([A-Z_]+) = (\d+)\b", SOURCE, re.M)}
FIELD = r"^ +(\w+) (\w+)(?:\[(\w+)(?: - (\d+))?\])?"


def test_records__have_the_sources_fields_and_sizes():
    sizes = {"char": 1} | {f"{u}int{n}_t": n // 8 for u in ("", "u") for n in (8, 16, 32, 64)}
    for record, body in re.findall(r"^cdef packed struct (\w+):.*\n((?: .*\n)+)", SOURCE, re.M):
        fields = {
            name: sizes[kind] * ((CONSTANTS.get(count) or int(count or 1)) - int(less or 0))
            for kind, name, count, less in re.findall(FIELD, body, re.M)
        }
        sizes[record] = sum(fields.values())
        listing = ", ".join(f"`{name}` {size}" for name, size in fields.items())
        assert f"| {record} | {sizes[record]} | {listing} |" in PAGE
    assert sizes["Header"] + sizes["Data"] == CONSTANTS["DATA_HEADER_BYTES"]


def test_numbers__are_the_sources():
    assert f"version {CONSTANTS['PROTOCOL_VERSION']} " in PAGE
    for name, number in CONSTANTS.items():
        family, _, word = name.partition("_")
        if family in ("KIND", "FRAME", "FLAG"):
            assert f"| {number} | {word.lower().replace('_', ' ')} |" in PAGE.lower()
