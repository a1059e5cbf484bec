"""A call in progress as PyTorch sees it: waiting, futures, timeouts and errors."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, UsageError, WaitTimeoutError
from uccl_py.torch._compiling import never_compiled
from uccl_py.torch._profiling import Event
from uccl_py.torch._recorder import Entry, recorder
from uccl_py.torch._staging import Results
from uccl_py.torch._threads import threads


class CommWork(Protocol):
    """What a communicator's asynchronous calls return."""

    def wait(self, timeout: float | None = None) -> Any: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raises our failures as DistBackendError, which is what training loops catch."""
    try:
        yield
    except UsageError:
        raise
    except Error as error:
        raise dist.DistBackendError(f"uccl_py: {error}") from error


def abort_for_timeout(communicator: Communicator, entry: Entry) -> None:
    communicator.abort(
        f"its {entry} did not finish within the timeout of {entry.timeout:g} s; "
        "see that every rank calls it, or raise `timeout`"
    )


class PendingCopies:
    """A group's calls whose results must still be copied to the caller's tensors.

    A thread does that as each ends. But a caller that sees a later collective or a barrier end
    assumes that the earlier results are in place, so it first finishes them itself.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.collectives: deque[TorchCall] = deque()
        self.receives: set[TorchCall] = set()

    def finish_ended(self, receives_too: bool) -> None:
        with self.lock:
            # Collectives end in the order that they began.
            while self.collectives and self.collectives[0].finish():
                self.collectives.popleft()
            if receives_too:
                for call in list(self.receives):
                    call.finish()


@dataclass(eq=False)
class TorchCall:
    """One of PyTorch's calls: a communicator's works, which end in order, and then any copies."""

    communicator: Communicator
    pending: PendingCopies
    entry: Entry
    event: Event | None  # the profiler's, if one runs
    works: Sequence[CommWork]
    results: Results
    finished: bool = False
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.deadline = time.monotonic() + self.entry.timeout
        if self.results.copies:
            self.results.record_caller_events()
            with self.pending.lock:
                if self.results.source:
                    self.pending.receives.add(self)
                else:
                    self.pending.collectives.append(self)

    def when_ended(self, action: Callable[[], object]) -> None:
        """Calls `action` on a thread of its own, once the works have ended."""
        if works := self.works:
            works[-1].add_done_callback(lambda _: threads.run(action))
        else:
            threads.run(action)

    def expire(self) -> None:
        """Fails the call here and on the other ranks, which frees its tensors."""
        if not self._has_ended(0):
            abort_for_timeout(self.communicator, self.entry)

    def wait_for_results(self, until: float = math.inf) -> bool:
        """Waits for the results of this call and earlier ones. Returns False if time ran out."""
        if not self.finished and not self._has_ended(until):
            return False
        self.pending.finish_ended(self.entry.name == "barrier")
        return self.finish()

    def finish(self) -> bool:
        """If the works have ended, copies the results or notes the error, and returns True."""
        with self.pending.lock:
            if not self.finished and self._has_ended(0):
                try:
                    with translate_errors():
                        for work in self.works:
                            work.wait()
                    self.results.finish()
                    self.entry.note_success()
                except Exception as error:  # The thread that waits raises it.
                    self.error = error
                self.finished = True
                self.works = ()
                self.results.copies.clear()
                self.pending.receives.discard(self)
                if self.event:
                    self.event.end()
            return self.finished

    def result(self, timeout: timedelta | None = None) -> list[torch.Tensor]:
        """Waits for the outputs. Only the group's timeout aborts the call, not `timeout`."""
        until = time.monotonic() + timeout.total_seconds() if timeout else self.deadline
        if not self.wait_for_results(until):
            if timeout:
                raise dist.DistBackendError(
                    f"uccl_py: {self.entry} did not finish on rank {self.communicator.rank} "
                    f"within {timeout.total_seconds():g} s"
                )
            self.expire()
            self.wait_for_results()
        if self.error:
            recorder.note_failure(self.entry.group)
            raise self.error
        return self.results.outputs

    def _has_ended(self, until: float) -> bool:
        try:
            for last in self.works[-1:]:
                last.wait(max(0.0, until - time.monotonic()))
        except Error as error:
            return not isinstance(error, WaitTimeoutError)
        return True


@never_compiled
class Work(dist.Work):  # type: ignore[misc]
    """What the caller holds of a call.

    No thread of ours holds this or its future beyond completing it. Freeing a future of CUDA
    tensors opens the freeing thread's current device, which for a new thread is GPU 0.
    """

    def __init__(self, call: TorchCall) -> None:
        super().__init__()
        self._call = call
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._call.result(timeout)
        return True

    def is_completed(self) -> bool:
        if time.monotonic() > self._call.deadline:
            self._call.expire()
        return self._call.wait_for_results(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._call.error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        return self._call.result()

    def get_future(self) -> torch.futures.Future[Any]:
        call = self._call
        gpus = [*{tensor.device for tensor in call.results.outputs if tensor.is_cuda}]
        with self._lock:
            if self._future is not None:
                return self._future
            # DDP crashes on a future that was given an exception, but not on one whose callback
            # raised it.
            ended = torch.futures.Future(devices=gpus)
            self._future = ended.then(lambda _: call.result())

        def complete() -> None:
            threads.cancel(call.expire)
            if gpus:
                # PyTorch would open this thread's device, and run the callbacks with it current.
                torch.cuda.set_device(gpus[0])
            ended.set_result(None)

        threads.call_at(call.deadline, call.expire)
        call.when_ended(complete)
        return self._future

    def _get_sequence_number(self) -> int:
        entry = self._call.entry
        if not entry.number:
            raise UsageError(f"{entry.name} has no sequence number; only a collective does")
        return entry.number

    def _source_rank(self) -> int:
        source = self._call.results.source
        if source is None:
            raise UsageError(f"{self._call.entry.name} has no source rank; only a receive does")
        return source()

    source_rank = _source_rank
