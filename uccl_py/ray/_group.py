"""The `ray.util.collective` backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from uccl_py import _native
from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError

BACKEND = "UCCL_PY"
_RENDEZVOUS_SECONDS = 300.0
_OPS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}


class _Store:
    """Ray's internal key-value store, which Ray's own backends use for their rendezvous too."""

    def __init__(self, group_name: str) -> None:
        self._namespace = f"uccl_py/{ray.get_runtime_context().namespace}/{group_name}"
        self._written: set[str] = set()

    def set(self, key: str, value: bytes) -> None:
        self._written.add(key)
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def check(self, keys: Sequence[str]) -> bool:
        return all(internal_kv._internal_kv_exists(key, namespace=self._namespace) for key in keys)

    def get(self, key: str) -> bytes:
        """Returns at once. The rendezvous calls `check` first, so the key is there."""
        return internal_kv._internal_kv_get(key, namespace=self._namespace) or b""

    def clear(self) -> None:
        for key in self._written:
            internal_kv._internal_kv_del(key, namespace=self._namespace)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise UsageError(f"a rank passes one tensor, not {len(tensors)}; run an actor for each GPU")
    return tensors[0]


def _without_grad(tensor: Any) -> Any:
    return tensor.data if hasattr(tensor, "requires_grad") else tensor


def _on_device_of(tensor: Any) -> AbstractContextManager[Any]:
    """Makes a CuPy array's GPU current, because CuPy allocates and copies on the current one."""
    device: Any = getattr(tensor, "device", None)
    return device if hasattr(device, "use") else nullcontext()


def _copy(target: Any, source: Any) -> None:
    with _on_device_of(target):
        _without_grad(target)[...] = _without_grad(source)


def _contiguous(tensor: Any) -> Any:
    """Returns a torch, NumPy or CuPy array itself if it is contiguous, and otherwise a copy."""
    if hasattr(tensor, "contiguous"):
        return tensor.contiguous()
    with _on_device_of(tensor):
        return tensor if tensor.flags.c_contiguous else tensor.copy()


@contextmanager
def _staged(tensor: Any, is_output: bool = True) -> Iterator[Any]:
    """Yields the tensor in contiguous memory. An output is in `tensor` when the block ends."""
    staged = _contiguous(tensor)
    yield staged
    if is_output and staged is not tensor:
        _copy(tensor, staged)


def _empty_rows(parts: Sequence[Any], like: Any) -> Any:
    """Allocates one array with a row for each of the parts, which must all be shaped as `like`."""
    for part in parts:
        if (part.shape, part.dtype) != (like.shape, like.dtype):
            raise UsageError(
                f"each tensor of the list must be {like.dtype} of shape {tuple(like.shape)}, but "
                f"one is {part.dtype} of shape {tuple(part.shape)}"
            )
    with _on_device_of(like):
        return _native.empty_like(like, (len(parts), *like.shape))


def _op(options: Any) -> str:
    return "sum" if options is None else _OPS[options.reduceOp.name]


class Group(BaseGroup):  # type: ignore[misc]
    """What `init_collective_group` makes, and `get_group_handle` returns.

    Attributes:
        communicator: the group's `Communicator`, with its `stats()` and its other collectives.
    """

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        store = _Store(group_name)
        self.communicator = Communicator.from_store(
            store,
            rank,
            world_size,
            prefix=None,
            address=ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]"),
            timeout=_RENDEZVOUS_SECONDS,
            # A fixed id lets a group hold actors of several Ray jobs. That is safe, because jobs
            # share a namespace only on purpose.
            job_id=_native.settings([])["job_id"] or "ray",
        )
        self.communicator.name = group_name
        store.clear()  # After a failure the keys stay, so that the others can read why.

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self.communicator.close()

    def barrier(self, options: Any = None) -> None:
        self.communicator.barrier()

    def allreduce(self, tensors: Sequence[Any], options: Any = None) -> None:
        with _staged(_only(tensors)) as tensor:
            self.communicator.all_reduce(tensor, _op(options))

    def reduce(self, tensors: Sequence[Any], options: Any) -> None:
        with _staged(_only(tensors), is_output=options.root_rank == self.rank) as tensor:
            self.communicator.reduce(tensor, options.root_rank, _op(options))

    def broadcast(self, tensors: Sequence[Any], options: Any) -> None:
        with _staged(_only(tensors), is_output=options.root_rank != self.rank) as tensor:
            self.communicator.broadcast(tensor, options.root_rank)

    def allgather(self, lists: Sequence[Any], tensors: Sequence[Any], options: Any = None) -> None:
        parts, tensor = _only(lists), _only(tensors)
        rows = self.communicator.all_gather(_contiguous(tensor), _empty_rows(parts, tensor))
        for part, row in zip(parts, rows, strict=True):
            _copy(part, row)

    def reducescatter(
        self, tensors: Sequence[Any], lists: Sequence[Any], options: Any = None
    ) -> None:
        rows = _empty_rows(_only(lists), _only(tensors))
        for index, part in enumerate(_only(lists)):
            _copy(rows[index, ...], part)
        with _staged(_only(tensors)) as tensor:
            self.communicator.reduce_scatter(rows, _op(options), tensor)

    def send(self, tensors: Sequence[Any], options: Any) -> None:
        self.communicator.send(_contiguous(_only(tensors)), options.dst_rank)

    def recv(self, tensors: Sequence[Any], options: Any) -> None:
        with _staged(_only(tensors)) as tensor:
            self.communicator.recv(tensor, options.src_rank)
