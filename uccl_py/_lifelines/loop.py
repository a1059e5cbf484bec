"""A thread that serves sockets and timers. It starts with its first task."""

import atexit
import errno
import heapq
import itertools
import os
import resource
import selectors
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from uccl_py import _native

Task = Callable[[], object]

# `stop` waits at most this long for the thread, which its caller may be holding up.
_JOIN_SECONDS = 5.0
# The share of the process's limit on open files that all its loops' sockets may take.
_FILES_SHARE = 0.25

# A forked child must close its copy of every socket, or the parent's death would go unseen. This
# lock keeps a fork from coming between the making of a socket and the noting of it.
_fork_lock = threading.RLock()
_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()
_sockets: set[socket.socket] = set()


class Loop:
    """Any thread may call `submit` and `stop`. The other methods are for tasks.

    Those two take no lock, so Ctrl-C or a finalizer may come at any point in them.
    """

    def __init__(self, on_stop: Task) -> None:
        self.stopping = False
        self._on_stop = on_stop
        self._tasks: deque[Task] = deque()
        self._timers: list[tuple[float, int, Task]] = []
        self._serials = itertools.count()
        self._selector = selectors.PollSelector()
        self._wakeup = _native.Wakeup()
        self._claim = threading.Lock()  # The thread takes it for good.
        self._thread: threading.Thread | None = None
        _loops.add(self)

    def submit(self, task: Task) -> bool:
        """Has the thread run the task. After False it may never run, so do not wait for it."""
        if self.stopping:
            return False
        self._tasks.append(task)
        self._wakeup.signal()
        if not self._claim.locked():
            try:
                threading.Thread(target=self._run, name="uccl-py-lifelines", daemon=True).start()
            except RuntimeError as error:
                self._give_up(error)
        return not self.stopping

    def stop(self, wait: bool = True) -> None:
        self.stopping = True
        self._wakeup.signal()
        if wait and self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join(_JOIN_SECONDS)

    def call_later(self, seconds: float, task: Task) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serials), task))

    def open(self, make: Callable[[], socket.socket]) -> socket.socket:
        """Returns `make()`, as a socket that never blocks and that no forked child keeps."""
        with _fork_lock:
            if len(_sockets) >= _FILES_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError(errno.EMFILE, "too many open files; raise `ulimit -n`")
            opened = make()
            _sockets.add(opened)
        opened.setblocking(False)
        return opened

    def when_ready(self, stream: socket.socket, task: Task | None, writing: bool = False) -> None:
        """Runs the task whenever the socket is ready, in place of any earlier one."""
        if stream.fileno() in self._selector.get_map():
            self._selector.unregister(stream)
        if task is not None:
            events = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
            self._selector.register(stream, events, task)

    def close(self, stream: socket.socket) -> None:
        self.when_ready(stream, None)
        with _fork_lock:
            _sockets.discard(stream)
            stream.close()

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._selector.register(self._wakeup.open(), selectors.EVENT_READ, self._wakeup.clear)
            while not self.stopping:
                self._turn()
        except OSError as error:
            self._give_up(error)
        finally:
            self.stopping = True
            self._run_tasks()  # Their callers may be waiting.
            self._on_stop()
            self._timers.clear()
            self._wakeup.close()

    def _turn(self) -> None:
        self._run_tasks()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()
        timeout = self._timers[0][0] - time.monotonic() if self._timers else None
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # An earlier task may have closed it.
                key.data()

    def _run_tasks(self) -> None:
        while self._tasks:
            self._tasks.popleft()()

    def _give_up(self, error: Exception) -> None:
        self.stopping = True
        _native.warn(
            f"cannot watch for the death of peers ({error}), so noticing one will take "
            "UCCL_PY_PEER_TIMEOUT; check `ulimit -n` and `ulimit -u`"
        )


def _stop_all() -> None:
    for loop in list(_loops):
        loop.stop()


def _disown_all() -> None:
    _fork_lock.release()
    for loop in _loops:
        loop.stopping, loop._thread = True, None
        loop._wakeup.close()
    while _sockets:
        _sockets.pop().close()


atexit.register(_stop_all)
os.register_at_fork(
    before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_disown_all
)
