"""Small simulated clusters, and what arithmetic says about them."""

from uccl_bench.scenario import load
from uccl_bench.scenario.model import Scenario

MIB = 2**20
RATE = 100e9 / 8
SEGMENT = 4096 + 58  # a full packet of an RDMA write, with all its headers
ECN = {"min": "400 kB", "max": "1600 kB", "probability": "20%"}


def scenario(workload, faults=(), jobs=(), **topology):
    """By default two leaves of four hosts at 100G, whose buffers never fill."""
    defaults = {"hosts": 8, "rate": "100G", "mtu": 4200, "buffer": "1G", "wire": "ud"}
    fields = {"topology": defaults | topology, "workload": workload, "faults": faults}
    return Scenario.model_validate({"name": "test", "jobs": jobs, **fields})


def pairs(size, *ends):
    return {"pattern": "pairs", "pairs": ends or [(0, 1)], "size": size}


def built_in(name, workload=None, **topology):
    overrides = {"topology": topology, "workload": workload or {}}
    return load.load(load.find(name, load.SIMULATED), overrides)


def writing_seconds(size, rate=RATE):
    return size / 4096 * SEGMENT / rate


def round_trip_seconds(hops, delay=1e-6, rate=RATE):
    """From when a message's last packet leaves its host until the acknowledgement is back."""
    return 2 * hops * delay + ((hops - 1) * SEGMENT + hops * 62) / rate
