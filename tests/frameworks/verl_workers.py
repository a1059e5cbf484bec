"""veRL's own workers and replicas, with a small model, and no inference server behind them."""

import os
import signal
from types import SimpleNamespace

import ray
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.config import RolloutConfig
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica


def model_at(step):
    """It has a tensor that is larger than a bucket, and rows that do not divide evenly."""
    torch.manual_seed(step)
    layers = [torch.nn.Linear(700, 501), *(torch.nn.Linear(65, 33) for _ in range(12))]
    return torch.nn.Sequential(*layers)


def oddities_at(step):
    yield "scalar", torch.tensor(step)
    yield "empty", torch.zeros(0, 3)
    yield "transposed", (step + torch.arange(15.0).view(3, 5)).bfloat16().t()
    yield "float8", torch.full([7], step / 4).to(torch.float8_e4m3fn)
    yield "mask", torch.arange(9) % 7 == step
    reused = torch.empty(100)
    for index in range(4):
        yield f"from one buffer {index}", reused.fill_(step + index)


def summary(name, tensor):
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return name, str(tensor.dtype), tuple(tensor.shape), data


def expected_at(step):
    weights = [*model_at(step).state_dict().items()]
    return [summary(*each) for source in (weights, oddities_at(step)) for each in source]


class Trainer(ActorRolloutRefWorker):
    """Its `update_weights` and `execute_checkpoint_engine` are veRL's."""

    def __init__(self, config):
        Worker.__init__(self)
        initialize_global_process_group_ray(backend="cpu:gloo")
        self.mesh = init_device_mesh("cpu", (self.world_size,))
        self.actor = SimpleNamespace(engine=self)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )

    def train(self, step):
        self.step, self.model = step, fully_shard(model_at(step), mesh=self.mesh)

    def get_per_tensor_param(self):
        def gathered():
            for name, shard in self.model.state_dict().items():
                yield name, shard.full_tensor()
            yield from oddities_at(self.step)

        return gathered(), None


class Server:
    """Takes the place of veRL's adapter for vLLM or SGLang."""

    def __init__(self):
        self.weights, self.outcomes, self.dies = [], [], False

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        kept = []  # SGLang's adapter, too, keeps tensors while it takes more.
        try:
            async for name, tensor in weights:
                if self.dies:
                    os.kill(os.getpid(), signal.SIGKILL)
                kept.append((name, tensor))
        except Exception as error:
            self.outcomes.append(type(error).__name__)
            raise
        self.weights = [summary(*each) for each in kept]
        self.outcomes.append("loaded")


def worker_group(size, worker, **arguments):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(worker), **arguments))


class Replica(RolloutReplica):
    def __init__(self, size, config):
        rollout = RolloutConfig(
            name="vllm", tensor_model_parallel_size=size, checkpoint_engine=config
        )
        super().__init__(0, rollout, model_config=None)
        self.workers = worker_group(
            size,
            CheckpointEngineWorker,
            rollout_config=rollout,
            model_config=None,
            server_adapter=Server(),
        ).workers

    async def launch_servers(self):
        pass
