"""Measures the network with real engines, so that probes are treated as a job's packets would be.

Every rank runs a `Responder` on each of its NICs while it measures. A probing flow's label tells
the responder the size of its messages.

Silence alone proves nothing, because a host may be busy or a packet unlucky. So a probe counts as
lost only if it stays unacknowledged while control probes, of a kind known to pass, do get through.
If those do not pass either, WaitTimeoutError is raised, and nothing is concluded.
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
from uccl_bench import internals
from uccl_bench.internals import ANY_PORT, Setting

QUIET = {"log": "none"}  # The findings already say what the engines' warnings would.
# A probe that has no control to be compared with may take this many times --wait.
TIMEOUT_FACTOR = 10

_MESSAGE_BYTES_MAX = 16 << 20
_SELF_TEST_BYTES = 16 << 10  # several packets at any verbs MTU
_SMALL_BYTES = 640  # It fits in any packet, but is too large to be sent eagerly.
_CONTROLS = 3  # how many control probes must pass before an overdue probe counts as lost
_MTU_ATTEMPTS = 4  # Each attempt takes new paths, in case a failure was due to a dead one.
_SIZES_AT_ONCE = 8  # how many MTUs one step of the search tries
_TIMED_SECONDS = 0.005  # A message that takes this long shows a link's rate, not only its delay.
# Two paths are timed by turns: at least this often to call one slower, and at most this often.
_TURNS_CONCLUSIVE, _TURNS_MAX = 5, 24
# Times within the first factor count as equal. A path is reported as slow beyond the second.
_ALIKE_FACTOR, _SLOW_FACTOR = 2, 3

# Opens an engine on one NIC, with these settings.
Opener = Callable[..., uccl_py.Endpoint]
# Sends one message, and returns the seconds that it took.
Sender = Callable[[], float]

# Endpoints share an engine if all their settings are equal, so each gets a different peer timeout.
_timeouts = itertools.count(1000)
_payload = memoryview(bytearray(_MESSAGE_BYTES_MAX))


def own_engine(**settings: Setting) -> dict[str, Setting]:
    """Settings for an engine that nothing shares, and that does not time out before its caller."""
    untimed = {"peer_timeout": next(_timeouts), "connect_timeout": 0, "stall_time": 0}
    by_its_nic: dict[str, Setting] = {"failover": False, "shared_memory": "off"}
    return {**QUIET, **untimed, **by_its_nic, "watch": False, "dump_dir": "", **settings}


class Responder:
    """Receives whatever is sent to one NIC, until its endpoint is closed."""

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
                flow.recv(_payload[: internals.label_of(flow)])


@contextmanager
def _flow(endpoint: uccl_py.Endpoint, handle: bytes, size: int, wait: float) -> Iterator[Sender]:
    """Connects, and yields a sender of `size` bytes. A silent peer raises WaitTimeoutError."""
    with internals.start_connecting(endpoint, handle, size) as flow:
        internals.wait_connected(flow, TIMEOUT_FACTOR * wait)

        def send() -> float:
            start = time.monotonic()
            flow.send(_payload[:size], timeout=TIMEOUT_FACTOR * wait)
            return time.monotonic() - start

        yield send


def _send_once(endpoint: uccl_py.Endpoint, handle: bytes, size: int, wait: float) -> None:
    with _flow(endpoint, handle, size, wait) as send:
        send()


def _succeeds(wait_for: Callable[[float], object], seconds: float) -> bool:
    try:
        wait_for(seconds)
    except (TimeoutError, uccl_py.PeerError):
        return False
    return True


def _extra_waits(control: Callable[[], object], wait: float) -> Iterator[float]:
    """Yields further waits for an overdue probe, each after `control` has passed once more."""
    for _ in range(_CONTROLS):
        start = time.monotonic()
        control()
        yield max(2 * (time.monotonic() - start), wait / 8)


def sends_to_itself(device: str, wait: float) -> bool:
    with uccl_py.Endpoint(None, device, **own_engine(paths=1)) as endpoint:
        with suppress(TimeoutError):
            _send_once(endpoint, Responder(endpoint).handle, _SELF_TEST_BYTES, wait)
            return True
        return False


def takes_over(endpoint: uccl_py.Endpoint, handle: bytes, wait: float) -> float:
    """Ends the endpoint's first port under an open flow, and times the next message."""
    with _flow(endpoint, handle, _SELF_TEST_BYTES, wait) as send:
        send()
        internals.end_first_port(endpoint)
        return send()


