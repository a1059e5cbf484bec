"""Calls as events of `torch.profiler`, each lasting until its data has arrived.

Two things about the profiler shape this. It takes an event for asynchronous, and so lets it overlap
others, only if it ends on another thread than it began on. And to end an event after the profiler
has stopped writes to freed memory, so stopping must first end the events that are open.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ActiveProfilerType
from torch.autograd import profiler

from uccl_py.torch._threads import threads

# These keep a stack of ranges for each thread, which an event that changes threads would upset.
_STACKED = ActiveProfilerType.NVTX, ActiveProfilerType.ITT

_lock = threading.Lock()  # guards the two below
_open: set[Event] = set()
_stopping = threading.Event()


class Event:
    """An event that has begun."""

    def __init__(self, name: str, inputs: Iterable[Tensor]) -> None:
        record = torch.autograd._record_function_with_args_enter(name, *inputs)
        self._thread = threading.get_ident()
        self._due: torch.futures.Future[None] = torch.futures.Future()
        # Unlike a plain exit, this takes the profiler's state along to the thread that ends it.
        self._recorded = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(
            record, self._due
        )

    def end(self) -> None:
        """Returns once the profiler has the event. Any thread may call it, and more than once."""
        if self in _open:
            if threading.get_ident() == self._thread:
                # Not by `run`, whose threads may all be waiting for a lock that this one holds.
                threads.call_at(0, self._end_here)
            else:
                self._end_here()
        self._recorded.wait()

    def _end_here(self) -> None:
        with _lock:
            if self in _open:
                self._due.set_result(None)
                _open.remove(self)


def begin_event(name: str, inputs: Iterable[Tensor]) -> Event | None:
    """Begins an event, unless the profiler that runs cannot take it."""
    if torch._C._autograd._profiler_type() in _STACKED:
        return None
    with _lock:
        if _stopping.is_set():
            return None
        _end_events_before_stopping()
        _open.add(event := Event(name, inputs))
    return event


@cache
def _end_events_before_stopping() -> None:
    """Wraps the function that stops a profiler, since PyTorch has no hook there."""
    stop = profiler._disable_profiler

    def end_events_and_stop() -> Any:
        with _lock:
            _stopping.set()
            events = list(_open)
        try:
            for event in events:
                event.end()
            return stop()
        finally:
            _stopping.clear()

    profiler._disable_profiler = end_events_and_stop
