"""Waiting for the engine in asyncio, with no thread and no polling."""

from __future__ import annotations

import asyncio
import os
from itertools import compress

from uccl_py import _native

_Subject = _native.Transfer | _native.Flow | _native.Listener


class _Watch:
    """What one event loop awaits of one endpoint. It lasts only while there is something."""

    def __init__(self, loop: asyncio.AbstractEventLoop, owner: _native.Flow | _native.Listener):
        self._loop = loop
        self._key = (loop, owner.endpoint)
        self._bell = _native.Bell(owner)
        self._waits: dict[asyncio.Future[None], _Subject] = {}
        loop.add_reader(self._bell.fileno(), self._on_ring)
        _watches[self._key] = self

    async def until_ready(self, subject: _Subject) -> None:
        future = self._loop.create_future()
        self._waits[future] = subject
        try:
            if not self._bell.ready([subject])[0]:
                await future
        finally:
            del self._waits[future]
            if not self._waits:
                del _watches[self._key]
                self._loop.remove_reader(self._bell.fileno())
                self._bell.close()

    def _on_ring(self) -> None:
        os.eventfd_read(self._bell.fileno())
        for future in compress(self._waits, self._bell.ready(list(self._waits.values()))):
            if not future.done():
                future.set_result(None)


_watches: dict[tuple[asyncio.AbstractEventLoop, _native.Endpoint], _Watch] = {}


async def until_ready(owner: _native.Flow | _native.Listener, subject: _Subject) -> None:
    """Returns once a transfer is done, a flow has connected, or a listener can accept.

    Failing and being closed count too, so that the blocking call which follows raises at once.
    """
    loop = asyncio.get_running_loop()
    await (_watches.get((loop, owner.endpoint)) or _Watch(loop, owner)).until_ready(subject)