def reachable(targets: Sequence[tuple[uccl_py.Endpoint, bytes]], wait: float) -> list[bool]:
    """Whether each endpoint can connect to its handle. All of them try at once."""
    with ExitStack() as stack:
        flows = [stack.enter_context(internals.start_connecting(*each, 0)) for each in targets]
        waits = [partial(internals.wait_connected, flow) for flow in flows]

        def poll(seconds: float) -> list[bool]:
            deadline = time.monotonic() + seconds
            return [_succeeds(each, max(0, deadline - time.monotonic())) for each in waits]

        def connect_again(index: int) -> None:
            with _flow(*targets[index], 0, wait):
                pass

        for _ in range(TIMEOUT_FACTOR):
            if any(reached := poll(wait)):
                break
        if any(reached) and not all(reached):
            for seconds in _extra_waits(partial(connect_again, reached.index(True)), wait):
                reached = poll(seconds)
        return reached


class Prober:
    """Measures the network from one local NIC to a responder that is known to be reachable."""

    def __init__(self, opener: Opener, handle: bytes, wait: float, engines: int) -> None:
        self._open = opener
        self._handle = handle
        self._wait = wait
        self._engines = engines  # how many may probe at once

    def largest_mtu(self, mtus: Sequence[int]) -> int | None:
        """The last of these ascending MTUs at which full packets arrive."""
        best: int | None = None

        def passes_on_retrial(mtu: int) -> bool:
            # The control gets a new engine too, so that it needs the same luck with its paths.
            def control() -> None:
                size = _SMALL_BYTES if best is None else 2 * best
                with self._open(mtu=best or mtu) as endpoint:
                    _send_once(endpoint, self._handle, size, self._wait)

            return self._carries(mtu, _extra_waits(control, self._wait))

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

        An engine steers round bad paths, so each sample is an engine that has only one. `warm` is
        an engine with every path, whose control probes show that both hosts are running.
        """
        size = self._size_to_time(mtu)
        ranges = [""] * count
        if ports != ANY_PORT:
            # An engine sends from the last port of its range, so each gets one that ends elsewhere.
            sources = ports[len(ports) // 2 :]
            ranges = [f"{ports[0]}-{x}" for x in random.sample(sources, min(count, len(sources)))]
        control = partial(_send_once, warm, self._handle, _SMALL_BYTES, self._wait)

        def sample(port_range: str) -> Callable[[], float] | None:
            with ExitStack() as stack:
                endpoint = stack.enter_context(self._open(paths=1, mtu=mtu, port_range=port_range))
                waits = itertools.chain([self._wait], _extra_waits(control, self._wait))
                if not self._arrives(endpoint, 2 * mtu, waits):
                    return None
                send = stack.enter_context(_flow(endpoint, self._handle, size, self._wait))
                return stopwatch.time(send, stack)

        with closing(_Stopwatch()) as stopwatch, ThreadPoolExecutor(self._engines) as pool:
            samples = list(pool.map(sample, ranges))
        return [seconds() if seconds else None for seconds in samples]

    def _search(self, mtus: Sequence[int]) -> int | None:
        """The largest MTU that passes at the first try. A larger one may only have been late."""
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
        with internals.start_connecting(endpoint, self._handle, size) as flow:
            request = flow.isend(_payload[:size])
            return any(_succeeds(request.wait, seconds) for seconds in waits)

    def _size_to_time(self, mtu: int) -> int:
        """Finds a size of message that takes at least `_TIMED_SECONDS`."""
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
        self._lock = threading.Lock()
        self._fastest: Sender | None = None
        self._fastest_times: list[float] = []
        self._fastest_engine = ExitStack()

    def time(self, send: Sender, engine: ExitStack) -> Callable[[], float]:
        """Times a path. The function returned gives its seconds once every path has been timed.

        If the path is the fastest so far, this keeps its `engine` open, to compare others with.
        """
        with self._lock:
            own, other = self._time_by_turns(send, self._fastest or send)
            if self._fastest is None or _ALIKE_FACTOR * own < other:
                self._fastest_engine.close()
                self._fastest_engine = engine.pop_all()
                self._fastest, self._fastest_times = send, []
                other = own
            times = self._fastest_times
            times.append(other)
        return lambda: max(1, own / other) * min(times)

    @staticmethod
    def _time_by_turns(*senders: Sender) -> tuple[float, float]:
        """Runs both by turns until they are alike or one is clearly slower; returns their bests."""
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
        self._fastest_engine.close()


def slowdowns(times: Sequence[float | None]) -> list[float]:
    """How many times longer each slow path took than a good one, which is the first quartile."""
    alive = sorted(time for time in times if time is not None)
    good = alive[len(alive) // 4] if alive else 0
    return [time / good for time in alive if time > max(_SLOW_FACTOR * good, good + _TIMED_SECONDS)]
