"""Gloo, through torch.distributed, with its default settings."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Call, Transport, World, listen


class Gloo(Transport):
    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        calls = [partial(dist.irecv, torch.from_numpy(data), r) for r, data in receives.items()]
        calls += [partial(dist.isend, torch.from_numpy(data), r) for r, data in sends.items()]

        def run() -> None:
            for work in [call() for call in calls]:
                work.wait()

        return run

    def all_to_all(self, source: Array, target: Array) -> Call:
        return partial(dist.all_to_all_single, torch.from_numpy(target), torch.from_numpy(source))

    def all_reduce(self, array: Array) -> Call:
        return partial(dist.all_reduce, torch.from_numpy(array))

    def broadcast(self, array: Array) -> Call:
        return partial(dist.broadcast, torch.from_numpy(array), 0)

    def broadcast_to(self, array: Array, ranks: Sequence[int]) -> Call:
        group = dist.new_group([0, *ranks])
        if self.world.rank not in (0, *ranks):
            return lambda: None
        return partial(dist.broadcast, torch.from_numpy(array), 0, group)


def connect(world: World) -> Transport:
    # Left to itself, the store would listen on every interface.
    listener = listen(world) if world.rank == 0 else None
    address, port = world.all_gather(listener and listener.getsockname()[:2])[0]
    store = dist.TCPStore(
        address,
        port,
        world.size,
        is_master=listener is not None,
        master_listen_fd=listener and listener.detach(),
    )
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    return Gloo(world)
