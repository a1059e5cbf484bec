"""A barrier that names the ranks that did not come. Programs match on Gloo's words for that."""

import time

import torch.distributed as dist

from uccl_py._communicator import Communicator
from uccl_py._errors import Error, WaitTimeoutError
from uccl_py.torch._messages import BARRIER_TAG, NOTHING


def monitored_barrier(
    communicator: Communicator, timeout: float, answer_timeout: float, names_all: bool
) -> None:
    """Each rank reports to rank 0, which answers once all have, or else fails the group.

    Args:
        timeout: how long rank 0 waits for the reports.
        answer_timeout: how long the others wait for its answer.
        names_all: whether the error names every missing rank, or only the first.
    """
    if communicator.rank == 0:
        _await_reports(communicator, timeout, names_all)
        return
    try:
        communicator.isend(NOTHING, 0, BARRIER_TAG)
        communicator.irecv(NOTHING, 0, BARRIER_TAG).wait(answer_timeout)
    except Error as error:
        communicator.abort("rank 0 did not answer it in monitoredBarrier")
        raise dist.DistBackendError(
            f"uccl_py: Rank {communicator.rank} successfully reached monitoredBarrier, but "
            f"received errors while waiting for send/recv from rank 0: {error}"
        ) from error


def _await_reports(communicator: Communicator, timeout: float, names_all: bool) -> None:
    deadline, others = time.monotonic() + timeout, range(1, communicator.world_size)
    missing: dict[int, Error] = {}
    for start in communicator.irecv, communicator.isend:
        works = {rank: start(NOTHING, rank, BARRIER_TAG) for rank in others}
        for rank, work in works.items():
            try:
                work.wait(max(0.0, deadline - time.monotonic()))
            except Error as error:
                missing[rank] = error
        if missing:
            break
        deadline = time.monotonic() + timeout
    else:
        return
    named = list(missing) if names_all else [min(missing)]
    text = f"Rank{'s' * names_all} {', '.join(map(str, named))} failed to pass monitoredBarrier"
    cause = missing[named[0]]
    text += f" in {timeout:g} s" if isinstance(cause, WaitTimeoutError) else f": {cause}"
    if timeout <= 0:
        text = "Rank 0 timed out in monitoredBarrier, since its timeout left no time to wait"
    communicator.abort(text)
    raise dist.DistBackendError(f"uccl_py: {text}") from cause
