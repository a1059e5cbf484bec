"""Stall lines, dumps and timeouts name the call, its number, the group and the rank."""

import os
import re
import signal

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, eventually, fork, job
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import survey

ARRAY = np.zeros(100_000, np.float32)
CALLS = {
    "small": (
        lambda comm: comm.iall_reduce(ARRAY[:2]),
        'all_reduce (collective 3 of group "data")',
    ),
    "large": (
        lambda comm: comm.iall_gather(ARRAY, priority="high"),
        'all_gather (collective 3 of group "data")',
    ),
    "message": (lambda comm: comm.irecv(ARRAY, 1, tag=9), 'recv (tag 9 in group "data")'),
}


def dumps_in(folder):
    return survey([folder] if folder.exists() else []).reports


@pytest.mark.parametrize("name", CALLS)
def test_stall__names_the_call(live, tmp_path, capfd, name):
    start, title = CALLS[name]
    ours, theirs = fork.Pipe()

    def body(comm):
        comm.name = "data"
        comm.barrier()
        comm.barrier()
        if comm.rank == 1:
            return theirs.poll(TIMEOUT)
        work = start(comm)
        with pytest.raises(uccl_py.WaitTimeoutError) as timeout:
            work.wait(0.01)
        theirs.poll(TIMEOUT)
        return str(timeout.value)

    dumps = tmp_path / "dumps"
    with ours, job(body, 2, stall_time=0.2, dump_dir=str(dumps)) as ranks:
        eventually(lambda: dumps_in(dumps))
        (dump,) = dumps_in(dumps)
        ours.send("go on")
        assert ranks[0].result().endswith(f"on rank 0 within 0.01 s; it is still in {title}")
    line = rf"{re.escape(title)} on rank 0 has waited \d+ s for rank 1 at \S+/lo \(127.0.0.1\)"
    assert re.search(line, capfd.readouterr().err)
    (peer,) = dump.peers
    assert (dump.rank, dump.groups[0].call_title, peer.waiting_in.call_title) == (0, title, title)
    assert peer.title.startswith('rank 1 of group "data" (')


def test_deadlock__names_both_calls(live):
    def body(comm):
        comm.barrier() if comm.rank == 0 else comm.recv(ARRAY, 0)

    with job(body, 2, stall_time=0.4):
        eventually(lambda: diagnose(dumps_in(live)))
        eventually(lambda: diagnose(dumps_in(live))[0].kind == "deadlock")
        text = diagnose(dumps_in(live))[0].text
    assert re.search(r'rank 0 \([^)]*\) is in barrier \(collective 1 of group "world"\)', text)
    assert re.search(r'rank 1 \([^)]*\) is in recv \(tag 0 in group "world"\)', text)


def test_peer_timeout__names_the_call_in_its_error_and_dump(live, tmp_path):
    def body(comm):
        if comm.rank == 1:
            comm.recv(ARRAY[:1], 0)
            os.kill(os.getpid(), signal.SIGSTOP)
        comm.isend(ARRAY[:1], 1)
        comm.broadcast(ARRAY, root=1)

    dumps = tmp_path / "dumps"
    with job(body, 2, dump_dir=str(dumps), settings=lambda rank: {"peer_timeout": 3}) as ranks:
        error = ranks[0].outcome()
    title = 'broadcast (collective 1 of group "world")'
    assert str(error).endswith(f"; rank 0 was in {title}")
    assert dumps_in(dumps)[0].groups[0].call_title == title


def test_abort__tells_the_others_which_call_it_ended(live):
    def body(comm):
        comm.name = 'a"\n%s' + "é" * 100
        with pytest.raises(uccl_py.UsageError, match="must be a string"):
            comm.name = 7
        if comm.rank == 1:
            comm.send(ARRAY[:1], 0)
            comm.recv(ARRAY, 0)
        comm.recv(ARRAY[:1], 1)
        comm.ibarrier()
        comm.abort("it took too long")

    with job(body, 2) as ranks:
        error = ranks[1].outcome()
    assert str(error) == (
        "rank 0 aborted the communicator: it took too long; rank 0 was in barrier (collective 1 of "
        f'group "a"?%s{"é" * 29}")'
    )
