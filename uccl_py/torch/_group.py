"""A process group: each of PyTorch's calls as calls of a communicator.

The names and arguments are PyTorch's. It passes tensors in lists, which once held one for each
device of a process.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves

from uccl_py._communicator import Communicator
from uccl_py._errors import UsageError, WaitTimeoutError
from uccl_py.torch._compiling import never_compiled
from uccl_py.torch._cuda import finish_current_streams, refuse_capture
from uccl_py.torch._messages import Messages
from uccl_py.torch._monitored import monitored_barrier
from uccl_py.torch._profiling import begin_event
from uccl_py.torch._recorder import Entry, GroupRecord, recorder
from uccl_py.torch._reductions import Reduction, numeric, sum_sparse
from uccl_py.torch._staging import DEVICES, Results, read, read_joined
from uccl_py.torch._watching import watch_for_failure
from uccl_py.torch._work import (
    CommWork,
    PendingCopies,
    TorchCall,
    Work,
    abort_for_timeout,
    translate_errors,
)

BACKEND = "uccl_py"
# The longest that shutdown waits for collectives in progress, which others may never join.
_DRAIN_SECONDS = 30.0
_Tensors = Sequence[Tensor]
# A communicator's asynchronous collective, with its array and keywords, not yet started.
_Prepared = partial[Any]
_Start = Callable[..., Sequence[CommWork]]


def _returns_work(name: str) -> Callable[[_Start], Callable[..., Work]]:
    """Makes PyTorch's method out of one that takes `Results` and starts communicator calls.

    `name` is what the profiler, the flight record and errors call it. The names are Gloo's.
    """
    is_collective = name not in ("send", "recv", "recvAnySource")
    # The outputs are the first argument, and the inputs the second, unless one serves for both.
    inputs_at = int(name.endswith(("gather", "scatter", "to_all")))

    def decorate(start: _Start) -> Callable[..., Work]:
        @wraps(start)
        def method(group: ProcessGroup, *arguments: Any, **keywords: Any) -> Work:
            if not group._used:
                group._used = True
                _warn_if_mixed(group)
            options = keywords.get("opts", arguments[-1] if arguments else None)
            timeout = getattr(options, "timeout", None)
            if timeout is None or timeout <= timedelta(0):
                timeout = group.timeout
            given = (*arguments, *keywords.values(), None, None)
            event = None
            if profiler._is_profiler_enabled:
                event = begin_event(f"{BACKEND}:{name}", _tensors_in(given[inputs_at]))
            results = Results()
            try:
                with translate_errors():
                    works = start(group, results, *arguments, **keywords)
            except BaseException:
                if event:
                    event.end()
                raise
            entry = Entry(group._record, name, timeout.total_seconds())
            if is_collective:
                recorder.add_collective(entry, given[inputs_at], given[0])
            call = TorchCall(group.communicator, group._pending, entry, event, works, results)
            # PyTorch waits for a blocking call at once, so that needs no other thread.
            if (results.copies or event) and getattr(options, "asyncOp", True):
                call.when_ended(call.wait_for_results)
            return Work(call)

        return method

    return decorate


def _tensors_in(argument: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(argument) if isinstance(leaf, Tensor)]


def _warn_if_mixed(group: ProcessGroup) -> None:
    """Warns if the group asked for other backends too, which PyTorch drops without a word."""
    asked = dist.distributed_c10d._world.pg_backend_config.get(group, BACKEND)
    if not all(choice.endswith(BACKEND) for choice in asked.split(",")):
        warnings.warn(
            f'this group asked for "{asked}", but PyTorch gives {BACKEND} all of its devices; '
            "make a second group with new_group(backend=...)",
            stacklevel=1,
        )


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise UsageError(f"a rank passes one tensor, not {len(tensors)}; run a rank for each GPU")
    return tensors[0]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _equal_sizes(tensors: _Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _zip_lists(*lists: _Tensors) -> Iterator[tuple[Tensor, ...]]:
    if len({*map(len, lists)}) != 1:
        raise UsageError(f"the lists must be equally long, not of {[*map(len, lists)]} tensors")
    return zip(*lists, strict=True)


def _counts(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """How many elements go with each rank, when `rows` splits the first dimension."""
    length = len(tensor) if tensor.dim() else 1
    rows = rows or [length // size] * size
    if sum(rows) != length or len(rows) != size:
        raise UsageError(f"{length} rows cannot be split among {size} ranks as {list(rows)}")
    return [count * math.prod(tensor.shape[1:]) for count in rows]


class _PassesForGloo:
    """What `_set_pg_timeout` needs of a backend: Gloo's class, as `isinstance` sees it."""

    __class__: Any = dist.ProcessGroupGloo if dist.is_gloo_available() else object

    def __init__(self, set_timeout: Callable[[timedelta], None]) -> None:
        self._set_default_timeout = set_timeout


