"""Each call of torch.distributed, written once for any group of three ranks.

A case takes the group and a maker of tensors, and returns what the call wrote on this rank.
"""

import warnings
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

SIZE = 3
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]

# PyTorch 2.13 renamed these two.
scatter_reduced = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
gather_to_all = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Maker:
    """Small whole numbers, so that no order of reduction rounds; the same for each backend."""

    def __init__(self, dtype, columns, strided, device="cpu"):
        self.dtype, self.columns, self.strided, self.device = dtype, columns, strided, device
        self.rng = torch.Generator().manual_seed(dist.get_rank())

    def __call__(self, rows=2):
        values = torch.randint(0, 5, (rows, self.columns), generator=self.rng)
        values = values.to(self.device, self.dtype)
        if not self.strided:
            return values
        return values.new_zeros(self.columns, 2 * rows).T[::2].copy_(values)

    def each(self, rows=(2,) * SIZE):
        return [self(count) for count in rows]


def all_reduce(group, make, op=ReduceOp.SUM):
    dist.all_reduce(tensor := make(), op, group)
    return tensor


def reduce(group, make, op=ReduceOp.SUM):
    dist.reduce(tensor := make(), 1, op, group)
    return tensor if dist.get_rank() == 1 else None  # Gloo leaves partial results elsewhere.


def reduce_scatter(group, make, op=ReduceOp.SUM):
    dist.reduce_scatter(out := make(), make.each(), op, group)
    return out


def reduce_scatter_single(group, make):
    scatter_reduced(out := make(), make(2 * SIZE), group=group)
    return out


def broadcast(group, make):
    dist.broadcast(tensor := make(), 2, group)
    return tensor


def all_gather(group, make):
    dist.all_gather(outs := make.each(), make(), group)
    return outs


def all_gather_single(group, make):
    gather_to_all(out := make(2 * SIZE), make(), group)
    return out


def gather(group, make):
    dist.gather(make(), outs := make.each() if dist.get_rank() == 1 else None, 1, group)
    return outs


def scatter(group, make):
    dist.scatter(out := make(), make.each() if dist.get_rank() == 2 else None, 2, group)
    return out


def all_to_all(group, make):
    outs, parts = make.each(), make.each()
    if group.name() == "gloo":  # which has no lists in PyTorch 2.11
        dist.all_to_all_single(joined := torch.cat(outs), torch.cat(parts), group=group)
        return list(joined.chunk(SIZE))
    dist.all_to_all(outs, parts, group)
    return outs


def all_to_all_single(group, make):
    dist.all_to_all_single(out := make(SIZE), make(SIZE), group=group)
    return out


def all_to_all_uneven(group, make):
    rows = [(dist.get_rank() + 2 * peer) % 4 for peer in range(SIZE)]
    out_rows = [(peer + 2 * dist.get_rank()) % 4 for peer in range(SIZE)]
    dist.all_to_all_single(out := make(sum(out_rows)), make(sum(rows)), out_rows, rows, group)
    return out


def coalesced(group, make):
    outs = [make.each([1, 3]) for _ in range(SIZE)]
    dist.all_gather_coalesced(outs, make.each([1, 3]), group)
    dist.all_reduce_coalesced(tensors := make.each([1, 3]), group=group)
    return outs, tensors


def ring(group, make):
    after, before = (dist.get_rank() + 1) % SIZE, (dist.get_rank() - 1) % SIZE
    outs = make.each([2, 1])
    calls = [dist.P2POp(dist.isend, make(tag), after, group, tag) for tag in (1, 2)]
    calls += [dist.P2POp(dist.irecv, out, before, group, len(out)) for out in outs]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return outs


def from_any_rank(group, make):
    if dist.get_rank() != 0:
        for _ in range(3):
            dist.send(make(), 0, group, tag=5)
        return None
    got = {1: [], 2: []}
    for source in (1, None, None, 2, None, None):
        # Whatever the first receives took, the named rank must have a message left.
        tensor = make(2)
        got[dist.recv(tensor, source, group, tag=5)].append(tensor)
    return got


def futures(group, make):
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in make.each()]
    doubled = [work.get_future().then(lambda done: 2 * done.value()[0]) for work in works]
    results = torch.futures.wait_all(doubled[::-1])
    # Gloo completes a future before its work.
    assert group.name() == "gloo" or all(work.is_completed() for work in works)
    return results


def functional_collectives(group, make):
    return [
        functional.wait_tensor(result) + 0
        for result in (
            functional.all_reduce(make(), "sum", group),
            functional.all_gather_tensor(make(), 0, group),
            functional.reduce_scatter_tensor(make(SIZE), "sum", 0, group),
            functional.all_to_all_single(make(SIZE), None, None, group),
            functional.broadcast(make(), 1, group),
        )
    ]


