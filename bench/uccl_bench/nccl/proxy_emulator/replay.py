"""An operation under way on a communicator's progress thread, and what came of it."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from itertools import pairwise

from uccl_bench.errors import BenchError
from uccl_bench.nccl.proxy_emulator import _emulator
from uccl_bench.nccl.proxy_emulator.net import Net
from uccl_bench.nccl.proxy_emulator.traffic import Transfer


@dataclass
class Lane:
    """A transfer bound to its comm and memory; replay.pxd explains the fields."""

    transfer: Transfer
    comm: int
    mhandle: int
    tag: int
    seed: int
    address: int
    stride: int
    depth: int
    first: int
    members: int = 1

    def __str__(self) -> str:
        direction = "the send to" if self.transfer.sending else "the receive from"
        return f"{direction} rank {self.transfer.peer} on channel {self.transfer.channel}"


@dataclass(frozen=True)
class Options:
    rounds: int = 1  # how often the operation is repeated, back to back
    # Whether a GPU thread writes and checks every byte meanwhile. If not, nothing but the plugin
    # touches the data during the run, and what the slots hold afterwards is checked.
    live: bool = True
    flush: bool = False
    nap_seconds: float = 0.0  # sleep in idle passes; NCCL only yields


@dataclass(frozen=True)
class TransferOutcome:
    transfer: Transfer
    seconds: float  # from the start to its last completion
    stall_seconds: float  # the longest wait for a completion
    wrong: int  # payload bytes that differ
    stray: int  # bytes written where no message belonged


@dataclass(frozen=True)
class Outcome:
    round_seconds: list[float]
    transfers: list[TransferOutcome]

    @property
    def wrong(self) -> int:
        return sum(transfer.wrong + transfer.stray for transfer in self.transfers)


class Replay:
    def __init__(
        self, net: Net, lanes: Sequence[Lane], options: Options, progress: Executor, gpu: Executor
    ) -> None:
        self._net = net
        self.lanes = lanes
        self._rounds = options.rounds
        nap_ns = round(options.nap_seconds * 1e9)
        self._native = _emulator.Replay(
            net.table, lanes, options.rounds, options.live, options.flush, nap_ns
        )
        self._threads = [progress.submit(self._native.run_proxy)]
        if options.live:
            self._threads.append(gpu.submit(self._native.run_gpu))

    @property
    def completions(self) -> int:
        return self._native.completions()

    def abort(self) -> None:
        """Stops calling the plugin at once, without telling it."""
        self._native.stop()
        wait(self._threads)

    def damage(self) -> int:
        """Bytes found wrong or stray before an abort or a failure."""
        return sum(wrong + stray for _, _, wrong, stray in self._native.report()[2])

    def wait(self, timeout: float) -> Outcome:
        """Raises if a call fails, or if no message completes for `timeout` seconds."""
        try:
            self._watch(timeout)
        finally:
            self.abort()
        if failure := self._native.failure():
            what, result, lane = failure
            self._net.check(f"{what}, for {self.lanes[lane]},", result)
            raise BenchError(f"{self._net.name}: {what}, on {self.lanes[lane]}")
        self._native.audit()
        started_ns, ends_ns, lanes = self._native.report()
        return Outcome(
            [(end - start) / 1e9 for start, end in pairwise([started_ns, *ends_ns])],
            [
                TransferOutcome(lane.transfer, (last_ns - started_ns) / 1e9, stall_ns / 1e9, *bad)
                for lane, (last_ns, stall_ns, *bad) in zip(self.lanes, lanes, strict=True)
            ],
        )

    def _watch(self, timeout: float) -> None:
        completions, since = 0, time.monotonic()
        while wait(self._threads, min(timeout, 0.5)).not_done:
            if self.completions != completions:
                completions, since = self.completions, time.monotonic()
            elif time.monotonic() - since > timeout:
                raise BenchError(
                    f"{self._net.name}: nothing completed for {timeout:g} s; {self._pending()}"
                )

    def _pending(self) -> str:
        pending = [
            f"{lane} is at message {done} of {total}"
            for lane, done in zip(self.lanes, self._native.messages_done(), strict=True)
            if done < (total := self._rounds * len(lane.transfer.sizes))
        ]
        return ", ".join(pending[:4]) or "a receive was reported done, but its LL flags never came"
