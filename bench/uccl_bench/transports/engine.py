"""This project's engine, through its Python API."""

from collections import Counter
from functools import partial

import uccl_py
from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Operation, Team, Transport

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
    def __init__(self, team: Team, communicator: uccl_py.Communicator) -> None:
        super().__init__(team)
        self._communicator = communicator
        self._outgoing: dict[int, uccl_py.Flow] = {}
        self._incoming: dict[int, uccl_py.Flow] = {}

    def exchange(self, sends: Buffers, receives: Buffers) -> Operation:
        self._open(sends, receives)
        calls = [partial(self._incoming[peer].irecv, data) for peer, data in receives.items()]
        calls += [partial(self._outgoing[peer].isend, data) for peer, data in sends.items()]

        def run() -> None:
            for request in [call() for call in calls]:
                request.wait()

        return run

    def all_reduce(self, array: Array, op: str = "sum", out: Array | None = None) -> Operation:
        return partial(self._communicator.all_reduce, array, op, out)

    def counters(self) -> dict[str, int]:
        stats = self._communicator.stats()
        totals = Counter(packets_sent=stats["packets_sent"])
        for peer in stats["peers"]:
            totals.update({name: peer[name] for name in _COUNTERS})
        return dict(totals)

    def _open(self, sends: Buffers, receives: Buffers) -> None:
        endpoint = self._communicator._endpoint
        listeners = {peer: endpoint.listen() for peer in receives if peer not in self._incoming}
        handles = self.team.gather({str(peer): x.handle.hex() for peer, x in listeners.items()})
        for peer in sends.keys() - self._outgoing.keys():
            handle = bytes.fromhex(handles[peer][str(self.team.rank)])
            self._outgoing[peer] = endpoint.connect(handle)
        for peer, listener in listeners.items():
            with listener:
                self._incoming[peer] = listener.accept()


def connect(team: Team) -> Transport:
    return Engine(team, uccl_py.Communicator.from_env())
