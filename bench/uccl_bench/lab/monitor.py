"""Samples a run from outside its ranks: what has arrived, and what the switches did."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from uccl_bench.lab import rank
from uccl_bench.lab.fabric import Fabric, interfaces
from uccl_bench.lab.faults import Faults
from uccl_bench.lab.ports import Ports, Reading
from uccl_bench.lab.ranks import RunFailed
from uccl_bench.results.model import Timeline
from uccl_bench.results.progress import Progress, job_shares
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario

# These patterns choose their own neighbours, so their progress is read from the counters of each
# host's link, and not from its buffers.
SEEN_BY_LINK = ("allreduce", "broadcast", "weights")
_SAMPLE_SECONDS = 0.005
_PORT_SAMPLE_SECONDS = 0.02
# The interval between samples grows to this fraction of the time so far, which bounds their memory.
_INTERVAL_DIVISOR = 500
_STALL_CHECK_SECONDS = 1
# Links that together carry less than a link's rate over this carry only probes, and no progress.
_IDLE_RATE_DIVISOR = 200


def _frontier(memory: memoryview, stride: int) -> Iterator[int]:
    """Yields how much of a transfer has arrived in order. Its buffer starts at 0; no data is 0."""
    position, end = 0, len(memory)
    while True:
        while position + stride < end and memory[position + stride]:
            position += stride
        if position + stride >= end and memory[-1]:
            position = end
        yield position


class Monitor:
    def __init__(
        self, jobs: Sequence[Scenario], fabric: Fabric, faults: Faults, timeout: float
    ) -> None:
        """`jobs` has the scenario, and then its other jobs. A sample has all their transfers."""
        self._scenario, self._fabric, self._faults = jobs[0], fabric, faults
        self._timeout = timeout
        self._ports = Ports(fabric.leaves + fabric.spines)
        self._nics = Ports(fabric.hosts) if fabric.topology.nic_count > 1 else None
        self._nics_before = Reading({}, {})
        self._jobs = [(job, traffic.transfers(job)) for job in jobs]
        self._transfers = self._jobs[0][1]
        self._frontiers: list[Iterator[int]] = []
        self._by_link = self._scenario.workload.pattern in SEEN_BY_LINK
        for number, (job, transfers) in enumerate([] if self._by_link else self._jobs):
            receivers = {transfer.receiver for transfer in transfers}
            buffers = {each: rank.receive_buffer(job, number, each) for each in receivers}
            for sender, receiver, size in transfers:
                memory, starts = buffers[receiver]
                part = memory[starts[sender] :][:size].data
                self._frontiers.append(_frontier(part, job.topology.mtu // 2))
        self._samples: list[tuple[float, list[int]]] = []
        self._readings: list[tuple[float, Reading]] = []
        self._start = self._due = self._moved_at = self._checked_at = 0.0
        self._moved = 0

    def begin(self, start: float) -> None:
        self._start = start
        self._samples = [(0.0, [0] * len(self._frontiers))]
        self._readings = [(0.0, self._ports.read())]
        if self._nics is not None:
            self._nics_before = self._nics.read()
        self._due = _SAMPLE_SECONDS

    def tick(self) -> float:
        """Does what is due, and returns the seconds until more is."""
        now = time.monotonic() - self._start
        self._faults.advance(now)
        if now >= self._due:
            interval = max(_SAMPLE_SECONDS, now / _INTERVAL_DIVISOR)
            self._due = now + interval
            self.sample(ports=self._by_link or now - self._readings[-1][0] >= _PORT_SAMPLE_SECONDS)
            if now >= self._checked_at + _STALL_CHECK_SECONDS:
                self._check_stall(now)
        return min(self._due, self._faults.next_time or self._due) - now

    def sample(self, *, ports: bool = True) -> None:
        if not self._by_link:
            now = time.monotonic() - self._start
            self._samples.append((now, [next(frontier) for frontier in self._frontiers]))
        if ports:
            before = time.monotonic()
            reading = self._ports.read()
            self._readings.append(((before + time.monotonic()) / 2 - self._start, reading))

    def progress(self, ends: list[float]) -> Progress:
        """What each transfer had delivered at each sample, given when each rank finished."""
        if not self._by_link:
            own = [(now, arrived[: len(self._transfers)]) for now, arrived in self._samples]
            return Progress(own, [transfer.size for transfer in self._transfers])
        times = [now for now, _ in self._readings]
        least = self._scenario.topology.mtu // 2  # more than probes
        by_transfer = zip(*(self._received(reading) for _, reading in self._readings), strict=True)
        series = []
        for (_, receiver, size), totals in zip(self._transfers, by_transfer, strict=True):
            steps = (b - a if b - a >= least else 0 for a, b in pairwise(totals))
            carried = list(accumulate(steps, initial=0))
            # A link carries headers and resent packets too, so its count is scaled down to fit.
            whole, end = max(size, carried[-1] + 1), ends[receiver] if ends else math.inf
            rows = zip(times, carried, strict=True)
            series.append([size if now >= end else count * size // whole for now, count in rows])
        samples = [(now, arrived) for now, *arrived in zip(times, *series, strict=True)]
        return Progress(samples, [transfer.size for transfer in self._transfers], exact=False)

    def job_shares(self) -> list[float] | None:
        spans = list(pairwise(accumulate((len(each) for _, each in self._jobs), initial=0)))
        by_job = ((now, [sum(arrived[a:b]) for a, b in spans]) for now, arrived in self._samples)
        return job_shares(by_job, self._jobs)

    def nic_bytes(self) -> list[list[int]] | None:
        """What each NIC of each host has sent since `begin`, if hosts have several."""
        if self._nics is None:
            return None
        before, after = self._nics_before.ports, self._nics.read().ports
        names = interfaces(self._scenario.topology.nic_count)
        hosts = self._fabric.hosts
        return [[after[host, n].bytes - before[host, n].bytes for n in names] for host in hosts]

    def timeline(self) -> Timeline:
        first, kept = self._readings[0][1], [self._readings[0]]
        for now, reading in self._readings[1:]:
            if now - kept[-1][0] >= _PORT_SAMPLE_SECONDS or reading is self._readings[-1][1]:
                kept.append((now, reading))
        return Timeline(
            seconds=[round(now, 6) for now, _ in kept],
            spine_bytes=[
                [reading.bytes_from(spine) - first.bytes_from(spine) for _, reading in kept]
                for spine in self._fabric.spines
            ],
            drops=[reading.drops - first.drops for _, reading in kept],
        )

    def _received(self, reading: Reading) -> list[int]:
        return [reading.bytes_towards(self._fabric.hosts[t.receiver]) for t in self._transfers]

    def _check_stall(self, now: float) -> None:
        if self._by_link:
            moved = sum(self._received(self._readings[-1][1]))
            enough = self._scenario.topology.payload_rate / _IDLE_RATE_DIVISOR
        else:
            moved, enough = sum(self._samples[-1][1]), 1
        if moved - self._moved >= enough or self._faults.next_time is not None:
            self._moved_at = now
        self._moved, self._checked_at = moved, now
        if now - self._moved_at >= self._timeout:
            raise RunFailed(f"nothing arrived for {self._timeout:g} s")
