"""One rank of `uccl-bench lab ddp`. The batch is tiny, so a step is mostly communication."""

import math
import time
import zlib
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch._dynamo  # DDP needs it. Importing it before the fork saves each rank the time.
import torch.distributed as dist
from torch import nn

import uccl_py.torch
from uccl_bench.transports import OURS

BACKENDS = {OURS: uccl_py.torch.BACKEND, "gloo": "gloo"}
_LAYERS = 4
_BATCH = 4


class Step(NamedTuple):
    end: float  # on the monotonic clock, which all ranks share
    loss: float


def serve(connection: Connection, transport: str, size: int, seed: int) -> None:
    """Replies to the coordinator's messages alternately with a step and the weights' checksums."""
    try:
        dist.init_process_group(BACKENDS[transport])
        width = max(1, math.isqrt(size // 4 // _LAYERS))
        torch.manual_seed(seed + dist.get_rank())
        layers = [nn.Sequential(nn.Linear(width, width, False), nn.Tanh()) for _ in range(_LAYERS)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        batch = torch.randn(_BATCH, width)
        while True:
            connection.recv()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch), batch)
            loss.backward()
            optimizer.step()
            connection.send(Step(time.monotonic(), loss.item()))
            connection.recv()
            connection.send(tuple(zlib.crc32(each.detach().numpy()) for each in model.parameters()))
    except RuntimeError as error:
        connection.send(str(error).strip().partition("\n")[0])
