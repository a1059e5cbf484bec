"""A new prefix for a group's keys, in a store that still holds those of earlier attempts.

Frameworks give out the same names again after a failure, which may have struck while the ranks were
meeting. So each rank knocks with a random word, and rank 0 answers every word that it sees.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from uccl_py._errors import RendezvousError

_PAUSE_MAX = 0.1


class Board(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...

    def peek(self, key: str, /) -> bytes | None: ...


def _polls(timeout: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, _PAUSE_MAX)
        yield


def _late(who: str, timeout: float) -> RendezvousError:
    return RendezvousError(
        f"{who} did not join the group within {timeout:g} s; see that every rank is running, and "
        "forms the same groups in the same order"
    )


def wait_for(peek: Callable[[str], bytes | None], key: str, timeout: float) -> bytes:
    for _ in _polls(timeout):
        if (value := peek(key)) is not None:
            return value
    raise TimeoutError(f"nobody set {key} within {timeout:g} s")


def fresh_prefix(board: Board, rank: int, world_size: int, timeout: float) -> str:
    word = secrets.token_hex(8)
    if rank == 0:
        _invite(board, word, world_size, timeout)
        return word
    board.set(f"knock/{rank}", word.encode())
    try:
        prefix = wait_for(board.peek, f"invitation/{word}", timeout).decode()
    except TimeoutError:
        raise _late("rank 0", timeout) from None
    board.set(f"{prefix}/came/{rank}", b"yes")
    return prefix


def _invite(board: Board, prefix: str, world_size: int, timeout: float) -> None:
    missing, answered = list(range(1, world_size)), set[bytes]()
    for _ in _polls(timeout):
        missing = [rank for rank in missing if board.peek(f"{prefix}/came/{rank}") is None]
        if not missing:
            return
        for rank in missing:
            if (word := board.peek(f"knock/{rank}")) and word not in answered:
                answered.add(word)
                board.set(f"invitation/{word.decode()}", prefix.encode())
    others = f" and {len(missing) - 1} more" if missing[1:] else ""
    raise _late(f"rank {missing[0]}{others}", timeout)
