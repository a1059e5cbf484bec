"""The process's latest collectives, which it can dump as PyTorch's flight recorder would.

PyTorch's own recorder is closed to Python, so this keeps the record, and obeys the same variables.
"""

from __future__ import annotations

import itertools
import math
import os
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._profiler import gather_traceback, symbolize_tracebacks

from uccl_py._errors import UsageError

_FORMAT_VERSION = "2.10"
_ENTRIES_DEFAULT = 2000
# torchfrtrace refuses a dump that names any library but the few that it knows.
_LIBRARY = "gloo"
_Leaf = tuple[Sequence[int], torch.dtype]  # a tensor's shape and type


@dataclass(eq=False)
class GroupRecord:
    """A group's identity and counts. It lasts as long as any of the group's entries."""

    name: str
    ranks: Sequence[int]  # in the default group
    rank: int  # this process's, among those
    description: str = ""
    started: int = 0  # the number of its latest collective
    completed: int = 0  # and of the latest that was seen to succeed
    has_failed: bool = False


@dataclass(eq=False, slots=True)
class Entry:
    """One of PyTorch's calls. It holds no tensor."""

    group: GroupRecord
    name: str
    timeout: float
    number: int = 0  # a collective's sequence number; a send or receive has none
    record_id: int = 0
    created_ns: int = 0
    completed_ns: int | None = None
    inputs: Any = None  # as `_outline` gives them
    outputs: Any = None
    stack: Any = None

    def __str__(self) -> str:
        number = f" with sequence number {self.number}" if self.number else ""
        return f"{self.name}{number} in group {self.group.name!r}"

    def note_success(self) -> None:
        self.completed_ns = time.time_ns()
        self.group.completed = max(self.group.completed, self.number)


class _Recorder:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=0)
        self._ids = itertools.count()
        self._groups: WeakValueDictionary[str, GroupRecord] = WeakValueDictionary()
        self._writing = threading.Lock()
        self.file_prefix = ""  # of the dump that a failure writes, if any

    def read_variables(self) -> None:
        name, text = _variable("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
        try:
            self._entries = deque(self._entries, int(text or _ENTRIES_DEFAULT))
        except (ValueError, OverflowError):
            raise UsageError(f"{name} must be a number of entries, or 0, not {text!r}") from None
        _, prefix = _variable("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        self.file_prefix = prefix if self._entries.maxlen else ""

    def add_group(self, name: str, ranks: Sequence[int], rank: int) -> GroupRecord:
        if name in self._groups:
            # The job has begun again, and its calls could not be told from the earlier ones.
            self._entries.clear()
            self._ids = itertools.count()
        group = self._groups[name] = GroupRecord(name, ranks, rank)
        return group

    def add_collective(self, entry: Entry, inputs: Any, outputs: Any) -> None:
        """Gives the entry its sequence number, and keeps it."""
        entry.number = entry.group.started = entry.group.started + 1
        if self._entries.maxlen:
            entry.record_id, entry.created_ns = next(self._ids), time.time_ns()
            entry.inputs = _outline(inputs)
            entry.outputs = entry.inputs if outputs is inputs else _outline(outputs)
            entry.stack = gather_traceback(True, False, False)  # of Python's frames only
            self._entries.append(entry)

    def note_failure(self, group: GroupRecord) -> None:
        """Writes the dump at a group's first failure. Returns only once that is on disk."""
        with self._writing:
            is_first, group.has_failed = not group.has_failed, True
            if not (is_first and self.file_prefix):
                return
            path = Path(f"{self.file_prefix}{group.ranks[group.rank]}")
            if "nccl" in str(list(dist.distributed_c10d._world.pg_backend_config.values())):
                path = path.with_name(f"uccl_py_{path.name}")  # NCCL writes the other name.
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.dump())
            except OSError as error:
                warnings.warn(
                    f"uccl_py could not write its flight record: {error}; "
                    "see TORCH_FR_DUMP_TEMP_FILE",
                    stacklevel=1,
                )

    def dump(self) -> bytes:
        entries = list(self._entries)
        groups = dict.fromkeys(entry.group for entry in entries)
        ids = {group: index for index, group in enumerate(groups)}
        stacks = symbolize_tracebacks([entry.stack for entry in entries])
        dump = {
            "version": _FORMAT_VERSION,
            "comm_lib_version": "uccl_py",
            "pg_config": {
                group.name: {
                    "name": group.name,
                    "desc": group.description,
                    "ranks": str(list(group.ranks)),
                }
                for group in groups
            },
            "pg_status": {
                str(ids[group]): {
                    "last_enqueued_collective": group.started,
                    "last_started_collective": group.started,
                    "last_completed_collective": group.completed,
                }
                for group in groups
            },
            "entries": [
                _fields(entry) | {"pg_id": ids[entry.group], "frames": frames}
                for entry, frames in zip(entries, stacks, strict=True)
            ],
        }
        return pickle.dumps(dump)


def _variable(*names: str) -> tuple[str, str]:
    """The first of the variables that is set, and its value."""
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), ("", ""))


