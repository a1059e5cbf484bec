"""One rank of a lab run. The coordinator calls it over a Unix socket, outside the fabric."""

import mmap
import os
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Any, NamedTuple

import numpy as np

from uccl_bench import payload
from uccl_bench.errors import is_expected
from uccl_bench.lab import fabric, linux
from uccl_bench.lab.sandbox import SCRATCH
from uccl_bench.payload import Array
from uccl_bench.scenario import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.weights import Model
from uccl_bench.transports import KINDS, REPLAYS
from uccl_bench.transports.base import Call, Transport, Weights
from uccl_bench.transports.engine import Engine

CONTROL = str(SCRATCH / "control")
# Each transfer warms up with this much: enough to open every connection and leave slow start.
_WARM_UP_BYTES = 512 * 1024


class Timing(NamedTuple):
    end: float  # on the monotonic clock, which all ranks share
    cpu_seconds: float
    urgent_end: float = 0.0


def receive_buffer(scenario: Scenario, job: int, rank: int) -> tuple[Array, dict[int, int]]:
    """The memory that a rank receives into, and where each sender's part starts.

    The coordinator maps it too, and watches the data arrive at no cost to any transport.
    """
    transfers = traffic.transfers(scenario)
    senders = [transfer.sender for transfer in transfers if transfer.receiver == rank]
    if scenario.workload.pattern == "alltoall":
        senders.insert(rank, rank)
    size = transfers[0].size
    descriptor = os.open(SCRATCH / f"received{job}-{rank}", os.O_RDWR | os.O_CREAT)
    length = max(1, size * len(senders))
    os.posix_fallocate(descriptor, 0, length)
    memory = mmap.mmap(descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    os.close(descriptor)
    return np.frombuffer(memory, np.uint8), {s: i * size for i, s in enumerate(senders)}


class _Reduction:
    def __init__(self, size: int, transport: Transport, seed: int) -> None:
        self._world, self._seed = transport.world, seed
        self.array = np.ones(size // 4, np.float32)
        self.warm_up = transport.all_reduce(self.array[: self._world.size * _WARM_UP_BYTES // 8])
        self.run = transport.all_reduce(self.array)

    def reset(self) -> None:
        world = self._world
        payload.fill(self.array, payload.operand(world.rank, world.size, "sum", self._seed))

    def count_wrong(self) -> int:
        tile = payload.reduced(self._world.size, "sum", self._seed, self.array.dtype)
        return payload.count_wrong(self.array.view(np.uint8), tile.view(np.uint8))


class _Broadcast:
    def __init__(self, size: int, transport: Transport, seed: int) -> None:
        self._is_root, self._tile = transport.world.rank == 0, payload.message(0, 0, seed)
        self._array = np.ones(size, np.uint8)
        self.warm_up = transport.broadcast(self._array[:_WARM_UP_BYTES])
        self.run = transport.broadcast(self._array)

    def reset(self) -> None:
        payload.fill(self._array, self._tile * self._is_root)

    def count_wrong(self) -> int:
        return payload.count_wrong(self._array, self._tile)


class _Weights:
    def __init__(self, scenario: Scenario, transport: Transport, seed: int) -> None:
        rank, self._tile = transport.world.rank, payload.message(0, 0, seed)
        self._weights = Weights(Model(scenario), rank)
        # Training repeats this, so the warm-up is a whole update, and the next one is timed.
        self.run = self.warm_up = transport.weights(self._weights)

    def reset(self) -> None:
        payload.fill(self._weights.array, self._tile * self._weights.is_trainer)

    def count_wrong(self) -> int:
        return payload.count_wrong(self._weights.array, self._tile)


class _Exchange:
    def __init__(self, scenario: Scenario, job: int, transport: Transport, seed: int) -> None:
        self._rank, self._seed = transport.world.rank, seed
        transfers = traffic.transfers(scenario)
        size, warm = transfers[0].size, min(transfers[0].size, _WARM_UP_BYTES)
        self._target, starts = receive_buffer(scenario, job, self._rank)
        self._receives = {peer: self._target[at : at + size] for peer, at in starts.items()}

        all_to_all = scenario.workload.pattern == "alltoall"
        peers = [*starts] if all_to_all else [r for s, r, _ in transfers if s == self._rank]
        source = np.empty(size * len(peers), np.uint8)
        self._sends = dict(zip(peers, source.reshape(-1, size), strict=True))
        self.warm_up: Call
        self.run: Call
        if all_to_all:
            total = warm * len(peers)
            self.warm_up = transport.all_to_all(source[:total], self._target[:total])
            self.run = transport.all_to_all(source, self._target)
        else:
            self.warm_up = transport.exchange(
                {peer: data[:warm] for peer, data in self._sends.items()},
                {peer: data[:warm] for peer, data in self._receives.items()},
            )
            self.run = transport.exchange(self._sends, self._receives)
        self.reset()

    def reset(self) -> None:
        self._target.fill(0)
        for peer, data in self._sends.items():
            payload.fill(data, payload.message(self._rank, peer, self._seed))

    def count_wrong(self) -> int:
        return sum(
            payload.count_wrong(data, payload.message(peer, self._rank, self._seed))
            for peer, data in self._receives.items()
        )


class Rank:
    """A `World` that serves the coordinator, which calls the methods from `prepare` on by name."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.size = 0
        self.address = ""
        self._connection = Client(CONTROL, "AF_UNIX")

    def all_gather(self, value: Any) -> list[Any]:
        self._connection.send(("gather", value))
        values: list[Any] = self._connection.recv()
        return values

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):  # The run is over.
            self._connection.send(self.rank)
            while True:
                self._connection.send(self._dispatch(*self._connection.recv()))
        # Exit without closing the transport, which would wait for ranks that are being killed.
        os._exit(0)

    def _dispatch(self, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            return "result", getattr(self, method)(*arguments)
        except EOFError:
            raise
        except Exception as error:
            if not is_expected(error):
                traceback.print_exc()
            return "error", str(error).strip() or type(error).__name__

    def prepare(self, scenario: Scenario, job: int, transport: str, seed: int) -> None:
        hosts = traffic.placement(scenario)
        self.size, self.address = len(hosts), fabric.host_address(hosts[self.rank])
        topology = scenario.topology
        nics = fabric.interfaces(topology.striped_nics) if topology.nic_count > 1 else []
        if len(nics) > 1 and transport in REPLAYS:
            fabric.show_as_one_card(nics)
        self._transport = KINDS[transport].connect(self, nics)
        self._has_cuts = bool(scenario.cuts)
        self._workload = workload = scenario.workload
        # The bulk, and then the urgent.
        self._patterns: list[_Reduction | _Broadcast | _Weights | _Exchange] = []
        if isinstance(self._transport, Engine):
            self._transport.algorithm = workload.planned_by
        if workload.pattern in ("allreduce", "broadcast"):
            kind = _Reduction if workload.pattern == "allreduce" else _Broadcast
            self._patterns.append(kind(workload.size, self._transport, seed))
        elif workload.pattern == "weights":
            self._patterns.append(_Weights(scenario, self._transport, seed))
        else:
            self._patterns.append(_Exchange(scenario, job, self._transport, seed))
        if workload.urgent:
            assert isinstance(self._transport, Engine)
            high_priority = Engine(self, self._transport.communicator, workload.planned_by, "high")
            self._patterns.append(_Reduction(workload.urgent.size, high_priority, seed + 1))

    def warm_up(self) -> None:
        self._patterns[0].warm_up()

    def reset(self) -> None:
        for each in self._patterns:
            each.reset()

    def counters(self) -> dict[str, int]:
        totals = self._transport.counters()
        if self._has_cuts:  # Growth in these would show that moving between NICs leaks.
            totals["open_files"] = len(os.listdir("/proc/self/fd"))
            if (held := linux.heap_bytes()) is not None:
                totals["heap_bytes"] = held
        return totals

    def run(self, start: float) -> Timing:
        time.sleep(max(0.0, start - time.monotonic()))
        cpu = time.process_time()
        urgent_end = 0.0
        if urgent := self._workload.urgent:
            engine, bulk = self._transport, self._patterns[0]
            assert isinstance(engine, Engine)
            assert isinstance(bulk, _Reduction)
            work = engine.communicator.iall_reduce(bulk.array, algorithm=engine.algorithm)
            urgent_end = self.run_urgent(start + urgent.at)
            work.wait()
        else:
            self._patterns[0].run()
        return Timing(time.monotonic(), time.process_time() - cpu, urgent_end)

    def run_urgent(self, start: float) -> float:
        time.sleep(max(0.0, start - time.monotonic()))
        self._patterns[1].run()
        return time.monotonic()

    def count_wrong(self) -> int:
        return sum(each.count_wrong() for each in self._patterns)
