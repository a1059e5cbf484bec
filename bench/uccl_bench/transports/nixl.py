"""NIXL's one-sided reads, over UCX's TCP."""

import importlib
import time
from typing import Any

import numpy as np

from uccl_bench.payload import Array
from uccl_bench.transports import nixl_module
from uccl_bench.transports.base import Call, Weights, WeightsTransport, World

_POLL_SECONDS = 0.001


class Nixl(WeightsTransport):
    def __init__(self, world: World, agent: Any) -> None:
        super().__init__(world)
        self._agent = agent

    def weights(self, weights: Weights) -> Call:
        """Each trainer packs its shards, and every worker reads them from all trainers at once."""
        agent, world, model = self._agent, self.world, weights.model
        trainers = [world.rank] if weights.is_trainer else range(model.trainers)
        buffers = [np.ones(model.bytes_of(trainer), np.uint8) for trainer in trainers]
        agent.register_memory([(*_region(each), "") for each in buffers], "DRAM")
        offers = world.all_gather([agent.get_agent_metadata().hex(), _region(buffers[0])])
        reads = []
        for buffer, (metadata, region) in zip(buffers, offers, strict=False):
            if not weights.is_trainer:
                name = agent.add_remote_agent(bytes.fromhex(metadata))
                ends = (agent.get_xfer_descs([tuple(r)], "DRAM") for r in (_region(buffer), region))
                reads.append(agent.initialize_xfer("READ", *ends, name))

        def run() -> None:
            if weights.is_trainer:
                weights.pack(buffers[0])
            world.all_gather(None)
            states = [agent.transfer(read) for read in reads]
            while "PROC" in states:
                time.sleep(_POLL_SECONDS)
                states = [agent.check_xfer_state(read) for read in reads]
            if "ERR" in states:
                raise ConnectionError("a read failed")
            if reads:
                weights.unpack(buffers)

        return run


def _region(array: Array) -> tuple[int, int, int]:
    return array.ctypes.data, array.nbytes, 0


def connect(world: World) -> WeightsTransport:
    nixl = importlib.import_module(str(nixl_module()))
    return Nixl(world, nixl.nixl_agent(f"rank{world.rank}", nixl.nixl_agent_config()))
