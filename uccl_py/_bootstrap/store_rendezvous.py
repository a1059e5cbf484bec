"""How ranks meet through a key-value store of the caller's.

Each rank first leaves a greeting and reads rank 0's, so that one of another job leaves before it
has touched anything else. Then, in each round, rank 0 collects the ranks' values and stores them
together, so that reads stay few. The rounds' keys hold a random word from rank 0's greeting, so
another job's rank 0 in the same store can never collect them.
"""

import json
import queue
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol
from urllib.parse import quote

from uccl_py._bootstrap import invitation as _invitation
from uccl_py._bootstrap.addresses import Sighting, offer, route_to
from uccl_py._bootstrap.bootstrap_socket import innermost
from uccl_py._bootstrap.identity import Identity, objection, other_release
from uccl_py._bootstrap.job import Job
from uccl_py._bootstrap.launchers import with_names
from uccl_py._bootstrap.placement import Place, assign_places, host_id
from uccl_py._bootstrap.rendezvous import Meeting, name_ranks, other_size
from uccl_py._bootstrap.sockets import SLICE, Deadline, Message
from uccl_py._errors import RendezvousError, UsageError
from uccl_py._release import __version__
from uccl_py._settings import Setting

# Only rank 0 knows who is missing. Others give it this long to tell them.
_GRACE_SECONDS = 1.0
# A `get` that raises sooner has failed, rather than reached a limit of its own.
_WAITED_SECONDS = 0.05


class Store(Protocol):
    """`get` waits for the key, and may raise if it does not come. torch's stores are such."""

    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes: ...


def job_at(store: Store, job: Job) -> Job:
    """Adds the job's names, and a TCPStore's host and port."""
    host, port = (getattr(innermost(store), name, None) for name in ("host", "port"))
    if host and isinstance(host, str) and port and isinstance(port, int):
        job = replace(job, address=job.address or host, port=port)
    return with_names(job)


class _Board:
    """A store's keys for one UCCL_PY_JOB_ID, with waits that end on time."""

    def __init__(self, store: Any, job_id: str) -> None:
        self._store = store
        self._scope = f"job/{quote(job_id.encode(errors='replace'), safe='')}/" if job_id else ""
        try:
            self._store.check([self._scope + "uccl_py"])
            self.can_peek = True
        except Exception:  # A subclass of torch's Store has the method, but need not define it.
            self.can_peek = False

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._scope + key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(self._scope + key))

    def peek(self, key: str) -> bytes | None:
        return self.get(key) if self._store.check([self._scope + key]) else None

    def wait(self, key: str, deadline: Deadline) -> bytes | None:
        """None if the time runs out."""
        if self.can_peek:
            return next(filter(None, (self.peek(key) for _ in deadline.polls())), None)
        # Nothing can interrupt this `get`, so a thread is left behind in it.
        outcomes: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        threading.Thread(target=self._insist, args=(key, deadline, outcomes), daemon=True).start()
        last_look = Deadline(deadline.left() + _WAITED_SECONDS)
        while last_look.left():
            with suppress(queue.Empty):
                if isinstance(outcome := outcomes.get(timeout=last_look.slice()), Exception):
                    raise outcome
                return outcome
        return None

    def _insist(
        self, key: str, deadline: Deadline, outcomes: "queue.SimpleQueue[bytes | Exception]"
    ) -> None:
        for _ in deadline.polls():
            started = time.monotonic()
            try:
                return outcomes.put(self.get(key))
            except Exception as error:
                if time.monotonic() - started < _WAITED_SECONDS:
                    return outcomes.put(error)
        return None


