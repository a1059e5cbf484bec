"""The worker's calls."""

import operator
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from uccl_py import _native
from uccl_py._closing import Closing
from uccl_py._endpoint import Endpoint
from uccl_py._errors import IncompleteError, UsageError
from uccl_py._settings import DeviceChoice, Setting, check_timeout
from uccl_py._weights.node import Node
from uccl_py._weights.publisher import HANDLE_PREFIX, check_version
from uccl_py._weights.pull import Pull, Shared
from uccl_py._weights.wish import Wish

_BUFFER_BYTES = 64 << 20


def _listener_handle(handle: object) -> bytes:
    if not isinstance(handle, bytes | bytearray | memoryview):
        raise TypeError(f"a handle is the bytes of Publisher.handle, not a {type(handle).__name__}")
    if not bytes(handle).startswith(HANDLE_PREFIX):
        raise UsageError("this is no Publisher.handle of this release; pass that, unchanged")
    inner = bytes(handle).removeprefix(HANDLE_PREFIX)
    _native.handle_engine(inner)  # This refuses one of the wrong length.
    return inner


class Subscriber(Closing):
    """Pulls a model from its publishers, and meanwhile relays it to other workers.

    Nothing is contacted before the first pull. Any thread may use it.

    Args:
        handles: the `Publisher.handle` of every trainer.
        wire, device, **settings: those of `Endpoint`.
        endpoint: an endpoint to use instead, which closing the subscriber leaves open.

    Attributes:
        version: what the last pull or stream gave. None at first, and while `into` is incomplete.
    """

    def __init__(
        self,
        handles: Iterable[bytes] | bytes,
        wire: str | None = None,
        device: DeviceChoice = None,
        *,
        endpoint: Endpoint | None = None,
        **settings: Setting,
    ) -> None:
        given = [handles] if isinstance(handles, bytes | bytearray | memoryview) else handles
        listeners = list(dict.fromkeys(map(_listener_handle, given)))
        if not listeners:
            raise UsageError("there are no handles; pass the Publisher.handle of every trainer")
        self.version: int | None = None
        self._shared = Shared(listeners)
        self._node = Node("subscriber", self._shared.serve, endpoint, wire, device, settings)
        weakref.finalize(self, self._node.close)

    @property
    def endpoint(self) -> Endpoint:
        return self._node.endpoint

    def pull(
        self,
        version: int | None = None,
        into: Mapping[str, Any] | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        library: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Mapping[str, Any]:
        """Waits for a version, and gives all of it or raises. Returns `into`, or new tensors.

        Args:
            version: by default the newest that every publisher has.
            into: by name, the arrays, DTensors or `Shard`s to fill.
            names: the tensors to pull; by default those of `into`, or else all.
            slices: by name, the block to take of a tensor, such as `numpy.s_[:, 0:8]`.
            library: "numpy", "torch" or "cupy" for new tensors; by default the trainers'.
            device: for new PyTorch tensors; by default the CPU.
            timeout: seconds for the whole call.

        Raises:
            IncompleteError: it failed after it began to write `into`. After any other error of
                uccl_py, `into` is untouched.
            MismatchError: a name, shape or type differs, or nobody publishes some shard.
            VersionError: the version has been withdrawn or replaced.
        """
        with self._pulling(Wish(into, names, slices, library, device), version, timeout) as pull:
            self._node.call(pull.open)
            tensors, parts = pull.wish.prepare(pull.wish.wanted)
            self._node.call(partial(pull.fetch, parts))
        return tensors if into is None else into

    async def pull_async(
        self,
        version: int | None = None,
        into: Mapping[str, Any] | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        library: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Mapping[str, Any]:
        """`pull` for asyncio. Cancelling it may leave `into` incomplete, but ends all writing."""
        with self._pulling(Wish(into, names, slices, library, device), version, timeout) as pull:
            await self._node.call_async(pull.open)
            tensors, parts = pull.wish.prepare(pull.wish.wanted)
            await self._node.call_async(partial(pull.fetch, parts))
        return tensors if into is None else into

    def stream(
        self,
        version: int | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        library: str | None = None,
        device: object = None,
        timeout: float | None = None,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> Generator[tuple[str, Any], None, None]:
        """Yields (name, new tensor) in the trainers' order, in bounded memory.

        Each tensor is whole, is of the one version, and is the caller's to keep. Besides the one
        that it is filling, it holds about `buffer_bytes`. `timeout` is for each tensor, and the
        other arguments are those of `pull`. If it cannot give them all, it raises.
        """
        buffer_bytes = operator.index(buffer_bytes)
        wish = Wish(None, names, slices, library, device, in_order=True)
        with self._pulling(wish, version, timeout) as pull:
            self._node.call(pull.open)
            self._node.call(partial(pull.start_stream, buffer_bytes))
            for batch in pull.wish.batches():
                tensors, parts = pull.wish.prepare(batch)
                self._node.call(partial(pull.fill, parts))
                parts.clear()
                for name in batch:
                    yield name, tensors.pop(name)
            self._node.call(pull.finish)

    async def stream_async(
        self,
        version: int | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        library: str | None = None,
        device: object = None,
        timeout: float | None = None,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> AsyncGenerator[tuple[str, Any], None]:
        """`stream`, for `async for`."""
        buffer_bytes = operator.index(buffer_bytes)
        wish = Wish(None, names, slices, library, device, in_order=True)
        with self._pulling(wish, version, timeout) as pull:
            await self._node.call_async(pull.open)
            await self._node.call_async(partial(pull.start_stream, buffer_bytes))
            for batch in pull.wish.batches():
                tensors, parts = pull.wish.prepare(batch)
                await self._node.call_async(partial(pull.fill, parts))
                parts.clear()
                for name in batch:
                    yield name, tensors.pop(name)
            await self._node.call_async(pull.finish)

    @contextmanager
    def _pulling(self, wish: Wish, version: int | None, timeout: float | None) -> Iterator[Pull]:
        check_timeout(timeout)
        version = None if version is None else check_version(version)
        pull = Pull(self._node, self._shared, wish, version, timeout)
        try:
            yield pull
            self.version = pull.version
        except BaseException as error:
            if not pull.has_begun:
                raise
            self.version = None
            if not isinstance(error, Exception):
                raise
            what = "`into` is" if wish.has_tensors else "the tensors are"
            raise IncompleteError(
                f"the pull of version {pull.version} failed, and {what} incomplete: {error}"
            ) from error
        finally:
            self._node.soon(lambda: self._node.spawn(pull.close()))

    def close(self) -> None:
        """Ends any pull that is under way. Workers that it was feeding go elsewhere."""
        self._node.close()
