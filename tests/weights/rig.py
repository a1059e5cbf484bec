"""Trainers and workers in one process, each with an engine of its own to count its bytes."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import uccl_py
from support.ranks import TIMEOUT

MIB = 1 << 20


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self._timeouts = itertools.count(TIMEOUT)  # Endpoints that differ share no engine.
        self.pool = self.enter_context(ThreadPoolExecutor(16))

    def publisher(self, **options):
        return self.enter_context(uccl_py.Publisher(peer_timeout=next(self._timeouts), **options))

    def subscriber(self, *publishers):
        handles = [getattr(each, "handle", each) for each in publishers]
        return self.enter_context(uccl_py.Subscriber(handles, peer_timeout=next(self._timeouts)))

    def pair(self, tensors, **options):
        """A publisher that has published version 1, and a subscriber."""
        publisher = self.publisher(**options)
        publisher.publish(tensors, version=1)
        return publisher, self.subscriber(publisher)


def noise(shape, dtype=np.uint8, seed=0):
    """Any bits at all, NaNs among them."""
    dtype = np.dtype(dtype)
    data = bytearray(np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize))
    return np.frombuffer(data, dtype).reshape(shape)


def model(count=8, size=MIB // 2, seed=0):
    return {f"layer{n}": noise((size // 1024, 256), np.float32, [seed, n]) for n in range(count)}


def blank(tensors):
    return {name: np.zeros_like(array) for name, array in tensors.items()}


def same(found, expected):
    def bits(array):
        return array.dtype, array.shape, array.tobytes()

    return list(found) == list(expected) and all(bits(found[n]) == bits(expected[n]) for n in found)


def bytes_sent(side):
    return sum(peer["bytes_sent"] for peer in side.endpoint.stats()["peers"])
