"""The ranks of a benchmark, joined by a communicator."""

import json
import os
import socket
from typing import Any

import numpy as np

import uccl_py
from uccl_bench import internals, machine
from uccl_bench.errors import UsageError


class Job:
    """A `World` whose all-gather runs on the communicator itself."""

    def __init__(self, communicator: uccl_py.Communicator, expected_size: int | None) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.size = communicator.world_size
        if expected_size not in (None, self.size):
            raise UsageError(
                f"--np {expected_size} starts local ranks, but a launcher has already started "
                f"{self.size}; leave it out"
            )
        endpoint = communicator.endpoint
        if endpoint.wire == "udp":
            self.address = endpoint.stats()["address"]
        else:  # An RDMA device's address is a GID, which need not be an IP address.
            self.address = internals.ip_address_of(communicator) or socket.gethostname()
        self.wire = endpoint.wire
        self.ranks = self.all_gather(
            {"host": socket.gethostname(), "pid": os.getpid(), "device": endpoint.device}
        )
        sharing = self.all_gather([peer["shared_memory"] for peer in endpoint.stats()["peers"]])
        self.shares_memory = any(map(any, sharing))
        self._only_shares = self.shares_memory and all(map(all, sharing))
        by_nic = self.wire != "udp" and not self._only_shares
        rdma_device = endpoint.device.partition(":")[0] if by_nic else None
        self.evidence = machine.evidence(rdma_device, len({rank["host"] for rank in self.ranks}))

    def all_gather(self, value: Any) -> list[Any]:
        """Gathers the values' lengths and then their bytes, each as a sum of zero-padded arrays."""
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = np.zeros(self.size + 1, np.int64)
        lengths[self.rank + 1] = own.size
        edges = self.communicator.all_reduce(lengths).cumsum()
        joined = np.zeros(edges[-1], np.uint8)
        joined[edges[self.rank] : edges[self.rank + 1]] = own
        parts = np.split(self.communicator.all_reduce(joined), edges[1:-1])
        return [json.loads(part.tobytes()) for part in parts]

    def all_gather_number(self, value: float) -> list[float]:
        """Every rank's number. It takes one collective, where `all_gather` takes two."""
        numbers = np.zeros(self.size)
        numbers[self.rank] = value
        return [float(number) for number in self.communicator.all_reduce(numbers)]

    def print(self, *lines: str) -> None:
        """Prints on rank 0 only."""
        if self.rank == 0:
            print(*lines, sep="\n", flush=True)

    def describe(self) -> list[str]:
        carriers = [] if self._only_shares else [f"the {self.wire} wire"]
        carriers += ["shared memory"] if self.shares_memory else []
        return [f"# Using {' and '.join(carriers)} ({self.evidence})"] + [
            f"#  Rank {index:2} Pid {rank['pid']:6} on {rank['host']} device {rank['device']}"
            for index, rank in enumerate(self.ranks)
        ]
