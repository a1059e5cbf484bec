"""Gloo, through torch.distributed, with its default settings."""

from functools import partial

import torch
import torch.distributed as dist

from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Operation, Team, Transport, listen


class Gloo(Transport):
    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        calls = [partial(dist.irecv, torch.from_numpy(data), r) for r, data in receives.items()]
        calls += [partial(dist.isend, torch.from_numpy(data), r) for r, data in sends.items()]

        def run() -> None:
            for work in [call() for call in calls]:
                work.wait()

        return run

    def all_to_all(self, source: Array, target: Array) -> Operation:
        return partial(dist.all_to_all_single, torch.from_numpy(target), torch.from_numpy(source))

    def all_reduce(self, array: Array) -> Operation:
        return partial(dist.all_reduce, torch.from_numpy(array))

    def broadcast(self, array: Array) -> Operation:
        return partial(dist.broadcast, torch.from_numpy(array), 0)


def connect(team: Team) -> Transport:
    # Left to itself, the store would listen on every interface.
    listener = listen(team) if team.rank == 0 else None
    address, port = team.gather(listener and listener.getsockname()[:2])[0]
    store = dist.TCPStore(
        address,
        port,
        team.size,
        is_master=listener is not None,
        master_listen_fd=listener and listener.detach(),
    )
    dist.init_process_group("gloo", store=store, rank=team.rank, world_size=team.size)
    return Gloo(team)
