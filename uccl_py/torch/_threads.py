"""The threads behind calls that nobody waits for. They start on first use."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# A callback may wait for another future, as PowerSGD's do, so many may be blocked at once.
_THREADS_MAX = 256


class _Threads:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._deadlines: dict[Callable[[], None], float] = {}
        self._wakes_at: float | None = None
        self._pool = ThreadPoolExecutor(_THREADS_MAX, "uccl-py-future")

    def run(self, action: Callable[[], object]) -> None:
        try:
            self._pool.submit(action)
        except RuntimeError:  # The interpreter is exiting.
            action()

    def call_at(self, deadline: float, action: Callable[[], None]) -> None:
        with self._changed:
            self._deadlines[action] = deadline
            if self._wakes_at is None:
                threading.Thread(target=self._expire, name="uccl-py-timeouts", daemon=True).start()
            if self._wakes_at is None or deadline < self._wakes_at:
                self._wakes_at = deadline
                self._changed.notify()

    def cancel(self, action: Callable[[], None]) -> None:
        with self._changed:
            self._deadlines.pop(action, None)

    def _expire(self) -> None:
        while True:
            expired = self._wait_for_expired()
            while expired:
                expired.pop()()

    def _wait_for_expired(self) -> list[Callable[[], None]]:
        """Sleeps until a deadline may have passed, and returns the due actions, earliest last."""
        with self._changed:
            while (left := (self._wakes_at or 0) - time.monotonic()) > 0:
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            now = time.monotonic()
            expired = [action for action, deadline in self._deadlines.items() if deadline <= now]
            expired.sort(key=self._deadlines.pop, reverse=True)
            self._wakes_at = min(self._deadlines.values(), default=math.inf)
            return expired


threads = _Threads()
