"""Makes the communicator of a new process group, through torch's store."""

from typing import Any

import torch.distributed as dist

from uccl_py._bootstrap.launchers import detect_local_rank
from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError
from uccl_py.torch._group import ProcessGroup
from uccl_py.torch._recorder import recorder
from uccl_py.torch._work import translate_errors


def create_group(group: Any, options: object) -> ProcessGroup:
    """Makes this backend's process group. PyTorch calls it on each member of a new group."""
    if options is not None:
        raise UsageError("uccl_py takes no pg_options; set UCCL_PY_* variables instead")
    recorder.read_variables()
    _join_split(group)
    world = dist.group.WORLD
    with translate_errors():
        communicator = Communicator.from_store(
            group.store,
            group.group_rank,
            group.group_size,
            prefix=None,
            # The default group is destroyed last, so the others may borrow its endpoint.
            endpoint=world.communicator.endpoint if isinstance(world, ProcessGroup) else None,
            local_rank=detect_local_rank(group.group_size if world is None else world.size()),
            timeout=group.timeout.total_seconds(),
        )
    ranks = group.global_ranks_in_group or range(group.group_size)
    record = recorder.add_group(group.group_id, ranks, group.group_rank)
    return ProcessGroup(communicator, group.timeout, record)


def _join_split(group: Any) -> None:
    """Takes part in the split of NCCL's communicator for which the non-members are waiting.

    If the default group has a `device_id`, PyTorch makes the ranks outside a new group call that
    split, whatever the new group's backend. It does not with `use_local_synchronization`, which
    shows here as a group named by a hash and not by a count.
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
