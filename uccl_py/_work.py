"""Handles of a communicator's calls in progress."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

from uccl_py import _native

_Result = TypeVar("_Result")


class Work(Generic[_Result]):
    """A collective, send or receive in progress. It advances whether or not anybody waits.

    Its arrays are kept alive, and must be left alone, until it is done. Dropping it does not cancel
    it; `Communicator.abort` and `close` do.
    """

    __slots__ = ("_group", "_notifier", "_operation")

    def __init__(self, notifier: Notifier, operation: _native.Operation) -> None:
        self._notifier = notifier
        self._group = notifier.group
        self._operation = operation

    def test(self) -> bool:
        """Makes progress without blocking. True once done; raises if the call failed."""
        if not self._group.is_done(self._operation, True):
            return False
        self.wait()
        return True

    def wait(self, timeout: float | None = None) -> _Result:
        """Blocks until done, and returns what the blocking call would have.

        After `WaitTimeoutError` or Ctrl-C the call is still in progress; wait again if you like.
        """
        return cast(_Result, self._group.wait(self._operation, timeout))

    def add_done_callback(self, callback: Callable[[Work[_Result]], object]) -> None:
        """Calls `callback(self)` once it has succeeded or failed, which `wait` then tells.

        That is at once if it is done, and otherwise on a thread that all the communicator's
        callbacks share.
        """
        self._notifier.watch(self, callback)

    def _is_done(self) -> bool:
        return self._group.is_done(self._operation, False)


class Notifier:
    """Runs callbacks on a thread that exists while any is due, and drives the engine meanwhile."""

    def __init__(self, group: _native.Group) -> None:
        self.group = group
        self._running = threading.Lock()

    def watch(self, work: Work[Any], callback: Callable[[Any], object]) -> None:
        if work._is_done():
            callback(work)
            return
        try:
            self.group.watch(work._operation, partial(callback, work))
            self._start()
        except BaseException:
            self._start()  # An interruption must not strand a callback that is already stored.
            raise

    def _start(self) -> None:
        if not self._running.locked():
            threading.Thread(target=self._run, name="uccl-py-work", daemon=True).start()

    def _run(self) -> None:
        # A callback that is stored as this thread leaves may have found the lock still held.
        while self.group.watched and self._running.acquire(blocking=False):
            try:
                while self.group.watched:
                    self._call_back()
            finally:
                self._running.release()

    def _call_back(self) -> None:
        for callback in self.group.wait_for_ended():
            try:
                callback()
            except BaseException as error:  # Even sys.exit must not strand the others.
                thread = threading.current_thread()
                details = (type(error), error, error.__traceback__, thread)
                threading.excepthook(threading.ExceptHookArgs(details))
