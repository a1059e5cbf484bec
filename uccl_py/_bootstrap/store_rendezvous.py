"""The rendezvous through a key-value store of the caller's, such as torch's.

In round 0 each rank writes a hello and reads rank 0's, so that a rank of another job leaves before
it has touched anything else. In each later round rank 0 collects the ranks' values and writes them
under one key, so that reads stay few. The keys of those rounds hold a nonce from rank 0's hello, so
another job's rank 0 in the same store can never collect them.

Without a `prefix`, rank 0 makes one up and hands it out first. Frameworks reuse a store's names
after a failure, so the store may still hold keys from an attempt that stopped at any point. Each
other rank therefore requests the prefix with a nonce of its own, and rank 0 replies to every nonce.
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

from uccl_py._bootstrap.addresses import RankInfo, offered_addresses, route_to
from uccl_py._bootstrap.bootstrap_socket import unwrap_store
from uccl_py._bootstrap.job import Identity, Job, identity_mismatch, release_mismatch, size_mismatch
from uccl_py._bootstrap.launchers import with_names
from uccl_py._bootstrap.placement import Placement, assign_placements, host_id
from uccl_py._bootstrap.rendezvous import Rendezvous, describe_ranks
from uccl_py._bootstrap.sockets import POLL_SECONDS_MAX, Deadline, Message
from uccl_py._errors import RendezvousError, UsageError
from uccl_py._settings import Setting

# Only rank 0 knows which ranks are missing, so the others wait this much longer, for its error.
_GRACE_SECONDS = 1.0
# A `get` that raises sooner than this has failed. One that raises later has only timed out.
_GET_FAILURE_SECONDS = 0.05
_NONCE_BYTES = 8
# Every release uses these keys, so that ranks of different releases can name each other.
_HELLO_KEY = "{prefix}/1/1/{rank}"
_PREFIX_REQUEST_KEY = "knock/{rank}"
_PREFIX_REPLY_KEY = "invitation/{nonce}"
_PREFIX_ACK_KEY = "{prefix}/came/{rank}"


class Store(Protocol):
    """A store like torch's: `get` waits for the key, and may raise if it does not come."""

    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes: ...


def with_store_address(store: Store, job: Job) -> Job:
    """Fills in the job's host and port if the store is a TCPStore, and then the job's names."""
    host, port = (getattr(unwrap_store(store), name, None) for name in ("host", "port"))
    if host and isinstance(host, str) and port and isinstance(port, int):
        job = replace(job, address=job.address or host, port=port)
    return with_names(job)


class _JobStore:
    """The part of a store that belongs to one UCCL_PY_JOB_ID, with reads that can time out."""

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
        """Returns None at once if the key is absent. It needs `can_peek`."""
        return self.get(key) if self._store.check([self._scope + key]) else None

    def wait(self, key: str, deadline: Deadline) -> bytes | None:
        """Returns None if the key is still absent at the deadline."""
        if self.can_peek:
            return next(filter(None, (self.peek(key) for _ in deadline.attempts())), None)
        # Nothing can interrupt `get`, so it runs in a thread, which a timeout leaves behind.
        outcomes: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

        def retry() -> None:
            """Repeats a `get` that the store itself times out, and queues its value or failure."""
            for _ in deadline.attempts():
                started = time.monotonic()
                try:
                    return outcomes.put(self.get(key))
                except Exception as error:
                    if time.monotonic() - started < _GET_FAILURE_SECONDS:
                        return outcomes.put(error)
            return None

        threading.Thread(target=retry, daemon=True).start()
        extended = Deadline(deadline.left() + _GET_FAILURE_SECONDS)
        while extended.left():
            with suppress(queue.Empty):
                if isinstance(outcome := outcomes.get(timeout=extended.poll_timeout()), Exception):
                    raise outcome
                return outcome
        return None


