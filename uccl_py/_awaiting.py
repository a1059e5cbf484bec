"""Waiting for the engine in asyncio, with no thread and no polling."""

from __future__ import annotations

import asyncio
import os
from collections import OrderedDict

from uccl_py import _native

_Subject = _native.Transfer | _native.Flow | _native.Listener


class _Watch:
    """What one event loop awaits of one endpoint. It lasts only while there is something.

    The tasks that await one subject are woken one at a time, each when the one before has left, so
    that a flow does not wake every task that would accept it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, owner: _native.Flow | _native.Listener):
        self._loop = loop
        self._key = (loop, owner.endpoint)
        self._bell = _native.Bell(owner)
        self._waits: dict[_Subject, OrderedDict[object, asyncio.Future[None]]] = {}

    async def until_ready(self, subject: _Subject) -> None:
        task = object()
        try:
            if self._key not in _watches:
                self._loop.add_reader(self._bell.fileno(), self._on_ring)
                _watches[self._key] = self
            futures = self._waits.setdefault(subject, OrderedDict())
            while not self._bell.watch(subject):
                futures[task] = self._loop.create_future()
                await futures[task]
            self._leave(subject, task)
        except BaseException:
            self._leave(subject, task)  # Unlike `finally`, this also finishes an interrupted one.
            raise

    def _leave(self, subject: _Subject, task: object) -> None:
        futures = self._waits.get(subject)
        if futures:
            futures.pop(task, None)
        if futures:
            os.eventfd_write(self._bell.fileno(), 1)
            return
        self._bell.forget(subject)
        self._waits.pop(subject, None)
        if not self._waits:
            _watches.pop(self._key, None)
            self._loop.remove_reader(self._bell.fileno())
            self._bell.close()

    def _on_ring(self) -> None:
        try:
            os.eventfd_read(self._bell.fileno())
            for subject in self._bell.ready():
                for future in self._waits[subject].values():
                    if not future.done():
                        future.set_result(None)
                        break
        except BaseException:
            os.eventfd_write(self._bell.fileno(), 1)  # The loop may be run again after Ctrl-C.
            raise


_watches: dict[tuple[asyncio.AbstractEventLoop, _native.Endpoint], _Watch] = {}


async def until_ready(owner: _native.Flow | _native.Listener, subject: _Subject) -> None:
    """Returns once a transfer is done, a flow has connected, or a listener can accept.

    Failing and being closed count too, so that the blocking call which follows raises at once.
    """
    loop = asyncio.get_running_loop()
    await (_watches.get((loop, owner.endpoint)) or _Watch(loop, owner)).until_ready(subject)
