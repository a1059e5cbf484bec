"""Measurements made with real engines, so that they meet what a job's packets would.

Every rank answers on each of its NICs while it measures. A flow's label is its messages' size.

Silence alone proves nothing, because a host may be busy or a packet unlucky. So a probe counts as
lost only if it stays unanswered while others, known to pass, come and go. If those do not pass
either, WaitTimeoutError is raised, and nothing is concluded.
"""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import uccl_py
from uccl_py._bootstrap.ports import ANY_PORT
from uccl_py._settings import Setting

QUIET = {"log": "none"}  # the findings say what the engines' warnings would

PATIENCE = 10  # times the usual wait, where there is nothing to compare with

_MESSAGE_BYTES_MAX = 16 << 20
_SMALL_BYTES = 640  # fits in any packet, but is too large to be sent ahead of its buffer
_COMPARISONS = 3
_MTU_ATTEMPTS = 4
_SIZES_AT_ONCE = 8
_TIMED_SECONDS = 0.005  # a message that takes this long shows a link's rate, not only its delay
_TURNS_CONCLUSIVE, _TURNS_MAX = 5, 24
_ALIKE_FACTOR, _SLOW_FACTOR = 2, 3

# Opens an engine on one NIC, with these settings.
Opener = Callable[..., uccl_py.Endpoint]
# Sends one message, and returns the seconds that it took.
Sender = Callable[[], float]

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
def _flow(endpoint: uccl_py.Endpoint, handle: bytes, size: int, wait: float) -> Iterator[Sender]:
    """Silence raises WaitTimeoutError."""
    with closing(endpoint._native.connect(handle, size)) as native:
        native.wait_open(PATIENCE * wait)
        flow = uccl_py.Flow(native)

        def send() -> float:
            start = time.monotonic()
            flow.send(_payload[:size], timeout=PATIENCE * wait)
            return time.monotonic() - start

        yield send


def _happens(wait_for: Callable[[float], object], seconds: float) -> bool:
    try:
        wait_for(seconds)
    except (TimeoutError, uccl_py.PeerError):
        return False
    return True


def _extensions(control: Callable[[], object], wait: float) -> Iterator[float]:
    """The further times to give an overdue probe, each after `control` has passed beside it."""
    for _ in range(_COMPARISONS):
        start = time.monotonic()
        control()
        yield max(2 * (time.monotonic() - start), wait / 8)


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

        def listen(seconds: float) -> list[bool]:
            deadline = time.monotonic() + seconds
            return [_happens(each.wait_open, max(0, deadline - time.monotonic())) for each in flows]

        def call_again(index: int) -> None:
            with _flow(*calls[index], 0, wait):
                pass

        for _ in range(PATIENCE):
            if any(answers := listen(wait)):
                break
        if any(answers) and not all(answers):
            for seconds in _extensions(partial(call_again, answers.index(True)), wait):
                answers = listen(seconds)
        return answers


