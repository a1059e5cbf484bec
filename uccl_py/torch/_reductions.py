"""PyTorch's reductions in terms of the engine's."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError

_NUMBERS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_TRUTHS = {"SUM": "max", "MAX": "max", "BOR": "max", "PRODUCT": "min", "MIN": "min", "BAND": "min"}
_BITS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Reduction:
    """One operation on one type.

    Attributes:
        op: the engine's name for it; None if the operands must be gathered and given to `fold`.
    """

    def __init__(self, options: Any, tensor: Tensor) -> None:
        chosen = getattr(options, "reduceOp", ReduceOp.SUM if options is None else options)
        self._name = getattr(chosen, "op", chosen).name
        self.op = (_TRUTHS if tensor.dtype == torch.bool else _NUMBERS).get(self._name)
        if tensor.is_complex():
            defined = self.op in ("sum", "avg")
        else:
            defined = bool(self.op) or (self._name in _BITS and not tensor.is_floating_point())
        if not defined or (tensor.is_sparse and self.op != "sum"):
            kind = "sparse tensors" if tensor.is_sparse else tensor.dtype
            raise UsageError(f"uccl_py has no ReduceOp.{self._name} for {kind}")

    def fold(self, operands: Tensor) -> Tensor:
        """Combines the rows."""
        return reduce(_BITS[self._name], operands)


def numeric(tensor: Tensor) -> Tensor:
    """The same memory, as a type that the engine reduces."""
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sum_sparse(communicator: Communicator, tensor: Tensor, timeout: float) -> Tensor:
    """The sum of every rank's COO tensor. It blocks, because the sizes must arrive first."""
    tensor = tensor.detach().coalesce()
    rows = communicator.iall_gather(torch.tensor([len(tensor.values())])).wait(timeout)
    counts = rows.view(-1).tolist()

    def gather(mine: Tensor) -> Tensor:
        padded = mine.new_zeros((max(counts), *mine.shape[1:]))
        padded[: len(mine)] = mine
        gathered = padded.new_empty((len(counts), *padded.shape))
        communicator.iall_gather(padded, gathered).wait(timeout)
        return torch.cat([part[:count] for part, count in zip(gathered, counts, strict=True)])

    indices, values = gather(tensor.indices().T).T, gather(tensor.values())
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce()
