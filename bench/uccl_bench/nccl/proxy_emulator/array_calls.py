"""NCCL's traffic over a caller's own arrays, for the lab. The caller checks the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.replay import Options, Outcome

Array = NDArray[Any]


@dataclass(frozen=True)
class ArrayCall:
    """An operation that is already connected and registered, so that `run` only moves data."""

    communicator: Communicator
    transfers: list[traffic.Transfer]
    arrays: Sequence[Array]  # the transfers hold only their addresses

    def __post_init__(self) -> None:
        if not all(array.flags.c_contiguous for array in self.arrays):
            raise ValueError("the arrays must be contiguous")
        self.communicator.connect(self.transfers)

    def run(self, idle_seconds: float = 0.0) -> Outcome:
        return self.communicator.run(
            self.transfers, Options(gpu_thread=False, idle_seconds=idle_seconds)
        )


def exchange(
    communicator: Communicator,
    ranks: int,
    sends: Sequence[tuple[int, Array]],
    receives: Sequence[tuple[int, Array]],
    channels: int = 1,
) -> ArrayCall:
    """One group of ncclSend and ncclRecv, each given as a peer and an array."""
    messages = [
        traffic.Message(sending, peer, array.nbytes, array.ctypes.data)
        for sending, pairs in ((False, receives), (True, sends))
        for peer, array in pairs
    ]
    transfers = traffic.point_to_point(communicator.rank, ranks, messages, channels)
    return ArrayCall(communicator, transfers, [array for _, array in (*sends, *receives)])


def all_reduce(
    communicator: Communicator, ranks: int, array: Array, channels: int = 2, tree: bool = False
) -> ArrayCall:
    """A sum, in place, around a ring or over the double tree."""
    if array.dtype != np.float32:
        raise ValueError(f"the proxy emulator sums float32, not {array.dtype}")
    transfers = (traffic.tree if tree else traffic.ring)(
        communicator.rank, ranks, array.nbytes, channels=channels, data=array.ctypes.data
    )
    return ArrayCall(communicator, transfers, [array])
