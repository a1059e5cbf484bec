"""The `torch.distributed` backend. Import this, then call `init_process_group("uccl_py")`."""

from typing import Any

import torch.distributed as dist

from uccl_py.torch._group import BACKEND, ProcessGroup
from uccl_py.torch._joining import create_group
from uccl_py.torch._staging import DEVICES

__all__ = ["BACKEND", "ProcessGroup", "register"]


def _create(group: Any, options: object) -> ProcessGroup:
    _join_split(group)
    return create_group(group, options)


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


def register() -> None:
    """Makes the backend known to PyTorch. Importing does so; this is for the entry point."""
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=DEVICES)


register()
