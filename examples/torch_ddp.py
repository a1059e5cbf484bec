"""Data-parallel training: torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import uccl_py.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default=uccl_py.torch.BACKEND)
    backend = parser.parse_args().backend
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group(backend)

    torch.manual_seed(dist.get_rank())  # Each rank has its own data, and gets rank 0's weights.
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(41):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
