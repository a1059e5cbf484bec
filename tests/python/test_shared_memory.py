"""Peers on one host, and what becomes of their shared memory when things go wrong."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import uccl_py
from support.cluster import HEAD, in_cluster, on_hosts
from support.ranks import TIMEOUT, Child, fork, job, run_job

LARGE = 3 << 20
NOBODY = 65534
PR_SET_DUMPABLE = 4
CAPABILITY_VERSION = 0x20080522
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
needs_single_copy = pytest.mark.skipif(
    YAMA.exists() and int(YAMA.read_text()) > (2 if os.geteuid() == 0 else 0),
    reason="Yama lets no process read its parent's memory",
)


def sharing(owner):
    return [peer["shared_memory"] for peer in owner.stats()["peers"] if peer["connected"]]


def by_network(owner):
    return sum(port["bytes_sent"] for port in owner.stats()["ports"])


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def regions(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("/memfd:uccl-py")


def reduce_and_gather(comm):
    for count in (1, 1000, LARGE // 8):
        values = np.arange(count) + comm.rank
        gathered = comm.all_gather(values)
        assert (gathered == np.arange(count) + np.arange(comm.world_size)[:, None]).all()
        assert (comm.all_reduce(values) == gathered.sum(axis=0)).all()


def shares_while_reducing(comm):
    reduce_and_gather(comm)
    shared = sharing(comm)
    comm.barrier()  # A rank that has left is no longer connected.
    return shared


def test_ranks__share_memory_and_send_nothing_by_the_network():
    def body(comm):
        until(lambda: sharing(comm) == [True, True])
        before = by_network(comm)
        reduce_and_gather(comm)
        peers = comm.stats()["peers"]
        assert sum(peer["bytes_sent"] for peer in peers) > 2 * LARGE
        assert sum(peer["chunks_received"] for peer in peers) > 0
        return by_network(comm) - before, comm.cluster.local_latency is not None

    assert run_job(body, 3) == [(0, True)] * 3


@pytest.mark.parametrize(
    ("settings", "shared"),
    [
        ({"wire": "udp"}, False),
        ({"shared_memory": "off"}, False),
        ({"wire": "udp", "shared_memory": "on"}, True),
    ],
)
def test_settings__a_named_wire_carries_everything(settings, shared):
    def body(comm):
        until(lambda: sharing(comm) == [shared])
        reduce_and_gather(comm)
        seen = by_network(comm) > LARGE, regions()
        comm.barrier()  # A rank that leaves takes the region with it.
        return seen

    assert run_job(body, 2, **settings) == [(not shared, shared)] * 2


def test_settings__a_named_wire_gets_an_engine_of_its_own():
    with uccl_py.Endpoint() as first, uccl_py.Endpoint("udp") as second:
        assert first.stats()["engine"] != second.stats()["engine"]


def test_namespaces__are_hosts_and_one_engine_reaches_both_kinds_of_peer():
    def body(rank):
        settings = {"shared_memory": "on", "timeout": TIMEOUT}
        with uccl_py.Communicator(rank, 4, HEAD, **settings) as comm:
            until(lambda: any(sharing(comm)))
            reduce_and_gather(comm)
            before = by_network(comm)
            assert (comm.all_reduce(np.ones(LARGE // 8)) == 4).all()
            sent = by_network(comm) - before
            local = [peer["rank"] for peer in comm.stats()["peers"] if peer["shared_memory"]]
            comm.barrier()
            return local, sent

    results = in_cluster(lambda fabric: on_hosts([0, 0, 1, 1], body))
    assert [local for local, _ in results] == [[1], [0], [3], [2]]
    assert LARGE <= results[0][1] + results[1][1] < 1.2 * LARGE, "one copy leaves the host"


def use_up_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(socket.socket())
    return files


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))


def change_user():
    os.seteuid(NOBODY)


@pytest.mark.parametrize(
    ("spoil", "both", "why"),
    [
        (use_up_files, True, "Too many open files"),
        (limit_file_size, True, "File too large"),
        pytest.param(change_user, False, "another user's", marks=needs_root),
    ],
)
def test_no_memory__peers_use_the_network_and_the_log_says_why(spoil, both, why, capfd):
    ours, theirs = fork.Pipe()
    message = os.urandom(LARGE)

    def receiver():
        with uccl_py.Endpoint(watch=False) as endpoint, endpoint.listen() as listener:
            held = spoil()
            theirs.send(listener.handle)
            with listener.accept(TIMEOUT) as flow:
                buffer = bytearray(LARGE)
                flow.recv(buffer)
                del held
                return buffer == message, any(sharing(endpoint))

    def sender():
        handle = ours.recv()
        with uccl_py.Endpoint(watch=False) as endpoint:
            held = spoil() if both and spoil is not use_up_files else None
            with endpoint.connect(handle) as flow:
                flow.send(message)
                time.sleep(0.05)
            return held

    with Child(receiver) as first, Child(sender) as second:
        assert first.result() == (True, False)
        second.result()
    assert why in capfd.readouterr().err


@needs_root
@pytest.mark.parametrize("options", ["ro", "size=4k"])
def test_dev_shm__may_be_read_only_or_full(options):
    def main():
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", "/dev/shm"], check=True)
        return run_job(shares_while_reducing, 2)

    with Child(main) as child:
        assert child.result() == [[True]] * 2


def test_no_single_copy__large_messages_still_arrive(capfd):
    def main():
        libc = ctypes.CDLL(None)
        header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
        assert libc.capset(header, (ctypes.c_uint32 * 6)()) == 0  # root could read it anyway
        assert libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
        return run_job(shares_while_reducing, 2, log="info", watch=False)

    with Child(main) as child:
        assert child.result() == [[True]] * 2
    assert "so large messages take a second copy" in capfd.readouterr().err


class Pair:
    """A flow through shared memory from this process to a child, which posts one buffer."""

    def __init__(self, endpoint):
        ours, self._theirs = fork.Pipe()
        self.child = Child(self._receive)
        self.flow = endpoint.connect(ours.recv())
        until(lambda: sharing(endpoint) == [True])
        self.flow.send(b"", tag=1)  # the large buffer was posted before this one

    def _receive(self):
        with uccl_py.Endpoint() as endpoint, endpoint.listen() as listener:
            self._theirs.send(listener.handle)
            flow, buffer = listener.accept(), np.zeros(1 << 19, np.uint8)
            request = flow.irecv(buffer)
            flow.recv(bytearray(), tag=1)
            request.wait()
            return set(buffer.tolist())

    def stop(self):
        os.kill(self.child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.child.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.child.pid, signal.SIGCONT)


@pytest.fixture
def pair():
    with uccl_py.Endpoint(peer_timeout=TIMEOUT) as endpoint:
        made = Pair(endpoint)
        with made.child:
            yield made


@needs_single_copy
def test_single_copy__the_receiver_reads_the_senders_own_memory(pair):
    pair.stop()
    message = np.ones(1 << 19, np.uint8)
    request = pair.flow.isend(message)
    message[:] = 7  # which shows that no copy was made
    assert not request.test()
    pair.resume()
    request.wait()
    assert pair.child.result() == {7}


def test_single_copy__memory_that_closing_gave_back_is_not_delivered(pair):
    pair.stop()
    message = np.ones(1 << 19, np.uint8)
    request = pair.flow.isend(message)
    pair.flow.close()
    with pytest.raises(uccl_py.Error):
        request.wait()
    message[:] = 2
    pair.resume()
    assert isinstance(pair.child.outcome(), uccl_py.PeerError)


def test_kill__is_noticed_without_a_lifeline_and_leaves_nothing():
    def body(comm):
        until(lambda: sharing(comm) == [True])
        comm.endpoint._lifelines.close()
        comm.barrier()
        if comm.rank == 1:
            comm.iall_gather(np.ones(LARGE))
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(uccl_py.PeerError, match="has gone"):
            [comm.all_gather(np.ones(LARGE)) for _ in range(2)]
        return regions()

    with job(body, 2, watch=False, peer_timeout=0) as ranks:
        assert ranks[0].result() == 0


def test_fork__a_child_gets_none_of_the_memory(pair):
    with Child(regions) as child:
        assert (regions(), child.result()) == (1, 0)


def test_strangers__get_no_memory_and_harm_nothing(pair):
    engine = pair.flow._native.endpoint.engine_id
    name = f"\0uccl-py-{(engine ^ engine >> 32) & 0xFFFFFFFF:08x}"
    memory = os.memfd_create("unsealed")
    os.ftruncate(memory, 4096 + (2 << 20))
    for files in ([], [memory]):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
            stranger.settimeout(TIMEOUT)
            stranger.connect(name)
            socket.send_fds(stranger, [bytes(64)], files)
            assert stranger.recv(1) == b""
    os.close(memory)
    pair.flow.send(b"\3" * (1 << 19))
    assert pair.child.result() == {3}


def test_more_ranks_than_cores__those_that_wait_sleep():
    def body(comm):
        comm.barrier()
        if comm.rank == 0:
            time.sleep(0.5)
        before = time.process_time()
        comm.barrier()
        return time.process_time() - before

    def main():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return run_job(body, 4)

    with Child(main) as child:
        assert max(child.result()) < 0.05, "of the 0.17 s that each would get by spinning"
