import os
import signal
import socket
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, children, eventually, job_outcomes, reserved_port
from uccl_py import RendezvousError
from uccl_py._bootstrap import sockets
from uccl_py._bootstrap.job import Job
from uccl_py._bootstrap.socket_rendezvous import socket_rendezvous


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


def join(port, rank, size, timeout=TIMEOUT, delay=0):
    time.sleep(delay)
    with uccl_py.Communicator(rank, size, port=port, timeout=timeout) as comm:
        return comm.all_reduce(np.ones(1)).item()


def outcomes(port, *ranks):
    with children(lambda arguments: join(port, *arguments), ranks) as processes:
        return [process.outcome() for process in processes]


def assert_all_failed(errors, text):
    for error in errors:
        assert isinstance(error, RendezvousError), error
        assert text in str(error)


def dial(port):
    connection = socket.socket()
    eventually(lambda: connection.connect_ex(("127.0.0.1", port)) == 0)
    connection.settimeout(TIMEOUT)
    return connection


@pytest.mark.parametrize("late", [0, 2])
def test_ranks__start_in_any_order(port, late):
    ranks = [(rank, 3, None, 0.4 * (rank == late)) for rank in range(3)]
    assert outcomes(port, *ranks) == [3, 3, 3]


def test_timeout__names_the_missing_ranks_on_every_rank(port):
    errors = outcomes(port, (0, 7), (2, 7), (3, 7, 2))
    assert_all_failed(errors, "timed out waiting for ranks 1, 4-6 of 7")


def test_timeout__names_rank_0(port):
    with pytest.raises(RendezvousError, match=f"waiting for rank 0 at 127.0.0.1 port {port}"):
        join(port, 1, 2, timeout=0.2)


def test_duplicate_rank__fails_all(port):
    assert_all_failed(outcomes(port, (0, 3), (1, 3), (1, 3)), "two processes are rank 1")


def test_world_sizes_differ__the_odd_rank_is_turned_away_and_named_at_the_timeout(port):
    with Child(join, port, 0, 3) as root:
        assert_all_failed(outcomes(port, (2, 4)), "rank 2 has world size 4, but rank 0 has 3")
        errors = [*outcomes(port, (1, 3, 0.5)), root.outcome()]
    assert_all_failed(errors, "turned away: rank 2 has world size 4")


def test_port_in_use__says_so(port):
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(RendezvousError, match="in use; either two processes are rank 0, or MASTER"),
    ):
        join(port, 0, 2)


def test_foreign_server__is_not_taken_for_rank_0(port):
    with socket.create_server(("127.0.0.1", port)) as server, Child(join, port, 1, 2, 0) as rank:
        server.settimeout(TIMEOUT)
        with server.accept()[0] as connection:
            connection.sendall(b"SSH-2.0\r\n")
            assert_all_failed([rank.outcome()], "not uccl-py")


def test_stray_clients__are_harmless(port):
    opening = sockets.encode()[:-2]
    strays = [b"", b"GET / HTTP/1.0\r\n\r\n", opening, opening + b"\xff\n", opening + b"}\n"]
    with Child(join, port, 0, 2) as root, ExitStack() as stack:
        dial(port).close()
        for payload in strays:
            stack.enter_context(dial(port)).sendall(payload)
        with dial(port) as newer:
            newer.sendall(b'{"uccl-py": 99}\n')
            assert b"install the same uccl-py" in newer.makefile("rb").readline()
        with (
            pytest.raises(RendezvousError, match="another job"),
            socket_rendezvous(Job(1, 2, None, "127.0.0.1", port, key="other"), TIMEOUT),
        ):
            pass
        assert join(port, 1, 2) == root.result() == 2


def test_rank_that_cannot_open_its_device__tells_the_others():
    errors = job_outcomes(None, 3, settings=lambda rank: {"device": "nosuch"} if rank == 1 else {})
    assert isinstance(errors.pop(1), uccl_py.DeviceError)
    assert_all_failed(errors, "rank 1 failed to start: DeviceError: there is no device 'nosuch'")


def test_all_gather__can_be_repeated_with_large_values(port):
    def main(rank):
        with socket_rendezvous(Job(rank, 3, None, "127.0.0.1", port), TIMEOUT) as rendezvous:
            for length in (0, 200_000, 5):
                expected = [bytes([peer]) * length * peer for peer in range(3)]
                assert rendezvous.all_gather(expected[rank]) == expected
            return rendezvous.placement

    with children(main, range(3)) as ranks:
        assert [rank.result() for rank in ranks] == [(n, "127.0.0.1") for n in range(3)]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c__interrupts(port, rank):
    def body():
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        join(port, rank, 2, timeout=None)

    with Child(body) as child:
        assert isinstance(child.outcome(), KeyboardInterrupt)
