"""An operation that runs on a communicator's threads, and its outcome."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from itertools import pairwise

from uccl_bench.errors import BenchError
from uccl_bench.nccl.proxy_emulator import _emulator
from uccl_bench.nccl.proxy_emulator.net import Net
from uccl_bench.nccl.proxy_emulator.traffic import Transfer

_POLL_SECONDS = 0.5  # between looks at whether a replay has stalled


@dataclass
class Sub:
    """A transfer with its comm and memory. See cext/nccl/proxy_emulator/replay.pxd."""

    transfer: Transfer
    comm: int
    mhandle: int
    tag: int
    seed: int
    address: int
    stride: int
    depth: int
    first: int
    group_size: int = 1

    def __str__(self) -> str:
        direction = "the send to" if self.transfer.sending else "the receive from"
        return f"{direction} rank {self.transfer.peer} on channel {self.transfer.channel}"


@dataclass(frozen=True)
class Options:
    rounds: int = 1  # how often the operation is repeated, back to back
    # Whether a GPU thread writes and checks every byte meanwhile. If not, nothing but the plugin
    # touches the data during the run, and what the slots hold afterwards is checked.
    gpu_thread: bool = True
    flush: bool = False  # whether iflush follows each Simple receive, as for GPU memory
    idle_seconds: float = 0.0  # sleep in idle passes; NCCL only yields
    gpu_busy_seconds: float = 0.0  # the GPU thread starts this long after the proxy


@dataclass(frozen=True)
class Outcome:
    round_seconds: list[float]
    wrong: int  # payload bytes that differ, and stray bytes
    stray: int  # bytes written where no message belonged


class Replay:
    def __init__(
        self, net: Net, subs: Sequence[Sub], options: Options, progress: Executor, gpu: Executor
    ) -> None:
        self._net = net
        self.subs = subs
        self._rounds = options.rounds
        idle_ns = round(options.idle_seconds * 1e9)
        self._state = _emulator.Replay(
            net.table, subs, options.rounds, options.gpu_thread, options.flush, idle_ns
        )
        self._threads = [progress.submit(self._state.run_proxy)]
        if options.gpu_thread:
            gpu.submit(time.sleep, options.gpu_busy_seconds)
            self._threads.append(gpu.submit(self._state.run_gpu))

    @property
    def completions(self) -> int:
        return self._state.completions()

    def abort(self) -> None:
        """Stops calling the plugin at once, without telling it."""
        self._state.stop()
        wait(self._threads)

    def bad_bytes(self) -> int:
        """The bytes found wrong or stray so far."""
        return sum(map(sum, self._state.wrong_and_stray()))

    def wait(self, timeout: float) -> Outcome:
        """Raises if a call fails, or if no message completes for `timeout` seconds."""
        try:
            self._wait_while_progressing(timeout)
        finally:
            self.abort()
        if failure := self._state.failure():
            what, result, sub = failure
            self._net.check(f"{what}, for {self.subs[sub]},", result)
            raise BenchError(f"{self._net.name}: {what}, on {self.subs[sub]}")
        self._state.final_check()
        seconds = [(end - start) / 1e9 for start, end in pairwise(self._state.round_edges_ns())]
        stray = sum(stray for _, stray in self._state.wrong_and_stray())
        return Outcome(seconds, self.bad_bytes(), stray)

    def _wait_while_progressing(self, timeout: float) -> None:
        completions, since = 0, time.monotonic()
        while wait(self._threads, min(timeout, _POLL_SECONDS)).not_done:
            if self.completions != completions:
                completions, since = self.completions, time.monotonic()
            elif time.monotonic() - since > timeout:
                raise BenchError(
                    f"{self._net.name}: nothing completed for {timeout:g} s; {self._pending()}"
                )

    def _pending(self) -> str:
        pending = [
            f"{sub} is at message {done} of {total}"
            for sub, done in zip(self.subs, self._state.messages_done(), strict=True)
            if done < (total := self._rounds * len(sub.transfer.sizes))
        ]
        return ", ".join(pending[:4]) or "a receive was reported done, but its LL flags never came"
