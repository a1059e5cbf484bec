"""The calls of a communicator, each in a blocking and a non-blocking form."""

# Each method returns the untyped result of `_run` as it is. A cast would add bytecodes at which
# Ctrl-C could lose the result of a finished call.
# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from uccl_py import _native, _ptx
from uccl_py._work import Notifier, Work

_Array = TypeVar("_Array")

# The binding imports nothing from uccl_py, so it is told here where to get the GPU kernels.
_native.set_ptx_source(_ptx.module)


class Collectives:
    """Arrays are C-contiguous and of any shape. All ranks' have one element type, which a plain
    buffer of bytes always matches. A call returns the array that holds its result, which is a new
    one if it needs an `out` and gets none.

    `algorithm` is one of `uccl_scheduler.ALGORITHMS`. Collectives of one `priority` run in order;
    "high", "normal" and "low" run side by side, and the more urgent gets the network first.
    """

    _comm: _native.Comm
    _notifier: Notifier

    def all_reduce(
        self,
        array: _Array,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Combines the arrays of all ranks, element by element. Every rank gets the same bits.

        Args:
            array: of any integer type, float8_e4m3fn, float8_e5m2, float16, bfloat16, float32 or
                float64.
            op: "sum", "prod", "min", "max" or "avg".
            out: where the result goes, leaving `array` untouched. By default it replaces `array`.
        """
        return self._run("all_reduce", array, out, op, 0, algorithm, priority)

    def iall_reduce(
        self,
        array: _Array,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `all_reduce`."""
        return self._begin("all_reduce", array, out, op, 0, algorithm, priority)

    def reduce(
        self,
        array: _Array,
        root: int = 0,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array | None:
        """`all_reduce` for the root alone. Other ranks write nothing, and return None."""
        return self._run("reduce", array, out, op, root, algorithm, priority)

    def ireduce(
        self,
        array: _Array,
        root: int = 0,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array | None]:
        """Starts `reduce`."""
        return self._begin("reduce", array, out, op, root, algorithm, priority)

    def reduce_scatter(
        self,
        array: _Array,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Combines the arrays, and gives rank r the r-th of `world_size` equal blocks."""
        return self._run("reduce_scatter", array, out, op, 0, algorithm, priority)

    def ireduce_scatter(
        self,
        array: _Array,
        op: str = "sum",
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `reduce_scatter`."""
        return self._begin("reduce_scatter", array, out, op, 0, algorithm, priority)

    def broadcast(
        self, array: _Array, root: int = 0, *, algorithm: str = "auto", priority: str = "normal"
    ) -> _Array:
        """Replaces every rank's array with the root's."""
        return self._run("broadcast", array, None, None, root, algorithm, priority)

    def ibroadcast(
        self, array: _Array, root: int = 0, *, algorithm: str = "auto", priority: str = "normal"
    ) -> Work[_Array]:
        """Starts `broadcast`."""
        return self._begin("broadcast", array, None, None, root, algorithm, priority)

    def all_gather(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Every rank's array, in rank order; a new `out` has the shape (world_size, *shape)."""
        return self._run("all_gather", array, out, None, 0, algorithm, priority)

    def iall_gather(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `all_gather`."""
        return self._begin("all_gather", array, out, None, 0, algorithm, priority)

    def gather(
        self,
        array: _Array,
        root: int = 0,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array | None:
        """`all_gather` for the root alone. Other ranks return None."""
        return self._run("gather", array, out, None, root, algorithm, priority)

    def igather(
        self,
        array: _Array,
        root: int = 0,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array | None]:
        """Starts `gather`."""
        return self._begin("gather", array, out, None, root, algorithm, priority)

    def scatter(
        self,
        array: _Array | None,
        root: int = 0,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Gives rank r the r-th equal block of the root's array. Other ranks pass only `out`."""
        return self._run("scatter", array, out, None, root, algorithm, priority)

    def iscatter(
        self,
        array: _Array | None,
        root: int = 0,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `scatter`."""
        return self._begin("scatter", array, out, None, root, algorithm, priority)

    def all_to_all(
        self,
        array: _Array,
        out: _Array | None = None,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Sends the r-th block of `array` to rank r, and takes the r-th of `out` from it.

        Blocks are equal, unless `send_counts` and `recv_counts` give the elements of each.
        """
        return self._run(
            "all_to_all", array, out, None, 0, algorithm, priority, send_counts, recv_counts
        )

    def iall_to_all(
        self,
        array: _Array,
        out: _Array | None = None,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `all_to_all`."""
        return self._begin(
            "all_to_all", array, out, None, 0, algorithm, priority, send_counts, recv_counts
        )

    def barrier(self, *, algorithm: str = "auto", priority: str = "normal") -> None:
        """Returns once every rank has called it."""
        return self._run("barrier", None, None, None, 0, algorithm, priority)

    def ibarrier(self, *, algorithm: str = "auto", priority: str = "normal") -> Work[None]:
        """Starts `barrier`."""
        return self._begin("barrier", None, None, None, 0, algorithm, priority)

    def send(self, array: object, peer: int, tag: int = 0) -> int:
        """Returns the message's bytes once the peer has received it. No collective holds it up."""
        return self._run_message(array, peer, tag, True)

    def isend(self, array: object, peer: int, tag: int = 0) -> Work[int]:
        """Starts `send`."""
        return self._begin(array, peer, tag, True, start=_native.Comm.start_message)

    def recv(self, array: object, peer: int, tag: int = 0) -> int:
        """Takes the peer's next message with this tag, and returns its size in bytes."""
        return self._run_message(array, peer, tag, False)

    def irecv(self, array: object, peer: int, tag: int = 0) -> Work[int]:
        """Starts `recv`."""
        return self._begin(array, peer, tag, False, start=_native.Comm.start_message)

    def _run(
        self,
        collective: str,
        array: object,
        out: object,
        op: str | None,
        root: int,
        algorithm: str,
        priority: str,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> Any:
        # Ctrl-C may come between any two bytecodes, so the call exists before it starts, and the
        # handler covers everything up to the return.
        call = _native.Call()
        try:
            return self._comm.run(
                call,
                collective,
                array,
                out,
                op,
                root,
                algorithm,
                priority,
                send_counts,
                recv_counts,
            )
        except BaseException:
            self._comm.abandon(call)
            raise

    def _run_message(self, array: object, peer: int, tag: int, sending: bool) -> Any:
        call = _native.Call()
        try:
            self._comm.start_message(call, array, peer, tag, sending)
            return self._comm.wait_or_abort(call)
        except BaseException:
            self._comm.abandon(call)
            raise

    def _begin(
        self, *arguments: object, start: Callable[..., None] = _native.Comm.start
    ) -> Work[Any]:
        call = _native.Call()
        try:
            start(self._comm, call, *arguments)
            return Work(self._notifier, call)
        except BaseException:
            self._comm.abandon(call)
            raise
