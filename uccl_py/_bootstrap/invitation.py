"""A new prefix for a group's keys, in a store that still holds those of earlier attempts.

Frameworks give out the same names again after a failure, which may have struck while the ranks were
meeting. So each rank knocks with a random word, and rank 0 answers every word that it sees.
"""

import secrets
from typing import Protocol

from uccl_py._bootstrap.sockets import Deadline


class Board(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...

    def peek(self, key: str, /) -> bytes | None: ...


def invite(board: Board, prefix: str, world_size: int, deadline: Deadline) -> list[int]:
    """Rank 0's part. Returns the ranks that did not accept in time."""
    missing, answered = list(range(1, world_size)), set[bytes]()
    for _ in deadline.polls():
        missing = [rank for rank in missing if board.peek(f"{prefix}/came/{rank}") is None]
        if not missing:
            break
        for rank in missing:
            if (word := board.peek(f"knock/{rank}")) and word not in answered:
                answered.add(word)
                board.set(f"invitation/{word.decode()}", prefix.encode())
    return missing


def knock(board: Board, rank: int, deadline: Deadline) -> str | None:
    """The prefix, unless rank 0 does not answer in time."""
    word = secrets.token_hex(8)
    for _ in deadline.polls():
        if prefix := board.peek(f"invitation/{word}"):
            return prefix.decode()
        # The same rank of another job may have knocked over it.
        if board.peek(f"knock/{rank}") != word.encode():
            board.set(f"knock/{rank}", word.encode())
    return None


def accept(board: Board, prefix: str, rank: int) -> None:
    board.set(f"{prefix}/came/{rank}", b"yes")
