"""An operation in progress as PyTorch sees it: waiting, futures, timeouts and errors."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, UsageError, WaitTimeoutError
from uccl_py.torch._staging import Results
from uccl_py.torch._threads import threads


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


class Backlog:
    """A group's operations whose results must still be copied to the caller's tensors.

    A thread does that as each ends. But whoever sees a later collective end, or a barrier, takes
    the earlier results for granted, and so must not get ahead of that thread.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.collectives: deque[Operation] = deque()
        self.receives: set[Operation] = set()

    def catch_up(self, receives_too: bool) -> None:
        with self.lock:
            # Collectives end in the order that they began.
            while self.collectives and self.collectives[0].finish():
                self.collectives.popleft()
            if receives_too:
                for operation in list(self.receives):
                    operation.finish()


class Operation:
    """Steps of a communicator, which end in order, and the copying that is left after the last."""

    def __init__(
        self,
        communicator: Communicator,
        backlog: Backlog,
        name: str,
        timeout: float,
        steps: Sequence[Step],
        results: Results,
    ) -> None:
        self.name = name
        self.results = results
        self.deadline = time.monotonic() + timeout
        self.finished = False
        self.error: Exception | None = None
        self._communicator = communicator
        self._backlog = backlog
        self._timeout = timeout
        self._steps = steps
        if results.copies:
            results.follow_caller()
            with backlog.lock:
                if results.source:
                    backlog.receives.add(self)
                else:
                    backlog.collectives.append(self)

    def when_ended(self, action: Callable[[], object]) -> None:
        """Calls `action` on a thread of its own, once the steps have ended."""
        if steps := self._steps:
            steps[-1].add_done_callback(lambda _: threads.run(action))
        else:
            threads.run(action)

    def expire(self) -> None:
        """Fails the operation here and on the other ranks, which frees its tensors."""
        if not self._has_ended(0):
            give_up(self._communicator, self.name, self._timeout)

    def settle(self, until: float = math.inf) -> bool:
        """Waits until it and those before it have their results. False if the time ran out."""
        if not self.finished and not self._has_ended(until):
            return False
        self._backlog.catch_up(self.name == "barrier")
        return self.finish()

    def finish(self) -> bool:
        """If the steps have ended, copies the results or notes the error, and returns True."""
        with self._backlog.lock:
            if not self.finished and self._has_ended(0):
                try:
                    with translated():
                        for step in self._steps:
                            step.wait()
                    self.results.finish()
                except Exception as error:  # It is for whoever waits, who may be another thread.
                    self.error = error
                self.finished = True
                self._steps = ()
                self.results.copies.clear()
                self._backlog.receives.discard(self)
            return self.finished

    def result(self, timeout: timedelta | None = None) -> list[torch.Tensor]:
        """A `timeout` leaves the operation running. The group's own fails the group."""
        until = time.monotonic() + timeout.total_seconds() if timeout else self.deadline
        if not self.settle(until):
            if timeout:
                raise dist.DistBackendError(
                    f"uccl_py: {self.name} did not finish within {timeout.total_seconds():g} s"
                )
            self.expire()
            self.settle()
        if self.error:
            raise self.error
        return self.results.outputs

    def _has_ended(self, until: float) -> bool:
        try:
            for last in self._steps[-1:]:
                last.wait(max(0.0, until - time.monotonic()))
        except Error as error:
            return not isinstance(error, WaitTimeoutError)
        return True


class Work(dist.Work):  # type: ignore[misc]
    """What the caller holds of an operation.

    No thread of ours holds this or its future beyond completing it. Freeing a future of CUDA
    tensors opens the freeing thread's current device, which for a new thread is GPU 0.
    """

    def __init__(self, operation: Operation) -> None:
        super().__init__()
        self._operation = operation
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._operation.result(timeout)
        return True

    def is_completed(self) -> bool:
        if time.monotonic() > self._operation.deadline:
            self._operation.expire()
        return self._operation.settle(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._operation.error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        return self._operation.result()

    def get_future(self) -> torch.futures.Future[Any]:
        operation = self._operation
        gpus = [*{tensor.device for tensor in operation.results.outputs if tensor.is_cuda}]
        with self._lock:
            if self._future is not None:
                return self._future
            # DDP crashes on a future that was given an exception, but not on one whose callback
            # raised it.
            ended = torch.futures.Future(devices=gpus)
            self._future = ended.then(lambda _: operation.result())

        def complete() -> None:
            threads.cancel(operation.expire)
            if gpus:
                # PyTorch would open this thread's device, and run the callbacks with it current.
                torch.cuda.set_device(gpus[0])
            ended.set_result(None)

        threads.call_at(operation.deadline, operation.expire)
        operation.when_ended(complete)
        return self._future

    def _source_rank(self) -> int:
        source = self._operation.results.source
        if source is None:
            raise UsageError(f"{self._operation.name} has no source rank; only a receive does")
        return source()

    source_rank = _source_rank
