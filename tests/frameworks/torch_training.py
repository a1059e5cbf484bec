"""A small transformer, trained alike on any group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

WORDS, WIDTH, STEPS = 19, 16, 6


def transformer():
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 40, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def ddp(model, group):
    return nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.004)


def ddp_sparse(model, group):
    model[0].sparse = True
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def ddp_compressed(model, group):
    # One bucket, so that the hook's callbacks start their collectives in one order.
    model = nn.parallel.DistributedDataParallel(model, process_group=group)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def fsdp(model, group):
    return FullyShardedDataParallel(model, group, device_id=model[0].weight.device)


def fsdp2(model, group):
    mesh = DeviceMesh.from_group(group, model[0].weight.device.type)
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2_doubled(model, group):
    """Its gradients are twice the mean, for which FSDP asks for PREMUL_SUM."""
    for part in (fsdp2(model, group), model[1], model[2]):
        part.set_gradient_divide_factor(group.size() / 2)
    return model


def train(wrap, group, device="cpu"):
    torch.manual_seed(0)
    model = wrap(transformer().to(device), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.15 if wrap is fsdp2_doubled else 0.3)
    rng = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (8, 12), generator=rng).to(device)
        loss = nn.functional.cross_entropy(model(words).transpose(1, 2), (words + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def losses(store):
    """For each way of training, the losses on our backend and on Gloo; and those of a lone rank."""
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    wraps = ddp, ddp_sparse, ddp_compressed, fsdp, fsdp2
    found = {wrap.__name__: [train(wrap, group) for group in groups] for wrap in wraps}
    found["fsdp2_doubled"] = [train(fsdp2_doubled, dist.group.WORLD), found["fsdp2"][1]]
    return found, train(lambda model, group: model, None)


def checkpoints(folder, store):
    """Loads rank 0's weights into a sharded model, and saves that in the background."""
    torch.manual_seed(dist.get_rank())
    whole = transformer().state_dict() if dist.get_rank() == 0 else {}
    model = fsdp2(transformer(), dist.group.WORLD)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, dict(whole), options=options)
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder).result()
    if whole:
        saved = transformer().state_dict()
        checkpoint.load(saved, checkpoint_id=folder, no_dist=True)
        torch.testing.assert_close(saved, whole, rtol=0, atol=0)
    return True
