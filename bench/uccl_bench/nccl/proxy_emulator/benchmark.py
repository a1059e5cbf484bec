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
STREAM_MESSAGES = 128  # enough that the one answer at the end costs little

_WARM_UP_ROUNDS = 2
_ROUNDS_LIMIT = 100_000


@dataclass(frozen=True)
class Case:
    """One row of the report, as this rank takes part in it."""

    pattern: str
    size: int
    protocol: Protocol
    transfers: list[Transfer]
    operations: int = 1  # that the row's time is for, in each round
    bus_factor: float = 1.0
    timed_by_all: bool = True  # else by rank 0 alone


@dataclass(frozen=True)
class Result:
    transport: str
    case: Case
    rounds: int
    trial_seconds: list[float]  # the mean time of one operation, in each trial
    wrong: int

    @property
    def seconds(self) -> float:
        return median(self.trial_seconds)

    @property
    def bytes_per_second(self) -> float:
        return self.case.size / self.seconds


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
            transfers = traffic.there_and_back(rank, ranks, [LATENCY_BYTES], LATENCY_BYTES)
            yield Case(pattern, LATENCY_BYTES, Protocol.SIMPLE, transfers, 2, timed_by_all=False)
        elif pattern == "bandwidth":
            size, count = STREAM_MESSAGE_BYTES, STREAM_MESSAGES
            transfers = traffic.there_and_back(rank, ranks, [size] * count, LATENCY_BYTES)
            yield Case(pattern, size, Protocol.SIMPLE, transfers, count, timed_by_all=False)
        elif pattern == "alltoall":
            for size in sizes:
                transfers = traffic.all_to_all(rank, ranks, size, channels)
                moved = size // ranks * ranks
                yield Case(pattern, moved, Protocol.SIMPLE, transfers, 1, (ranks - 1) / ranks)
        else:
            build = {"ring": traffic.ring, "tree": traffic.tree}[pattern]
            for size in sizes:
                usual = traffic.usual_protocol(size, ranks, channels)
                chosen = usual if protocol is None else protocol
                transfers = build(rank, ranks, size, chosen, channels)
                yield Case(pattern, size, chosen, transfers, 1, 2 * (ranks - 1) / ranks)


class _Contestant:
    def __init__(self, communicator: Communicator, case: Case, all_gather: AllGather) -> None:
        self.communicator = communicator
        self.case = case
        self.all_gather = all_gather
        self.wrong = 0
        self.rounds = 0
        self.trial_seconds: list[float] = []

    def check(self) -> None:
        self.communicator.connect(self.case.transfers)
        self.wrong += self.communicator.run(self.case.transfers, Options(rounds=2)).wrong

    def time(self, rounds: int) -> float:
        """The time of a round, the same on every rank. The warm-up absorbs a ragged start."""
        options = Options(rounds=_WARM_UP_ROUNDS + rounds, live=False)
        outcome = self.communicator.run(self.case.transfers, options)
        self.wrong += outcome.wrong
        times: list[float] = self.all_gather(fmean(outcome.round_seconds[_WARM_UP_ROUNDS:]))
        return max(times) if self.case.timed_by_all else times[0]

    def rounds_in(self, seconds: float) -> int:
        """Grows by steps, because a few lucky rounds say little about a busy machine."""
        rounds = 1
        while (each := self.time(rounds)) * rounds < seconds / 4 and rounds < _ROUNDS_LIMIT:
            rounds *= 4
        return min(_ROUNDS_LIMIT, 4 * rounds, 1 + int(seconds / each))


def measure(
    communicators: Sequence[Communicator],
    case: Case,
    all_gather: AllGather,
    trials: int,
    trial_seconds: float,
    rounds: int | None,
) -> list[Result]:
    """Without `rounds`, each transport gets as many as fill `trial_seconds`."""
    contestants = [_Contestant(communicator, case, all_gather) for communicator in communicators]
    for one in contestants:
        one.check()
        one.rounds = rounds or one.rounds_in(trial_seconds)
    for trial in range(trials):
        # Swapping the order cancels a drift in the machine's speed.
        for one in contestants[:: -1 if trial % 2 else 1]:
            one.trial_seconds.append(one.time(one.rounds) / case.operations)
    return [
        Result(
            one.communicator.net.name,
            case,
            one.rounds,
            one.trial_seconds,
            sum(all_gather(one.wrong)),
        )
        for one in contestants
    ]
