"""A killed process is noticed without the peer timeout, and nothing else is taken for a death.

The peer timeout is off in these tests, so a death that is missed leaves its test hanging.
"""

import asyncio
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import uccl_py
from support.cluster import HEAD, firewall, in_cluster, needs_nft
from support.interrupts import every_instant
from support.ranks import (
    TIMEOUT,
    Child,
    children,
    eventually,
    fork,
    job,
    job_outcomes,
    reserved_port,
)
from uccl_bench.lab.fabric import move_to_host
from uccl_py._lifelines import link, loop

# Several times as long as an engine waits for a peer that is said to have died.
PAUSE = 1.0
WARNING = "noticing a killed process may take UCCL_PY_PEER_TIMEOUT"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop(child):
    os.kill(child.pid, signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)


class Arrivals:
    """Unlike a barrier, it has no lock that a process could hold while it is stopped."""

    def __init__(self):
        self._reader, self._writer = fork.Pipe(duplex=False)

    def arrive(self):
        self._writer.send(None)

    def wait_for(self, count):
        for _ in range(count):
            assert self._reader.poll(TIMEOUT)
            self._reader.recv()


def endpoint(wire="udp", **settings):
    return uccl_py.Endpoint(wire, peer_timeout=0, **settings)


def assert_killed(error, rank):
    assert isinstance(error, uccl_py.PeerError), error
    assert error.rank == rank
    assert "its process was killed" in str(error)


def lifeline_port(handle):
    return int.from_bytes(handle[-2:], "little")


def resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


@contextmanager
def server(body):
    """A process that runs `body(listener)`, and its handle."""
    handles = fork.SimpleQueue()

    def main():
        with endpoint() as own, own.listen() as listener:
            handles.put(listener.handle)
            return body(listener)

    with Child(main) as child:
        yield child, handles.get()


def assert_outlasts_a_pause(child, flow):
    """The child is stopped while a message waits for it. It must be in `receive_all`."""
    stop(child)
    request = flow.isend(b"x")
    with pytest.raises(uccl_py.WaitTimeoutError):
        request.wait(PAUSE)
    os.kill(child.pid, signal.SIGCONT)
    assert request.wait(TIMEOUT) == 1


def assert_kill_is_noticed(child, flow):
    os.kill(child.pid, signal.SIGKILL)
    with pytest.raises(uccl_py.PeerError, match="was killed"):
        flow.send(b"x", tag=1, timeout=TIMEOUT)


def receive_all(listener):
    with listener.accept(TIMEOUT) as flow:
        while True:
            flow.recv(bytearray(1))


# ---- Communicators


def test_rank__killed_at_once_is_named_by_those_that_wait_for_it_or_for_others():
    def body(comm):
        if comm.rank == 1:
            die()
        # Rank 2 waits for the victim, rank 3 for rank 2, and rank 0 for rank 3.
        comm.recv(bytearray(1), (comm.rank - 1) % 4)

    errors = job_outcomes(body, 4, peer_timeout=0)
    for rank in (0, 2, 3):
        assert_killed(errors[rank], 1)


def test_news__reaches_a_distant_rank_past_stopped_ones():
    ready = Arrivals()

    def body(comm):
        if comm.rank == 0:
            comm.send(b"x", 3)
        if comm.rank == 3:
            comm.recv(bytearray(1), 0)
        ready.arrive()
        return comm.recv(bytearray(1), 0) if comm.rank == 3 else signal.pause()

    with job(body, 8, peer_timeout=0) as ranks:
        ready.wait_for(8)
        for rank in (1, 2, 4, 7):  # That leaves only the way through ranks 6 and 5.
            stop(ranks[rank])
        os.kill(ranks[0].pid, signal.SIGKILL)
        assert_killed(ranks[3].outcome(), 0)


def test_rank__killed_while_stopped_with_news_unread_is_noticed():
    ready = Arrivals()

    def body(comm):
        with uccl_py.Communicator(comm.rank, 3, "127.0.0.1", port, peer_timeout=0) as second:
            ready.arrive()
            if comm.rank != 0:
                signal.pause()
            with pytest.raises(uccl_py.PeerError, match="was killed"):
                comm.recv(bytearray(1), 1)
            ready.arrive()
            second.recv(bytearray(1), 2)

    with reserved_port() as port, job(body, 3, peer_timeout=0) as ranks:
        ready.wait_for(3)
        stop(ranks[2])
        os.kill(ranks[1].pid, signal.SIGKILL)
        ready.wait_for(1)
        os.kill(ranks[2].pid, signal.SIGKILL)
        assert_killed(ranks[0].outcome(), 2)


def test_rank__that_exits_abruptly_fails_no_call_that_can_do_without_it():
    def body(comm):
        total = comm.all_reduce(np.ones(100_000)).min()
        if comm.rank == 2:
            os._exit(0)
        time.sleep(PAUSE * comm.rank)
        request = comm.isend(b"x", 1 - comm.rank)
        return total, comm.recv(bytearray(1), 1 - comm.rank), request.wait()

    assert job_outcomes(body, 3, peer_timeout=0) == [(3, 1, 1), (3, 1, 1), None]


