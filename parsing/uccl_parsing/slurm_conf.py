"""Reads Slurm's topology.conf, or what `scontrol show topology` prints, into racks and pods.

A rack is a leaf switch, a block or a ring. Link speeds are left out, because Slurm gives them no
unit, and so are the sizes of blocks, which describe how it allocates and not the network.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from uccl_parsing import hostlists
from uccl_parsing.schema import suggestion
from uccl_parsing.yaml_file import Document, FileError, read_bytes

# The keys that may begin a line, and those that may follow each. Level, BlockIndex, BlockSize,
# AggregatedBlock and RingSize come only from scontrol.
_KEYS = {
    "SwitchName": ("Nodes", "Switches", "LinkSpeed", "Level"),
    "BlockName": ("Nodes", "BlockIndex", "BlockSize"),
    "BlockSizes": (),
    "AggregatedBlock": ("Nodes", "BlockIndex", "BlockSize"),
    "RingName": ("Nodes", "RingSize"),
}
_FIRST_LINE = re.compile(r"\s*(?:[\w.]+\s*=|include\s+[^\s:])", re.IGNORECASE)
_INCLUDE = re.compile(r"include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'\s*([\w.]+)\s*=\s*(?:"([^"]*)"|([^\s"]+))(?!\S)')
_UNCOMMENTED = re.compile(r"(?:[^\\#]|\\.?)*")
_FILES_MAX = 1000
_DEPTH_MAX = 16  # of includes


@dataclass
class _Entry:
    """A switch, a block or a ring."""

    where: str  # its file and line
    kind: str
    name: str
    hosts: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)

    def error(self, problem: str) -> FileError:
        return FileError(f"{self.where}: {problem}")


def recognizes(content: bytes) -> bool:
    """Whether a topology file is Slurm's, whatever its name."""
    lines = (line for _, line in _lines(content))
    return bool(_FIRST_LINE.match(next(lines, "")))


def parse(content: bytes, path: str) -> Document:
    """The fields that the same topology would have in YAML."""
    entries: dict[str, _Entry] = {}
    total = 0
    for where, line in _with_includes(content, path, Path(path).parent, [], []):
        if (entry := _entry(where, line)) is None:
            continue
        if (first := next(iter(entries.values()), entry)).kind != entry.kind:
            raise entry.error(f"{entry.kind} cannot share a file with {first.kind}; keep one kind")
        if (earlier := entries.setdefault(entry.name, entry)) is not entry:
            raise entry.error(f"{entry.name} is already defined, at {earlier.where}; rename one")
        total += len(entry.hosts) + len(entry.children)
        if total > 16 * hostlists.HOSTS_MAX:
            raise entry.error(f"this makes more than {hostlists.HOSTS_MAX} hosts or switches")
    _check_tree(entries)
    rack_of = _racks(entries)
    racks = [entries[name] for name in dict.fromkeys(rack_of.values())]
    if not racks:
        raise FileError(f"{path}: no line has Nodes=, as in `SwitchName=s0 Nodes=gpu[01-16]`")
    document = Document(path, {"racks": [{"name": r.name, "hosts": r.hosts} for r in racks]})
    if len(pods := _pods(entries, rack_of)) > 1:
        document.fields["pods"] = pods
    return document


