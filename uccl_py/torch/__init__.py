"""The `torch.distributed` backend. Import this, then call `init_process_group("uccl_py")`."""

import torch.distributed as dist

from uccl_py.torch._group import BACKEND, ProcessGroup
from uccl_py.torch._joining import create_group
from uccl_py.torch._recorder import dump_fr_trace
from uccl_py.torch._staging import DEVICES

__all__ = ["BACKEND", "ProcessGroup", "dump_fr_trace", "register"]


def register() -> None:
    """Makes the backend known to PyTorch. Importing does so; this is for the entry point."""
    dist.Backend.register_backend(BACKEND, create_group, extended_api=True, devices=DEVICES)


register()
