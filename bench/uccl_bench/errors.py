"""How failures reach the user: one line on standard error, and an exit status."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

FAILED = 1
USAGE = 2
INTERRUPTED = 128 + signal.SIGINT


class BenchError(Exception):
    """A failure whose message names the cause and the fix, so that it needs no traceback."""

    status = FAILED


class UsageError(BenchError):
    """The command line or an input file is wrong."""

    status = USAGE


def is_expected(error: BaseException) -> bool:
    """Whether the message alone explains `error`. Anything else is a bug, and keeps its trace."""
    # This goes by the module's name, so that reporting an error never has to load the engine.
    package = type(error).__module__.partition(".")[0]
    from_library = package in ("uccl_py", "uccl_scheduler", "uccl_parsing")
    return from_library or isinstance(error, BenchError | OSError | MemoryError)


def _status(error: Exception) -> int:
    if isinstance(error, BenchError):
        return error.status
    return USAGE if type(error).__module__ == "uccl_parsing.yaml_file" else FAILED


@contextmanager
def reported(prefix: str = "uccl-bench") -> Iterator[None]:
    """Turns an expected error into a message and an exit."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except Exception as error:
        if not is_expected(error):
            raise
        # One write, so that the lines of several ranks do not interleave.
        sys.stderr.write(f"{prefix}: {str(error) or type(error).__name__}\n")
        raise SystemExit(_status(error)) from None
