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


def _local_rank(world_size: int) -> int | None:
    text = os.environ.get("LOCAL_RANK", "")
    # Ranks that one Slurm task has started all inherit that task's number.
    if not text and os.environ.get("SLURM_STEP_NUM_TASKS") == str(world_size):
        text = os.environ.get("SLURM_LOCALID", "")
    return int(text) if text.isdecimal() else None