def _lines(content: bytes) -> Iterator[tuple[int, str]]:
    """Each line that holds something, without comments and escapes, and with its continuations."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", "replace")
    text = re.sub(r"[\t\xa0]", " ", text)  # Lines copied from a web page have no-break spaces.
    first, joined = 0, ""
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        first = first if joined else number
        joined += _UNCOMMENTED.findall(line)[0].rstrip()
        if (len(joined) - len(joined.rstrip("\\"))) % 2:
            joined = joined[:-1]
        elif joined:
            yield first, re.sub(r"\\(.)", r"\1", joined).strip()
            joined = ""


def _with_includes(
    content: bytes, path: str, folder: Path, within: list[str], opened: list[str]
) -> Iterator[tuple[str, str]]:
    """Each line and where it is. As in Slurm, every include is relative to the top file."""
    for number, line in _lines(content):
        where = f"{path}: line {number}"
        if odd := [c for c in line if c == "\N{REPLACEMENT CHARACTER}" or not c.isprintable()]:
            raise FileError(f"{where}: this holds the character {odd[0]!a}; retype it")
        if (include := _INCLUDE.fullmatch(line)) is None:
            yield where, line
            continue
        target = str(folder / include[1])
        if "*" in include[1] or "%c" in include[1]:
            raise FileError(f"{where}: Include takes no * or %c here; give the file's own name")
        opened.append(target)
        if target in (*within, path) or len(within) > _DEPTH_MAX or len(opened) > _FILES_MAX:
            raise FileError(f"{where}: the includes go round in a circle, or are too many")
        included = read_bytes(target, f"{where}: {target}")
        yield from _with_includes(included, target, folder, [*within, path], opened)


def _pairs(where: str, line: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(line):
        if (pair := _PAIR.match(line, position)) is None:
            raise FileError(
                f"{where}: expected Key=Value, not {line[position:].strip()!r:.60}; "
                "a list has no spaces, unless it is in double quotes"
            )
        yield pair[1], pair[3] or pair[2]
        position = pair.end()


def _key(where: str, typed: str, keys: tuple[str, ...]) -> str:
    known = {key.lower(): key for key in keys}
    if typed.lower() not in known:
        hint = suggestion(typed, keys, "keys there") if keys else "give it a line of its own"
        raise FileError(f"{where}: {typed:.60} does not belong here; {hint}")
    return known[typed.lower()]


def _entry(where: str, line: str) -> _Entry | None:
    """None for a line that says nothing about racks."""
    if not line:
        return None
    (first, name), *rest = _pairs(where, line)
    kind = _key(where, first, tuple(_KEYS))
    values: dict[str, str] = {}
    for typed, value in rest:
        if (key := _key(where, typed, _KEYS[kind])) in values:
            raise FileError(f"{where}: {key} is given twice; join the two with a comma")
        values[key] = value
    if kind in ("BlockSizes", "AggregatedBlock"):
        return None
    entry = _Entry(where, kind, name)
    if not 0 < len(name.strip()) <= 255 or "=" in name + "".join(values.values()):
        raise entry.error("a key has no value, or too long a one; each needs one after its =")
    # Above the leaves, scontrol also lists every node that a switch reaches.
    nodes = values.get("Nodes", "") if values.get("Level", "0") == "0" else ""
    if nodes and values.get("Switches"):
        raise entry.error(
            f"{name} has both Nodes and Switches; give its nodes a switch of their own"
        )
    try:
        hosts = hostlists.expand("" if nodes == "(null)" else nodes.lower())
        entry.children = hostlists.expand(values.get("Switches", ""))
    except ValueError as error:
        raise entry.error(str(error)) from None
    entry.hosts = list(dict.fromkeys(hosts))
    return entry


def _check_tree(entries: dict[str, _Entry]) -> None:
    for entry in entries.values():
        if missing := [child for child in entry.children if child not in entries]:
            raise entry.error(f"no line has SwitchName={missing[0]:.80}; add it, or remove it here")
    try:
        TopologicalSorter({name: entry.children for name, entry in entries.items()}).prepare()
    except CycleError as error:
        circle = set(error.args[1])
        entry = next(entry for entry in entries.values() if entry.name in circle)
        raise entry.error(f"{entry.name} is below itself; list only a switch's children") from None


def _racks(entries: dict[str, _Entry]) -> dict[str, str]:
    """The rack of each leaf. Leaves with the same nodes, one for each rail, are one rack."""
    rack_of: dict[str, str] = {}
    by_hosts: dict[frozenset[str], _Entry] = {}
    homes: dict[str, _Entry] = {}
    for leaf in (entry for entry in entries.values() if entry.hosts):
        rack = by_hosts.setdefault(frozenset(leaf.hosts), leaf)
        rack_of[leaf.name] = rack.name
        for host in leaf.hosts:
            if (home := homes.setdefault(host, rack)) is not rack:
                raise leaf.error(
                    f"{host} is also in {home.name}, at {home.where}, among other nodes; "
                    "a host is in one rack, so keep it in one of them"
                )
    return rack_of


def _pods(entries: dict[str, _Entry], rack_of: dict[str, str]) -> list[list[str]]:
    """The racks that one tier of switches joins. There are none if no tier is above the leaves."""
    pod_of = {rack: {rack} for rack in rack_of.values()}
    joined = False
    for entry in entries.values():
        below = [pod_of[rack_of[child]] for child in entry.children if child in rack_of]
        pods = {id(pod): pod for pod in below}
        if len(pods) > 1:
            merged = set[str]().union(*pods.values())
            pod_of.update(dict.fromkeys(merged, merged))
            joined = True
    grouped: dict[int, list[str]] = {}
    for rack, pod in pod_of.items():
        grouped.setdefault(id(pod), []).append(rack)
    return list(grouped.values()) if joined else []
