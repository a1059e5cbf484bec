"""Timing one or more transports on the same traffic, in turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.connections import AllGather
from uccl_bench.nccl.proxy_emulator.replay import Options
from uccl_bench.nccl.proxy_emulator.traffic import Protocol, Transfer

LATENCY_BYTES = 8
STREAM_MESSAGE_BYTES = 512 * traffic.KIB
STREAM_MESSAGES = 128  # enough that the single reply at the end costs little

_WARM_UP_ROUNDS = 2
_CHECKED_ROUNDS = 2  # the second reuses the slots of the first
_ROUNDS_MAX = 100_000


@dataclass(frozen=True)
class Case:
    """One row of the report, as this rank takes part in it."""

    pattern: str
    size: int
    protocol: Protocol
    transfers: list[Transfer]
    operations: int = 1  # in a round; the row's time is that of one
    bus_factor: float = 1.0  # busbw over algbw, as nccl-tests defines them
    timed_by_all: bool = True  # whether the slowest rank's time counts, or only rank 0's


def cases(
    patterns: Sequence[str],
    sizes: Sequence[int],
    protocol: Protocol | None,
    channels: int,
    rank: int,
    ranks: int,
) -> Iterator[Case]:
    for pattern in patterns:
        if pattern == "latency":
            transfers = traffic.ping_pong(rank, ranks, [LATENCY_BYTES], LATENCY_BYTES)
            yield Case(pattern, LATENCY_BYTES, Protocol.SIMPLE, transfers, 2, timed_by_all=False)
        elif pattern == "bandwidth":
            size, count = STREAM_MESSAGE_BYTES, STREAM_MESSAGES
            transfers = traffic.ping_pong(rank, ranks, [size] * count, LATENCY_BYTES)
            yield Case(pattern, size, Protocol.SIMPLE, transfers, count, timed_by_all=False)
        elif pattern == "alltoall":
            for size in sizes:
                transfers = traffic.all_to_all(rank, ranks, size, channels)
                moved = size // ranks * ranks
                yield Case(pattern, moved, Protocol.SIMPLE, transfers, 1, (ranks - 1) / ranks)
        else:
            build = {"ring": traffic.ring, "tree": traffic.tree}[pattern]
            for size in sizes:
                usual = traffic.default_protocol(size, ranks, channels)
                chosen = usual if protocol is None else protocol
                transfers = build(rank, ranks, size, chosen, channels)
                yield Case(pattern, size, chosen, transfers, 1, 2 * (ranks - 1) / ranks)


class Measurement:
    """Checks and times one case on one transport, and holds the result."""

    def __init__(self, communicator: Communicator, case: Case, all_gather: AllGather) -> None:
        self.communicator = communicator
        self.case = case
        self.all_gather = all_gather
        self.wrong = 0  # this rank's bytes; once `measure` returns, those of all ranks
        self.rounds = 0
        self.trial_seconds: list[float] = []  # the mean time of one operation, in each trial

    @property
    def seconds(self) -> float:
        return median(self.trial_seconds)

    def check(self) -> None:
        self.communicator.connect(self.case.transfers)
        self.wrong += self.communicator.run(self.case.transfers, Options(_CHECKED_ROUNDS)).wrong

    def time(self, rounds: int) -> float:
        """Returns the time of a round, alike on all ranks. The warm-up absorbs an uneven start."""
        options = Options(rounds=_WARM_UP_ROUNDS + rounds, gpu_thread=False)
        outcome = self.communicator.run(self.case.transfers, options)
        self.wrong += outcome.wrong
        times: list[float] = self.all_gather(fmean(outcome.round_seconds[_WARM_UP_ROUNDS:]))
        return max(times) if self.case.timed_by_all else times[0]

    def rounds_in(self, seconds: float) -> int:
        """How many rounds fill this time. It tries ever more, as a few may be fast by luck."""
        rounds = 1
        while (each := self.time(rounds)) * rounds < seconds / 4 and rounds < _ROUNDS_MAX:
            rounds *= 4
        return min(_ROUNDS_MAX, 4 * rounds, 1 + int(seconds / each))


def measure(
    communicators: Sequence[Communicator],
    case: Case,
    all_gather: AllGather,
    trials: int,
    trial_seconds: float,
    rounds: int | None,
) -> list[Measurement]:
    """Without `rounds`, each transport gets as many as fill `trial_seconds`."""
    measurements = [Measurement(communicator, case, all_gather) for communicator in communicators]
    for each in measurements:
        each.check()
        each.rounds = rounds or each.rounds_in(trial_seconds)
    for trial in range(trials):
        # Swapping the order cancels a drift in the machine's speed.
        for each in measurements[:: -1 if trial % 2 else 1]:
            each.trial_seconds.append(each.time(each.rounds) / case.operations)
    for each in measurements:
        each.wrong = sum(all_gather(each.wrong))
    return measurements
