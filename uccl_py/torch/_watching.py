"""Notices a group's failure on a rank that is in no call, as the rank at fault often is."""

import time
from collections.abc import Callable

from uccl_py._communicator import Communicator
from uccl_py._errors import ClosedError, Error
from uccl_py.torch._messages import NOTHING, WATCH_TAG
from uccl_py.torch._threads import threads

# A launcher ends every rank soon after the first has exited with the error.
_PERIOD_SECONDS = 0.1


def watch_for_failure(communicator: Communicator, action: Callable[[], None]) -> None:
    """Calls `action` on another thread if the communicator fails before it is closed."""

    def look() -> None:
        # A message to oneself fails only if the communicator has.
        try:
            communicator.isend(NOTHING, communicator.rank, WATCH_TAG)
            communicator.irecv(NOTHING, communicator.rank, WATCH_TAG).test()
        except ClosedError:
            return
        except Error:
            threads.run(action)
        else:
            threads.call_at(time.monotonic() + _PERIOD_SECONDS, look)

    threads.call_at(time.monotonic() + _PERIOD_SECONDS, look)
