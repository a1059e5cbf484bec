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

    __slots__ = ("_call", "_comm", "_notifier")

    def __init__(self, notifier: Notifier, call: _native.Call) -> None:
        self._notifier = notifier
        self._comm = notifier.comm
        self._call = call

    def test(self) -> bool:
        """Makes progress without blocking. True once done; raises if the call failed."""
        if not self._comm.is_done(self._call, True):
            return False
        self.wait()
        return True

    def wait(self, timeout: float | None = None) -> _Result:
        """Blocks until done, and returns what the blocking call would have.

        After `WaitTimeoutError` or Ctrl-C the call is still in progress; wait again if you like.
        """
        return cast(_Result, self._comm.wait(self._call, timeout))

    def add_done_callback(self, callback: Callable[[Work[_Result]], object]) -> None:
        """Calls `callback(self)` once it has succeeded or failed, which `wait` then tells.

        That is at once if it is done, and otherwise on a thread that all the communicator's
        callbacks share.
        """
        self._notifier.add_callback(self, callback)


class Notifier:
    """Runs a communicator's callbacks, on a thread that exists only while any are pending."""

    def __init__(self, comm: _native.Comm) -> None:
        self.comm = comm
        self._running = threading.Lock()

    def add_callback(self, work: Work[Any], callback: Callable[[Any], object]) -> None:
        if self.comm.is_done(work._call, make_progress=False):
            callback(work)
            return
        try:
            self.comm.add_callback(work._call, partial(callback, work))
            self._start_thread()
        except BaseException:
            self._start_thread()  # A stored callback must run even after an interruption.
            raise

    def _start_thread(self) -> None:
        if not self._running.locked():
            threading.Thread(target=self._run, name="uccl-py-work", daemon=True).start()

    def _run(self) -> None:
        # A callback that is added just before the lock is released starts no thread, so look again.
        while self.comm.pending_callbacks and self._running.acquire(blocking=False):
            try:
                while self.comm.pending_callbacks:
                    self._run_due_callbacks()
            finally:
                self._running.release()

    def _run_due_callbacks(self) -> None:
        for callback in self.comm.wait_for_callbacks():
            try:
                callback()
            except BaseException as error:  # Even after sys.exit, the other callbacks must run.
                thread = threading.current_thread()
                details = (type(error), error, error.__traceback__, thread)
                threading.excepthook(threading.ExceptHookArgs(details))
