"""One of three ranks that share a GPU: `python -m gpu.backend_rank CHECK DEVICE RANK STORE`.

With the device "cpu", Gloo stands in for NCCL, which tries out all but the checks of CUDA itself.
"""

import faulthandler
import os
import sys
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from frameworks import torch_calls, torch_results
from frameworks.torch_calls import SIZE
from frameworks.torch_job import OURS
from frameworks.torch_results import after_a_long_kernel, expect

TIMEOUT = timedelta(seconds=40)


def calls(store, device):
    assert torch_calls.match_gloo(store, device) > 200


def results(store, device):
    for check in (torch_results.lazy_tensors, torch_results.reductions, torch_results.refusals):
        print(check.__name__)
        check(store, device)


def unawaited(store, device):
    torch_results.unawaited(store, device)


def match_ddp_on_gloo(device, names):
    from frameworks import torch_training

    gloo = dist.new_group(backend="gloo")
    for name in names:
        wrap = getattr(torch_training, name)
        expected = torch_training.train(wrap if "compressed" in name else torch_training.ddp, gloo)
        actual = torch_training.train(wrap, dist.group.WORLD, device)
        print(name, actual, "and with Gloo on the host", expected)
        assert actual == pytest.approx(expected, rel=1e-4)


def ddp(store, device):
    match_ddp_on_gloo(device, ["ddp", "ddp_sparse", "ddp_compressed"])


def fsdp(store, device):
    match_ddp_on_gloo(device, ["fsdp2", "fsdp2_doubled", "fsdp"])


def barrier(store, device):
    dist.barrier()
    with after_a_long_kernel(device):
        kernel = torch.cuda.current_stream().record_event()
        assert not kernel.query()
        dist.barrier()
        assert kernel.query()


def capture_refused(store, device):
    """Only rank 0 captures. Neither its graph nor the group comes to harm."""
    counter, ones = torch.zeros(1, device=device), torch.ones(4, 4, device=device)
    sparse = ones.to_sparse()
    if dist.get_rank() == 0:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter += 1
            for call in [
                lambda: dist.all_reduce(ones),
                lambda: dist.all_reduce(ones.T),
                lambda: dist.all_reduce(sparse),
                lambda: dist.all_gather([ones] * SIZE, ones),
                lambda: dist.send(ones, 1),
                lambda: dist.recv(ones),
                dist.barrier,
            ]:
                with pytest.raises(ValueError, match="CUDA graph"):
                    call()
        graph.replay()
        expect(counter, 1)
    dist.all_reduce(ones)
    expect(ones, SIZE)


def capture_unrelated(store, device):
    """Rank 0's collective runs, and its result is copied, while that rank captures."""
    counter, total = torch.zeros(1, device=device), torch.ones(300, 300, device=device).T
    if dist.get_rank() == 0:
        future = dist.all_reduce(total, async_op=True).get_future()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter += 1
            store.set("capturing", "")
            while not future.done():
                time.sleep(0.01)
        future.wait()
        graph.replay()
        expect(counter, 1)
    else:
        store.wait(["capturing"])
        dist.all_reduce(total)
    expect(total, SIZE)


def nccl_with_subgroups(store, device):
    """Ranks outside a new group split NCCL's communicator, unless told to keep out of it."""
    for local in (False, True):
        print("use_local_synchronization", local)
        pair = dist.new_group([0, 1], TIMEOUT, OURS, use_local_synchronization=local)
        total = torch.ones(1 << 16, device=device)
        if dist.get_rank() < 2:
            dist.all_reduce(total, group=pair)
        dist.all_reduce(total)
        expect(total, 5)


def nccl_in_progress(store, device):
    """Our first reduction on the GPU comes while a kernel of NCCL's waits for what follows it."""
    rank, ours = dist.get_rank(), dist.new_group(timeout=TIMEOUT, backend=OURS)
    message, total = torch.full([4], rank, device=device), torch.ones(1 << 16, device=device)
    dist.broadcast(message, 1)  # NCCL connects in its first call, which therefore blocks.
    message.fill_(rank)
    dist.all_reduce(total.clone())
    dist.barrier(ours)
    early = dist.broadcast(message, 1, async_op=True) if rank == 0 else None
    dist.all_reduce(total, group=ours)
    (early or dist.broadcast(message, 1, async_op=True)).wait()
    expect(message, 1)
    expect(total, SIZE)


def main(check, device, rank, path):
    print("PyTorch", torch.__version__)
    torch.set_num_threads(1)
    backend, options = OURS, {}
    if device == "cuda":
        torch.cuda.set_device(0)
    if check.startswith("nccl"):
        backend = "nccl" if device == "cuda" else "gloo"
        options = {"device_id": torch.device(device, 0)} if device == "cuda" else {}
    store = dist.FileStore(path, -1)
    dist.init_process_group(
        backend, store=store, rank=int(rank), world_size=SIZE, timeout=TIMEOUT, **options
    )
    globals()[check](store, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        if dist.is_initialized() and dist.get_backend() == OURS:
            dist.group.WORLD.abort()  # so that the others need not wait for the timeout
        os._exit(1)
