"""One rank of `uccl-bench lab ddp`. The batch is tiny, so a step is mostly communication."""

import math
import time
import zlib
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch._dynamo  # DDP imports it, which once is quicker than in every rank.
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


def serve(link: Connection, transport: str, size: int, seed: int) -> None:
    """Answers orders by turns with a step, and with a checksum of the weights."""
    try:
        dist.init_process_group(BACKENDS[transport])
        width = max(1, math.isqrt(size // 4 // _LAYERS))
        torch.manual_seed(seed + dist.get_rank())
        layers = [nn.Sequential(nn.Linear(width, width, False), nn.Tanh()) for _ in range(_LAYERS)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        batch = torch.randn(_BATCH, width)
        while True:
            link.recv()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch), batch)
            loss.backward()
            optimizer.step()
            link.send(Step(time.monotonic(), loss.item()))
            link.recv()
            link.send(tuple(zlib.crc32(each.detach().numpy()) for each in model.parameters()))
    except RuntimeError as error:
        link.send(str(error).strip().partition("\n")[0])
