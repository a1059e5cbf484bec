"""NCCL's traffic, replayed by the proxy emulator through this plugin or NCCL's Socket transport."""

from collections.abc import Sequence
from functools import cache, partial

import uccl_py
from uccl_bench.nccl.proxy_emulator import array_calls
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Call, Transport, World

# NCCL's proxy thread spins on a core of its own, but these ranks share cores, so it sleeps.
_NAP_SECONDS = 0.0002
_TIMEOUT_SECONDS = 3600.0  # The lab notices a stall sooner.


class Replayed(Transport):
    def __init__(self, world: World, communicator: Communicator, tree: bool) -> None:
        super().__init__(world)
        self._communicator = communicator
        self._tree = tree

    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        messages = [*sends.items()], [*receives.items()]
        plan = array_calls.exchange(self._communicator, self.world.size, *messages)
        return partial(plan.run, _NAP_SECONDS)

    def all_reduce(self, array: Array) -> Call:
        plan = array_calls.all_reduce(self._communicator, self.world.size, array, tree=self._tree)
        return partial(plan.run, _NAP_SECONDS)


@cache
def preload(ours: bool, tree: bool = False) -> Library:
    return Library(str(uccl_py.plugin_path()) if ours else "socket")


def connect(world: World, ours: bool, tree: bool = False, nics: Sequence[str] = ()) -> Transport:
    table = preload(ours=ours, tree=tree).table
    fused = range(len(nics) if ours else 0)  # They are the first of the plugin's devices.
    communicator = Communicator(
        table, world.rank, world.all_gather, fused=fused, timeout=_TIMEOUT_SECONDS
    )
    return Replayed(world, communicator, tree)
