"""Topology files: which hosts are in which racks, and how fast their links are."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from uccl_parsing import yaml_file
from uccl_parsing.schema import HOSTS_MAX, Count, Name, Rate, Seconds, Section, normalize, validate
from uccl_scheduler._cluster import Cluster

_Speed = Annotated[Rate, Field(ge=1000, le=10**15)]
_RANGE = re.compile(r"(.*?)\[([^\]]*)\](.*)")
_RANGES_MAX = 8  # in one name


def _expand(pattern: str) -> list[str]:
    """Slurm's notation: gpu[01-03,07] is gpu01, gpu02, gpu03 and gpu07."""
    match = _RANGE.fullmatch(pattern)
    if match is None:
        if "[" in pattern or "]" in pattern:
            raise ValueError(f"{pattern} is not a range of hosts, such as gpu[01-16]")
        return [pattern]
    names: list[str] = []
    endings = _expand(match[3])
    for part in match[2].split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*", part)
        if span is None or int(span[2] or span[1]) < int(span[1]):
            raise ValueError(f"{pattern} is not a range of hosts, such as gpu[01-16]")
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1)
        if len(names) + len(numbers) * len(endings) > HOSTS_MAX:
            raise ValueError(f"{pattern} is more than {HOSTS_MAX} hosts")
        names += [f"{match[1]}{n:0{len(span[1])}}{end}" for n in numbers for end in endings]
    return names


def _hosts(given: object) -> object:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return given
    patterns = [p for item in items for p in re.findall(r"(?:\[[^][]*\]|[^\s,])+", item)]
    names: list[str] = []
    for pattern in patterns:
        if pattern.count("[") > _RANGES_MAX:
            raise ValueError(f"{pattern:.40} has more than {_RANGES_MAX} ranges; list them apart")
        names += _expand(pattern.lower())
        if len(names) > HOSTS_MAX:
            raise ValueError(f"there are more than {HOSTS_MAX} hosts")
    return names


def _not_too_many(racks: object) -> object:
    """Stops at the limit, since a few lines of ranges can stand for millions of names."""
    if not isinstance(racks, list):
        return racks
    total = 0
    for index, rack in enumerate(racks):
        fields = rack.items() if isinstance(rack, dict) else ()
        try:
            found = [_hosts(value) for key, value in fields if normalize(key) == "hosts"]
        except ValueError:
            return racks[: index + 1]  # the rack's own check reports it, with its line
        total += sum(len(names) for names in found if isinstance(names, list))
        if total > HOSTS_MAX:
            raise ValueError(f"there are more than {HOSTS_MAX} hosts")
    return racks


class Rack(Section):
    """The hosts under one leaf switch."""

    name: Name | None = None
    hosts: Annotated[tuple[Name, ...], BeforeValidator(_hosts), Field(min_length=1)]
    uplink: _Speed | None = None


class Topology(Section):
    """A topology file. What it leaves out comes from the ranks' devices."""

    racks: Annotated[tuple[Rack, ...], BeforeValidator(_not_too_many), Field(min_length=1)]
    rate: _Speed | None = None
    uplink: _Speed | None = None
    local_rate: _Speed | None = None
    nics: Count | None = None
    latency: Annotated[Seconds, Field(le=60)] | None = None

    @model_validator(mode="after")
    def _each_host_once(self) -> "Topology":
        seen: set[str] = set()
        for host in (host for rack in self.racks for host in rack.hosts):
            if host in seen:
                raise ValueError(f"host {host} is listed twice")
            seen.add(host)
        return self

    def place(self, names: Sequence[Sequence[str]], found: Cluster) -> Cluster:
        """Returns `found` with this file's racks and rates.

        `names` has each rank's host name and address.
        """
        racks = {host: index for index, rack in enumerate(self.racks) for host in rack.hosts}
        short = {host.partition(".")[0]: host for host in racks if not host[0].isdigit()}
        hosts = []
        for rank, aliases in enumerate(names):
            known = [name.lower() for name in aliases if name.lower() in racks]
            host = known[0] if known else short.get(aliases[0].lower().partition(".")[0])
            if host is None:
                raise ValueError(
                    f"rank {rank} is on {' or '.join(aliases)}, which is in no rack; add it to one"
                )
            hosts.append(host)
        uplinks = [self.racks[racks[host]].uplink or self.uplink for host in hosts]
        return replace(
            found,
            hosts=hosts,
            racks=[racks[host] for host in hosts],
            rate=self.rate or found.rate,
            nics=self.nics or found.nics,
            uplink=min(filter(None, uplinks), default=None),
            local_rate=self.local_rate or found.local_rate,
            latency=found.latency if self.latency is None else self.latency,
        )


def read(path: str | os.PathLike[str]) -> Topology:
    document = yaml_file.read(os.fspath(path), version=1, expected="topology, with racks of hosts")
    return validate(Topology, document)
