"""This project's engine, through its Python API."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import uccl_py
from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Call, Transport, Weights, World

_COUNTERS = (
    "chunks_sent",
    "chunks_resent",
    "duplicates",
    "control_sent",
    "control_resent",
    "probes_sent",
    "credit_waits",
    "credit_reclaims",
)


class Engine(Transport):
    def __init__(
        self,
        world: World,
        communicator: uccl_py.Communicator,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> None:
        super().__init__(world)
        self.communicator = communicator
        self.algorithm = algorithm
        self._priority = priority
        self._outgoing: dict[int, uccl_py.Flow] = {}
        self._incoming: dict[int, uccl_py.Flow] = {}

    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        self._open(sends, receives)
        calls = [partial(self._incoming[peer].irecv, data) for peer, data in receives.items()]
        calls += [partial(self._outgoing[peer].isend, data) for peer, data in sends.items()]

        def run() -> None:
            for request in [call() for call in calls]:
                request.wait()

        return run

    def collective(self, name: str, *arguments: Any, **options: Any) -> Call:
        """Prepares a call of the communicator's method of this name."""
        method = getattr(self.communicator, name)
        return partial(
            method, *arguments, algorithm=self.algorithm, priority=self._priority, **options
        )

    def all_reduce(self, array: Array, op: str = "sum", out: Array | None = None) -> Call:
        return self.collective("all_reduce", array, op, out)

    def all_to_all(self, source: Array, target: Array) -> Call:
        return self.collective("all_to_all", source, target)

    def broadcast(self, array: Array) -> Call:
        return self.collective("broadcast", array)

    def weights(self, weights: Weights) -> Call:
        model, endpoint, versions = weights.model, self.communicator.endpoint, itertools.count()
        if not weights.is_trainer:
            handles = map(bytes.fromhex, self.world.all_gather(None)[: model.trainers])
            subscriber = uccl_py.Subscriber(handles, endpoint=endpoint)
            return lambda: subscriber.pull(next(versions), into=weights.tensors)
        publisher = uccl_py.Publisher(endpoint=endpoint)
        self.world.all_gather(publisher.handle.hex())
        shards = weights.shards()

        def run() -> None:
            publisher.publish(shards, next(versions))
            publisher.wait(len(model.workers))
            publisher.withdraw()

        return run

    def counters(self) -> dict[str, int]:
        stats = self.communicator.stats()
        totals = Counter({name: stats[name] for name in ("packets_sent", "failovers", "failbacks")})
        for peer in stats["peers"]:
            totals.update({name: peer[name] for name in _COUNTERS})
        return dict(totals)

    def _open(self, sends: Buffers, receives: Buffers) -> None:
        endpoint = self.communicator.endpoint
        listeners = {peer: endpoint.listen() for peer in receives if peer not in self._incoming}
        own = {str(peer): each.handle.hex() for peer, each in listeners.items()}
        handles = self.world.all_gather(own)
        for peer in sends.keys() - self._outgoing.keys():
            handle = bytes.fromhex(handles[peer][str(self.world.rank)])
            self._outgoing[peer] = endpoint.connect(handle)
        for peer, listener in listeners.items():
            with listener:
                self._incoming[peer] = listener.accept()


def connect(world: World, nics: Sequence[str] = ()) -> Transport:
    return Engine(world, uccl_py.Communicator.from_env(device=list(nics) or None))
