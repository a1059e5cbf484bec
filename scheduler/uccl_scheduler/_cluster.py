"""Where the ranks are, and how fast their links are."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

# Racks, each a list of hosts, each a list of ranks.
Nest = list[list[list[int]]]


@dataclass(frozen=True, eq=False)
class Cluster:
    """What plans and their costs depend on. It must be the same on every rank.

    Attributes:
        hosts, racks: the host and the rack of each rank, by any label.
        rate: bits a second of one NIC.
        nics: how many NICs a host has.
        uplink: bits a second between a rack and the spines; None if that is never the limit.
        local_rate: bits a second between ranks of one host; None for `rate`.
        latency: seconds for a small message, from one program to the other.
        cores: the CPU cores that the ranks share, if all run on one machine; otherwise None.
        gpus: whether arrays may be on GPUs, where each piece costs a launch or a copy.
        local_latency: `latency` between ranks of one host, if they share memory; otherwise None.
    """

    hosts: Sequence[Hashable]
    racks: Sequence[Hashable]
    rate: int = 100_000_000_000
    nics: int = 1
    uplink: int | None = None
    local_rate: int | None = None
    latency: float = 10e-6
    cores: int | None = None
    gpus: bool = False
    local_latency: float | None = None

    @classmethod
    def flat(cls, size: int, rate: int = rate, latency: float = latency) -> "Cluster":
        """One rank to a host, all on one switch."""
        return cls(range(size), [0] * size, rate, latency=latency)

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return len(self.hosts)

    @cached_property
    def nest(self) -> Nest:
        """The ranks by rack and host, each in order of first appearance."""
        racks: dict[Hashable, dict[Hashable, list[int]]] = {}
        for rank, (rack, host) in enumerate(zip(self.racks, self.hosts, strict=True)):
            racks.setdefault(rack, {}).setdefault(host, []).append(rank)
        return [list(hosts.values()) for hosts in racks.values()]

    @cached_property
    def order(self) -> list[int]:
        """A ring that enters each rack, and each host, once."""
        return flatten(self.nest)

    @cached_property
    def host_groups(self) -> list[list[int]]:
        """The ranks of each host."""
        return [host for rack in self.nest for host in rack]

    @cached_property
    def groups(self) -> list[list[int]]:
        """The ranks of each host or, where no host has two, of each rack."""
        if len(self.host_groups) < self.size:
            return self.host_groups
        return [flatten([rack]) for rack in self.nest]

    @cached_property
    def as_used(self) -> "Cluster":
        """The same, but with the speed of shared memory if no message would go by a NIC."""
        if self.local_latency is None or len(self.host_groups) > 1:
            return self
        rate, latency = self.local_rate or self.rate, self.local_latency
        return replace(self, rate=rate, latency=latency, local_latency=None)

    def nest_from(self, root: int) -> Nest:
        """`nest`, reordered so that the root, its host and its rack each come first."""
        racks = sorted(self.nest, key=lambda rack: self.racks[rack[0][0]] != self.racks[root])
        hosts = sorted(racks[0], key=lambda host: root not in host)
        return [[sorted(hosts[0], key=lambda rank: rank != root), *hosts[1:]], *racks[1:]]


def bytes_in_latencies(cluster: Cluster, latencies: float) -> int:
    """The bytes that a NIC sends in this many times the latency."""
    return int(latencies * cluster.latency * cluster.rate / 8)


def flatten(nest: Nest) -> list[int]:
    return [rank for rack in nest for host in rack for rank in host]
