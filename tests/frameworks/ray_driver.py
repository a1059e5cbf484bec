"""What test_ray.py runs inside its namespaces. Starting Ray is slow, so one cluster does it all."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from ray.util import collective
from ray.util.collective.types import ReduceOp

import uccl_py
import uccl_py.ray
from frameworks import ray_devices, ray_tensors
from support.ranks import eventually

SIZE = 3
LARGE_BYTES = 16 << 20
MARKER_BYTES = 1 << 20


def strided(values):
    return np.repeat(np.array(values, np.int32), 2)[::2]


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def strided_tensor(values):
    return torch.tensor(values, dtype=torch.bfloat16).repeat_interleave(2)[::2].requires_grad_()


def every_collective(rank):
    for make in (np.array, strided, torch.tensor, strided_tensor):
        for op, expected in zip(ReduceOp, ([6, 6], [6, 8], [1, 2], [3, 2]), strict=True):
            collective.allreduce(tensor := make([1 + rank, 2]), op=op)
            assert tensor.tolist() == expected
        collective.reduce(tensor := make([rank, 1]), dst_rank=1)
        assert tensor.tolist() == ([3, 3] if rank == 1 else [rank, 1])
        collective.broadcast(tensor := make([rank, 7]), src_rank=2)
        assert tensor.tolist() == [2, 7]
        collective.allgather(parts := [make([0, 0]) for _ in range(SIZE)], make([rank, 5]))
        assert [part.tolist() for part in parts] == [[0, 5], [1, 5], [2, 5]]
        collective.reducescatter(tensor := make([0, 0]), parts)
        assert tensor.tolist() == [3 * rank, 15]
        if rank == 0:
            collective.send(make([8, 9]), 2)
        elif rank == 2:
            collective.recv(tensor, 0)
            assert tensor.tolist() == [8, 9]
        collective.barrier()
    # What an actor gets from Ray's object store is read-only.
    collective.broadcast(tensor := (np.array if rank else read_only)([rank]))
    assert tensor == 0
    with pytest.raises(uccl_py.UsageError, match="each tensor of the list"):
        collective.allgather([np.zeros(2)] * SIZE, np.zeros(1))


def broadcast_large(rank):
    weights = np.full(LARGE_BYTES, 7 * (rank == 0), np.uint8)
    collective.broadcast(weights)
    peers = collective.get_group_handle().communicator.stats()["peers"]
    return weights.min(), sum(peer["bytes_received"] for peer in peers)


def survive(rank):
    with pytest.raises(uccl_py.PeerError) as caught:
        collective.allreduce(np.ones(1))
    for _ in range(2):
        collective.destroy_collective_group()
        collective.init_collective_group(2, rank, "uccl_py")
        collective.allreduce(total := np.ones(1))
    return caught.value.rank, total[0]


@ray.remote
class Member:
    def __init__(self):
        uccl_py.ray.register()

    def call(self, function, *arguments):
        return function(*arguments)

    @ray.method(tensor_transport="UCCL_PY")
    def make(self, function, *arguments):
        return function(*arguments)


def on_each(members, function):
    return ray.get([member.call.remote(function, rank) for rank, member in enumerate(members)])


def bytes_ever_stored():
    """By the object store's own count, which the raylet logs from time to time."""
    log = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs/raylet.out").read_text()
    return max(map(int, re.findall(r"num bytes created total: (\d+)", log)), default=0)


def main():
    ray_devices.gather_and_scatter_stay_on_the_arrays_device()
    ray.init(
        num_cpus=SIZE,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _system_config={"event_stats_print_interval_ms": 1000},
    )
    members = [Member.remote() for _ in range(SIZE)]
    collective.create_collective_group(members, SIZE, list(range(SIZE)), "uccl_py")
    on_each(members, every_collective)
    print("checked every collective")

    for least, received in on_each(members, broadcast_large)[1:]:
        assert least == 7
        assert LARGE_BYTES <= received < 1.01 * LARGE_BYTES
    ray_tensors.tensors_arrive_exactly(*members)
    ray.put(np.zeros(MARKER_BYTES, np.uint8))
    eventually(lambda: bytes_ever_stored() >= MARKER_BYTES)
    assert bytes_ever_stored() < 1.1 * MARKER_BYTES
    print("checked that tensors go around the object store")

    ray_tensors.dropped_objects_are_freed(members[0])
    ray_tensors.a_stopped_source_is_given_up(members[2])
    orphan = ray_tensors.make(members[2], torch.ones, 3)
    ray.wait([orphan])
    ray.kill(members.pop())
    assert on_each(members, survive) == [(2, 2), (2, 2)]
    ray_tensors.a_dead_source_fails_only_its_objects(orphan, *members)
    print("checked a killed actor")

    members.clear()
    runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_weights.py"), run_name="__main__")


if __name__ == "__main__":
    main()
