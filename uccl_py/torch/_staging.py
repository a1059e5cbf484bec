"""Contiguous memory for one operation's tensors. What is contiguous already is never copied."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uccl_py._errors import UsageError


def _plain(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if tensor.layout != torch.strided:
        raise UsageError(f"only all_reduce takes a {tensor.layout} tensor; call to_dense() first")
    if tensor.data_ptr() == 0 and tensor.numel() != 0:
        raise UsageError(
            f"this {type(tensor).__name__} on {tensor.device} has no memory of its own; pass an "
            "ordinary tensor, such as a DTensor's to_local()"
        )
    return tensor.data


def _packed(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _one_type(tensors: Sequence[Tensor]) -> list[Tensor]:
    kinds = {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}
    if len(kinds) != 1:
        raise UsageError(f"the tensors must have one type and device, not {sorted(kinds)}")
    return [_plain(tensor) for tensor in tensors]


def read(tensor: Tensor) -> Tensor:
    return _packed(_plain(tensor))


def read_joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in _one_type(tensors)])


class Results:
    """Where an operation writes, and how that reaches the caller's tensors afterwards."""

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []
        self.source: Callable[[], int] | None = None  # the rank that a message came from
        self._copies: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def into(self, tensor: Tensor) -> Tensor:
        """Memory that holds the tensor's values, and whose later ones become the tensor's."""
        target = _plain(tensor)
        staged = _packed(target)
        if staged is target:
            self.outputs.append(tensor)
        else:
            self.computed(tensor, lambda: staged)
        return staged

    def into_joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """Memory for the tensors, end to end."""
        sizes = [tensor.numel() for tensor in _one_type(tensors)]
        staged = tensors[0].new_empty(sum(sizes))
        for tensor, part in zip(tensors, staged.split(sizes), strict=True):
            self.computed(tensor, part.detach)
        return staged

    def computed(self, tensor: Tensor, value: Callable[[], Tensor]) -> None:
        self.outputs.append(tensor)
        self._copies.append((_plain(tensor), value))

    def finish(self) -> None:
        if self._copies:
            with torch.inference_mode():  # which a tensor made in that mode insists on
                for target, value in self._copies:
                    target.copy_(value().view(target.shape))
            # Only the first to wait comes here. Others may be on another stream, as may the next
            # owner of the staged memory.
            for device in {target.device for target, _ in self._copies if target.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
