"""Topology files: which hosts are in which racks, and how fast their links are."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from uccl_parsing import hostlists, slurm_conf, yaml_file
from uccl_parsing.hostlists import HOSTS_MAX
from uccl_parsing.schema import Count, Name, Rate, Seconds, Section, normalize, validate
from uccl_scheduler._cluster import Cluster

_Speed = Annotated[Rate, Field(ge=1000, le=10**15)]
_Pods = tuple[tuple[Name, ...], ...]
_EXPECTED = (
    "topology, with racks of hosts, or Slurm's topology.conf; in place of Slurm's topology.yaml, "
    "save what `scontrol show topology` prints"
)


def _hosts(given: object) -> object:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return given
    return hostlists.expand(" ".join(items).lower())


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
    pods: _Pods = ()  # the racks' names, if a third tier joins groups of them

    @model_validator(mode="after")
    def _each_host_once(self) -> "Topology":
        seen: set[str] = set()
        for host in (host for rack in self.racks for host in rack.hosts):
            if host in seen:
                raise ValueError(f"host {host} is listed twice")
            seen.add(host)
        return self

    @field_validator("pods")
    @classmethod
    def _each_rack_in_a_pod(cls, pods: _Pods, info: ValidationInfo) -> _Pods:
        listed = sorted(name for pod in pods for name in pod)
        names = sorted(rack.name or "" for rack in info.data.get("racks", ()))
        if pods and names and (listed != names or len({*names}) < len(names) or not all(pods)):
            raise ValueError("they must list each rack once, by name, like [[a, b], [c, d]]")
        return pods

    @cached_property
    def _rack_of(self) -> dict[str, int]:
        return {host: index for index, rack in enumerate(self.racks) for host in rack.hosts}

    @cached_property
    def _by_short_name(self) -> dict[str, str]:
        return {host.partition(".")[0]: host for host in self._rack_of if not host[0].isdigit()}

    def find(self, aliases: Sequence[str]) -> str | None:
        """The file's name for a host, given the host's own name and then any addresses."""
        known = (name.lower() for name in aliases if name.lower() in self._rack_of)
        return next(known, None) or self._by_short_name.get(aliases[0].lower().partition(".")[0])

    def racks_by_pod(self) -> list[list[int]]:
        """The racks' places in the file, in one list unless there are pods."""
        places = {rack.name: index for index, rack in enumerate(self.racks)}
        return [[places[name] for name in pod] for pod in self.pods] or [[*range(len(self.racks))]]

    def place(self, names: Sequence[Sequence[str]], found: Cluster) -> Cluster:
        """Returns `found` with this file's racks and rates.

        `names` has each rank's host name and address.
        """
        racks = self._rack_of
        hosts = []
        for rank, aliases in enumerate(names):
            host = self.find(aliases)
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
    label = os.fspath(path)
    content = yaml_file.read_bytes(label, label)
    if slurm_conf.recognizes(content):
        return validate(Topology, slurm_conf.parse(content, label))
    return validate(Topology, yaml_file.parse(content, label, version=1, expected=_EXPECTED))
