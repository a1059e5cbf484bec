"""Tells the ranks' planner about the fabric, whose virtual NICs claim a speed that they lack."""

import json
import os

from uccl_bench.lab.sandbox import SCRATCH
from uccl_bench.scenario.model import Topology

# Of a small message between ranks that take turns on a few cores.
_LATENCY = "200 us"


def offer(topology: Topology, racks: bool) -> None:
    """Without `racks`, all hosts seem to share a switch. The user's own file comes first."""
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
