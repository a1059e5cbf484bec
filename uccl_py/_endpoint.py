"""Point-to-point messages: endpoints, listeners, flows and requests."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from uccl_py import _native
from uccl_py._bootstrap.sockets import port_range
from uccl_py._closing import Closing
from uccl_py._errors import WaitTimeoutError
from uccl_py._lifelines.lifelines import CONNECT_WAIT_SECONDS, Lifelines
from uccl_py._lifelines.link import Contact
from uccl_py._settings import DeviceChoice, Setting, check_timeout, device_indexes, to_overrides

_Size = TypeVar("_Size")


async def _until_ready(
    endpoint: _native.Endpoint, subject: _native.Request | _native.Flow | _native.Listener
) -> None:
    from uccl_py._awaiting import until_ready  # asyncio is slow to import, and seldom needed.

    await until_ready(endpoint, subject)


class Request(Generic[_Size]):
    """A send or receive in progress.

    Its buffers are kept alive, and must be left alone, until it is done. Dropping a request does
    not cancel it. In asyncio, `await request` is `wait`, and cancelling that calls `cancel`.
    """

    __slots__ = ("_flow", "_request")

    def __init__(self, flow: _native.Flow) -> None:
        self._flow = flow
        self._request = _native.Request()

    def test(self) -> bool:
        """Makes progress without blocking. True once done; raises if the request failed."""
        return self._flow.test(self._request)

    def wait(self, timeout: float | None = None) -> _Size:
        """Blocks until done, and returns the message's size in bytes (a list, for a group).

        After `WaitTimeoutError` or Ctrl-C the request is still in progress; wait again if you like.
        """
        size: _Size = self._flow.wait(self._request, timeout)
        return size

    def cancel(self) -> bool:
        """Frees the buffer at once. True if the request will now raise, and not give a result.

        A receive's message goes to the next receive with its tag. A send that has begun to leave
        carries on from a copy, and this returns False. A group, or memory that is on a GPU or
        that the NIC reaches directly, can be freed only by aborting the flow.
        """
        return _native.cancel(self._flow, self._request)

    def __await__(self) -> Generator[Any, None, _Size]:
        buffer = None
        try:
            yield from _until_ready(self._flow.endpoint, self._request).__await__()
            buffer = self._request.buffer
            return self.wait()
        except BaseException:
            _native.cancel(self._flow, self._request, buffer)
            raise


class Flow(Closing):
    """A one-way queue of messages, from `Endpoint.connect` (sends) or `Listener.accept` (receives).

    The k-th send with a tag fills the k-th buffer posted with that tag. A tag is an integer from 0
    to 2**64 - 1. A buffer is any C-contiguous object with the buffer protocol, DLPack or
    `__cuda_array_interface__`; posting one on a GPU waits for the current stream's earlier work.
    """

    def __init__(self, native: _native.Flow) -> None:
        self._native = native

    @property
    def peer(self) -> str:
        """The host and device at the other end, as text for logs and errors."""
        return self._native.peer

    # Ctrl-C can come between any two bytecodes, even after the last native call. So each method
    # below makes its request before anything starts, and its `try` covers the `return`.

    def isend(self, buffer: object, tag: int = 0) -> Request[int]:
        """Starts a send, which is done once the message is in a buffer that the peer posted."""
        request: Request[int] = Request(self._native)
        try:
            self._native.send(request._request, buffer, tag)
            return request
        except BaseException:
            _native.abandon(self._native, request._request, None, blocking=False)
            raise

    def irecv(self, buffer: object, tag: int = 0) -> Request[int]:
        """Posts a buffer for one message, which may be shorter than it."""
        request: Request[int] = Request(self._native)
        try:
            self._native.receive(request._request, buffer, tag)
            return request
        except BaseException:
            _native.abandon(self._native, request._request, None, blocking=False)
            raise

    def irecv_group(
        self, buffers: Sequence[object], tags: Sequence[int] | None = None
    ) -> Request[list[int]]:
        """Posts 1 to 8 buffers, each for one message, as one request. Tags default to 0."""
        tags = [0] * len(buffers) if tags is None else tags
        request: Request[list[int]] = Request(self._native)
        try:
            self._native.receive_group(request._request, buffers, tags)
            return request
        except BaseException:
            _native.abandon(self._native, request._request, None, blocking=False)
            raise

    def send(self, buffer: object, tag: int = 0, timeout: float | None = None) -> int:
        """`isend`, then `wait`. A timeout or Ctrl-C aborts the flow."""
        check_timeout(timeout)
        request = _native.Request()
        try:
            self._native.send(request, buffer, tag)
            return self._native.wait_or_abort(request, timeout)
        except BaseException:
            _native.abandon(self._native, request, None, blocking=True)
            raise

    def recv(self, buffer: object, tag: int = 0, timeout: float | None = None) -> int:
        """`irecv`, then `wait`. A timeout or Ctrl-C aborts the flow.

        If Ctrl-C comes when the message has already arrived, that goes to the next receive instead.
        """
        check_timeout(timeout)
        request = _native.Request()
        try:
            self._native.receive(request, buffer, tag)
            return self._native.wait_or_abort(request, timeout)
        except BaseException:
            _native.abandon(self._native, request, buffer, blocking=True)
            raise

    async def send_async(self, buffer: object, tag: int = 0) -> int:
        """`await isend(...)`, as a coroutine, for `create_task` and `wait_for`."""
        request: Request[int] = Request(self._native)
        try:
            self._native.send(request._request, buffer, tag)
            return await request
        except BaseException:
            _native.cancel(self._native, request._request)
            raise

    async def recv_async(self, buffer: object, tag: int = 0) -> int:
        """`await irecv(...)`, as a coroutine, for `create_task` and `wait_for`."""
        request: Request[int] = Request(self._native)
        try:
            self._native.receive(request._request, buffer, tag)
            return await request
        except BaseException:
            _native.abandon(self._native, request._request, buffer, blocking=False)
            raise

    def close(self) -> None:
        """Ends the flow. Unfinished requests fail at both ends, and their buffers are free."""
        self._native.close()

    def __repr__(self) -> str:
        return f"<uccl_py.Flow {'to' if self._native.sending else 'from'} {self.peer}>"


class Listener(Closing):
    """Accepts any number of flows. They outlive it."""

    def __init__(self, native: _native.Listener) -> None:
        self._native = native

    @property
    def handle(self) -> bytes:
        """What a sender passes to `Endpoint.connect`. Carry it there by any means."""
        return self._native.handle

    def accept(self, timeout: float | None = None) -> Flow:
        """Waits for the next flow, and returns its receiving end."""
        flow = _native.Flow()
        try:
            self._native.accept(flow, timeout)
            return Flow(flow)
        except BaseException:
            self._native.put_back(flow)
            raise

    async def accept_async(self) -> Flow:
        """`accept` for asyncio. If it is cancelled, the next flow waits for the next call."""
        while True:
            await _until_ready(self._native.endpoint, self._native)
            try:
                return self.accept(0)
            except WaitTimeoutError:
                continue  # Another thread took the flow.

    def close(self) -> None:
        """Refuses further flows, and those not yet accepted."""
        self._native.close()


class Registration(Closing):
    """Memory that stays registered with the NIC. `Endpoint.register` makes it."""

    def __init__(self, native: _native.Registration) -> None:
        self._native = native

    def close(self) -> None:
        """Ends the registration, once the calls that use it are done, and releases the array."""
        self._native.close()


class Endpoint(Closing):
    """Sends and receives messages through one NIC, or several. Any thread may use it.

    Args:
        wire: "direct", "ud", "udp" or "auto"; by default `UCCL_PY_WIRE`, else "auto".
        device: a name such as "mlx5_0", "mlx5_0:2" or "eth0", or a position among the usable
            devices; by default the first. With a list of those, or "all", each message is striped
            over them. If the devices fail, traffic moves to the nearest other one.
        **settings: any `UCCL_PY_<NAME>` setting as `name=value`, which overrides the environment.

    Endpoints of one process with the same devices and settings share an engine.
    """

    def __init__(
        self, wire: str | None = None, device: DeviceChoice = None, **settings: Setting
    ) -> None:
        self._open(device, {"wire": wire, **settings}, {})

    def _open(
        self,
        device: DeviceChoice,
        settings: Mapping[str, Setting],
        narrowing: Mapping[str, Setting],
    ) -> None:
        """The settings in `narrowing` pick the device, but do not limit its spares."""
        self._overrides = to_overrides({**settings, **narrowing})
        indexes = (
            [0] if device is None else device_indexes(_native.devices(self._overrides), device)
        )
        self._native = _native.Endpoint(self._overrides, indexes, to_overrides(settings))
        self._lifelines = Lifelines(self._native, port_range(_native.settings(self._overrides)))

    @property
    def wire(self) -> str:
        """The wire in use; never "auto"."""
        return str(self._native.device["wire"])

    @property
    def device(self) -> str:
        """The name of the RDMA device or network interface in use; of several, the first."""
        return str(self._native.device["name"])

    @property
    def devices(self) -> list[str]:
        """The names of all the devices that it stripes over. `stats` also lists its spares."""
        return [each["name"] for each in self._native.devices]

    def listen(self) -> Listener:
        """Returns a new listener, whose handle lets others connect."""
        return Listener(self._native.listen(self._lifelines.serve(self._native.device["address"])))

    def connect(self, handle: bytes, timeout: float | None = None) -> Flow:
        """Opens a flow to a listener, perhaps this endpoint's own, and returns its sending end.

        It does not wait for `accept`. A peer that never answers gives `PeerError` after the
        `connect_timeout` setting, or `WaitTimeoutError` after `timeout` if that comes first.
        """
        check_timeout(timeout)
        start = time.monotonic()
        # The lifeline comes first, so that a death is noticed as soon as either end has the flow.
        patience = (
            CONNECT_WAIT_SECONDS if timeout is None else min(CONNECT_WAIT_SECONDS, timeout / 2)
        )
        self._lifelines.watch_and_wait(self._contact(handle), float(patience))
        flow = self._native.connect(handle, 0)
        try:
            flow.wait_open(timeout, time.monotonic() - start)
            return Flow(flow)
        except BaseException:
            flow.close()
            raise

    async def connect_async(self, handle: bytes) -> Flow:
        """`connect` for asyncio. Cancelling it closes the flow."""
        from uccl_py._awaiting import until_watched

        await until_watched(self._lifelines, self._contact(handle))
        flow = self._native.connect(handle, 0)
        try:
            await _until_ready(self._native, flow)
            flow.wait_open(0)
            return Flow(flow)
        except BaseException:
            flow.close()
            raise

    def _contact(self, handle: bytes) -> Contact:
        return Contact(*_native.handle_contact(handle, self.wire))

    def register(self, array: object) -> Registration:
        """Lets the NIC reach `array`, and every view of it, in place, which saves a copy.

        The endpoint holds the array until it or the registration is closed. Until then, nothing
        may replace the array's pages, as resizing it or `madvise` would. On wires that always
        copy, it changes nothing.
        """
        return Registration(_native.Registration(self._native, array))

    def empty_cache(self) -> None:
        """Gives back the GPU registrations and working memory that are kept for later calls.

        It may wait for every kernel that is running on the GPU.
        """
        self._native.empty_cache()

    def stats(self) -> dict[str, Any]:
        """The engine's counters as plain data. Those of each peer and path are under "peers"."""
        return self._native.stats()

    def close(self) -> None:
        """Closes every flow and listener. May linger for a second so that peers learn of it."""
        try:
            self._native.close()
        finally:
            self._lifelines.close()

    def __repr__(self) -> str:
        return f"<uccl_py.Endpoint {self.wire} on {', '.join(self.devices)}>"
