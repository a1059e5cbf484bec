"""How ranks meet through a key-value store of the caller's."""

import json
import socket
from contextlib import suppress
from typing import Protocol

from uccl_py._errors import RendezvousError
from uccl_py._job import Job
from uccl_py._placement import Place, Sighting, assign_places, host_id
from uccl_py._rendezvous import Meeting
from uccl_py._venue import local_address


class Store(Protocol):
    """`get` waits for the key, and raises if it does not come. torch's stores are such."""

    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes: ...


def _address_towards(host: str | None) -> str | None:
    """This host's address on its route to another. Nothing is sent."""
    with suppress(OSError, UnicodeError):
        if host:
            family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return local_address(probe)
    return None


class StoreMeeting(Meeting):
    """Rank 0 collects each round's values and stores them together, so that reads stay few."""

    def __init__(self, job: Job, store: Store, prefix: str) -> None:
        super().__init__(job, None)
        self._store = store
        self._prefix = prefix
        self._round = 0

    def join(self) -> None:
        job = self._job
        own = [job.world_size, host_id(), job.local_rank, _address_towards(job.address)]
        ranks = [json.loads(each) for each in self.exchange(json.dumps(own).encode())]
        for rank, (size, *_) in enumerate(ranks):
            if size != len(ranks):
                raise RendezvousError(
                    f"rank {rank} has world size {size}, but rank 0 has {len(ranks)}"
                )
        sightings = [Sighting(*rank[1:]) for rank in ranks]
        place = assign_places(sightings)[job.rank]
        if any(each.host != sightings[0].host for each in sightings):
            # A host's own name may resolve to loopback there, which is no use to the rest.
            outside = next(each.address for each in sightings if each.host != own[1])
            address = sightings[job.rank].address
            if address is None or address == "::1" or address.startswith("127."):
                address = _address_towards(outside)
            usable = address and address != "::1" and not address.startswith("127.")
            place = Place(place.local_rank, address if usable else None)
        self.place = place

    def exchange(self, handle: bytes) -> list[bytes]:
        self._round += 1
        if self.rank == 0:
            others = [self._get(rank) for rank in range(1, self._job.world_size)]
            values = [handle.hex(), *(other["value"] for other in others)]
            self._set(self._round, value=" ".join(values))
        else:
            self._set(self._round, value=handle.hex())
            values = self._get(0)["value"].split(" ")
        return [bytes.fromhex(value) for value in values]

    def report(self, error: str) -> None:
        # Others wait for this rank's part of this round, if it is rank 0, or else of the next.
        with suppress(Exception):
            self._set(self._round + 1, error=error)
            if self.rank == 0:
                self._set(self._round, error=error)

    def close(self) -> None:
        pass

    def _set(self, turn: int, **fields: str) -> None:
        self._store.set(f"{self._prefix}/1/{turn}/{self.rank}", json.dumps(fields).encode())

    def _get(self, rank: int) -> dict[str, str]:
        try:
            stored = self._store.get(f"{self._prefix}/1/{self._round}/{rank}")
        except Exception as error:
            raise RendezvousError(
                f"rank {self.rank} heard nothing from rank {rank} through the store: {error}"
            ) from error
        fields: dict[str, str] = json.loads(bytes(stored))
        if "error" in fields:
            raise RendezvousError(fields["error"])
        return fields
