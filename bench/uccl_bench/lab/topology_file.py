"""Describes the fabric to the ranks' planner, because virtual NICs report a false speed."""

import json
import os

from uccl_bench.lab.sandbox import SCRATCH
from uccl_bench.scenario.model import Topology

# A small message's latency between ranks that share a few cores.
_LATENCY = "200 us"


def install(topology: Topology, racks: bool) -> None:
    """Sets UCCL_PY_TOPOLOGY, unless the user has. Without `racks`, all hosts are in one rack."""
    leaves: dict[int, list[str]] = {}
    for host in range(topology.hosts):
        leaves.setdefault(topology.leaf_of(host) if racks else 0, []).append(f"host{host}")
    document = {
        "version": 1,
        "rate": f"{topology.rate} bit/s",
        "uplink": f"{topology.rate * topology.spines} bit/s",
        "latency": _LATENCY,
        "racks": [{"hosts": hosts} for hosts in leaves.values()],
    }
    path = SCRATCH / "topology.yaml"
    path.write_text(json.dumps(document))
    os.environ.setdefault("UCCL_PY_TOPOLOGY", str(path))
