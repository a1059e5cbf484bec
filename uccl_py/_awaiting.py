"""Waiting for the engine in asyncio, with no thread and no polling."""

from __future__ import annotations

import asyncio
import os
from collections import OrderedDict
from contextlib import suppress

from uccl_py import _native
from uccl_py._lifelines.lifelines import CONNECT_WAIT_SECONDS, Lifelines
from uccl_py._lifelines.link import Contact

_Subject = _native.Request | _native.Flow | _native.Listener


class _Waits:
    """The tasks of one event loop that wait on one endpoint. It exists only while there are any.

    Tasks that await the same subject are woken one at a time, each when the one before has stopped
    waiting, so that a new flow does not wake every task that would accept it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, endpoint: _native.Endpoint) -> None:
        self._loop = loop
        self._key = (loop, endpoint)
        self._eventfd = _native.EventFd(endpoint)
        self._futures: dict[_Subject, OrderedDict[object, asyncio.Future[None]]] = {}

    async def until_ready(self, subject: _Subject) -> None:
        task = object()
        try:
            if self._key not in _active:
                self._loop.add_reader(self._eventfd.fileno(), self._on_readable)
                _active[self._key] = self
            futures = self._futures.setdefault(subject, OrderedDict())
            while not self._eventfd.subscribe(subject):
                futures[task] = self._loop.create_future()
                await futures[task]
            self._stop_waiting(subject, task)
        except BaseException:
            # Unlike `finally`, this also runs if Ctrl-C interrupts the call just above.
            self._stop_waiting(subject, task)
            raise

    def _stop_waiting(self, subject: _Subject, task: object) -> None:
        futures = self._futures.get(subject)
        if futures:
            futures.pop(task, None)
        if futures:
            os.eventfd_write(self._eventfd.fileno(), 1)  # This wakes the next task.
            return
        self._eventfd.unsubscribe(subject)
        self._futures.pop(subject, None)
        if not self._futures:
            _active.pop(self._key, None)
            self._loop.remove_reader(self._eventfd.fileno())
            self._eventfd.close()

    def _on_readable(self) -> None:
        try:
            os.eventfd_read(self._eventfd.fileno())
            for subject in self._eventfd.ready():
                for future in self._futures[subject].values():
                    if not future.done():
                        future.set_result(None)
                        break
        except BaseException:
            os.eventfd_write(self._eventfd.fileno(), 1)  # The loop may be run again after Ctrl-C.
            raise


_active: dict[tuple[asyncio.AbstractEventLoop, _native.Endpoint], _Waits] = {}


async def until_ready(endpoint: _native.Endpoint, subject: _Subject) -> None:
    """Returns once a request is done, a flow has connected, or a listener can accept.

    Failing and being closed count too, so that the blocking call which follows raises at once.
    """
    loop = asyncio.get_running_loop()
    await (_active.get((loop, endpoint)) or _Waits(loop, endpoint)).until_ready(subject)


async def until_watched(lifelines: Lifelines, contact: Contact) -> None:
    """`Lifelines.watch_and_wait`, for asyncio."""
    loop = asyncio.get_running_loop()
    settled = loop.create_future()

    def on_settled() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(settled.set_result, None)

    if lifelines.watch(contact, on_settled):
        await asyncio.wait([settled], timeout=CONNECT_WAIT_SECONDS)
        if not settled.done():
            lifelines.note_wait_in_vain()