class Prober:
    """Measures the way from one local NIC to a responder that is known to answer."""

    def __init__(self, opener: Opener, handle: bytes, wait: float, engines: int) -> None:
        self._open = opener
        self._handle = handle
        self._wait = wait
        self._engines = engines  # that may be probing at once

    def largest_mtu(self, mtus: Sequence[int]) -> int | None:
        """The last of these ascending MTUs at which full packets arrive."""
        best: int | None = None

        def passes_on_retrial(mtu: int) -> bool:
            # The control gets a new engine too, so that it needs the same luck with its paths.
            def control() -> None:
                size = _SMALL_BYTES if best is None else 2 * best
                with (
                    self._open(mtu=best or mtu) as endpoint,
                    _flow(endpoint, self._handle, size, self._wait) as send,
                ):
                    send()

            return self._carries(mtu, _extensions(control, self._wait))

        while mtus:
            best = self._search(mtus) or best
            if not (mtus := [mtu for mtu in mtus if mtu > (best or 0)]):
                break
            with ThreadPoolExecutor(self._engines) as pool:
                if not any(pool.map(passes_on_retrial, mtus[:1] * _MTU_ATTEMPTS)):
                    break
            best, *mtus = mtus
        return best

    def sample_paths(
        self, count: int, mtu: int, warm: uccl_py.Endpoint, ports: range = ANY_PORT
    ) -> list[float | None]:
        """For up to `count` random paths, the time for one message; None if the path is dead.

        An engine steers round bad paths, so each sample is an engine that has only one. `warm`
        has them all, and shows that both hosts are running.
        """
        size = self._message_to_time(mtu)
        ranges = [""] * count
        if ports != ANY_PORT:
            # An engine sends from the last port of its range, so each gets one that ends elsewhere.
            sources = ports[len(ports) // 2 :]
            ranges = [f"{ports[0]}-{x}" for x in random.sample(sources, min(count, len(sources)))]

        def control() -> None:
            with _flow(warm, self._handle, _SMALL_BYTES, self._wait) as send:
                send()

        def sample(port_range: str) -> Callable[[], float] | None:
            with ExitStack() as stack:
                endpoint = stack.enter_context(self._open(paths=1, mtu=mtu, port_range=port_range))
                waits = itertools.chain([self._wait], _extensions(control, self._wait))
                if not self._arrives(endpoint, 2 * mtu, waits):
                    return None
                send = stack.enter_context(_flow(endpoint, self._handle, size, self._wait))
                return stopwatch.time(send, stack)

        with closing(_Stopwatch()) as stopwatch, ThreadPoolExecutor(self._engines) as pool:
            samples = list(pool.map(sample, ranges))
        return [seconds() if seconds else None for seconds in samples]

    def _search(self, mtus: Sequence[int]) -> int | None:
        """The last that is seen to pass at the first try. A larger one may only have been late."""
        best, trying = None, mtus[-1:]
        with ThreadPoolExecutor(self._engines) as pool:
            while trying:
                passed = pool.map(lambda mtu: self._carries(mtu, [self._wait]), trying)
                best = max(itertools.compress(trying, passed), default=best)
                lost = min((mtu for mtu in trying if mtu > (best or 0)), default=math.inf)
                mtus = [mtu for mtu in mtus if (best or 0) < mtu < lost]
                trying = mtus[:: math.ceil(len(mtus) / _SIZES_AT_ONCE) or 1]
        return best

    def _carries(self, mtu: int, waits: Iterable[float]) -> bool:
        with self._open(mtu=mtu) as endpoint:
            return self._arrives(endpoint, 2 * mtu, waits)

    def _arrives(self, endpoint: uccl_py.Endpoint, size: int, waits: Iterable[float]) -> bool:
        with uccl_py.Flow(endpoint._native.connect(self._handle, size)) as flow:
            request = flow.isend(_payload[:size])
            return any(_happens(request.wait, seconds) for seconds in waits)

    def _message_to_time(self, mtu: int) -> int:
        size = 4 * mtu
        with self._open(mtu=mtu) as endpoint:
            while 2 * size <= _MESSAGE_BYTES_MAX:
                with _flow(endpoint, self._handle, size, self._wait) as send:
                    if all(send() >= _TIMED_SECONDS for _ in range(_TURNS_CONCLUSIVE)):
                        break
                size *= 2
        return size


class _Stopwatch:
    """Times each path in turns with the fastest so far, so that a busy CPU slows both alike."""

    def __init__(self) -> None:
        self._alone = threading.Lock()
        self._fastest: Sender | None = None
        self._fastest_times: list[float] = []
        self._held = ExitStack()  # the engine of the fastest

    def time(self, send: Sender, engine: ExitStack) -> Callable[[], float]:
        """Returns what gives the path's time once all are timed. It may take `engine` over."""
        with self._alone:
            own, other = self._race(send, self._fastest or send)
            if self._fastest is None or _ALIKE_FACTOR * own < other:
                self._held.close()
                self._held, self._fastest, self._fastest_times = engine.pop_all(), send, []
                other = own
            times = self._fastest_times
            times.append(other)
        return lambda: max(1, own / other) * min(times)

    @staticmethod
    def _race(*senders: Sender) -> tuple[float, float]:
        """The best time of each, once they are alike or one has always been much slower."""
        times: tuple[list[float], list[float]] = [], []
        for turn in range(1, _TURNS_MAX + 1):
            for send, own in zip(senders, times, strict=True):
                own.append(send())
            fast, slow = sorted(times, key=min)
            if turn > 1 and min(slow) < _ALIKE_FACTOR * min(fast):
                break
            if turn >= _TURNS_CONCLUSIVE and min(slow) > _ALIKE_FACTOR * max(fast):
                break
        return min(times[0]), min(times[1])

    def close(self) -> None:
        self._held.close()


def slow_ones(times: Sequence[float | None]) -> list[float]:
    """How many times longer than a good path each slow one took."""
    alive = sorted(time for time in times if time is not None)
    good = alive[len(alive) // 4] if alive else 0
    return [time / good for time in alive if time > max(_SLOW_FACTOR * good, good + _TIMED_SECONDS)]
