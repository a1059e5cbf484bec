"""NCCL's traffic, replayed by the plugin driver through this plugin or NCCL's Socket transport."""

from functools import cache, partial

from uccl_bench.nccl.proxy_emulator import plans
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Operation, Team, Transport

# NCCL's proxy thread spins on a core of its own, which ranks that share a machine do not have.
_NAP_SECONDS = 0.0002
_TIMEOUT_SECONDS = 3600.0  # the lab notices a stall sooner


class Replayed(Transport):
    def __init__(self, team: Team, communicator: Communicator, tree: bool) -> None:
        super().__init__(team)
        self._communicator = communicator
        self._tree = tree

    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        messages = [*sends.items()], [*receives.items()]
        plan = plans.exchange(self._communicator, self.team.size, *messages)
        return partial(plan.run, _NAP_SECONDS)

    def all_reduce(self, array: Array) -> Operation:
        plan = plans.all_reduce(self._communicator, self.team.size, array, tree=self._tree)
        return partial(plan.run, _NAP_SECONDS)


@cache
def preload(ours: bool, tree: bool = False) -> Library:
    if not ours:
        return Library("socket")
    import uccl_py

    return Library(str(uccl_py.plugin_path()))


def connect(team: Team, ours: bool, tree: bool = False) -> Transport:
    table = preload(ours=ours, tree=tree).table
    communicator = Communicator(table, team.rank, team.gather, timeout=_TIMEOUT_SECONDS)
    return Replayed(team, communicator, tree)