def across_hosts(script, **settings):
    """Runs `script(ranks, progress)` while ranks on two hosts reduce. Rank 1 may be killed."""

    def experiment(fabric):
        rounds = fork.Value("i", 0, lock=False)

        def body(rank):
            move_to_host(rank)
            link._KEEPALIVE_SECONDS = 1  # so that the lifelines meet whatever the firewall does
            with uccl_py.Communicator(rank, 2, HEAD, 29500, peer_timeout=0, **settings) as comm:
                while True:
                    assert comm.all_reduce(np.ones(5000)).min() == 2
                    rounds.value += 1
                    time.sleep(0.02)

        def progress():
            before = rounds.value
            eventually(lambda: rounds.value > before + 4)

        return script(lambda: children(body, range(2)), progress)

    return in_cluster(experiment)


def established(child):
    """How many TCP connections the child's host has."""
    with open(f"/proc/{child.pid}/net/tcp") as table:
        return sum(line.split()[3] == "01" for line in table)


@needs_nft
def test_network__that_rejects_packets_is_no_death_and_hides_no_later_one():
    def script(start, progress):
        with start() as ranks:
            progress()
            for kind in ("port-unreachable", "host-unreachable", "no-route", "admin-prohibited"):
                firewall("meta l4proto icmp accept", f"reject with icmpx {kind}")
                time.sleep(PAUSE / 2)
            firewall(
                "meta l4proto icmp accept",
                "tcp flags rst accept",
                "tcp flags rst,ack / rst,ack accept",
                "meta l4proto tcp reject with tcp reset",
                "reject",
            )
            eventually(lambda: not any(map(established, ranks)))
            time.sleep(PAUSE)
            firewall()
            progress()
            eventually(lambda: [*map(established, ranks)] == [2, 2])
            progress()
            os.kill(ranks[1].pid, signal.SIGKILL)
            return ranks[0].outcome()

    assert_killed(across_hosts(script), 1)


@needs_nft
def test_port_range__holds_the_lifelines(capfd):
    def script(start, progress):
        ends = [f"{kind} {end}" for kind in ("tcp", "udp") for end in ("sport", "dport")]
        meeting = ["tcp sport 29500 accept", "tcp dport 29500 accept"]
        firewall(*meeting, *(f"{end} != 7000-7001 drop" for end in ends))
        with start() as ranks:
            progress()
            os.kill(ranks[1].pid, signal.SIGKILL)
            return ranks[0].outcome()

    assert_killed(across_hosts(script, port_range="7000-7001"), 1)
    assert WARNING not in capfd.readouterr().err


@needs_nft
@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_filtered_tcp__costs_only_a_warning(capfd, verdict):
    def script(start, progress):
        firewall("tcp sport 29500 accept", f"tcp dport != 29500 {verdict}")
        with start():
            progress()
            log = []
            eventually(
                lambda: log.append(capfd.readouterr().err) or "".join(log).count(WARNING) > 1
            )
            progress()
        return "".join(log).splitlines()

    lines = across_hosts(script)
    assert len(lines) == 2
    assert all("cannot reach TCP port" in line and "UCCL_PY_PORT_RANGE" in line for line in lines)


# ---- Endpoints


@pytest.mark.parametrize("call", ["connect", "connect_async"])
def test_listener__killed_as_soon_as_it_accepts_is_noticed(call):
    async def main(own, handle):
        flow = own.connect(handle) if call == "connect" else await own.connect_async(handle)
        await asyncio.wait_for(flow.send_async(b"x"), TIMEOUT)

    with (
        server(lambda listener: (listener.accept(), die())) as (_, handle),
        endpoint(connect_timeout=0) as own,
        pytest.raises(uccl_py.PeerError, match="was killed"),
    ):
        asyncio.run(main(own, handle))


@pytest.mark.parametrize(
    "wire", ["udp", *(pytest.param(wire, marks=pytest.mark.soft_roce) for wire in ("ud", "direct"))]
)
def test_sender__killed_as_soon_as_it_connects_is_noticed(wire):
    with (
        endpoint(wire) as own,
        own.listen() as listener,
        Child(lambda: (endpoint(wire).connect(listener.handle), die())),
        pytest.raises(uccl_py.PeerError, match="was killed"),
    ):
        listener.accept(TIMEOUT).recv(bytearray(1), timeout=TIMEOUT)


def test_children__neither_pass_for_their_parent_nor_hide_its_death():
    ours, theirs = fork.Pipe()

    def body(listener):
        with listener.accept(TIMEOUT) as flow:
            if (brief := os.fork()) == 0:
                os._exit(0)
            os.waitpid(brief, 0)
            # These two outlive their parent, until the test closes its end of the pipe.
            ours.close()
            if os.fork() == 0:
                theirs.poll(TIMEOUT)
                os._exit(0)
            subprocess.Popen(["cat"], stdin=theirs.fileno(), close_fds=False)
            while True:
                flow.recv(bytearray(1))

    with server(body) as (child, handle), ours, endpoint() as own, own.connect(handle) as flow:
        flow.send(b"x", timeout=TIMEOUT)
        assert_outlasts_a_pause(child, flow)
        assert_kill_is_noticed(child, flow)


