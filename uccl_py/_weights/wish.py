"""What a caller asks a pull for, checked against what is published, and the tensors for it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from uccl_py._errors import MismatchError, UsageError
from uccl_py._weights import arrays, boxes, plan, shards
from uccl_py._weights.arrays import Part
from uccl_py._weights.layout import Entry, Layout

# A stream fills small tensors this many at a time, to spare trips between threads.
_BATCH_BYTES, _BATCH_TENSORS = 1 << 20, 256


class Wish:
    """Made on the caller's thread, which is also where it makes new tensors."""

    def __init__(
        self,
        into: Mapping[str, Any] | None,
        names: Iterable[str] | None,
        slices: Mapping[str, Any] | None,
        library: str | None,
        device: object,
        in_order: bool = False,
    ) -> None:
        if isinstance(names, str):
            raise TypeError(f"names is a list of names, such as [{names!r}]")
        for role, given in ("into", into), ("slices", slices):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(f"{role} is a mapping of names, not a {type(given).__name__}")
        if library not in (None, *arrays.LIBRARIES):
            raise UsageError(f"library is one of {', '.join(arrays.LIBRARIES)}, not {library!r}")
        if into is not None and (library is not None or device is not None):
            raise UsageError("`library` and `device` are for new tensors; leave them or `into` out")
        self._names = None if names is None else list(names)
        self._slices = dict(slices or {})
        self._library, self._device = library or ("torch" if device is not None else None), device
        self._makers: dict[tuple[str, str], Callable[[Sequence[int]], Any]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._held: dict[str, shards.Held] | None = None
        self._filled = 0  # how many parts have been given out
        self.in_order = in_order
        self.wanted: dict[str, Entry] = {}
        if into is not None:
            self._names = list(into) if self._names is None else self._names
            if absent := [name for name in self._names if name not in into]:
                raise UsageError(f"{absent[0]!r} is in `names`, but not in `into`")
            self._held = {name: shards.hold(name, into[name], True) for name in self._names}

    @property
    def has_tensors(self) -> bool:
        return self._held is not None

    def match(self, published: Layout) -> None:
        """Sets `wanted`, in the publishers' order, or raises if the two sides disagree."""
        plan.require_published([*(self._names or ()), *self._slices], published)
        names = published if self._names is None else set(self._names)
        for name, entry in published.items():
            if name not in names:
                continue
            self._shapes[name], box = entry.shape, boxes.whole(entry.shape)
            if name in self._slices:
                box = shards.box_of_slices(name, entry.shape, self._slices[name])
                self._shapes[name], entry = boxes.shape_of(box), plan.narrowed(entry, box)
            if self._held is not None:
                entry = self._match_held(name, self._held[name], entry, box)
            self.wanted[name] = entry

    def _match_held(self, name: str, held: shards.Held, entry: Entry, box: boxes.Box) -> Entry:
        if held.sharded and name in self._slices:
            raise UsageError(f"{name!r} is a shard in `into`, so leave it out of `slices`")
        if (held.entry.dtype, held.entry.shape) != (entry.dtype, self._shapes[name]):
            expected = entry._replace(shape=self._shapes[name])
            raise MismatchError(
                f"{name!r} is {held.entry.describe()} in `into`, but what is "
                f"{'sliced' if name in self._slices else 'published'} is {expected.describe()}"
            )
        if not held.sharded:
            held.parts[:] = [part.moved(part.box, box) for part in held.parts]
        own = tuple([part.box for part in held.parts])
        return entry if own == entry.boxes else entry._replace(boxes=own)

    def ties(self) -> str:
        """Which tensors of `into` share memory. They can be relayed only to others that do."""
        held = self._held or {}
        spans = sorted((*part.span(), name) for name in held for part in held[name].parts)
        tied, reach, last = [], 0, ""
        for start, end, name in spans:
            if start < reach and name != last:
                tied.append((last, name, reach - start))
            if end > reach:
                reach, last = end, name
        return repr(sorted(tied))

    def batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for name, entry in self.wanted.items():
            own = math.prod(self._shapes[name]) * entry.itemsize
            if batch and (size + own > _BATCH_BYTES or len(batch) == _BATCH_TENSORS):
                yield batch
                batch, size = [], 0
            batch.append(name)
            size += own
        if batch:
            yield batch

    def prepare(self, names: Iterable[str]) -> tuple[dict[str, Any], dict[int, Part]]:
        """For the next names of `wanted`: any new tensors, and the parts to fill, by number."""
        tensors: dict[str, Any] = {}
        parts: list[Part] = []
        for name in names:
            if self._held is not None:
                parts += self._held[name].parts
                continue
            entry = self.wanted[name]
            tensors[name] = self._maker(entry)(self._shapes[name])
            part = arrays.borrow(tensors[name], name, True)[0]
            parts += [part.moved(part.box, box) for box in entry.boxes]
        arrays.finish_queued_work(parts)
        numbered = dict(zip(itertools.count(self._filled), parts))
        self._filled += len(parts)
        return tensors, numbered

    def _maker(self, entry: Entry) -> Callable[[Sequence[int]], Any]:
        kind = (self._library or entry.library, entry.dtype)
        if kind not in self._makers:
            self._makers[kind] = arrays.maker(*kind, self._device)
        return self._makers[kind]
