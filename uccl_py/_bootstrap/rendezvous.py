"""The interface of a rendezvous, by which ranks talk before they have an engine.

Every rank sends rank 0 a hello, which says who it is. Rank 0 refuses a process of another job, and
goes on waiting. Once all ranks have joined, it gives each its `Placement`. The ranks can then
all-gather small values through rank 0. An error at any rank is passed on to every rank.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from uccl_py import _native
from uccl_py._bootstrap.addresses import host_addresses
from uccl_py._bootstrap.job import Identity, Job
from uccl_py._bootstrap.placement import Placement
from uccl_py._bootstrap.sockets import Deadline, port_range
from uccl_py._errors import RendezvousError
from uccl_py._release import __version__
from uccl_py._settings import Setting, to_overrides

# An all-gather gets at least this long, however short the timeout, because the other ranks may be
# opening their endpoints first.
_ALL_GATHER_SECONDS_MIN = 30.0


class Rendezvous(ABC):
    """One rank's part in a rendezvous. Use it within `joined`."""

    placement: Placement

    def __init__(self, job: Job, timeout: float | None, settings: Mapping[str, Setting]) -> None:
        # Bad settings are no error here, because the doctor's ranks meet in order to report them.
        values = _native.settings(to_overrides(settings), checked=False)
        self._identity = Identity(__version__, values["job_id"].strip(), job.key, job.names)
        self._ports = port_range(values)
        self._addresses = host_addresses(settings)
        self._last_refusal: str | None = None
        self._job = job
        self._timeout = timeout
        self._join_deadline = Deadline(timeout)

    @property
    def rank(self) -> int:
        return self._job.rank

    @contextmanager
    def joined(self) -> Iterator["Rendezvous"]:
        """Waits for every rank, and closes afterwards. An exception also fails the other ranks."""
        try:
            self._join()
            yield self
        except RendezvousError as error:
            self._send_error(str(error))
            raise
        except BaseException as error:
            self._send_error(f"rank {self.rank} failed to start: {type(error).__name__}: {error}")
            raise
        finally:
            self._close()

    @abstractmethod
    def all_gather(self, value: bytes) -> list[bytes]:
        """Returns every rank's value, in rank order. Each call gets the whole timeout."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, which may be anything that JSON can hold."""
        return [json.loads(each) for each in self.all_gather(json.dumps(value).encode())]

    @abstractmethod
    def _join(self) -> None:
        """Waits until every rank has joined, and sets `placement`."""

    @abstractmethod
    def _send_error(self, error: str) -> None:
        """Tells the other ranks why this one gives up."""

    @abstractmethod
    def _close(self) -> None: ...

    def _refusal_note(self) -> str:
        """Ends a timeout's message with the last refusal, which may explain the missing rank."""
        return f". A process was turned away: {self._last_refusal}" if self._last_refusal else ""

    def _all_gather_deadline(self, grace: float = 0) -> Deadline:
        if self._timeout is None:
            return Deadline(None)
        return Deadline(max(self._timeout, _ALL_GATHER_SECONDS_MIN) + grace)


def describe_ranks(ranks: Iterable[int]) -> str:
    """Lists ranks for a message, such as "rank 3" or "ranks 1, 4-7"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])
    ]
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(names)}"