class StoreMeeting(Meeting):
    """Unless it is `timed`, each wait for a key lasts as long as the store's `get` does."""

    def __init__(
        self,
        job: Job,
        timeout: float | None,
        settings: Mapping[str, Setting],
        store: Store,
        prefix: str | None,
        timed: bool,
    ) -> None:
        super().__init__(job, timeout, settings)
        self._board = _Board(store, self._identity.job_id)
        if prefix is None and not self._board.can_peek:
            raise UsageError("this store has no working `check`, so `prefix` must be given")
        self._invites = prefix is None
        self._prefix = secrets.token_hex(8) if prefix is None else prefix
        self._word = secrets.token_hex(8)
        self._timed = timed
        self._round = 0

    def join(self) -> None:
        job = self._job
        ends = route_to(job.address)
        if job.address and ends[0] is None:
            raise RendezvousError(
                f"rank {self.rank} finds no route to the store's host {job.address!r}; correct "
                "`address`, or leave it out"
            )
        own = Sighting(host_id(), job.local_rank, offer(self._addresses), *ends)
        if self.rank == 0:
            self._welcome()
            sightings = [Sighting(*each) for each in self._collect(own, self._deadline)]
            places = assign_places(self._addresses, sightings)
            self._set(self._round, value=places)
        else:
            self._enter()
            places = self._contribute(own, Deadline(self._deadline.left() + _GRACE_SECONDS))
        self.place = Place(*places[self.rank])

    def exchange(self, handle: bytes) -> list[bytes]:
        if self.rank == 0:
            values = self._collect(handle.hex(), self._opening_deadline())
            self._set(self._round, value=values)
        else:
            values = self._contribute(handle.hex(), self._opening_deadline(_GRACE_SECONDS))
        return [bytes.fromhex(value) for value in values]

    def report(self, error: str) -> None:
        # Others wait for this rank's part of this round, if it is rank 0, or else of the next.
        # Before the first round it may be of another job, and has nothing to tell this one.
        with suppress(Exception):
            if self.rank == 0 or self._round:
                self._set(self._round + 1, error=error)
            if self.rank == 0 and self._round:
                self._set(self._round, error=error)
        # The store may end with this process, so the others get the time to poll it again.
        if self.rank == 0 and self._board.can_peek:
            time.sleep(2 * SLICE)

    def close(self) -> None:
        pass

    def _welcome(self) -> None:
        board, size = self._board, self._job.world_size
        # A greeting written over another job's would turn that job's own ranks away.
        earlier = board.can_peek and board.peek(self._key(0, 0))
        if earlier and (other := self._identity.difference(Identity.read(json.loads(earlier)))):
            raise RendezvousError(
                f"another job is meeting there, or has met: this rank 0 has {other[0]}, but the "
                f"store's has {other[1]}. Give each job a store or a `prefix` of its own"
            )
        self._greet()
        missing = self._invites and _invitation.invite(board, self._prefix, size, self._deadline)
        if missing:
            if greeting := board.peek(self._key(0, missing[0])):
                self._consider(missing[0], json.loads(greeting))
            raise self._late(missing)
        for rank in range(1, size):
            self._consider(rank, self._get(rank, self._deadline))

    def _consider(self, rank: int, greeting: Message) -> None:
        own, theirs = self._identity, Identity.read(greeting)
        if theirs.release != own.release and not own.difference(theirs):
            raise RendezvousError(other_release(rank, theirs.release, own.release))
        self._last_refusal = (
            objection(rank, theirs, own)
            or other_size(rank, greeting["world_size"], self._job.world_size)
            or self._last_refusal
        )

    def _enter(self) -> None:
        if self._invites:
            if (prefix := _invitation.knock(self._board, self.rank, self._deadline)) is None:
                raise self._late([0])
            self._prefix = prefix
        self._greet()
        # Only the first release invites without having left a greeting.
        if self._invites and self._board.peek(self._key(0, 0)) is None:
            _invitation.accept(self._board, self._prefix, self.rank)
            raise RendezvousError(other_release(self.rank, __version__, None))
        root = self._get(0, self._deadline)
        own, theirs = self._identity, Identity.read(root)
        odd_size = other_size(self.rank, self._job.world_size, root.get("world_size", 0))
        # A rank of this job accepts even if its release differs, so that rank 0 learns of that.
        if self._invites and not odd_size and not own.difference(theirs):
            _invitation.accept(self._board, self._prefix, self.rank)
        if problem := objection(self.rank, own, theirs) or odd_size:
            raise RendezvousError(problem)
        self._word = root["word"]

    def _greet(self) -> None:
        # The first release looks for its first round here, and shows the error that it finds.
        releases = (__version__, None) if self.rank else (None, __version__)
        error = other_release(self.rank or None, *releases)
        size = self._job.world_size
        self._set(0, **self._identity._asdict(), world_size=size, word=self._word, error=error)

    def _collect(self, value: Any, deadline: Deadline) -> list[Any]:
        self._round += 1
        return [value, *(self._value(rank, deadline) for rank in range(1, self._job.world_size))]

    def _contribute(self, value: Any, deadline: Deadline) -> Any:
        self._round += 1
        self._set(self._round, value=value)
        return self._value(0, deadline)

    def _key(self, turn: int, rank: int) -> str:
        if turn == 0:  # the greetings, which every release must find
            return f"{self._prefix}/1/1/{rank}"
        return f"{self._prefix}/{self._word}/{turn}/{rank}"

    def _set(self, turn: int, **fields: Any) -> None:
        self._board.set(self._key(turn, self.rank), json.dumps(fields).encode())

    def _value(self, rank: int, deadline: Deadline) -> Any:
        if "error" in (fields := self._get(rank, deadline)):
            raise RendezvousError(fields["error"])
        return fields["value"]

    def _get(self, rank: int, deadline: Deadline) -> Message:
        key = self._key(self._round, rank)
        try:
            stored = self._board.wait(key, deadline) if self._timed else self._board.get(key)
        except Exception as error:
            raise RendezvousError(
                f"rank {self.rank} heard nothing from rank {rank} through the store: {error}"
                + self._refusal_note()
            ) from error
        if stored is None:
            later = range(rank + 1, self._job.world_size) if rank and self._board.can_peek else ()
            absent = [each for each in later if not self._board.peek(self._key(self._round, each))]
            raise self._late([rank, *absent])
        fields: Message = json.loads(stored)
        return fields

    def _late(self, ranks: Iterable[int]) -> RendezvousError:
        return RendezvousError(
            f"timed out: {name_ranks(ranks)} did not join through the store within "
            f"{self._timeout:g} s; see that every rank is running, has the same UCCL_PY_JOB_ID if "
            f"any, and forms the same groups in the same order{self._refusal_note()}"
        )
