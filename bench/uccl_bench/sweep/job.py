"""The ranks of a benchmark, joined by a communicator."""

import json
import os
import socket
from pathlib import Path
from typing import Any

import numpy as np

import uccl_py
from uccl_bench.errors import UsageError
from uccl_py._bootstrap.addresses import towards


class Job:
    """A `Team` whose side channel is the communicator itself."""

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
        self.address = endpoint._native.device["address"]
        if endpoint.wire != "udp":  # whose address may be no IP address
            own = towards(communicator._place.address, {})
            self.address = str(own[0].address.ip) if own else socket.gethostname()
        self.wire = endpoint.wire
        self.ranks = self.gather(
            {"host": socket.gethostname(), "pid": os.getpid(), "device": endpoint.device}
        )

    def gather(self, value: Any) -> list[Any]:
        parts = self.communicator._all_gather_bytes(json.dumps(value).encode())
        return [json.loads(part) for part in parts]

    def gather_number(self, value: float) -> list[float]:
        """As `gather`, in one collective rather than two."""
        numbers = np.zeros(self.size)
        numbers[self.rank] = value
        return [float(number) for number in self.communicator.all_reduce(numbers)]

    def say(self, *lines: str) -> None:
        if self.rank == 0:
            print(*lines, sep="\n", flush=True)

    @property
    def evidence(self) -> str:
        """What kind of network these figures describe."""
        if self.wire != "udp":
            device = self.ranks[self.rank]["device"].partition(":")[0]
            # Only a software device has a parent interface.
            software = Path("/sys/class/infiniband", device, "parent").exists()
            return "Soft-RoCE" if software else "hardware"
        if len({rank["host"] for rank in self.ranks}) == 1:
            return "loopback"
        return "lab" if "UCCL_BENCH_LAB" in os.environ else "hardware"

    def describe(self) -> list[str]:
        return [f"# Using the {self.wire} wire ({self.evidence})"] + [
            f"#  Rank {index:2} Pid {rank['pid']:6} on {rank['host']} device {rank['device']}"
            for index, rank in enumerate(self.ranks)
        ]
