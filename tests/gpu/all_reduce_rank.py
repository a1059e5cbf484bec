"""One of two ranks of an ordinary PyTorch job, which knows nothing of uccl-py."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

COUNTS = [1, 1000, 1 << 16, (1 << 24) + 1]


def main(rank, store):
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    for count in COUNTS:
        pattern = (torch.arange(count) % 8191).float()  # small whole numbers add exactly
        tensor = (pattern * (rank + 1)).cuda()
        dist.all_reduce(tensor)
        torch.testing.assert_close(tensor.cpu(), pattern * 3, rtol=0, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
