"""What the backend itself does with CUDA streams. None of it opens a GPU that was not in use."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from uccl_py._errors import UsageError

_CAPTURE_MODE_RELAXED = 2


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise UsageError(
                    f"uccl_py cannot be captured in a CUDA graph, as is being made on {device}; "
                    'make the call outside the capture, or use "nccl" with the plugin'
                )


def finish_current_streams() -> None:
    """Waits for what the caller has queued on each GPU that this process uses."""
    if torch.cuda.is_initialized():
        used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        for device in [torch.device("cuda", index) for index in used]:
            refuse_capture(device)
            torch.cuda.current_stream(device).synchronize()


@contextmanager
def side_stream(device: torch.device, after: torch.cuda.Event) -> Iterator[None]:
    """Runs the block's kernels once `after` has happened, and waits for them.

    They do not queue behind the caller's later work, nor spoil a graph that it is capturing.
    """
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        # Without the outer block, leaving the inner one would open the thread's device, GPU 0.
        with torch.cuda.device(device), torch.cuda.stream(stream := _stream_of(device)):
            stream.wait_event(after)
            yield
            stream.synchronize()
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _stream_of(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)
