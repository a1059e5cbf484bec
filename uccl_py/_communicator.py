"""The communicator: how it is made and closed. Its collectives are in `_collectives`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from types import EllipsisType
from typing import Any

from uccl_py import _native
from uccl_py._bootstrap.job import Job
from uccl_py._bootstrap.launchers import detect_job, with_names
from uccl_py._bootstrap.placement import check_shared_endpoint, lifeline_address
from uccl_py._bootstrap.rails import open_reachable_endpoint
from uccl_py._bootstrap.rendezvous import Rendezvous
from uccl_py._bootstrap.socket_rendezvous import socket_rendezvous
from uccl_py._bootstrap.store_rendezvous import Store, StoreRendezvous, with_store_address
from uccl_py._closing import Closing
from uccl_py._collectives import Collectives
from uccl_py._endpoint import Endpoint
from uccl_py._errors import MismatchError, UsageError
from uccl_py._lifelines.link import Contact
from uccl_py._planning import Planner
from uccl_py._settings import DeviceChoice, Setting, check_timeout, to_overrides
from uccl_py._work import Notifier
from uccl_scheduler import Cluster

_TIMEOUT_SECONDS = 300.0


class Communicator(Collectives, Closing):
    """The processes that run collectives together. Most programs use `from_env`.

    Every rank makes the same collective calls in the same order. Once one has failed, every later
    one raises the same error; make a new communicator to carry on.

    Args:
        rank: this process's number, from 0.
        world_size: how many ranks there are.
        address: a name or address of rank 0's host.
        port: a free TCP port there, used only until the ranks have met. By default 29500, or one
            within the setting `port_range`.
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
        port: int | None = None,
        *,
        local_rank: int | None = None,
        timeout: float | None = _TIMEOUT_SECONDS,
        wire: str | None = None,
        device: DeviceChoice = None,
        **settings: Setting,
    ) -> None:
        job = Job(rank, world_size, local_rank, address, port_is_default=port is None)
        job = with_names(job if port is None else replace(job, port=port))
        self._start(job, timeout, device, {"wire": wire, **settings})

    @classmethod
    def from_env(
        cls,
        wire: str | None = None,
        device: DeviceChoice = None,
        *,
        timeout: float | None = _TIMEOUT_SECONDS,
        **settings: Setting,
    ) -> Communicator:
        """Joins the job that torchrun, mpirun or srun started.

        Without a launcher, set `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`. Ranks may
        start in any order. The arguments are those of the constructor.
        """
        self = cls.__new__(cls)
        self._start(detect_job(), timeout, device, {"wire": wire, **settings})
        return self

    @classmethod
    def _from_job(cls, job: Job, wire: str | None = None, **settings: Setting) -> Communicator:
        """Joins as `from_env` does, but takes a job that the caller has read and changed."""
        self = cls.__new__(cls)
        self._start(job, _TIMEOUT_SECONDS, None, {"wire": wire, **settings})
        return self

    @classmethod
    def from_store(
        cls,
        store: Store,
        rank: int,
        world_size: int,
        *,
        prefix: str | None = "uccl_py",
        endpoint: Endpoint | None = None,
        address: str | None = None,
        local_rank: int | None = None,
        timeout: float | EllipsisType | None = ...,
        wire: str | None = None,
        device: DeviceChoice = None,
        **settings: Setting,
    ) -> Communicator:
        """Meets the other ranks through a key-value store, such as torch's.

        Args:
            store: has `set(key, value)`, and a `get(key)` that waits.
            prefix: starts every key. Each communicator needs a new one. With None, rank 0 makes one
                up, which needs a store that also has torch's `check(keys)`.
            endpoint: another communicator's endpoint, to share. Closing this communicator leaves it
                open. `wire`, `device` and the settings must not contradict it.
            address: the store's host, unless it is a `TCPStore`. The udp wire prefers the
                interface that leads there.
            timeout: as for the constructor; by default, as long as the store's `get` waits.
        """
        settings = {"wire": wire, **settings}
        limit = _TIMEOUT_SECONDS if timeout is ... else timeout
        check_timeout(limit)
        if endpoint is not None:
            check_shared_endpoint(endpoint, device, settings)
        job = with_store_address(store, Job(rank, world_size, local_rank, address))
        rendezvous = StoreRendezvous(job, limit, settings, store, prefix, timed=timeout is not ...)
        self = cls.__new__(cls)
        self._start(job, limit, device, settings, rendezvous.joined(), endpoint)
        self.name = prefix or self.name
        return self

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._job.rank

    @property
    def world_size(self) -> int:
        """How many ranks there are."""
        return self._job.world_size

    @property
    def name(self) -> str:
        """What stall lines, reports and timeouts call this group of ranks. Each rank sets its own.

        It starts as "world", or as the `prefix` of `from_store`.
        """
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError(f"a communicator's name must be a string, not {name!r}")
        self._name = name
        self._comm.set_name(name)

    @property
    def endpoint(self) -> Endpoint:
        """The endpoint that carries its traffic."""
        return self._endpoint

    @property
    def cluster(self) -> Cluster:
        """Where the ranks are and how fast their links, as `uccl_scheduler` plans for them."""
        return self._planner.cluster

    def abort(self, reason: str = "no reason was given") -> None:
        """Makes every rank's calls raise `PeerError`, now and later. Any thread may call it."""
        self._comm.abort(f"aborted the communicator: {reason}", names_call=True)

    def stats(self) -> dict[str, Any]:
        """Returns `Endpoint.stats`, with "rank" and "world_size", and a "rank" in each peer.

        Communicators may share an engine, and then its counters; a peer from outside this one has
        the rank None.
        """
        stats = self._endpoint.stats()
        for peer in stats["peers"]:
            peer["rank"] = self._rank_by_engine.get(peer["engine"])
        return {"rank": self.rank, "world_size": self.world_size, **stats}

    def close(self) -> None:
        """Leaves the job, without waiting for the other ranks. Any thread may call it."""
        if hasattr(self, "_comm"):
            self._comm.close()
        if self._owns_endpoint:
            self._endpoint.close()

    def __repr__(self) -> str:
        return f"<uccl_py.Communicator rank {self.rank} of {self.world_size}>"

    def _start(
        self,
        job: Job,
        timeout: float | None,
        device: DeviceChoice,
        settings: Mapping[str, Setting],
        joining: AbstractContextManager[Rendezvous] | None = None,
        shared: Endpoint | None = None,
    ) -> None:
        """Connects the ranks: through `joining` if that is given, and else at rank 0's socket."""
        check_timeout(timeout)
        # This also refuses a bad setting before waiting for anybody.
        self._planner = planner = Planner(job.rank, _native.settings(to_overrides(settings)))
        self._job = job
        self._owns_endpoint = False
        try:
            with joining or socket_rendezvous(job, timeout, settings) as rendezvous:
                self._placement = rendezvous.placement
                self._endpoint: Endpoint = shared or open_reachable_endpoint(
                    rendezvous, device, settings
                )
                self._owns_endpoint = shared is None
                self._comm = _native.Comm(self._endpoint._native, job.rank, job.world_size)
                self.name = "world"
                native = self._endpoint._native
                info = planner.rank_info(native.devices, native.shares_memory)
                own = (info, self._comm.handle.hex(), self._serve_lifelines(settings))
                infos, texts, places = zip(*rendezvous.all_gather_json(own), strict=True)
            planner.agree(infos)
            handles = [bytes.fromhex(text) for text in texts]
            contacts = [Contact(*place) for place in places]
            self._rank_by_engine = {each.engine: rank for rank, each in enumerate(contacts)}
            self._notifier = Notifier(self._comm)
            self._comm.join(handles, planner, planner.stagger, planner.cluster.gpus)
            self._endpoint._lifelines.join(job.rank, contacts)
            # No rank may leave while another is still opening its flows and lifelines. A mismatch
            # is between the first calls of faster ranks, and this rank's first call will raise it.
            with suppress(MismatchError):
                self.barrier()
        except BaseException:
            self.close()
            raise

    def _serve_lifelines(self, settings: Mapping[str, Setting]) -> Contact:
        endpoint, address, port = self._endpoint, "", 0
        if self.world_size > 1:
            address = lifeline_address(self._placement, endpoint, settings)
            port = endpoint._lifelines.serve(address, self._job.port)
            if not port:
                endpoint._lifelines.warn(
                    "this rank has no IP address for TCP", ". See UCCL_PY_IFNAME"
                )
        return Contact(endpoint._native.engine_id, address, port)
