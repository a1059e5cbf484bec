"""The calls of a communicator, each blocking and not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from uccl_py import _native
from uccl_py._work import Notifier, Work

_Array = TypeVar("_Array")


class Collectives:
    """Arrays are C-contiguous, and only their sizes matter. A call returns the array that holds its
    result, which is a new one if it needs an `out` and gets none.

    `algorithm` is one of `uccl_scheduler.ALGORITHMS`. Collectives of one `priority` run in order;
    "high", "normal" and "low" run side by side, and the more urgent gets the network first.
    """

    _group: _native.Group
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
        # Without a Work, which would be a noticeable part of a small call's time.
        group = self._group
        result: _Array = group.complete(
            group.start("all_reduce", array, out, op, 0, algorithm, priority)
        )
        return result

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
        return Work(
            self._notifier, self._group.start("all_reduce", array, out, op, 0, algorithm, priority)
        )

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
        return self.ireduce(
            array, root, op, out, algorithm=algorithm, priority=priority
        )._complete()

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
        return Work(
            self._notifier, self._group.start("reduce", array, out, op, root, algorithm, priority)
        )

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
        return self.ireduce_scatter(
            array, op, out, algorithm=algorithm, priority=priority
        )._complete()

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
        return Work(
            self._notifier,
            self._group.start("reduce_scatter", array, out, op, 0, algorithm, priority),
        )

    def broadcast(
        self, array: _Array, root: int = 0, *, algorithm: str = "auto", priority: str = "normal"
    ) -> _Array:
        """Replaces every rank's array with the root's."""
        return self.ibroadcast(array, root, algorithm=algorithm, priority=priority)._complete()

    def ibroadcast(
        self, array: _Array, root: int = 0, *, algorithm: str = "auto", priority: str = "normal"
    ) -> Work[_Array]:
        """Starts `broadcast`."""
        return Work(
            self._notifier,
            self._group.start("broadcast", array, None, None, root, algorithm, priority),
        )

    def all_gather(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> _Array:
        """Every rank's array, in rank order; a new `out` has the shape (world_size, *shape)."""
        return self.iall_gather(array, out, algorithm=algorithm, priority=priority)._complete()

    def iall_gather(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        algorithm: str = "auto",
        priority: str = "normal",
    ) -> Work[_Array]:
        """Starts `all_gather`."""
        return Work(
            self._notifier,
            self._group.start("all_gather", array, out, None, 0, algorithm, priority),
        )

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
        return self.igather(array, root, out, algorithm=algorithm, priority=priority)._complete()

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
        return Work(
            self._notifier, self._group.start("gather", array, out, None, root, algorithm, priority)
        )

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
        return self.iscatter(array, root, out, algorithm=algorithm, priority=priority)._complete()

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
        return Work(
            self._notifier,
            self._group.start("scatter", array, out, None, root, algorithm, priority),
        )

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
        return self.iall_to_all(
            array, out, send_counts, recv_counts, algorithm=algorithm, priority=priority
        )._complete()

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
        return Work(
            self._notifier,
            self._group.start(
                "all_to_all", array, out, None, 0, algorithm, priority, send_counts, recv_counts
            ),
        )

    def barrier(self, *, algorithm: str = "auto", priority: str = "normal") -> None:
        """Returns once every rank has called it."""
        return self.ibarrier(algorithm=algorithm, priority=priority)._complete()

    def ibarrier(self, *, algorithm: str = "auto", priority: str = "normal") -> Work[None]:
        """Starts `barrier`."""
        return Work(
            self._notifier, self._group.start("barrier", None, None, None, 0, algorithm, priority)
        )

    def send(self, array: object, peer: int, tag: int = 0) -> int:
        """Returns the message's bytes once the peer has received it. No collective holds it up."""
        return self.isend(array, peer, tag)._complete()

    def isend(self, array: object, peer: int, tag: int = 0) -> Work[int]:
        """Starts `send`."""
        return Work(self._notifier, self._group.message(array, peer, tag, True))

    def recv(self, array: object, peer: int, tag: int = 0) -> int:
        """Takes the peer's next message with this tag, and returns its size in bytes."""
        return self.irecv(array, peer, tag)._complete()

    def irecv(self, array: object, peer: int, tag: int = 0) -> Work[int]:
        """Starts `recv`."""
        return Work(self._notifier, self._group.message(array, peer, tag, False))
