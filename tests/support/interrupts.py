"""Ctrl-C at each bytecode of uccl_py in turn.

    for interruption in every_instant():
        with interruption:
            flow.recv(buffer)
        if interruption.happened:
            ...

A signal's handler runs at only some of these instants, which differ between versions of Python.
"""

import dis
import sys
from pathlib import Path

import uccl_py

PACKAGE = str(Path(uccl_py.__file__).parent)
# The first two hand a finished result to the caller, so an interruption there is the caller's.
# The others mark the edge of a `try` or suspend a coroutine, and no handler ever runs at them.
SKIPPED = {"RETURN_VALUE", "RETURN_CONST", "POP_BLOCK", "NOP", "YIELD_VALUE", "YIELD_FROM"}


class Interruption:
    """Raises KeyboardInterrupt after this many bytecodes of its block, and swallows it."""

    def __init__(self, bytecodes):
        self.happened = False
        self._left = bytecodes

    def __enter__(self):
        self._previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 otherwise traces none at all.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._previous)
        assert kind is not None or not self.happened, "the interruption was swallowed"
        return self.happened and kind is KeyboardInterrupt

    def _on_call(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        return self._on_step

    def _on_step(self, frame, event, argument):
        if event == "opcode" and dis.opname[frame.f_code.co_code[frame.f_lasti]] not in SKIPPED:
            self._left -= 1
            if self._left == -1:
                self.happened = True
                raise KeyboardInterrupt
        return self._on_step


def every_instant():
    """Ever later interruptions, until one comes too late for its block."""
    bytecodes = 0
    while True:
        interruption = Interruption(bytecodes)
        yield interruption
        if not interruption.happened:
            assert bytecodes > 0, "nothing was interrupted"
            return
        bytecodes += 1
