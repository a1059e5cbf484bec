"""Ray's collective backend and tensor transport. Import this on the driver and in every actor."""

from importlib.util import find_spec

from ray.experimental import register_tensor_transport
from ray.experimental.rdt.util import transport_manager_info
from ray.util import collective

from uccl_py.ray._group import BACKEND, Group

__all__ = ["BACKEND", "Group", "register"]


def register() -> None:
    """Makes both known to Ray. Importing does so; call this from a worker's set-up hook."""
    if not collective.is_backend_available(BACKEND):
        collective.register_collective_backend(BACKEND, Group)
    # The transport carries PyTorch's tensors, but collectives work without PyTorch.
    if find_spec("torch"):
        from torch import Tensor

        from uccl_py.ray._transport import Transport

        if BACKEND not in transport_manager_info:
            register_tensor_transport(BACKEND, ["cpu", "cuda"], Transport, Tensor)


register()
