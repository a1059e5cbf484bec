"""What verl_cases.py runs inside its namespaces: updates through veRL's own checkpoint manager."""

import pytest
import ray
from ray.exceptions import RayActorError, RayTaskError
from verl.checkpoint_engine import CheckpointEngineManager
from verl.workers.config import CheckpointEngineConfig

from frameworks.verl_workers import Replica, Trainer, expected_at, worker_group
from support.ranks import eventually

# Nothing here imports uccl_py.verl, so veRL has to find the engine by itself.
CONFIG = CheckpointEngineConfig(
    backend="uccl_py",
    update_weights_bucket_megabytes=1,
    engine_kwargs={"uccl_py": {"wire": "udp", "peer_timeout": 60}},
)


def on_each(workers, function):
    return ray.get([worker.__ray_call__.remote(function) for worker in workers])


def peers_of(workers):
    return on_each(workers, lambda worker: worker.checkpoint_engine.endpoint.stats()["peers"])


def connections_of(workers):
    """A connection that ended would be listed as such, and one made anew would be listed twice."""
    return [[(peer["engine"], peer["connected"]) for peer in each] for each in peers_of(workers)]


def bytes_sent_by(workers):
    return [sum(peer["bytes_sent"] for peer in each) for each in peers_of(workers)]


def train(manager, step):
    on_each(manager.actor_wg.workers, lambda trainer: trainer.train(step))


def workers_of(replicas):
    return [worker for replica in replicas for worker in replica.workers]


def check_weights(replicas, step):
    for weights in on_each(workers_of(replicas), lambda worker: worker.server_adapter.weights):
        assert weights == expected_at(step)


def update(manager, step, global_steps):
    train(manager, step)
    manager.update_weights(global_steps)
    check_weights(manager.replicas, step)


def outcomes_of_a_failed_update(manager, error, survivors):
    """The manager raises at the first failure, while the other workers carry on."""
    workers = workers_of(survivors)
    on_each(workers, lambda worker: worker.server_adapter.outcomes.clear())
    with pytest.raises(error):
        manager.update_weights()
    eventually(lambda: all(on_each(workers, lambda worker: worker.server_adapter.outcomes)))
    return on_each(workers, lambda worker: worker.server_adapter.outcomes[0])


def fail_at_the_end(trainer):
    def weights():
        del trainer.get_per_tensor_param
        yield from trainer.get_per_tensor_param()[0]
        if trainer.rank == 1:
            raise MemoryError("a trainer's own trouble")

    trainer.get_per_tensor_param = lambda: (weights(), None)


def main():
    ray.init(num_cpus=6, include_dashboard=False, object_store_memory=80 << 20)
    trainers = worker_group(2, Trainer, config=CONFIG)
    pair, single, doomed = Replica(2, CONFIG), Replica(1, CONFIG), Replica(1, CONFIG)
    manager = CheckpointEngineManager(CONFIG, trainers, [single])

    update(manager, step=1, global_steps=None)
    model_bytes = sum(len(data) for *_, data in expected_at(1))
    for sent in bytes_sent_by(trainers.workers):
        assert 0.4 * model_bytes < sent < 0.6 * model_bytes
    print("checked that each trainer sends its share")

    connections = connections_of(single.workers)
    assert [connected for _, connected in connections[0]] == [True, True]
    update(manager, step=2, global_steps=None)
    assert connections_of(single.workers) == connections
    print("checked that connections outlive an update")

    manager.add_replicas([pair])
    update(manager, step=3, global_steps=7)
    manager.remove_replicas([single])
    update(manager, step=4, global_steps=7)
    check_weights([single], step=3)
    manager.add_replicas([single, doomed])
    update(manager, step=5, global_steps=0)
    print("checked replicas that are added and removed")

    on_each(doomed.workers, lambda worker: setattr(worker.server_adapter, "dies", True))
    train(manager, step=6)
    assert outcomes_of_a_failed_update(manager, RayActorError, [pair, single]) == ["loaded"] * 3
    manager.remove_replicas([doomed])
    check_weights(manager.replicas, step=6)
    update(manager, step=7, global_steps=1)
    print("checked a replica that dies during an update")

    on_each(trainers.workers, fail_at_the_end)
    assert outcomes_of_a_failed_update(manager, RayTaskError, [pair, single]) == ["PeerError"] * 3
    update(manager, step=8, global_steps=2)
    print("checked a trainer that raises during an update")


if __name__ == "__main__":
    main()
