"""A trainer broadcasts new weights to its rollout workers: python examples/ray_weights.py

Ray's driver only calls the actors. The weights go from actor to actor, around Ray's object store.
"""

import numpy as np
import ray
from ray.util import collective

import uccl_py.ray

WORKERS = 2
TARGET = 3.0


class Policy:
    def __init__(self, rank: int) -> None:
        self.weights = np.zeros(1 << 20, np.float32)
        collective.init_collective_group(1 + WORKERS, rank, uccl_py.ray.BACKEND, "weights")

    def share_weights(self) -> None:
        collective.broadcast(self.weights, src_rank=0, group_name="weights")


@ray.remote
class Trainer(Policy):
    def learn(self, errors: list[float]) -> None:
        self.weights += np.mean(errors) / 2


@ray.remote
class RolloutWorker(Policy):
    def roll_out(self) -> float:
        return TARGET - float(self.weights.mean())


def main() -> None:
    trainer = Trainer.remote(0)
    workers = [RolloutWorker.remote(1 + index) for index in range(WORKERS)]
    for version in range(4):
        errors = ray.get([worker.roll_out.remote() for worker in workers])
        print(f"weights {version}: the workers' errors are {errors}")
        ray.get(trainer.learn.remote(errors))
        ray.get([actor.share_weights.remote() for actor in (trainer, *workers)])


if __name__ == "__main__":
    main()