class StoreRendezvous(Rendezvous):
    """If `timed` is false, `timeout` does not bound a read: each waits as long as `get` does."""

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
        self._store = _JobStore(store, self._identity.job_id)
        if prefix is None and not self._store.can_peek:
            raise UsageError("this store has no working `check`, so `prefix` must be given")
        self._hands_out_prefix = prefix is None
        # On the other ranks, rank 0's values replace a made-up prefix and the nonce.
        self._prefix = secrets.token_hex(_NONCE_BYTES) if prefix is None else prefix
        self._nonce = secrets.token_hex(_NONCE_BYTES)
        self._timed = timed
        self._round = 0

    def all_gather(self, value: bytes) -> list[bytes]:
        if self.rank == 0:
            values = self._collect(value.hex(), self._all_gather_deadline())
            self._set(self._round, value=values)
        else:
            values = self._contribute(value.hex(), self._all_gather_deadline(_GRACE_SECONDS))
        return [bytes.fromhex(text) for text in values]

    def _join(self) -> None:
        job, deadline = self._job, self._join_deadline
        source, destination = route_to(job.address)
        if job.address and source is None:
            raise RendezvousError(
                f"rank {self.rank} finds no route to the store's host {job.address!r}; correct "
                "`address`, or leave it out"
            )
        offered = offered_addresses(self._addresses)
        own = RankInfo(host_id(), job.local_rank, offered, source, destination)
        if self.rank == 0:
            self._exchange_hellos_as_root()
            ranks = [RankInfo(*each) for each in self._collect(own, deadline)]
            placements = assign_placements(self._addresses, ranks)
            self._set(self._round, value=placements)
        else:
            self._exchange_hellos_as_member()
            placements = self._contribute(own, Deadline(deadline.left() + _GRACE_SECONDS))
        self.placement = Placement(*placements[self.rank])

    def _send_error(self, error: str) -> None:
        # The error goes where the others wait: in the next round, and for rank 0 in this one too.
        # A rank still in round 0 writes nothing, because it may belong to another job.
        with suppress(Exception):
            if self.rank == 0 or self._round:
                self._set(self._round + 1, error=error)
            if self.rank == 0 and self._round:
                self._set(self._round, error=error)
        # The store may end with this process, so the others get the time to poll it again.
        if self.rank == 0 and self._store.can_peek:
            time.sleep(2 * POLL_SECONDS_MAX)

    def _close(self) -> None:
        pass

    def _exchange_hellos_as_root(self) -> None:
        # Overwriting the hello of another job's rank 0 would turn that job's own ranks away.
        earlier = self._store.can_peek and self._store.peek(self._key(0, 0))
        if other := earlier and self._identity.difference(Identity.from_hello(json.loads(earlier))):
            raise RendezvousError(
                f"another job is meeting there, or has met: this rank 0 has {other[0]}, but the "
                f"store's has {other[1]}. Give each job a store or a `prefix` of its own"
            )
        self._write_hello()
        if missing := self._hands_out_prefix and self._hand_out_prefix():
            if hello := self._store.peek(self._key(0, missing[0])):
                self._check_hello(missing[0], json.loads(hello))
            raise self._timeout_error(missing)
        for rank in range(1, self._job.world_size):
            self._check_hello(rank, self._get(rank, self._join_deadline))

    def _check_hello(self, rank: int, hello: Message) -> None:
        """Fails if a rank of this job runs another release, and notes any other mismatch."""
        own, theirs = self._identity, Identity.from_hello(hello)
        if theirs.release != own.release and not own.difference(theirs):
            raise RendezvousError(release_mismatch(rank, theirs.release, own.release))
        self._last_refusal = (
            identity_mismatch(rank, theirs, own)
            or size_mismatch(rank, hello["world_size"], self._job.world_size)
            or self._last_refusal
        )

    def _exchange_hellos_as_member(self) -> None:
        if self._hands_out_prefix:
            self._prefix = self._request_prefix()
        self._write_hello()
        # Only the first release hands out a prefix without having written a hello.
        if self._hands_out_prefix and self._store.peek(self._key(0, 0)) is None:
            self._acknowledge_prefix()
            raise RendezvousError(release_mismatch(self.rank, self._identity.release, None))
        root = self._get(0, self._join_deadline)
        own, theirs = self._identity, Identity.from_hello(root)
        wrong_size = size_mismatch(self.rank, self._job.world_size, root.get("world_size", 0))
        # A rank of this job acknowledges even if its release differs, so that rank 0 reports that.
        if self._hands_out_prefix and not wrong_size and not own.difference(theirs):
            self._acknowledge_prefix()
        if problem := identity_mismatch(self.rank, own, theirs) or wrong_size:
            raise RendezvousError(problem)
        self._nonce = root["word"]

    def _write_hello(self) -> None:
        # The first release takes this key for its first round, and shows the error that it holds.
        own = self._identity
        releases = (own.release, None) if self.rank else (None, own.release)
        error = release_mismatch(self.rank or None, *releases)
        self._set(
            0, **own._asdict(), world_size=self._job.world_size, word=self._nonce, error=error
        )

    def _hand_out_prefix(self) -> list[int]:
        """Replies to every request for the prefix. Returns the ranks that never acknowledged it."""
        store, prefix = self._store, self._prefix
        missing, replied = list(range(1, self._job.world_size)), set[bytes]()
        for _ in self._join_deadline.attempts():
            keys = {rank: _PREFIX_ACK_KEY.format(prefix=prefix, rank=rank) for rank in missing}
            if not (missing := [rank for rank in missing if store.peek(keys[rank]) is None]):
                break
            for rank in missing:
                nonce = store.peek(_PREFIX_REQUEST_KEY.format(rank=rank))
                if nonce and nonce not in replied:
                    replied.add(nonce)
                    store.set(_PREFIX_REPLY_KEY.format(nonce=nonce.decode()), prefix.encode())
        return missing

    def _request_prefix(self) -> str:
        nonce, request = secrets.token_hex(_NONCE_BYTES), _PREFIX_REQUEST_KEY.format(rank=self.rank)
        for _ in self._join_deadline.attempts():
            if prefix := self._store.peek(_PREFIX_REPLY_KEY.format(nonce=nonce)):
                return prefix.decode()
            # The same rank of another job may have overwritten the request.
            if self._store.peek(request) != nonce.encode():
                self._store.set(request, nonce.encode())
        raise self._timeout_error([0])

    def _acknowledge_prefix(self) -> None:
        self._store.set(_PREFIX_ACK_KEY.format(prefix=self._prefix, rank=self.rank), b"yes")

    def _collect(self, value: Any, deadline: Deadline) -> list[Any]:
        """Starts the next round on rank 0, and returns every rank's value."""
        self._round += 1
        return [value, *(self._value(rank, deadline) for rank in range(1, self._job.world_size))]

    def _contribute(self, value: Any, deadline: Deadline) -> Any:
        """Starts the next round on another rank, and returns what rank 0 writes at its end."""
        self._round += 1
        self._set(self._round, value=value)
        return self._value(0, deadline)

    def _key(self, round_number: int, rank: int) -> str:
        if round_number == 0:
            return _HELLO_KEY.format(prefix=self._prefix, rank=rank)
        return f"{self._prefix}/{self._nonce}/{round_number}/{rank}"

    def _set(self, round_number: int, **fields: Any) -> None:
        self._store.set(self._key(round_number, self.rank), json.dumps(fields).encode())

    def _value(self, rank: int, deadline: Deadline) -> Any:
        if "error" in (fields := self._get(rank, deadline)):
            raise RendezvousError(fields["error"])
        return fields["value"]

    def _get(self, rank: int, deadline: Deadline) -> Message:
        key = self._key(self._round, rank)
        try:
            stored = self._store.wait(key, deadline) if self._timed else self._store.get(key)
        except Exception as error:
            raise RendezvousError(
                f"rank {self.rank} heard nothing from rank {rank} through the store: {error}"
                + self._refusal_note()
            ) from error
        if stored is None:
            later = range(rank + 1, self._job.world_size) if rank and self._store.can_peek else ()
            absent = [each for each in later if not self._store.peek(self._key(self._round, each))]
            raise self._timeout_error([rank, *absent])
        fields: Message = json.loads(stored)
        return fields

    def _timeout_error(self, ranks: Iterable[int]) -> RendezvousError:
        return RendezvousError(
            f"timed out: {describe_ranks(ranks)} did not join through the store within "
            f"{self._timeout:g} s; see that every rank is running, has the same UCCL_PY_JOB_ID if "
            f"any, and forms the same groups in the same order{self._refusal_note()}"
        )
