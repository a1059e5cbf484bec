"""What ranks tell each other so that all plan alike, and the making of one rank's plans."""

import hashlib
import json
import os
import socket
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import uccl_scheduler
from uccl_py import _native
from uccl_py._bootstrap.placement import host_id, machine_id
from uccl_py._errors import MismatchError, SettingError, UsageError
from uccl_scheduler import Call, Cluster, Plan

# Seconds from one program to another, and bits a second where a device does not say.
_LATENCY = {"udp": 30e-6}
_RDMA_LATENCY = 5e-6
# On a GPU, a hop also takes a flush, a launch and a wait for the stream.
_GPU_LATENCY = 30e-6
_RATE = 10_000_000_000


class Planner:
    """Reads the topology at once, so that a bad file is refused before waiting for anybody."""

    cluster: Cluster

    def __init__(self, rank: int, settings: Mapping[str, Any]) -> None:
        self._rank = rank
        self.stagger: bool = settings["stagger"]
        self._path = settings["topology"]
        try:
            self._topology = uccl_scheduler.read_topology(self._path) if self._path else None
        except ValueError as error:
            raise SettingError(f"UCCL_PY_TOPOLOGY: {error}") from None

    def card(self, handle: bytes, device: Mapping[str, Any]) -> bytes:
        """What this rank tells the others."""
        digest = hashlib.sha256(repr(self._topology).encode()).hexdigest()[:12]
        fields = {
            "handle": handle.hex(),
            "host": host_id(),
            "machine": machine_id(),
            "cores": sum(1 << core for core in os.sched_getaffinity(0)),
            "names": [socket.gethostname(), device["address"]],
            "nic": device["name"],
            "rate": device["speed_mbps"] * 1_000_000,
            "wire": device["wire"],
            "gpu": _native.has_gpu(),
            "STAGGER": "on" if self.stagger else "off",
            "TOPOLOGY": f"a topology with digest {digest}" if self._topology else "none",
        }
        return json.dumps(fields).encode()

    def agree(self, cards: Sequence[bytes]) -> list[bytes]:
        """Takes every rank's card, and returns their handles."""
        ranks = [json.loads(card) for card in cards]
        for rank, card in enumerate(ranks):
            for name in ("STAGGER", "TOPOLOGY"):
                if card[name] != ranks[0][name]:
                    raise MismatchError(
                        f"rank {rank} has {card[name]} for UCCL_PY_{name}, but rank 0 has "
                        f"{ranks[0][name]}; they would plan differently, so set it alike everywhere"
                    )
        nics: dict[str, set[str]] = {}
        for card in ranks:
            nics.setdefault(card["host"], set()).add(card["nic"])
        cores = reduce(or_, (card["cores"] for card in ranks)).bit_count()
        gpus = any(card["gpu"] for card in ranks)
        self.cluster = Cluster(
            [card["host"] for card in ranks],
            [0] * len(ranks),
            rate=min(card["rate"] if card["rate"] > 0 else _RATE for card in ranks),
            nics=min(map(len, nics.values())),
            latency=_LATENCY.get(ranks[0]["wire"], _GPU_LATENCY if gpus else _RDMA_LATENCY),
            cores=cores if len({card["machine"] for card in ranks}) == 1 else None,
            gpus=gpus,
        )
        if self._topology:
            try:
                self.cluster = self._topology.place([c["names"] for c in ranks], self.cluster)
            except ValueError as error:
                raise SettingError(f"UCCL_PY_TOPOLOGY: {self._path}: {error}") from None
        return [bytes.fromhex(card["handle"]) for card in ranks]

    def __call__(self, *call: Any) -> Plan:
        try:
            return uccl_scheduler.plan(Call(*call), self._rank, self.cluster, self.stagger)
        except ValueError as error:
            raise UsageError(str(error)) from None
