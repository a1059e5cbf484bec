"""The thread on which a publisher or subscriber serves its peers, whatever its owner is doing."""

import asyncio
import itertools
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from uccl_py._endpoint import Endpoint, Flow
from uccl_py._errors import ClosedError, Error, UsageError
from uccl_py._settings import DeviceChoice, Setting
from uccl_py._weights.channel import MALFORMED, Channel

_Result = TypeVar("_Result")
Job = Callable[[], Coroutine[Any, Any, _Result]]


async def outwait(futures: Collection["asyncio.Future[Any]"]) -> None:
    """Waits for them all. If this task is cancelled meanwhile, that takes effect afterwards."""
    cancelled = None
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancelled = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # Otherwise asyncio would log it.
    if cancelled:
        raise cancelled


async def stop(tasks: Collection["asyncio.Task[Any]"]) -> None:
    """Cancels the tasks. Once it ends, none of them will touch any memory again."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await outwait(tasks)


async def run_together(
    *jobs: Coroutine[Any, Any, Any],
    until: str = asyncio.FIRST_EXCEPTION,
    timeout: float | None = None,
) -> bool:
    """Runs the jobs `until` all end or one fails, and stops the rest. False if time ran out."""
    tasks = [asyncio.create_task(job) for job in jobs]
    if not tasks:
        return True
    ended: list[bool] = []
    try:
        try:
            await asyncio.wait(tasks, return_when=until, timeout=timeout)
            ended = [task.done() for task in tasks]
        finally:
            await stop(tasks)
        for number in itertools.compress(itertools.count(), ended):
            tasks[number].result()
    finally:
        # An error refers to this frame, and the cycle would keep a whole model in memory.
        tasks.clear()
    return any(ended) if until == asyncio.FIRST_COMPLETED else all(ended)


class Signal:
    """Wakes the tasks that wait for some state to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


class Node:
    """An endpoint, and an event loop that calls `serve` for each channel that a peer dials.

    A node with a `host` runs on that one's loop, and is closed with it.
    """

    def __init__(
        self,
        role: str,
        serve: Callable[[Channel], Coroutine[Any, Any, None]],
        endpoint: Endpoint | None,
        wire: str | None,
        device: DeviceChoice,
        settings: Mapping[str, Setting],
        host: "Node | None" = None,
    ) -> None:
        if endpoint is not None and (wire is not None or device is not None or settings):
            raise UsageError("an `endpoint` has its own wire, device and settings; pass no others")
        self._role, self._serve, self._owns_endpoint = role, serve, endpoint is None
        self.endpoint = endpoint or Endpoint(wire, device, **settings)
        self._listener = self.endpoint.listen()
        self.handle = self._listener.handle
        self._process = os.getpid()
        self._lock = threading.RLock()  # The garbage collector may call `close` at any point.
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = asyncio.Event()
        self._wait_until_closed: Callable[[], object]
        if host is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._run, name=f"uccl-py-{role}", daemon=True)
            self._wait_until_closed = self._thread.join
            self._thread.start()
        else:
            self._loop, self._thread = host._loop, host._thread
            visit = _Call(host, self._visit)
            self._wait_until_closed = visit.future.exception
            visit.start()

    async def _visit(self) -> None:
        try:
            await self._main()
        except asyncio.CancelledError:  # The host is closing.
            self.close()
            await self._main()
        finally:
            self._listener.close()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._main())
        finally:
            self._loop.close()
            self._listener.close()
            if self._owns_endpoint:
                self.endpoint.close()

    async def _main(self) -> None:
        self.spawn(self._accept())
        await self._closing.wait()
        while self._tasks:
            await stop(self._tasks)
            await asyncio.sleep(0)  # The callbacks of those tasks run now.

    def spawn(self, job: Coroutine[Any, Any, _Result]) -> "asyncio.Task[_Result]":
        """On the node's thread, starts a task that closing the node will stop."""
        task = self._loop.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self) -> None:
        with suppress(Error):  # The endpoint has closed or failed, which its next user is told.
            while True:
                self.spawn(self._answer(await self._listener.accept_async()))

    async def _answer(self, flow: Flow) -> None:
        # A peer that leaves, dies or talks nonsense loses its channel, and harms nobody else.
        with flow, suppress(Error, *MALFORMED), await Channel.answer(self.endpoint, flow) as peer:
            await self._serve(peer)

    def require_open(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                f"this {self._role} belongs to the process that forked this one; make a new one"
            )
        if self._closed:
            raise ClosedError(f"the {self._role} is closed")

    def soon(self, function: Callable[[], object]) -> bool:
        """Has the node's thread call a function. False if it is too late for that."""
        if os.getpid() != self._process:
            return False
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(function)
            return not self._closed

    def call(self, job: Job[_Result]) -> _Result:
        """Runs a job on the node's thread. Ctrl-C stops it, and waits until it has stopped."""
        call = _Call(self, job)
        try:
            call.start()
            return call.future.result()
        except BaseException:
            call.cancel()
            call.future.exception()
            raise

    async def call_async(self, job: Job[_Result]) -> _Result:
        call = _Call(self, job)
        future = asyncio.wrap_future(call.future)
        try:
            call.start()
            await asyncio.wait([future])
            return future.result()
        except BaseException:
            call.cancel()
            await outwait([future])
            raise

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self.soon(self._closing.set)
            self._closed = True
        if threading.current_thread() is not self._thread:
            self._wait_until_closed()


class _Call(Generic[_Result]):
    """A job that another thread has asked for. Its future is done only once the job has ended."""

    def __init__(self, node: Node, job: Job[_Result]) -> None:
        node.require_open()
        self._node, self._job = node, job
        self._task: asyncio.Task[Any] | None = None
        self._queued = False
        self.future: Future[_Result] = Future()

    def start(self) -> None:
        self._queued = self._node.soon(self._begin)
        if not self._queued:
            self._node.require_open()

    def cancel(self) -> None:
        if not self.future.done() and not self._node.soon(self._interrupt) and not self._queued:
            self.future.set_exception(ClosedError("the call never began"))

    def _begin(self) -> None:
        self._task = self._node.spawn(self._job())
        self._task.add_done_callback(partial(_pass_on, self.future))

    def _interrupt(self) -> None:
        if self._task is None:
            self.future.set_exception(ClosedError("the call never began"))
        else:
            self._task.cancel()


def _pass_on(future: Future[_Result], task: "asyncio.Task[_Result]") -> None:
    if task.cancelled():
        future.set_exception(ClosedError("the publisher or subscriber was closed during the call"))
    elif (error := task.exception()) is not None:
        future.set_exception(error)
    else:
        future.set_result(task.result())
