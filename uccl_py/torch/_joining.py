"""Forming a group through torch's store."""

import os
from typing import Any

import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError
from uccl_py._invitation import fresh_prefix
from uccl_py.torch._group import ProcessGroup
from uccl_py.torch._work import translated


class _Board:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def peek(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def create_group(group: Any, options: object) -> ProcessGroup:
    """What PyTorch calls on each member of a new group."""
    if options is not None:
        raise UsageError("uccl_py takes no pg_options; set UCCL_PY_* variables instead")
    store, size = group.store, group.group_size
    timeout = group.timeout.total_seconds()
    world = dist.group.WORLD
    with translated():
        communicator = Communicator.from_store(
            store,
            group.group_rank,
            size,
            prefix=fresh_prefix(_Board(store), group.group_rank, size, timeout),
            # The default group is destroyed last, so the others may borrow its endpoint.
            endpoint=world.communicator.endpoint if isinstance(world, ProcessGroup) else None,
            address=_host_of(store),
            local_rank=_local_rank(),
            timeout=timeout,
        )
    return ProcessGroup(communicator, group.timeout)


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _local_rank() -> int | None:
    text = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", ""))
    return int(text) if text.isdecimal() else None
