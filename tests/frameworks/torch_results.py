"""What reaches the caller's tensors, and when. Each function runs on three ranks, on any device."""

import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from frameworks.torch_calls import SIZE, gather_to_all, scatter_reduced
from support.ranks import eventually

MANY = 500
_SPIN_CYCLES = 400_000_000


def expect(tensor, values):
    expected = torch.tensor(values).to(tensor.dtype).expand(tensor.shape)
    if tensor.tolist() != expected.tolist():
        raise AssertionError(f"rank {dist.get_rank()} has {tensor.cpu()}, not {values}")


@contextmanager
def after_a_long_kernel(device):
    """On a GPU, the block's work goes to another stream, which is busy for a while."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_SPIN_CYCLES)
        yield


def start_without_waiting(device):
    """Starts each kind of call that copies its result. Returns pairs of tensor and value."""
    rank, before = dist.get_rank(), (dist.get_rank() - 1) % SIZE
    total, message, anybodys = (torch.zeros(300, 300, device=device).T for _ in range(3))
    parts = [torch.zeros(5, device=device) for _ in range(SIZE)]
    mine, bits = torch.zeros(300, 300, device=device), torch.zeros(1, device=device).int()
    dist.irecv(anybodys, tag=1)
    with after_a_long_kernel(device):
        total += mine.fill_(1 + rank)
        dist.all_reduce(total, async_op=True)
        dist.all_gather(parts, mine[0, :5], async_op=True)
        dist.all_reduce(bits.fill_(1 << rank), ReduceOp.BOR, async_op=True)
        dist.irecv(message, before)
        for tag in range(2):
            dist.send(mine, (rank + 1) % SIZE, tag=tag)
    collected = [(total, 6), (bits, 7), *zip(parts, (1, 2, 3), strict=True)]
    return collected, [(message, 1 + before), (anybodys, 1 + before)]


def unawaited(store, device="cpu"):
    from uccl_py.torch._threads import threads

    # Twice, because loading a kernel for the first time may wait for the long one.
    for _ in range(2):
        collected, received = start_without_waiting(device)
        for tensor, expected in collected + received:
            eventually(lambda tensor=tensor, expected=expected: bool((tensor == expected).all()))

    # What ends later finds them there, even if the threads that copy get no turn.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "run", lambda action: None)
        collected, received = start_without_waiting(device)
        dist.all_reduce(torch.ones(1))
        for tensor, expected in collected:
            expect(tensor, expected)
        dist.barrier()
        for tensor, expected in received:
            expect(tensor, expected)

        group = dist.new_group(backend=dist.group.WORLD.name())
        dist.all_reduce(total := torch.ones(2, 2, device=device).T, group=group, async_op=True)
        dist.destroy_process_group(group)
        expect(total, SIZE)
    return True


def lazy_tensors(store, device="cpu"):
    """Tensors whose memory holds the negation or conjugate of their values, or nothing."""
    warnings.simplefilter("ignore", FutureWarning)
    rank, world = dist.get_rank(), dist.group.WORLD
    kinds = [
        (1.0, lambda values: torch._neg_view(-values)),
        (1.0, lambda values: torch.complex(values, -values).conj().imag),
        (1 + 2j, lambda values: values.conj_physical().conj()),
    ]
    for unit, disguise in kinds:

        def lazy(value, count=1, unit=unit, disguise=disguise):
            tensor = disguise(torch.full([count], value * unit, device=device))
            assert tensor.is_neg() or tensor.is_conj()
            return tensor

        # The group's own methods, since most of PyTorch's functions refuse a conjugate.
        world.allreduce([tensor := lazy(1 + rank)]).wait()
        expect(tensor, 6 * unit)
        world.broadcast([tensor := lazy(1 + rank)]).wait()
        expect(tensor, unit)
        world.allgather([parts := [lazy(0) for _ in range(SIZE)]], [lazy(rank)]).wait()
        expect(torch.cat(parts), [0, unit, 2 * unit])
        world.alltoall(parts, [lazy(1 + rank) for _ in range(SIZE)]).wait()
        expect(torch.cat(parts), [unit, 2 * unit, 3 * unit])
        scatter_reduced(tensor := lazy(0), lazy(1 + rank, SIZE))
        expect(tensor, 6 * unit)
        receive = world.recv([tensor := lazy(0)], (rank - 1) % SIZE, 0)
        world.send([lazy(5)], (rank + 1) % SIZE, 0).wait()
        receive.wait()
        expect(tensor, 5 * unit)

    zeros = torch._efficientzerotensor(4, device=device)[2:]
    gather_to_all(tensor := torch.ones(2 * SIZE, device=device), zeros)
    expect(tensor, 0)
    one = torch.ones(1, device=device)
    dist.broadcast(tensor := one.expand(4) if rank == 0 else one.new_zeros(4), 0)
    expect(tensor, 1)
    return True


def reductions(store, device="cpu"):
    warnings.simplefilter("ignore", FutureWarning)
    rank, full = dist.get_rank(), partial(torch.full, device=device)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for factor in (0.5, full([1], 0.5, dtype=dtype)):
            halved = dist._make_nccl_premul_sum(factor)
            dist.all_reduce(tensor := full([], 2 + rank, dtype=dtype), halved)
            expect(tensor, 4.5)
            dist.reduce(tensor := full([2], 2 + rank, dtype=dtype), 1, halved)
            expect(tensor, 4.5 if rank == 1 else 2 + rank)
            scatter_reduced(tensor, source := full([2 * SIZE], 2 + rank, dtype=dtype), halved)
            expect(tensor, 4.5)
            expect(source, 2 + rank)
    # Each rank scales its own operand, before the sum that would overflow.
    tensor = full([2], 40_000, dtype=torch.float16)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.5 ** (1 + rank)))
    expect(tensor, 35_000)

    # The sums would overflow. Means of integers are rounded towards zero.
    for dtype, values, mean in [
        (torch.float16, [60_000, 60_000, 30_000], 50_000),
        (torch.float8_e4m3fn, [448, 448, 256], 384),
        (torch.uint8, [200, 201, 255], 218),
        (torch.int8, [-128, -128, -127], -127),
        (torch.int64, [2**63 - 1, 2**63 - 1, 2**63 - 2], 2**63 - 2),
    ]:
        mine = torch.tensor([values[rank]] * 2 * SIZE).to(dtype).to(device)
        scatter_reduced(tensor := mine[:2].clone(), mine, ReduceOp.AVG)
        expect(tensor, mean)
        dist.all_reduce(mine[::2], ReduceOp.AVG)
        expect(mine, [mean, values[rank]] * SIZE)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        halved = dist._make_nccl_premul_sum(0.5)
        for op, expected in [(ReduceOp.SUM, 6), (ReduceOp.MAX, 3), (ReduceOp.AVG, 2), (halved, 3)]:
            dist.all_reduce(tensor := full([5], 1.0 + rank).to(dtype), op)
            expect(tensor, expected)
    return True


def many_at_once(store):
    """More than the stack has room for, were each to go on from within the one before."""
    tensors, rank = [torch.ones(1) for _ in range(MANY)], dist.get_rank()
    work = dist.group.WORLD.allreduce_coalesced(tensors)
    dist.barrier()
    expect(torch.cat(work.get_future().wait()), SIZE)

    works = [dist.isend(torch.tensor([1.0 * n]), 0) for n in range(MANY if rank == 1 else 0)]
    dist.barrier()
    works += [dist.irecv(tensor) for tensor in tensors if rank == 0]
    torch.futures.wait_all([work.get_future() for work in works])
    expect(torch.cat(tensors), [*range(MANY)] if rank == 0 else SIZE)
    return True


def refusals(store, device="cpu"):
    """A call with one bad tensor starts nothing, so it does no harm even on one rank alone."""
    warnings.simplefilter("ignore")
    world, ones = dist.group.WORLD, partial(torch.ones, device=device)
    freed = ones(4)[1:]
    freed.untyped_storage().resize_(0)
    good, wide = ones(2), ones(2 * SIZE)
    unreducible = ones(2, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    bad = [
        (freed, "no memory of its own"),
        (torch.ones(4, device="meta")[1:], "no memory of its own"),
        (torch.masked.masked_tensor(ones(2), ones(2) > 0), "no memory of its own"),
        (torch._efficientzerotensor(4)[1:], "no memory of its own"),
        (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "dequantize"),
        (torch.nested.nested_tensor([ones(1), ones(2)]), "nested"),
        (ones(1).expand(2), "expanded"),
        (ones(2, 2).to_sparse_csr(), "to_dense"),
    ]
    calls = [(partial(world.allreduce_coalesced, [good, each]), text) for each, text in bad]
    scaled = dist.AllreduceCoalescedOptions()
    scaled.reduceOp = dist._make_nccl_premul_sum(2.0)
    calls += [
        (lambda: world.allreduce_coalesced([good, good.int()], scaled), "SUM for torch.int32"),
        (lambda: world.allreduce_coalesced([good, unreducible]), "cannot be reduced"),
        (lambda: world.allgather_into_tensor_coalesced([wide, ones(5)], [good] * 2), "must match"),
        (lambda: world.reduce_scatter_tensor_coalesced([good] * 2, [wide, ones(5)]), "equally"),
        (lambda: world.allgather_coalesced([[good, good]] * SIZE, [good, ones(1)]), "must match"),
        (lambda: world.allgather_into_tensor_coalesced([wide], [good, good]), "equally long"),
        (lambda: dist.all_gather([ones(n + 3) for n in range(SIZE)], good), "place in the list"),
    ]
    for call, message in calls if dist.get_rank() == 1 else []:
        with pytest.raises(ValueError, match=message):
            call()
    dist.all_reduce(total := ones(2))
    expect(total, SIZE)
    expect(torch.cat([good, wide]), 1)
    return True