@never_compiled
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What `init_process_group` and `new_group` make.

    Attributes:
        communicator: the group's `Communicator`, for its `stats()`.
    """

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(
        self, communicator: Communicator, timeout: timedelta, record: GroupRecord | None = None
    ) -> None:
        super().__init__(communicator.rank, communicator.world_size)
        self.communicator = communicator
        self.timeout = timeout
        self._messages = Messages(communicator)
        self._pending = PendingCopies()
        self._name = ""
        self._record = record or GroupRecord("", range(self.size()), self.rank())
        self._used = False
        if recorder.file_prefix:
            watch_for_failure(communicator, partial(recorder.note_failure, self._record))

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in DEVICES]

    def get_backend(self, device: torch.device) -> ProcessGroup:
        """PyTorch's own groups have a backend for each device. This one is its own."""
        return self

    def _get_backend(self, device: torch.device) -> Any:
        # Before PyTorch 2.14, _set_pg_timeout passes over any backend but Gloo and NCCL.
        if sys._getframe(1).f_code.co_name == "_set_pg_timeout":
            return _PassesForGloo(self.set_timeout)
        return self

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = self.communicator.name = name

    def getGroupDesc(self) -> str:
        return self._record.description

    def setGroupDesc(self, description: str) -> None:
        self._record.description = description

    def set_timeout(self, timeout: timedelta) -> None:
        if not isinstance(timeout, timedelta):
            raise UsageError(f"the timeout must be a datetime.timedelta, not {timeout!r}")
        self.timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._record.started

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since every rank counts from 0."""

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self.timeout.total_seconds()
        patience = seconds if timeout is None else timeout.total_seconds()
        try:
            monitored_barrier(self.communicator, patience, patience + seconds, wait_all_ranks)
        except dist.DistBackendError:
            recorder.note_failure(self._record)
            raise

    def shutdown(self) -> None:
        # Another rank may need a collective whose result this one never asked for.
        with self.communicator:
            self.communicator._comm.drain(min(self.timeout.total_seconds(), _DRAIN_SECONDS))
        self._pending.finish_ended(receives_too=True)

    def abort(self) -> None:
        self.communicator.abort("its process group was aborted")
        self.shutdown()

    def _one_per_rank(self, tensors: Any) -> _Tensors:
        parts: _Tensors = tensors if tensors and isinstance(tensors[0], Tensor) else _only(tensors)
        if len(parts) != self.size():
            raise UsageError(f"the list has {len(parts)} tensors for {self.size()} ranks")
        return parts

    def _start(self, calls: Sequence[_Prepared]) -> list[CommWork]:
        """Starts all the calls, or none if one has a bad argument."""
        for call in calls if len(calls) > 1 else ():
            out, op, root = map(call.keywords.get, ("out", "op", "root"))
            collective = call.func.__name__.removeprefix("i")
            self.communicator._comm.check(collective, call.args[0], out, op, root or 0)
        return [call() for call in calls]

    def _room_to_gather(self, results: Results, out: Tensor, reduction: Reduction) -> Tensor:
        """Makes room for every rank's operand, for a reduction that the engine lacks."""
        results.computed(out, lambda: reduction.fold(operands))
        operands = out.new_empty((self.size(), out.numel()))
        return operands

    def _all_reduce(self, results: Results, tensor: Tensor, options: Any) -> _Prepared:
        reduction = Reduction(options, tensor)
        if not reduction.op:
            operands = self._room_to_gather(results, tensor, reduction)
            source = reduction.operand(read(tensor))
            return partial(self.communicator.iall_gather, source, out=operands)
        out = results.into(tensor)
        source = reduction.operand(out)
        return partial(self.communicator.iall_reduce, source, op=reduction.op, out=numeric(out))

    def _all_reduce_each(self, results: Results, tensors: _Tensors, options: Any) -> list[CommWork]:
        sparse = [tensor for tensor in tensors if tensor.is_sparse]
        for tensor in sparse:
            Reduction(options, tensor)
            refuse_capture(tensor.device)
        dense = [tensor for tensor in tensors if not tensor.is_sparse]
        works = self._start([self._all_reduce(results, tensor, options) for tensor in dense])
        results.outputs = list(tensors)
        if not sparse:
            return works
        timeout = self.timeout.total_seconds()
        try:
            for tensor in sparse:
                sum_sparse(self.communicator, tensor, timeout)
        except WaitTimeoutError:
            entry = Entry(self._record, "all_reduce", timeout, self._record.started + 1)
            abort_for_timeout(self.communicator, entry)  # The barrier then fails.
        return [*works, self.communicator.ibarrier()]

    def _reduce(
        self, results: Results, out: Tensor, tensor: Tensor, root: int, options: Any
    ) -> _Prepared:
        reduction, is_root = Reduction(options, tensor), root == self.rank()
        if not reduction.op:
            operands = self._room_to_gather(results, out, reduction) if is_root else None
            source = reduction.operand(read(tensor))
            return partial(self.communicator.igather, source, root=root, out=operands)
        ireduce = partial(self.communicator.ireduce, root=root, op=reduction.op)
        if not is_root:
            return partial(ireduce, reduction.operand(read(tensor)))
        target = results.into(out)
        source = reduction.operand(target if out is tensor else read(tensor))
        return partial(ireduce, source, out=numeric(target))

    def _reduce_scatter(
        self, results: Results, out: Tensor, tensor: Tensor, options: Any
    ) -> _Prepared:
        reduction = Reduction(options, tensor)
        source = reduction.operand(read(tensor))
        if out.dtype != tensor.dtype:  # Their numeric views could hide the difference.
            raise UsageError(f"the output is of {out.dtype}, but the input of {tensor.dtype}")
        if not reduction.op:
            if tensor.numel() != self.size() * out.numel():
                raise UsageError(
                    f"the input has {tensor.numel()} elements, not {out.numel()} for each rank"
                )
            operands = self._room_to_gather(results, out, reduction)
            return partial(self.communicator.iall_to_all, source, out=operands)
        target = numeric(results.into(out))
        return partial(self.communicator.ireduce_scatter, source, op=reduction.op, out=target)

    def _broadcast(self, results: Results, out: Tensor, source: Tensor, root: int) -> _Prepared:
        if root != self.rank():
            return partial(self.communicator.ibroadcast, results.into(out), root=root)
        mine = read(source)
        if out is source:
            results.outputs.append(out)
        elif (out.dtype, out.numel()) == (mine.dtype, mine.numel()):
            results.computed(out, lambda: mine)
        else:
            raise UsageError(
                f"this rank's tensor has {mine.numel()} elements of {mine.dtype}, but its place in "
                f"the list has {out.numel()} of {out.dtype}"
            )
        return partial(self.communicator.ibroadcast, mine, root=root)

    @_returns_work("barrier")
    def barrier(self, results: Results, opts: Any = None) -> list[CommWork]:
        finish_current_streams()  # NCCL's barrier does so too.
        return [self.communicator.ibarrier()]

    @_returns_work("broadcast")
    def broadcast(self, results: Results, tensors: _Tensors, opts: Any = None) -> list[CommWork]:
        tensor = _only(tensors)
        return self._start([self._broadcast(results, tensor, tensor, _root(opts))])

    @_returns_work("all_reduce")
    def allreduce(self, results: Results, tensors: _Tensors, opts: Any = None) -> list[CommWork]:
        return self._all_reduce_each(results, [_only(tensors)], opts)

    @_returns_work("all_reduce")
    def allreduce_coalesced(
        self, results: Results, tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        return self._all_reduce_each(results, tensors, opts)

    @_returns_work("reduce")
    def reduce(self, results: Results, tensors: _Tensors, opts: Any = None) -> list[CommWork]:
        tensor = _only(tensors)
        return self._start([self._reduce(results, tensor, tensor, _root(opts), opts)])

    @_returns_work("all_gather")
    def allgather(
        self, results: Results, outs: Sequence[_Tensors], tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        parts, mine = self._one_per_rank(outs), _only(tensors)
        if _equal_sizes(parts):
            return [self.communicator.iall_gather(read(mine), results.into_joined(parts))]
        return self._start(
            [self._broadcast(results, part, mine, root) for root, part in enumerate(parts)]
        )

    @_returns_work("all_gather")
    def allgather_coalesced(
        self, results: Results, outs: Sequence[_Tensors], tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        gather = self.communicator.iall_gather
        return self._start(
            [
                partial(gather, read(tensor), out=results.into_joined(parts))
                for tensor, *parts in _zip_lists(tensors, *outs)
            ]
        )

    @_returns_work("all_gather")
    def all_gather_single(
        self, results: Results, out: Tensor, tensor: Tensor, opts: Any = None
    ) -> list[CommWork]:
        return [self.communicator.iall_gather(read(tensor), results.into(out))]

    @_returns_work("all_gather")
    def all_gather_single_coalesced(
        self, results: Results, outs: _Tensors, tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        gather, pairs = self.communicator.iall_gather, _zip_lists(outs, tensors)
        return self._start(
            [partial(gather, read(tensor), out=results.into(out)) for out, tensor in pairs]
        )

    @_returns_work("reduce_scatter")
    def reduce_scatter(
        self, results: Results, outs: _Tensors, tensors: Sequence[_Tensors], opts: Any = None
    ) -> list[CommWork]:
        out, parts = _only(outs), self._one_per_rank(tensors)
        if _equal_sizes(parts):
            return self._start([self._reduce_scatter(results, out, read_joined(parts), opts)])
        return self._start(
            [self._reduce(results, out, part, root, opts) for root, part in enumerate(parts)]
        )

    @_returns_work("reduce_scatter")
    def reduce_scatter_single(
        self, results: Results, out: Tensor, tensor: Tensor, opts: Any = None
    ) -> list[CommWork]:
        return self._start([self._reduce_scatter(results, out, tensor, opts)])

    @_returns_work("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, results: Results, outs: _Tensors, tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        pairs = _zip_lists(outs, tensors)
        return self._start([self._reduce_scatter(results, out, each, opts) for out, each in pairs])

    @_returns_work("gather")
    def gather(
        self, results: Results, outs: Sequence[_Tensors], tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        root = _root(opts)
        target = results.into_joined(self._one_per_rank(outs)) if root == self.rank() else None
        return [self.communicator.igather(read(_only(tensors)), root, target)]

    @_returns_work("gather")
    def gather_single(
        self, results: Results, out: Tensor, tensor: Tensor, opts: Any = None
    ) -> list[CommWork]:
        root = _root(opts)
        target = results.into(out) if root == self.rank() else None
        return [self.communicator.igather(read(tensor), root, target)]

    @_returns_work("scatter")
    def scatter(
        self, results: Results, outs: _Tensors, tensors: Sequence[_Tensors], opts: Any = None
    ) -> list[CommWork]:
        root = _root(opts)
        source = read_joined(self._one_per_rank(tensors)) if root == self.rank() else None
        return [self.communicator.iscatter(source, root, results.into(_only(outs)))]

    @_returns_work("all_to_all")
    def alltoall(
        self, results: Results, outs: _Tensors, tensors: _Tensors, opts: Any = None
    ) -> list[CommWork]:
        source = read_joined(self._one_per_rank(tensors))
        target = results.into_joined(self._one_per_rank(outs))
        counts = [[part.numel() for part in parts] for parts in (tensors, outs)]
        return [self.communicator.iall_to_all(source, target, *counts)]

    @_returns_work("all_to_all")
    def all_to_all_single(
        self,
        results: Results,
        out: Tensor,
        tensor: Tensor,
        out_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any = None,
    ) -> list[CommWork]:
        counts = _counts(tensor, rows, self.size()), _counts(out, out_rows, self.size())
        return [self.communicator.iall_to_all(read(tensor), results.into(out), *counts)]

    @_returns_work("send")
    def send(self, results: Results, tensors: _Tensors, peer: int, tag: int) -> list[CommWork]:
        return [self._messages.send(read(_only(tensors)), peer, tag)]

    @_returns_work("recv")
    def recv(self, results: Results, tensors: _Tensors, peer: int, tag: int) -> list[CommWork]:
        results.source = lambda: peer
        return [self._messages.receive(results.into(_only(tensors)), peer, tag)]

    @_returns_work("recvAnySource")
    def recv_anysource(self, results: Results, tensors: _Tensors, tag: int) -> list[CommWork]:
        tensor = _only(tensors)
        if tensor.is_cuda:
            # It goes through host memory, since the thread that posts it cannot know the stream.
            staged = read(tensor).cpu()
            results.computed(tensor, lambda: staged)
        else:
            staged = results.into(tensor)
        work = self._messages.receive_any(staged, tag)
        results.source = lambda: work.source
        return [work]

    # Older names, which parts of PyTorch and of libraries still call.
    _set_default_timeout = set_timeout
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
