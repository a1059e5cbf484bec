"""Forks the ranks of a torch.distributed job, so that PyTorch is imported only once."""

import os
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

import uccl_py.torch
from support.ranks import TIMEOUT, children

OURS = uccl_py.torch.BACKEND
GROUP_TIMEOUT = timedelta(seconds=TIMEOUT)


@contextmanager
def job(body, size, folder, **environment):
    """Starts `body(store)` on each rank, within a default group on our backend."""

    def main(rank):
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group(
            OURS, store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT
        )
        result = body(store)
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        return result

    with children(main, range(size)) as ranks:
        yield ranks


def run(body, size, folder, **environment):
    with job(body, size, folder, **environment) as ranks:
        outcomes = [rank.outcome() for rank in ranks]
    assert not any(isinstance(outcome, BaseException) for outcome in outcomes), outcomes
    assert None not in outcomes, "a rank died"
    return outcomes
