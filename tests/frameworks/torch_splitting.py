"""A model split among two ranks, or compiled, must compute what the whole one does."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.functional import mse_loss
from torch.testing import assert_close

WIDTH, ROWS = 8, 16


def whole_model():
    """The same on every rank: a model that has its gradients, with the batch and the loss."""
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
    model = nn.Sequential(*layers, *copy.deepcopy(layers))
    inputs, targets = torch.randn(2, ROWS, WIDTH)
    loss = mse_loss(model(inputs), targets)
    loss.backward()
    return model, inputs, targets, loss


def without_gradients(model):
    model = copy.deepcopy(model)
    model.zero_grad()
    return model


def assert_same_gradients(split, whole):
    for ours, theirs in zip(split.parameters(), whole.parameters(), strict=True):
        is_sharded = isinstance(ours.grad, DTensor)
        assert_close(ours.grad.full_tensor() if is_sharded else ours.grad, theirs.grad)


def tensor_parallel(store, prepare=lambda model: model):
    """The first half also splits the rows for its norm, as sequence parallelism does."""
    whole, inputs, targets, loss = whole_model()
    plan = {
        "0": parallel.ColwiseParallel(),
        "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
        "3": parallel.SequenceParallel(sequence_dim=0),
        "4": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "6": parallel.RowwiseParallel(output_layouts=Replicate()),
    }
    split = parallel.parallelize_module(
        without_gradients(whole), init_device_mesh("cpu", (2,)), plan
    )
    assert split[0].weight.to_local().shape == (WIDTH // 2, WIDTH)
    found = mse_loss(prepare(split)(inputs), targets)
    found.backward()
    assert_close(found, loss)
    assert_same_gradients(split, whole)
    return True


def pipelined(store):
    whole, inputs, targets, loss = whole_model()
    rank = dist.get_rank()
    for kind, count in [
        (pipelining.ScheduleGPipe, 2),
        (pipelining.Schedule1F1B, 2),
        (pipelining.ScheduleInterleaved1F1B, 4),
    ]:
        length, cpu = len(whole) // count, torch.device("cpu")
        mine = {at: whole[at * length : (at + 1) * length] for at in range(rank, count, 2)}
        stages = [
            pipelining.PipelineStage(without_gradients(part), at, count, cpu)
            for at, part in mine.items()
        ]
        schedule = kind(stages if count > 2 else stages[0], n_microbatches=4, loss_fn=mse_loss)
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=(losses := []))
            assert_close(sum(losses) / 4, loss)
        for stage, part in zip(stages, mine.values(), strict=True):
            assert_same_gradients(stage.submod, part)
    return True


def compiled_tensor_parallel(store):
    return tensor_parallel(store, lambda model: torch.compile(model, fullgraph=True))


def compiled_data_parallel(store):
    whole, inputs, targets, _ = whole_model()
    for wrap in nn.parallel.DistributedDataParallel, fully_shard:
        model = torch.compile(wrap(without_gradients(whole)))
        mine = slice(dist.get_rank(), None, 2)
        mse_loss(model(inputs[mine]), targets[mine]).backward()
        assert_same_gradients(model, whole)
    return True


def compiled_calls(store, compiler="inductor"):
    rank = dist.get_rank()

    def traced(values):
        total, gathered, swapped = values * 2, values.new_empty(8), torch.empty_like(values)
        dist.all_reduce(total)
        dist.all_gather_single(gathered, values + 1)
        dist.all_to_all_single(swapped, values.sin())
        dist.reduce_scatter_single(part := values.new_empty(2), values - 1)
        return total + 1, gathered, swapped, part

    def untraced(values):
        """PyTorch leaves these calls out of its graphs."""
        values = values * 2
        dist.broadcast(values, 1)
        dist.barrier()
        dist.reduce(values, 0)
        dist.all_reduce(values, async_op=True).wait()
        (dist.recv if rank else dist.send)(values, 1 - rank)
        return values + 1

    values = torch.arange(4.0) + 10 * rank
    assert_close(torch.compile(traced, backend=compiler, fullgraph=True)(values), traced(values))
    assert_close(torch.compile(untraced, backend=compiler)(values), untraced(values))
    compiled = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen]
    assert not [name for name in compiled if "uccl_py" in name], "it compiled the backend itself"
    return True