def objects(group, make):
    mine = "x" * (1 + dist.get_rank())
    dist.all_gather_object(gathered := [None] * SIZE, mine, group)
    dist.broadcast_object_list(shared := [mine], 1, group)
    dist.scatter_object_list(scattered := [None], gathered[::-1], 0, group)
    dist.barrier(group)
    return [len(text) for text in gathered + shared + scattered]


def sparse(group, make):
    dist.all_reduce(tensor := (make(4) * (make(4) > 3)).to_sparse(1), group=group)
    return tensor.to_dense()


def parameters(group, make):
    dist.broadcast(tensor := make().requires_grad_(), 0, group)
    with torch.inference_mode():
        work = dist.all_gather(outs := make.each(), make(), group, async_op=True)
    work.get_future().wait()
    return tensor.detach(), outs


def cases():
    """The case, type, columns, and whether our tensors have gaps."""
    moving = [broadcast, all_gather, all_gather_single, gather, scatter, all_to_all]
    moving += [all_to_all_single, all_to_all_uneven, ring, from_any_rank]
    reducing = [all_reduce, reduce, reduce_scatter]
    every = [*moving, *reducing, reduce_scatter_single, coalesced, futures]
    yield from product(every, [torch.float32], [1, 40_000], [False, True])
    yield from product([all_reduce, broadcast, all_gather], [torch.float32], [0], [False])
    yield from product(moving, [torch.bool, torch.bfloat16], [5], [False])
    yield from product([all_reduce, broadcast, all_gather], [torch.complex64], [5], [False, True])
    yield from product([functional_collectives, objects, sparse], [torch.float32], [5], [False])
    yield parameters, torch.float32, 5, True
    pairs = [*product(ARITHMETIC, FLOATS + INTEGERS), *product(BITWISE, INTEGERS)]
    pairs += [(op, torch.bool) for op in (ReduceOp.MIN, ReduceOp.MAX, *BITWISE)]
    for case, (op, dtype) in product(reducing, pairs):
        yield partial(case, op=op), dtype, 7, False


def match_gloo(store, device="cpu"):
    warnings.simplefilter("ignore", FutureWarning)  # The coalesced calls are deprecated.
    gloo = dist.new_group(backend="gloo")
    for case, dtype, columns, strided in (listed := list(cases())):
        # Gloo gets contiguous tensors, since it refuses some others and misreads the rest.
        expected = case(gloo, Maker(dtype, columns, False))
        actual = case(dist.group.WORLD, Maker(dtype, columns, strided, device))
        name = f"{case}, {dtype}, {columns} columns, strided {strided}"
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, msg=name)
    return len(listed)


def beyond_gloo(store):
    rank = dist.get_rank()
    dist.all_reduce(mean := torch.tensor(3.0 * rank), ReduceOp.AVG)
    assert mean == 3
    dist.all_reduce(truth := torch.tensor([rank == 1, True, False]))
    assert truth.view(torch.uint8).tolist() == [1, 1, 0]
    dist.all_gather(parts := [torch.zeros(n) for n in range(SIZE)], torch.full([rank], 1.0 + rank))
    assert torch.cat(parts).tolist() == [2, 3, 3]
    dist.reduce_scatter(part := torch.zeros(rank), parts)
    assert part.tolist() == [3 * (1 + rank)] * rank

    # A callback that waits for another collective, as gradient compression does.
    again = lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()  # noqa: E731
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()[0] == 9

    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
    groups = [group for group in pairs if group != dist.GroupMember.NON_GROUP_MEMBER]
    tensors = [torch.tensor([10**rank]) for _ in groups]
    works = [
        dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, groups, strict=True)
    ]
    assert all(work.wait() for work in works)
    assert [tensor.item() for tensor in tensors] == [[11], [11, 110], [110]][rank]
    engines = {group.communicator.stats()["engine"] for group in [*groups, dist.group.WORLD]}
    assert len(engines) == 1
    dist.barrier()
    for group in groups:
        dist.destroy_process_group(group)

    # PyTorch's own gather_single is new in 2.14.
    options, rows = dist.GatherOptions(), torch.zeros(SIZE if rank == 0 else 0)
    dist.group.WORLD.gather_single(rows, torch.tensor([2.0 * rank]), options).wait()
    assert rows.tolist() == ([0, 2, 4] if rank == 0 else [])

    mixed = dist.new_group(backend="cpu:uccl_py,cuda:gloo")
    with pytest.warns(UserWarning, match="make a second group"):
        dist.barrier(mixed)

    for call, message in [
        (lambda: dist.all_reduce(torch.ones(1), ReduceOp.BXOR), "no ReduceOp.BXOR for torch.float"),
        (lambda: dist.all_reduce(torch.ones(1, device="meta")), "no memory of its own"),
        (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), "1 tensors for 3 ranks"),
        (lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)), "4 rows cannot be split"),
        (lambda: dist.broadcast(torch.eye(2).to_sparse(), 0), "to_dense"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    return True
