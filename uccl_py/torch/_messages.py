"""Point-to-point messages, of which a receiver may take the first from any rank.

An empty notice goes with each message. A receive from any rank waits for notices, and posts its
tensor only to the rank whose notice it got.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, UsageError, WaitTimeoutError
from uccl_py.torch._work import Step

_NOTICE = 1 << 32  # beyond torch's tags, which are C ints
_NOTHING = bytearray()


class FromAnyRank:
    """A step that begins once some rank has given notice."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.source = -1
        self.begun: futures.Future[Step] = futures.Future()

    def wait(self, timeout: float | None = None) -> Any:
        if not futures.wait([self.begun], timeout and min(timeout, threading.TIMEOUT_MAX)).done:
            raise WaitTimeoutError("no rank has sent anything")
        return self.begun.result().wait(timeout)

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        def on_begun(begun: futures.Future[Step]) -> None:
            if begun.exception():
                callback(self)
            else:
                begun.result().add_done_callback(callback)

        self.begun.add_done_callback(on_begun)


@dataclass
class _Tag:
    receives: deque[FromAnyRank] = field(default_factory=deque)
    # By rank, the notice that is posted and not yet claimed; then what became of some of them.
    notices: dict[int, Step] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)
    failed: dict[int, Error] = field(default_factory=dict)


class Messages:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._lock = threading.RLock()
        self._tags: dict[int, _Tag] = {}

    def send(self, tensor: Tensor, peer: int, tag: int) -> Step:
        tag %= _NOTICE
        with self._lock:
            message = self._communicator.isend(tensor, peer, tag)
            # Nobody waits for it: a rank that has the message may leave without the notice.
            self._communicator.isend(_NOTHING, peer, _NOTICE + tag)
            return message

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Step:
        tag %= _NOTICE
        with self._lock:
            message = self._communicator.irecv(tensor, peer, tag)
            state = self._tags.get(tag)
            if state and peer in state.notices:
                del state.notices[peer]
                if peer in state.arrived:
                    state.arrived.remove(peer)
                self._match(tag, state)
            else:
                self._communicator.irecv(_NOTHING, peer, _NOTICE + tag)
            return message

    def receive_any(self, tensor: Tensor, tag: int) -> FromAnyRank:
        if self._communicator.world_size == 1:
            raise UsageError("the group has no other rank to receive from")
        tag %= _NOTICE
        step = FromAnyRank(tensor)
        with self._lock:
            state = self._tags.setdefault(tag, _Tag())
            state.receives.append(step)
            self._match(tag, state)
        return step

    def _match(self, tag: int, state: _Tag) -> None:
        communicator = self._communicator
        while state.receives and state.arrived:
            step, peer = state.receives.popleft(), state.arrived.pop(0)
            del state.notices[peer]
            step.source = peer
            try:
                step.begun.set_result(communicator.irecv(step.tensor, peer, tag))
            except Error as error:
                step.begun.set_exception(error)
        for peer in range(communicator.world_size):
            if state.receives and peer != communicator.rank and peer not in state.notices:
                try:
                    notice = communicator.irecv(_NOTHING, peer, _NOTICE + tag)
                except Error as error:
                    state.failed[peer] = error
                else:
                    state.notices[peer] = notice
                    notice.add_done_callback(partial(self._on_notice, tag, peer))
        # One rank that has left is no failure while another may still send.
        while state.receives and len(state.failed) == communicator.world_size - 1:
            state.receives.popleft().begun.set_exception(next(reversed(state.failed.values())))

    def _on_notice(self, tag: int, peer: int, notice: Step) -> None:
        with self._lock:
            state = self._tags[tag]
            if state.notices.get(peer) is notice:
                try:
                    notice.wait()
                    state.arrived.append(peer)
                except Error as error:
                    state.failed[peer] = error
                self._match(tag, state)