def test_closing__one_endpoint_of_an_engine_is_no_death():
    def body(listener):
        with endpoint() as other:
            other.connect(own_listener.handle).send(b"x")
        receive_all(listener)

    with endpoint() as own, own.listen() as own_listener, server(body) as (child, handle):
        own_listener.accept(TIMEOUT).recv(bytearray(1), timeout=TIMEOUT)
        with own.connect(handle) as flow:
            flow.send(b"x", timeout=TIMEOUT)
            assert_outlasts_a_pause(child, flow)


def test_strangers__are_told_nothing_and_harm_nothing():
    rng = random.Random(0)
    with server(receive_all) as (child, handle), endpoint() as own, ExitStack() as stack:
        flow = own.connect(handle)
        flow.send(b"x", timeout=TIMEOUT)
        descriptors = len(os.listdir(f"/proc/{child.pid}/fd"))
        wrong, _ = link.write_greeting(own.stats()["engine"], 1, wants_news=True)
        strangers = []
        for message in [b"", link.GOODBYE, wrong, rng.randbytes(5000)] * 40:
            strangers.append(socket.create_connection(("127.0.0.1", lifeline_port(handle))))
            with suppress(ConnectionError):
                stack.enter_context(strangers[-1]).sendall(message)
        for stranger in strangers[2::4]:
            with pytest.raises(ConnectionResetError):
                stranger.recv(1)
        assert len(os.listdir(f"/proc/{child.pid}/fd")) <= descriptors + 32
        eventually(lambda: len(os.listdir(f"/proc/{child.pid}/fd")) == descriptors)
        assert_kill_is_noticed(child, flow)


def test_stranger__at_the_port_learns_no_id_and_its_close_is_no_death():
    with (
        server(receive_all) as (child, handle),
        socket.create_server(("127.0.0.1", 0)) as stranger,
        endpoint() as own,
        own.connect(handle[:-2] + stranger.getsockname()[1].to_bytes(2, "little")) as flow,
    ):
        ids = [own.stats()["engine"], uccl_py._native.handle_engine(handle)]
        for reply in (b"", bytes(8)):
            with stranger.accept()[0] as connection:
                greeting = connection.recv(link.GREETING_BYTES, socket.MSG_WAITALL)
                assert not any(engine.to_bytes(8, "little") in greeting for engine in ids)
                connection.sendall(reply)
        assert_outlasts_a_pause(child, flow)


def test_lifelines__take_a_bounded_share_of_the_open_files(capfd):
    def body():
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        with endpoint(paths=1) as own, own.listen() as listener, ExitStack() as stack:
            for _ in range(60):
                stack.enter_context(endpoint(paths=2)).connect(listener.handle, TIMEOUT)
            return len(loop._sockets)

    with Child(body) as child:
        assert child.result() == 100
    assert "raise `ulimit -n`" in capfd.readouterr().err


@pytest.mark.parametrize("ending", ["close", "garbage"])
def test_lifelines__leave_no_thread_or_descriptor(ending):
    def body(handle):
        before = resources()
        own = endpoint()
        things = [own.listen(), own.connect(handle)]
        assert len(loop._sockets) == 2
        if ending == "close":
            own.close()
            assert (len(loop._sockets), threading.active_count()) == (0, 1)
        del own, things
        eventually(lambda: resources() == before)

    with server(receive_all) as (_, handle), Child(body, handle) as child:
        child.result()


def test_ctrl_c__leaves_lifelines_that_work_and_close():
    with endpoint(paths=1), endpoint(paths=2) as far, far.listen() as listener:
        before = len(loop._sockets)
        for interruption in every_instant():
            with endpoint(paths=1) as own:
                with interruption:
                    own.listen()
                    own.connect(listener.handle)
                assert lifeline_port(own.listen().handle)
                own.connect(listener.handle)
                eventually(lambda: len(loop._sockets) == before + 3)
            eventually(lambda: len(loop._sockets) == before)


EXIT_SCRIPT = """
import sys, uccl_py
endpoint = uccl_py.Endpoint("udp")
endpoint.connect(bytes.fromhex(sys.argv[1]))
"""


def test_exit__without_close_says_goodbye(monkeypatch):
    deaths = []
    with endpoint() as own, own.listen() as listener:
        monkeypatch.setattr(own._lifelines, "_on_death", deaths.append)
        before = len(loop._sockets)
        for ending in ("", "import os; os._exit(0)"):
            command = [sys.executable, "-c", EXIT_SCRIPT + ending, listener.handle.hex()]
            subprocess.run(command, check=True, timeout=TIMEOUT)
            eventually(lambda: len(loop._sockets) == before)
    assert len(deaths) == 1
