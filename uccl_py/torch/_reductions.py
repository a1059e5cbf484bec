"""PyTorch's reductions in terms of the engine's."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError
from uccl_py._native import TypedView

_NUMERIC_OPS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_NUMERIC_OPS["PREMUL_SUM"] = "sum"
_BOOL_OPS = {"SUM": "max", "MAX": "max", "BOR": "max"}
_BOOL_OPS |= {"PRODUCT": "min", "MIN": "min", "BAND": "min"}
_BIT_OPS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Reduction:
    """One operation on one type.

    Attributes:
        op: the engine's name for it; None if the operands must be gathered and given to `fold`.
    """

    def __init__(self, options: Any, tensor: Tensor) -> None:
        chosen = getattr(options, "reduceOp", ReduceOp.SUM if options is None else options)
        self._name = getattr(chosen, "op", chosen).name
        self.op = (_BOOL_OPS if tensor.dtype == torch.bool else _NUMERIC_OPS).get(self._name)
        self._factor = None
        if self._name == "PREMUL_SUM":
            self._factor = chosen.__getstate__()[1]  # PyTorch 2.11 shows it in no other way.
            defined = tensor.is_floating_point() or tensor.is_complex()
        elif tensor.is_complex():
            defined = self.op in ("sum", "avg")
        else:
            defined = bool(self.op) or (self._name in _BIT_OPS and not tensor.is_floating_point())
        if not defined or (tensor.is_sparse and self._name != "SUM"):
            kind = "sparse tensors" if tensor.is_sparse else tensor.dtype
            raise UsageError(f"uccl_py has no ReduceOp.{self._name} for {kind}")

    def operand(self, values: Tensor) -> object:
        """What this rank contributes, from contiguous values that are left as they are."""
        factor = self._factor
        if isinstance(factor, Tensor):
            factor = factor.detach().reshape(()).to(values.device)
        if factor is not None:
            # PyTorch has no arithmetic in float8.
            wide = values.float() if values.itemsize == 1 else values
            values = (wide * factor).to(values.dtype)
        # Ranks must agree on the true type, and on an operation that the engine does not see.
        name = str(values.dtype).removeprefix("torch.")
        if not self.op:
            return TypedView(values, f"{name} for {self._name}")
        view = numeric(values)
        return values if view is values else TypedView(view, name)

    def fold(self, operands: Tensor) -> Tensor:
        """Combines the rows."""
        return reduce(_BIT_OPS[self._name], operands)


def numeric(tensor: Tensor) -> Tensor:
    """The same memory, as a type that the engine reduces."""
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sum_sparse(communicator: Communicator, target: Tensor, timeout: float) -> None:
    """Sums every rank's COO tensor in place. It blocks, because the sizes must arrive first."""
    tensor = target.detach().coalesce()
    rows = communicator.iall_gather(torch.tensor([len(tensor.values())])).wait(timeout)
    counts = rows.view(-1).tolist()

    def gather(mine: Tensor) -> Tensor:
        padded = mine.new_zeros((max(counts), *mine.shape[1:]))
        padded[: len(mine)] = mine
        gathered = padded.new_empty((len(counts), *padded.shape))
        communicator.iall_gather(padded, gathered).wait(timeout)
        return torch.cat([part[:count] for part, count in zip(gathered, counts, strict=True)])

    indices, values = gather(tensor.indices().T).T, gather(tensor.values())
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
    with torch.no_grad():
        target.copy_(total.coalesce())
    if target.is_cuda:  # Whoever waits may be on another stream.
        torch.cuda.current_stream(target.device).synchronize()
