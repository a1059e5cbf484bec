"""Measurements made with real engines, so that they meet what a job's packets would.

Every rank answers on each of its NICs while it measures. A flow's label is its messages' size.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import uccl_py
from uccl_py._settings import Setting

QUIET = {"log": "none"}  # the findings say what the engines' warnings would

_MESSAGE_BYTES_MAX = 16 << 20
_TIMED_SECONDS = 0.005  # a message that takes this long shows a link's rate, not only its delay
_TIMINGS = 4
_RETIMINGS = 12  # of a path that seems slow, since a busy CPU makes any seem so for a moment
_SLOW_FACTOR = 3
_SIZES_AT_ONCE = 8

# Opens an engine on one NIC, with these settings.
Opener = Callable[..., uccl_py.Endpoint]

# Endpoints share an engine only if all their settings are equal.
_timeouts = itertools.count(1000)
_payload = memoryview(bytearray(_MESSAGE_BYTES_MAX))


def own_engine(**settings: Setting) -> dict[str, Setting]:
    """Settings for an engine that nothing shares, and that leaves giving up to its caller."""
    patient = {"peer_timeout": next(_timeouts), "connect_timeout": 0, "stall_time": 0}
    return {**QUIET, **patient, "watch": False, "dump_dir": "", **settings}


class Responder:
    """Takes whatever is sent to one NIC, until its endpoint is closed."""

    def __init__(self, endpoint: uccl_py.Endpoint) -> None:
        self._listener = endpoint.listen()
        self.handle = self._listener.handle
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(uccl_py.Error):
            while True:
                flow = self._listener.accept()
                threading.Thread(target=self._drain, args=(flow,), daemon=True).start()

    @staticmethod
    def _drain(flow: uccl_py.Flow) -> None:
        with flow, suppress(uccl_py.Error):
            while True:
                flow.recv(_payload[: flow._native.label])


@contextmanager
def _flow(
    endpoint: uccl_py.Endpoint, handle: bytes, size: int, wait: float
) -> Iterator[Callable[[], float]]:
    """Yields a function that times one message. Silence raises WaitTimeoutError."""
    with closing(endpoint._native.connect(handle, size)) as native:
        native.wait_open(wait)
        flow = uccl_py.Flow(native)

        def send() -> float:
            start = time.monotonic()
            flow.send(_payload[:size], timeout=wait)
            return time.monotonic() - start

        yield send


def sends_to_itself(device: str, wait: float) -> bool:
    with uccl_py.Endpoint(None, device, **own_engine(paths=1)) as endpoint:
        with (
            suppress(TimeoutError),
            _flow(endpoint, Responder(endpoint).handle, 1 << 14, wait) as send,
        ):
            send()
            return True
        return False


def reachable(calls: Sequence[tuple[uccl_py.Endpoint, bytes]], wait: float) -> list[bool]:
    """Whether each endpoint gets an answer from its handle. They are called together, in order."""
    with ExitStack() as stack:
        flows = [stack.enter_context(closing(each._native.connect(to, 0))) for each, to in calls]
        deadline = time.monotonic() + wait

        def is_answered(index: int) -> bool:
            try:
                flows[index].wait_open(max(0, deadline - time.monotonic()))
            except (TimeoutError, uccl_py.PeerError):
                return False
            return True

        return [is_answered(index) for index in range(len(flows))]


class Prober:
    """Measures the way from one local NIC to a responder that is known to answer."""

    def __init__(self, opener: Opener, handle: bytes, wait: float, engines: int) -> None:
        self._open = opener
        self._handle = handle
        self._wait = wait
        self._engines = engines  # that may be open at once

    def largest_mtu(self, mtus: Sequence[int]) -> int | None:
        """The last of these ascending MTUs at which full packets arrive."""
        best, trying = None, mtus[-1:]
        with ThreadPoolExecutor(self._engines) as pool:
            while trying:
                outcomes = dict(zip(trying, pool.map(self._carries, trying), strict=True))
                best = max((mtu for mtu in trying if outcomes[mtu]), default=best)
                lost = min((mtu for mtu in trying if mtu > (best or 0)), default=math.inf)
                mtus = [mtu for mtu in mtus if (best or 0) < mtu < lost]
                trying = mtus[:: math.ceil(len(mtus) / _SIZES_AT_ONCE) or 1]
        return best

    def sample_paths(self, count: int, mtu: int) -> list[float | None]:
        """For each of `count` random paths, its best time for one message; None if it is dead.

        An engine steers round bad paths, so each sample is an engine that has only one.
        """
        size, fastest = self._message_to_time(mtu)
        alone = threading.Lock()

        def sample(_: int) -> float | None:
            nonlocal fastest
            with (
                self._open(paths=1, mtu=mtu) as endpoint,
                suppress(TimeoutError, uccl_py.PeerError),
            ):
                with _flow(endpoint, self._handle, 2 * mtu, self._wait) as send:
                    send()
                # It is alive, and only its speed is in question.
                with _flow(endpoint, self._handle, size, 10 * self._wait) as send, alone:
                    best = min(send() for _ in range(_TIMINGS))
                    deadline = time.monotonic() + self._wait / 4
                    for _ in range(_RETIMINGS):
                        if best > _SLOW_FACTOR * fastest and time.monotonic() < deadline:
                            best = min(best, send())
                    fastest = min(fastest, best)
                    return best
            return None

        with ThreadPoolExecutor(self._engines) as pool:
            return list(pool.map(sample, range(count)))

    def _carries(self, mtu: int) -> bool:
        with (
            self._open(mtu=mtu) as endpoint,
            suppress(TimeoutError, uccl_py.PeerError),
            _flow(endpoint, self._handle, 2 * mtu, self._wait) as send,
        ):
            send()
            return True
        return False

    def _message_to_time(self, mtu: int) -> tuple[int, float]:
        size = 4 * mtu
        with self._open(mtu=mtu) as endpoint:
            while True:
                with _flow(endpoint, self._handle, size, 10 * self._wait) as send:
                    seconds = min(send(), send())
                if seconds >= _TIMED_SECONDS or 2 * size > _MESSAGE_BYTES_MAX:
                    return size, seconds
                size *= 2


def slow_ones(times: Sequence[float | None]) -> list[float]:
    """How many times longer than a good path each slow one took."""
    alive = sorted(time for time in times if time is not None)
    good = alive[len(alive) // 4] if alive else 0
    return [time / good for time in alive if time > max(_SLOW_FACTOR * good, good + _TIMED_SECONDS)]