@lru_cache(1024)
def _leaf(shape: Sequence[int], dtype: torch.dtype) -> _Leaf:
    """Equal ones are shared, since a call may have a tensor for each of thousands of ranks."""
    return shape, dtype


def _outline(tensors: Any) -> Any:
    """The same nest of lists, with a shape and a type in place of each tensor."""
    if isinstance(tensors, Tensor):
        # A rank may pass anything for a tensor that only the root uses.
        return [] if tensors.is_nested else _leaf(tensors.shape, tensors.dtype)
    return [*map(_outline, tensors)] if isinstance(tensors, (list, tuple)) else []


def _leaves(outline: Any) -> list[_Leaf]:
    return [outline] if isinstance(outline, tuple) else [*itertools.chain(*map(_leaves, outline))]


def _fields(entry: Entry) -> dict[str, Any]:
    name, inputs, outputs = _comparable(entry)
    # A group's collectives end in order, so one that nobody waited for is known by a later one.
    completed = entry.number <= entry.group.completed
    fields = {
        "record_id": entry.record_id,
        "process_group": (entry.group.name, entry.group.description),
        "collective_seq_id": entry.number,
        "p2p_seq_id": 0,
        "op_id": entry.number,
        "is_p2p": False,
        "profiling_name": f"{_LIBRARY}:{name}",
        "state": "completed" if completed else "started",
        "retired": completed or entry.group.has_failed,
        "timeout_ms": round(1e3 * entry.timeout),
        "time_created_ns": entry.created_ns,
        "time_discovered_started_ns": entry.created_ns,
        "time_discovered_completed_ns": entry.completed_ns,
    }
    for side, leaves in ("input", inputs), ("output", outputs):
        fields[f"{side}_sizes"] = [list(shape) for shape, _ in leaves]
        fields[f"{side}_dtypes"] = [str(dtype).removeprefix("torch.") for _, dtype in leaves]
    return fields


def _comparable(entry: Entry) -> tuple[str, list[_Leaf], list[_Leaf]]:
    """The call's name, inputs and outputs, put so that torchfrtrace finds right calls to match.

    It wants the same sizes on every rank, and a list with a tensor for each rank as one tensor.
    """
    name, inputs, outputs = entry.name, _leaves(entry.inputs), _leaves(entry.outputs)
    size = len(entry.group.ranks)
    if name == "all_to_all":
        return name, _joined(inputs), _joined(outputs)
    if name in ("all_gather", "reduce_scatter"):
        mine, everyones = (inputs, outputs) if name == "all_gather" else (outputs, inputs)
        if len(everyones) == size * len(mine):
            lists = [everyones[start :: len(mine)] for start in range(len(mine))]
            if any(len({*each}) > 1 for each in lists):
                return f"{name}_v", everyones, everyones
            everyones[:] = [((size, *each[0][0]), each[0][1]) for each in lists]
    return name, inputs, outputs


def _joined(leaves: list[_Leaf]) -> list[_Leaf]:
    if len(leaves) == 1:
        return leaves
    return [((sum(math.prod(shape) for shape, _ in leaves),), leaves[0][1])]


recorder = _Recorder()


def dump_fr_trace() -> bytes:
    """This process's latest collectives, pickled as by PyTorch's flight recorder.

    Any thread may call it. Write it to a file whose name ends in the rank, for `torchfrtrace`.
    """
    return recorder.dump()
