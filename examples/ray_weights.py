"""FSDP2 trainers give weights to rollout workers that come and go: python examples/ray_weights.py

Each trainer publishes its own shards, with no gather. Workers pull them and relay them to each
other, around Ray's object store. They form no group, so a newcomer needs only the trainers'
handles, and a death concerns nobody but the driver.
"""

import os
import tempfile

import ray
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import uccl_py

TRAINERS = 2
STEPS = 5
JOINING_STEP, DYING_STEP = 1, 3


def make_policy() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8))


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank: int, meeting_place: str) -> None:
        from torch.distributed.fsdp import fully_shard

        # On GPUs, these would be "nccl" and "cuda".
        dist.init_process_group("gloo", meeting_place, rank=rank, world_size=TRAINERS)
        torch.manual_seed(0)
        self.policy = fully_shard(make_policy(), mesh=init_device_mesh("cpu", (TRAINERS,)))
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=0.2)
        self.publisher = uccl_py.Publisher()
        self.publisher.publish(self.policy.state_dict(), version=0)

    def handle(self) -> bytes:
        return self.publisher.handle

    def learn(self, rollouts: list[torch.Tensor], version: int) -> None:
        seen, best = torch.cat(rollouts).chunk(TRAINERS)[dist.get_rank()].unbind(1)
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.policy(seen), best).backward()
        self.publisher.withdraw()  # The shards were only lent, and the step changes them.
        self.optimizer.step()
        self.publisher.publish(self.policy.state_dict(), version=version)


@ray.remote(num_cpus=0)
class RolloutWorker:
    def __init__(self, handles: list[bytes]) -> None:
        self.policy = make_policy()
        self.subscriber = uccl_py.Subscriber(handles)

    @torch.no_grad()
    def roll_out(self, version: int) -> tuple[torch.Tensor, float]:
        """Returns what it saw paired with the best answers, and its error on a fixed test."""
        self.subscriber.pull(version=version, into=self.policy.state_dict())
        seen, test = torch.randn(256, 8), torch.eye(8)
        error = torch.nn.functional.mse_loss(self.policy(test), -test)
        return torch.stack([seen, -seen], 1), float(error)

    def crash(self) -> None:
        os._exit(1)


def train(meeting_place: str) -> None:
    trainers = [Trainer.remote(rank, meeting_place) for rank in range(TRAINERS)]
    handles = ray.get([trainer.handle.remote() for trainer in trainers])
    workers = {"a": RolloutWorker.remote(handles)}
    for version in range(STEPS):
        if version == JOINING_STEP:
            workers |= {name: RolloutWorker.remote(handles) for name in "bc"}
        if version == DYING_STEP:
            workers["a"].crash.remote()
        calls = {name: worker.roll_out.remote(version) for name, worker in workers.items()}
        rollouts, errors = [], {}
        for name, call in calls.items():
            try:
                rollout, errors[name] = ray.get(call)
                rollouts.append(rollout)
            except ray.exceptions.RayActorError:
                print(f"worker {name} has died")
                del workers[name]
        print(f"weights {version}: the workers' errors are {errors}")
        ray.get([trainer.learn.remote(rollouts, version + 1) for trainer in trainers])


if __name__ == "__main__":
    # On several nodes, trainers would meet at "tcp://HOST:PORT" on the first one's node.
    with tempfile.TemporaryDirectory() as folder:
        train(f"file://{folder}/trainers")
