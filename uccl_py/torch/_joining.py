"""Forming a group through torch's store."""

import os
from typing import Any

import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError
from uccl_py.torch._group import ProcessGroup
from uccl_py.torch._work import translated


def create_group(group: Any, options: object) -> ProcessGroup:
    """What PyTorch calls on each member of a new group."""
    if options is not None:
        raise UsageError("uccl_py takes no pg_options; set UCCL_PY_* variables instead")
    _join_split(group)
    world = dist.group.WORLD
    with translated():
        communicator = Communicator.from_store(
            group.store,
            group.group_rank,
            group.group_size,
            prefix=None,
            # The default group is destroyed last, so the others may borrow its endpoint.
            endpoint=world.communicator.endpoint if isinstance(world, ProcessGroup) else None,
            local_rank=_local_rank(group.group_size if world is None else world.size()),
            timeout=group.timeout.total_seconds(),
        )
    return ProcessGroup(communicator, group.timeout)


def _join_split(group: Any) -> None:
    """Meets the ranks outside a new group in the split of NCCL's communicator where they wait.

    PyTorch sends them there if the default group has a `device_id`, whatever the new one's backend.
    With `use_local_synchronization` it does not, and then names the group by a hash, not a count.
    """
    c10d, world = dist.distributed_c10d, dist.group.WORLD
    if (
        world is not None
        and world.bound_device_id
        and group.group_size < world.size()
        and group.group_id == str(c10d._world.group_count - 1)
        and (parent := c10d._get_split_source(world))
    ):
        parent.perform_nocolor_split(world.bound_device_id)


def _local_rank(world_size: int) -> int | None:
    text = os.environ.get("LOCAL_RANK", "")
    # Ranks that one Slurm task has started all inherit that task's number.
    if not text and os.environ.get("SLURM_STEP_NUM_TASKS") == str(world_size):
        text = os.environ.get("SLURM_LOCALID", "")
    return int(text) if text.isdecimal() else None
