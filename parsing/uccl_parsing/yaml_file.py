"""Reading the YAML files that people write: scenarios, topologies and configs.

Every scalar stays text until its field reads it, because to YAML 010 is eight, 1:30 is ninety and
a host called `no` is false.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

# These limits keep a wrong file, or one whose aliases multiply, from using up time and memory.
BYTES_MAX = 4 << 20
DEPTH_MAX = 16
VALUES_MAX = 500_000  # counting each use of an alias in full

Location = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class FileError(ValueError):
    """A file cannot be used. The message names it, the cause and the fix."""


def fold_key(key: str) -> str:
    """Makes one key, peer_timeout, of spellings such as Peer-Timeout and `peer timeout`."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


@dataclass
class Document:
    """A file's content, and the line of each value, for errors.

    In `fields` only the top-level keys are folded. In the locations of `lines` all keys are.
    """

    label: str  # how errors name the file
    fields: dict[str, Any] = field(default_factory=dict)
    lines: dict[Location, int] = field(default_factory=dict)

    def line(self, *location: str | int) -> int | None:
        """The line of this value, or of the nearest one that holds it."""
        folded = tuple(fold_key(part) if isinstance(part, str) else part for part in location)
        prefixes = (folded[:length] for length in range(len(folded), 0, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)

    def error(self, problem: str, *location: str | int) -> FileError:
        line = self.line(*location)
        return FileError(f"{self.label}: {f'line {line}: ' if line else ''}{problem}")


class _Builder:
    """Makes lists, dicts and text from the parser's events, within the limits."""

    def __init__(self, events: Iterator[Any], document: Document) -> None:
        self.events = events
        self.document = document
        self.values = 0
        self.anchors: dict[str, tuple[Any, int]] = {}

    def error(self, event: Any, problem: str) -> FileError:
        return FileError(f"{self.document.label}: line {event.start_mark.line + 1}: {problem}")

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def value(self, event: Any, location: Location) -> Any:
        before = self.values
        self.values += 1
        built: Any
        if len(location) > DEPTH_MAX:
            raise self.error(event, f"this is nested more than {DEPTH_MAX} deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"no &{event.anchor} ends before here; quote a leading *")
            built, size = self.anchors[event.anchor]
            self.values += size
            if _depth(built) + len(location) > DEPTH_MAX:
                raise self.error(event, f"this is nested more than {DEPTH_MAX} deep")
        elif event.tag not in (None, "!") and not re.search(":(str|int|float|bool)$", event.tag):
            raise self.error(event, "tags such as !name are not read; remove or quote it")
        elif isinstance(event, yaml.ScalarEvent):
            if _CONTROL.search(event.value):
                raise self.error(event, "this holds a control character; remove it")
            built = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            built = []
            for index, item in enumerate(self.until(yaml.SequenceEndEvent)):
                self.document.lines[(*location, index)] = item.start_mark.line + 1
                built.append(self.value(item, (*location, index)))
        else:
            built = self.mapping(location)
        if self.values > VALUES_MAX:
            raise self.error(event, f"more than {VALUES_MAX:,} values, with aliases expanded")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchors[event.anchor] = built, self.values - before
        return built

    def mapping(self, location: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self.until(yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(event, "a key must be a plain name")
            key = self.value(event, location) or event.value
            key = key if location else fold_key(key)
            if key in own:
                raise self.error(event, f"{key} is given twice")
            inner = (*location, fold_key(key))
            self.document.lines[inner] = line
            value = self.value(next(self.events), inner)
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self.error(event, "<< merges only sets of fields")
                merged = source | merged
        return merged | own


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _documents(content: bytes, document: Document) -> list[Any]:
    # PyYAML is given bytes, so that it detects UTF-16 and a byte-order mark.
    events = yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events, document)
    try:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        return [found for _ in starts if (found := builder.value(next(events), ())) is not None]
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise FileError(f"{document.label}:{line} {error.problem}{_hint(content)}") from None
    except yaml.YAMLError:
        raise FileError(f"{document.label}: this is not UTF-8 text; save it as UTF-8") from None


def _hint(content: bytes) -> str:
    """Names a likely cause of a syntax error, as the end of its message."""
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "; the file has no-break spaces, so replace them with ordinary ones"
    if re.search(rb"^```", content, re.MULTILINE):
        return "; remove the ``` lines"
    if re.search(rb"[\[,] *[\w.-]+\[\d", content):
        return "; inside [ ] or { }, put quotes round a name such as gpu[01-16]"
    return "; use spaces, not tabs" if re.search(rb"^ *\t", content, re.MULTILINE) else ""


def read_bytes(path: str | Path, label: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(BYTES_MAX + 1)
    except OSError as error:
        raise FileError(f"{label}: cannot read it: {error.strerror}") from None
    if len(content) > BYTES_MAX:
        raise FileError(
            f"{label}: this is larger than {BYTES_MAX >> 20} MiB; is it the right file?"
        )
    return content


def read(path: str | Path, *, version: int, expected: str, label: str | None = None) -> Document:
    """Reads a file of this format version. `expected` completes "expected one ..."."""
    label = label or str(path)
    return parse(read_bytes(path, label), label, version=version, expected=expected)


def parse(content: bytes, label: str, *, version: int, expected: str) -> Document:
    document = Document(label)
    found = _documents(content, document)
    if len(found) != 1 or not isinstance(found[0], dict):
        raise document.error(f"expected one {expected}{_hint(content)}")
    document.fields = found[0]
    given = document.fields.pop("version", None)
    if given is None:
        raise document.error(
            f"version is missing; add the line `version: {version}`{_hint(content)}"
        )
    if not re.fullmatch(rf"0*{version}(\.0*)?", str(given).strip()):
        raise document.error(
            f"version is {given!s:.40}, but this uccl-py reads only {version}", "version"
        )
    return document
