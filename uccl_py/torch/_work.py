"""An operation in progress as PyTorch sees it: waiting, futures, timeouts and errors."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, UsageError, WaitTimeoutError
from uccl_py.torch._staging import Results


class Step(Protocol):
    """What a communicator's asynchronous calls return."""

    def wait(self, timeout: float | None = None) -> Any: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


@contextmanager
def translated() -> Iterator[None]:
    """Training loops catch RuntimeError or DistError, so failures take that form."""
    try:
        yield
    except UsageError:
        raise
    except Error as error:
        raise dist.DistBackendError(f"uccl_py: {error}") from error


def give_up(communicator: Communicator, name: str, timeout: float) -> None:
    communicator.abort(
        f"its {name} did not finish within the timeout of {timeout:g} s; "
        "see that every rank calls it, or raise `timeout`"
    )


class Work(dist.Work):  # type: ignore[misc]
    """Steps of a communicator, and the copying that is left once they are all done.

    Whoever waits does that copying, so threads come in only when somebody asks for a future.
    """

    def __init__(
        self,
        communicator: Communicator,
        name: str,
        timeout: float,
        steps: Sequence[Step],
        results: Results,
    ) -> None:
        super().__init__()
        self._communicator = communicator
        self._name = name
        self._timeout = timeout
        self.deadline = time.monotonic() + timeout
        self._steps = steps
        self._finish: Callable[[], None] | None = results.finish
        self._outputs = results.outputs
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._source = results.source

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` leaves the operation running. The group's own fails the group."""
        until = time.monotonic() + timeout.total_seconds() if timeout else self.deadline
        if not self._settle(until):
            if timeout:
                raise dist.DistBackendError(
                    f"uccl_py: {self._name} did not finish within {timeout.total_seconds():g} s"
                )
            self.expire()
            self._settle(math.inf)
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._settle(0) and time.monotonic() > self.deadline:
            self.expire()
        return self._finish is None

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future is not None:
                return self._future
            # DDP crashes on a future that was given an exception, but not on one whose callback
            # raised it.
            done = torch.futures.Future(devices=[*{t.device for t in self._outputs if t.is_cuda}])
            future = self._future = done.then(lambda _: self.result())
        _helpers.watch(self)
        self._when_done(iter(self._steps), lambda: done.set_result(None))
        return future

    def _source_rank(self) -> int:
        if self._source is None:
            raise UsageError(f"{self._name} has no source rank; only a receive does")
        return self._source()

    source_rank = _source_rank

    def expire(self) -> None:
        """Fails the operation here and on the other ranks, which frees its tensors."""
        give_up(self._communicator, self._name, self._timeout)

    def _when_done(self, steps: Iterator[Step], action: Callable[[], None]) -> None:
        step = next(steps, None)
        if step is None:
            _helpers.complete(self, action)
        else:
            step.add_done_callback(lambda _: self._when_done(steps, action))

    def _settle(self, until: float) -> bool:
        """False if the time ran out first."""
        failure = None
        try:
            with translated():
                for step in self._steps:
                    try:
                        step.wait(max(0.0, until - time.monotonic()))
                    except WaitTimeoutError:
                        return False
        except (dist.DistBackendError, UsageError) as error:
            failure = error
        with self._lock:
            if self._finish is not None:
                self._error = failure
                if failure is None:
                    self._finish()
                self._finish = None
        return True


class _Helpers:
    """The threads behind futures, for which nobody calls `wait`. They start on first use."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._watched: set[Work] = set()
        self._wakes_at: float | None = None
        # A callback may wait for another future, as PowerSGD's do, so one thread is not enough.
        self._callbacks = ThreadPoolExecutor(256, "uccl-py-future")

    def watch(self, work: Work) -> None:
        with self._changed:
            self._watched.add(work)
            if self._wakes_at is None:
                self._wakes_at = math.inf
                threading.Thread(target=self._expire, name="uccl-py-timeouts", daemon=True).start()
            elif work.deadline < self._wakes_at:
                self._changed.notify()

    def complete(self, work: Work, action: Callable[[], None]) -> None:
        with self._changed:
            self._watched.discard(work)
        try:
            self._callbacks.submit(action)
        except RuntimeError:  # The interpreter is exiting.
            action()

    def _expire(self) -> None:
        while True:
            self._next_late().expire()

    def _next_late(self) -> Work:
        with self._changed:
            while True:
                self._wakes_at = min((work.deadline for work in self._watched), default=math.inf)
                left = self._wakes_at - time.monotonic()
                if left <= 0:
                    late = min(self._watched, key=lambda work: work.deadline)
                    self._watched.remove(late)
                    return late
                self._changed.wait(min(left, threading.TIMEOUT_MAX))


_helpers = _Helpers()
