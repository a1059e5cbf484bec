"""Contiguous memory for one call's tensors. What is contiguous already is never copied."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor

from uccl_py._errors import UsageError
from uccl_py.torch._cuda import refuse_capture, side_stream

DEVICES = ["cpu", "cuda"]


def _has_memory(tensor: Tensor) -> bool:
    # The tensor's own address will not do, since a view into empty storage has a nonzero one.
    with suppress(RuntimeError):
        return not tensor.numel() or bool(tensor.untyped_storage().data_ptr())
    return False


def _plain(tensor: Tensor, writing: bool) -> Tensor:
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if tensor.is_nested:
        raise UsageError("uccl_py takes no nested tensor; pass its parts, or to_padded_tensor()")
    if tensor.is_quantized:
        raise UsageError("a quantized tensor's scale would be lost; call dequantize() first")
    if tensor.layout != torch.strided:
        raise UsageError(f"uccl_py takes no {tensor.layout} tensor here; call to_dense() first")
    if not writing and tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.device.type not in DEVICES or not _has_memory(tensor):
        raise UsageError(
            f"this {type(tensor).__name__} on {tensor.device} has no memory of its own on the host "
            "or a GPU; pass an ordinary tensor, such as a DTensor's to_local()"
        )
    if writing and tensor.numel() and torch._debug_has_internal_overlap(tensor) == 1:
        raise UsageError("an expanded tensor has no room for a result; call contiguous() first")
    return tensor.data


def _checked(tensors: Sequence[Tensor], writing: bool) -> list[Tensor]:
    kinds = {(tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) != 1:
        names = sorted(f"{dtype} on {device}" for dtype, device in kinds)
        raise UsageError(f"the tensors must have one type and device, not {names}")
    refuse_capture(tensors[0].device)
    return [_plain(tensor, writing) for tensor in tensors]


def _packed(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def read(tensor: Tensor) -> Tensor:
    return _packed(*_checked([tensor], False))


def read_joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in _checked(tensors, False)])


class Results:
    """Where a call writes, and how that reaches the caller's tensors afterwards."""

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []
        self.source: Callable[[], int] | None = None  # the rank that a message came from
        # By device, each of the caller's tensors that waits for a value.
        self.copies: dict[torch.device, list[tuple[Tensor, Callable[[], Tensor]]]] = {}
        self._caller_events: dict[torch.device, torch.cuda.Event] = {}

    def into(self, tensor: Tensor) -> Tensor:
        """Returns contiguous memory with the tensor's values. What is written there reaches it."""
        [target] = self._add([tensor])
        staged = _packed(target)
        if staged is not target:
            self._copy(target, lambda: staged)
        return staged

    def into_joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns memory for the tensors, end to end. What is written there reaches them."""
        targets = self._add(tensors)
        sizes = [target.numel() for target in targets]
        staged = targets[0].new_empty(sum(sizes))
        for target, part in zip(targets, staged.split(sizes), strict=True):
            self._copy(target, part.detach)
        return staged

    def computed(self, tensor: Tensor, value: Callable[[], Tensor]) -> None:
        """Has the tensor take what `value` returns when the call has ended."""
        [target] = self._add([tensor])
        self._copy(target, value)

    def record_caller_events(self) -> None:
        """Makes the copies come after all that the calling thread has queued on their GPUs."""
        for device in self.copies:
            if device.type == "cuda":
                self._caller_events[device] = torch.cuda.current_stream(device).record_event()

    def finish(self) -> None:
        """Does the copies, on any thread. Afterwards every stream sees the results."""
        for device, copies in self.copies.items():
            event = self._caller_events.get(device)
            # A tensor that was made in inference mode can only be written in that mode.
            with side_stream(device, event) if event else nullcontext(), torch.inference_mode():
                for target, value in copies:
                    target.copy_(value().view(target.shape))

    def _add(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.outputs += tensors
        return _checked(tensors, True)

    def _copy(self, target: Tensor, value: Callable[[], Tensor]) -> None:
        self.copies.setdefault(target.device, []).append((target, value))
