"""Turns samples of a run into its figures."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from uccl_bench.results.model import Run, Timeline
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario

_RECOVERED_SHARE = 0.9  # of the old rate
_RATE_WINDOW_SECONDS = 0.2  # at most; it is never over half of the time before the cut


@dataclass
class Progress:
    """The bytes that each transfer had delivered, at times from the start of the run."""

    samples: list[tuple[float, list[int]]]
    sizes: list[int]
    exact: bool = True  # False if the counts show only whether something moved

    def longest_stall(self) -> float:
        """The longest that an unfinished transfer was seen to deliver nothing."""
        longest = 0.0
        moved_at = [0.0] * len(self.sizes)
        for (_, earlier), (now, later) in pairwise(self.samples):
            for index, size in enumerate(self.sizes):
                if later[index] != earlier[index]:
                    moved_at[index] = now
                elif later[index] < size:
                    longest = max(longest, now - moved_at[index])
        return longest

    def fairness(self) -> float | None:
        """Jain's index of the transfers' shares when the first of them finished."""
        for _, arrived in self.samples:
            shares = [done / size for done, size in zip(arrived, self.sizes, strict=True)]
            if self.exact and max(shares) >= 1:
                return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))
        return None

    def left_at(self, time: float) -> list[float]:
        """The bytes that each transfer had still to deliver at `time`, by interpolation."""
        for (before, earlier), (after, later) in pairwise(self.samples):
            if before <= time < after:
                weight = (time - before) / (after - before)
                rows = zip(self.sizes, earlier, later, strict=True)
                return [size - first - weight * (second - first) for size, first, second in rows]
        return [0.0] * len(self.sizes)

    def recovery(self, cut: float, returned: float, transfers: Sequence[int]) -> float | None:
        """How long after `returned` these had their rate from before `cut`; None if never."""
        times = [time for time, _ in self.samples]
        totals = [sum(arrived[index] for index in transfers) for _, arrived in self.samples]

        def total_at(time: float) -> float:
            index = bisect_right(times, time)
            weight = (time - times[index - 1]) / (times[index] - times[index - 1])
            return totals[index - 1] + weight * (totals[index] - totals[index - 1])

        window = min(_RATE_WINDOW_SECONDS, cut / 2)
        if returned + window >= times[-1]:
            return None
        # The first half of the time before the cut is left out, because it holds the start.
        wanted = _RECOVERED_SHARE * window * (total_at(cut) - total_at(cut / 2)) / (cut / 2)
        for start in returned, *(time for time in times if returned < time < times[-1] - window):
            if total_at(start + window) - total_at(start) >= wanted > 0:
                return start - returned
        return None


def job_shares(
    samples: Iterable[tuple[float, Sequence[int]]],
    jobs: Sequence[tuple[Scenario, Sequence[traffic.Transfer]]],
) -> list[float] | None:
    """The fraction of its ideal rate that each job had, until the first of them was done.

    A sample is a time, and the bytes that each job had delivered by then. For a job of one flow,
    the fraction is its share of a link.
    """
    sizes = [sum(transfer.size for transfer in transfers) for _, transfers in jobs]
    for seconds, arrived in samples:
        parts = [min(done / size, 1.0) for done, size in zip(arrived, sizes, strict=True)]
        if max(parts) == 1:
            ideals = (traffic.ideal_seconds(*job) for job in jobs)
            return [part * ideal / seconds for part, ideal in zip(parts, ideals, strict=True)]
    return None


def describe_run(
    scenario: Scenario,
    transport: str,
    seed: int,
    progress: Progress,
    timeline: Timeline,
    rank_seconds: list[float],
    transfers: list[traffic.Transfer] | None = None,
) -> Run:
    """Works out a run's figures. `rank_seconds` is when each rank finished, or [] on a failure."""
    transfers = transfers or traffic.transfers(scenario)
    drops = timeline.drops[-1]
    # Drops are a share of the data packets alone, or sending more ACKs would lower the figure.
    delivered = sum(progress.samples[-1][1])
    if not rank_seconds:  # Progress counts only bytes in order, and much may lie beyond a gap.
        delivered = max(delivered, sum(series[-1] for series in timeline.spine_bytes))
    packets = delivered / scenario.topology.payload_bytes
    run = Run(
        transport,
        seed,
        switch_drops=drops,
        drop_fraction=drops / (drops + packets) if drops else 0.0,
        longest_stall_seconds=progress.longest_stall(),
        rank_seconds=rank_seconds,
        timeline=timeline,
    )
    fault = traffic.first_late_fault(scenario)
    if rank_seconds:
        run.seconds = max(rank_seconds)
        run.fraction_of_ideal = traffic.ideal_seconds(scenario, transfers) / run.seconds
        run.jain_fairness = progress.fairness()
        if outage := traffic.outage(scenario):
            hosts, cut = traffic.placement(scenario), scenario.cut_hosts
            struck = [i for i, (a, b, _) in enumerate(transfers) if cut & {hosts[a], hosts[b]}]
            run.recovery_seconds = progress.recovery(*outage, struck or range(len(transfers)))
        if fault is not None and fault < run.seconds:
            sizes = zip(transfers, progress.left_at(fault), strict=True)
            left = [each._replace(size=round(size)) for each, size in sizes if size >= 1]
            if left:
                ideal = _ideal_at_last_host(scenario, left, rank_seconds)
                run.fraction_after_fault = ideal / (run.seconds - fault)
    elif fault is not None:
        run.fraction_after_fault = 0.0
    return run


def _ideal_at_last_host(
    scenario: Scenario, left: list[traffic.Transfer], rank_seconds: list[float]
) -> float:
    """The ideal time for those of the transfers that go to the host that finished last."""
    hosts = traffic.placement(scenario)
    last = hosts[max((t.receiver for t in left), key=rank_seconds.__getitem__)]
    return traffic.ideal_seconds(scenario, [t for t in left if hosts[t.receiver] == last])
