"""Collectives among the ranks of a job."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

import uccl_scheduler
from uccl_py import _launchers, _native, _rendezvous
from uccl_py._channel import Deadline
from uccl_py._closing import Closing
from uccl_py._endpoint import Endpoint
from uccl_py._errors import PeerError, WaitTimeoutError
from uccl_py._job import DEFAULT_PORT, Job
from uccl_py._rails import open_together
from uccl_py._settings import Setting, check_timeout, to_overrides

_Array = TypeVar("_Array")
_TIMEOUT = 300.0


class Communicator(Closing):
    """A group of processes that run collectives together. Most programs use `from_env`.

    Every rank makes the same calls in the same order, one at a time. Once a collective has failed,
    every later one raises the same error; make a new communicator to carry on.

    Args:
        rank: this process's number, from 0.
        world_size: how many ranks there are.
        address: a name or address of rank 0's host.
        port: a free TCP port there, used only until the ranks have met.
        local_rank: this rank's number on its host, which picks its NIC. By default the ranks of a
            host are numbered in order.
        timeout: seconds to wait for the other ranks to appear; None waits for ever.
        wire, device, **settings: as for `Endpoint`.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        address: str = "127.0.0.1",
        port: int = DEFAULT_PORT,
        *,
        local_rank: int | None = None,
        timeout: float | None = _TIMEOUT,
        wire: str | None = None,
        device: str | int | None = None,
        **settings: Setting,
    ) -> None:
        job = Job(rank, world_size, local_rank, address, port)
        self._start(job, timeout, device, {"wire": wire, **settings})

    @classmethod
    def from_env(
        cls,
        wire: str | None = None,
        device: str | int | None = None,
        *,
        timeout: float | None = _TIMEOUT,
        **settings: Setting,
    ) -> Communicator:
        """Joins the job that torchrun, mpirun or srun started.

        Without a launcher, set `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`. Ranks may
        start in any order. The arguments are those of the constructor.
        """
        self = cls.__new__(cls)
        self._start(_launchers.detect(), timeout, device, {"wire": wire, **settings})
        return self

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._job.rank

    @property
    def world_size(self) -> int:
        """How many ranks there are."""
        return self._job.world_size

    def all_reduce(self, array: _Array, op: str = "sum", out: _Array | None = None) -> _Array:
        """Combines the arrays of all ranks, element by element. Every rank gets the same bits.

        Args:
            array: a C-contiguous NumPy array of any integer type, float16, bfloat16, float32 or
                float64, with the same type and number of elements on every rank.
            op: "sum", "prod", "min", "max" or "avg".
            out: where the result goes, leaving `array` untouched. By default it replaces `array`.

        Returns:
            The array that holds the result.
        """
        result = array if out is None else out
        self._group.all_reduce(array, op, result)
        return result

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._group.barrier()

    def stats(self) -> dict[str, Any]:
        """`Endpoint.stats`, with "rank" and "world_size", and a "rank" in each peer.

        Communicators may share an engine, and then its counters; a peer from outside this one has
        the rank None.
        """
        stats = self._endpoint.stats()
        for peer in stats["peers"]:
            peer["rank"] = self._ranks.get(peer["engine"])
        return {"rank": self.rank, "world_size": self.world_size, **stats}

    def close(self) -> None:
        """Leaves the job, without waiting for the other ranks. Any thread may call it."""
        self._endpoint.close()

    def __repr__(self) -> str:
        return f"<uccl_py.Communicator rank {self.rank} of {self.world_size}>"

    def _all_gather_bytes(self, value: bytes) -> list[bytes]:
        """Every rank's value, in rank order. For small values only."""
        lengths = np.zeros(self.world_size + 1, np.int64)
        lengths[self.rank + 1] = len(value)
        edges = self.all_reduce(lengths).cumsum()
        joined = np.zeros(edges[-1], np.uint8)
        joined[edges[self.rank] : edges[self.rank + 1]] = np.frombuffer(value, np.uint8)
        return [part.tobytes() for part in np.split(self.all_reduce(joined), edges[1:-1])]

    def _start(
        self,
        job: Job,
        timeout: float | None,
        device: str | int | None,
        settings: Mapping[str, Setting],
    ) -> None:
        check_timeout(timeout)
        # This also refuses a bad setting before waiting for anybody.
        connect_timeout = _native.settings(to_overrides(settings))["connect_timeout"]
        self._job = job
        try:
            with _rendezvous.meet(job, timeout) as meeting:
                self._endpoint: Endpoint = open_together(meeting, device, settings)
                listener = self._endpoint._native.listen()
                handles = meeting.exchange(listener.handle)
            self._ranks = {_native.handle_engine(h): rank for rank, h in enumerate(handles)}
            self._link(listener, handles, connect_timeout or timeout)
            listener.close()
            # No rank may leave, and close its flows, while another is still opening them.
            self.barrier()
        except BaseException:
            if hasattr(self, "_endpoint"):
                self.close()
            raise

    def _link(
        self, listener: _native.Listener, handles: list[bytes], timeout: float | None
    ) -> None:
        """Opens the flows that the plans use. The barrier's include the ring's."""
        rank, size, endpoint = self.rank, self.world_size, self._endpoint._native
        barrier = uccl_scheduler.barrier(rank, size)
        planner = partial(uccl_scheduler.all_reduce, rank, size)
        self._group = _native.Group(endpoint, rank, size, planner, barrier)

        flows = {peer: endpoint.connect(handles[peer], rank) for peer in barrier.destinations}
        for peer, flow in flows.items():
            try:
                flow.wait_open(None)
            except PeerError as error:
                raise _blame(peer, f"rank {rank} cannot connect to rank {peer}: {error}") from None
            self._group.adopt(peer, flow)

        # Every rank is connecting by now, so one that takes longer than it may has failed.
        deadline = Deadline(timeout)
        missing = set(barrier.sources)
        while missing:
            try:
                flow = listener.accept(deadline.left())
            except WaitTimeoutError:
                peer = min(missing)
                raise _blame(peer, f"rank {peer} never connected to rank {rank}") from None
            missing.remove(flow.label)
            self._group.adopt(flow.label, flow)


def _blame(rank: int, text: str) -> PeerError:
    error = PeerError(text)
    error.rank = rank
    return error
