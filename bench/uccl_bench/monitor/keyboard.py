"""Lets `top` wait for its next refresh, or for `q`."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def quit_key() -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits some seconds, and returns True as soon as the user quits."""
    if sys.stdin is None or not sys.stdin.isatty():
        yield partial(_wait, [])
        return
    terminal = sys.stdin.fileno()
    modes = termios.tcgetattr(terminal)
    try:
        tty.setcbreak(terminal, termios.TCSANOW)  # Keys arrive without Enter, and are not echoed.
        yield partial(_wait, [terminal])
    finally:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, modes)


def _wait(terminals: list[int], seconds: float) -> bool:
    until = time.monotonic() + seconds
    while select.select(terminals, [], [], max(0.0, until - time.monotonic()))[0]:
        keys = os.read(terminals[0], 64)
        if not keys or b"q" in keys or b"Q" in keys:
            return True
    return False
