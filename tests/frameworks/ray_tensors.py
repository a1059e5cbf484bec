"""The checks of Ray's tensor transport, for ray_driver.py."""

import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
from ray.experimental import set_target_for_ref
from ray.experimental.rdt.util import get_tensor_transport_manager

import uccl_py
from support.ranks import eventually

LARGE_BYTES = 16 << 20


def assorted(seed):
    values = torch.arange(24.0).view(4, 6) + seed
    return {
        "plain": values,
        "transposed": values.bfloat16().t(),
        "with gaps": values[1:, ::2],
        "expanded": values[0].expand(3, 6),
        "float8": values.to(torch.float8_e4m3fn),
        "mask": values > 9,
        "conjugate": torch.complex(values, values).conj(),
        "with a gradient": values.clone().requires_grad_() * 2,
        "scalar": torch.tensor(seed),
        "empty": torch.zeros(0, 3),
    }


def check_assorted(tensors, seed):
    torch.testing.assert_close(tensors, assorted(seed), rtol=0, atol=0)


def large(value):
    return torch.full([LARGE_BYTES], value, dtype=torch.uint8)


def make(member, function, *arguments):
    return member.make.remote(function, *arguments)


def tensors_arrive_exactly(source, *others):
    # Every object stays alive, and they are read in another order than they were made.
    objects = {seed: make(source, assorted, seed) for seed in range(4)}
    for seed, tensors in reversed(objects.items()):
        ray.get([other.call.remote(check_assorted, tensors, seed) for other in others])
    for seed, tensors in enumerate(ray.get(list(objects.values()))):
        check_assorted(tensors, seed)
    assert ray.get(others[0].call.remote(len, make(source, str, "no tensor"))) == 9

    from_driver = ray.put(assorted(5), _tensor_transport="uccl_py")
    ray.get(source.call.remote(check_assorted, from_driver, 5))

    target, ones = torch.zeros(5), make(source, torch.ones, 5)
    set_target_for_ref(ones, [target])
    assert ray.get(ones) is target
    assert target.tolist() == [1] * 5

    weights = make(source, large, 7)
    assert ray.get([other.call.remote(lambda x: int(x.min()), weights) for other in others]) == [
        7,
        7,
    ]

    with pytest.raises(uccl_py.UsageError, match="pass a dense one"):
        ray.get(make(source, lambda: torch.eye(2).to_sparse()))


def dropped_objects_are_freed(source):
    def watched():
        tensor = torch.ones(9)
        weakref.finalize(tensor.untyped_storage(), os.environ.update, FREED="yes")
        return tensor

    tensor = make(source, watched)
    ray.get(tensor)
    assert ray.get(source.call.remote(os.getenv, "FREED")) is None
    del tensor
    eventually(lambda: ray.get(source.call.remote(os.getenv, "FREED")))


def a_stopped_source_is_given_up(source):
    process, tensor = ray.get(source.call.remote(os.getpid)), make(source, torch.arange, 4)
    ray.wait([tensor])
    transport = get_tensor_transport_manager("UCCL_PY")
    os.kill(process, signal.SIGSTOP)
    try:
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(tensor, timeout=0.2)
        with ThreadPoolExecutor() as pool:
            getting = pool.submit(ray.get, tensor)
            # This is Ray's call when a transfer between actors has taken too long.
            eventually(lambda: transport.abort_transport(tensor.hex(), None) or getting.done())
            assert "closed" in str(getting.exception())
    finally:
        os.kill(process, signal.SIGCONT)
    assert ray.get(tensor).tolist() == [0, 1, 2, 3]


def a_dead_source_fails_only_its_objects(orphan, reader, other):
    with pytest.raises(ray.exceptions.RayError, match="publisher 0 has gone"):
        ray.get(reader.call.remote(len, orphan))
    ray.get(reader.call.remote(check_assorted, make(other, assorted, 6), 6))
