"""Point-to-point messages, of which a receiver may take the first from any rank.

An empty notice goes with each message. A receive from any rank waits for notices, and posts its
tensor only to the rank whose notice it got.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, PeerError, UsageError, WaitTimeoutError
from uccl_py.torch._work import CommWork

_NOTICE = 1 << 32  # added to a message's tag, which is a C int, to make its notice's
# The backend's own messages have tags above those of notices.
BARRIER_TAG, WATCH_TAG = 2 * _NOTICE, 2 * _NOTICE + 1
NOTHING = bytearray()


class FromAnyRank:
    """A receive that is posted once some rank's notice arrives, and again if that rank leaves."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.source = -1
        self.message: CommWork | None = None
        self.ended: futures.Future[None] = futures.Future()

    def wait(self, timeout: float | None = None) -> Any:
        if self.message:
            with suppress(Error):  # It may have arrived before the callback that says so has run.
                return self.message.wait(0)
        if not futures.wait([self.ended], timeout and min(timeout, threading.TIMEOUT_MAX)).done:
            raise WaitTimeoutError("no rank has sent anything")
        return self.ended.result()

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        self.ended.add_done_callback(callback)


@dataclass
class _TagState:
    receives: deque[FromAnyRank] = field(default_factory=deque)
    # By rank, the posted receive of a notice that no receive of a message has claimed yet.
    notices: dict[int, CommWork] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)  # ranks whose notice has come
    failed: dict[int, Error] = field(default_factory=dict)  # ranks whose notice never will
    matching: bool = False


class Messages:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._lock = threading.RLock()
        self._tags: dict[int, _TagState] = {}

    def send(self, tensor: Tensor, peer: int, tag: int) -> CommWork:
        tag %= _NOTICE
        with self._lock, self._abort_if_interrupted():
            message = self._communicator.isend(tensor, peer, tag)
            # Nobody waits for it: a rank that has the message may leave without the notice.
            self._communicator.isend(NOTHING, peer, _NOTICE + tag)
            return message

    def receive(self, tensor: Tensor, peer: int, tag: int) -> CommWork:
        tag %= _NOTICE
        with self._lock, self._abort_if_interrupted():
            message = self._communicator.irecv(tensor, peer, tag)
            state = self._tags.get(tag)
            if state and peer in state.notices:
                del state.notices[peer]
                if peer in state.arrived:
                    state.arrived.remove(peer)
                self._match(tag, state)
            else:
                self._communicator.irecv(NOTHING, peer, _NOTICE + tag)
            return message

    def receive_any(self, tensor: Tensor, tag: int) -> FromAnyRank:
        if self._communicator.world_size == 1:
            raise UsageError("the group has no other rank to receive from")
        tag %= _NOTICE
        receive = FromAnyRank(tensor)
        with self._lock:
            state = self._tags.setdefault(tag, _TagState())
            state.receives.append(receive)
            self._match(tag, state)
        return receive

    @contextmanager
    def _abort_if_interrupted(self) -> Iterator[None]:
        """Ctrl-C between a message and its notice would strand a later receive from any rank."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self._communicator.abort("it was interrupted in a send or receive")
            raise

    def _match(self, tag: int, state: _TagState) -> None:
        # The callback of a finished work runs at once and comes back here. It must not recurse.
        if state.matching:
            return
        others = {*range(self._communicator.world_size)} - {self._communicator.rank}
        try:
            state.matching = True
            while state.receives:
                if state.arrived:
                    self._post_message(tag, state, state.receives.popleft(), state.arrived.pop(0))
                elif unposted := others - state.notices.keys() - state.failed.keys():
                    for peer in unposted:
                        self._post_notice(tag, state, peer)
                elif state.failed.keys() == others:
                    # One rank that has left is no failure while another may still send.
                    error = next(reversed(state.failed.values()))
                    state.receives.popleft().ended.set_exception(error)
                else:
                    break
        finally:
            state.matching = False

    def _post_notice(self, tag: int, state: _TagState, peer: int) -> None:
        try:
            notice = state.notices[peer] = self._communicator.irecv(NOTHING, peer, _NOTICE + tag)
        except Error as error:
            state.failed[peer] = error
        else:
            notice.add_done_callback(partial(self._on_notice, tag, peer))

    def _post_message(self, tag: int, state: _TagState, receive: FromAnyRank, peer: int) -> None:
        del state.notices[peer]
        receive.source = peer
        try:
            receive.message = self._communicator.irecv(receive.tensor, peer, tag)
        except Error as error:
            receive.ended.set_exception(error)
        else:
            receive.message.add_done_callback(partial(self._on_message, tag, receive))

    def _on_notice(self, tag: int, peer: int, notice: CommWork) -> None:
        with self._lock:
            state = self._tags[tag]
            if state.notices.get(peer) is notice:
                try:
                    notice.wait()
                    state.arrived.append(peer)
                except Error as error:
                    state.failed[peer] = error
                self._match(tag, state)

    def _on_message(self, tag: int, receive: FromAnyRank, message: CommWork) -> None:
        try:
            message.wait()
        except PeerError:
            with self._lock:
                self._tags[tag].receives.appendleft(receive)
                self._match(tag, self._tags[tag])
        except Error as error:
            receive.ended.set_exception(error)
        else:
            receive.ended.set_result(None)
