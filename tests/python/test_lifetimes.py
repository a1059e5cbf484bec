"""Threads, signals, the garbage collector, fork and exit."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, eventually
from uccl_py import _native

WAITS = {
    "accept": lambda listener, out, into: listener.accept(),
    "send": lambda listener, out, into: out.send(bytes(5000)),
    "recv": lambda listener, out, into: into.recv(bytearray(5)),
    "wait": lambda listener, out, into: into.irecv(bytearray(5)).wait(),
}


def open_loop():
    endpoint = uccl_py.Endpoint("udp", peer_timeout=77)
    listener = endpoint.listen()
    return [endpoint, listener, endpoint.connect(listener.handle), listener.accept()]


def resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c__interrupts(wait):
    def body():
        _, *ends = open_loop()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        WAITS[wait](*ends)

    with Child(body) as child:
        assert isinstance(child.outcome(), KeyboardInterrupt)


@pytest.mark.parametrize("whole_endpoint", [True, False])
@pytest.mark.parametrize("wait", WAITS)
def test_close__from_another_thread_ends_a_wait(loop, wait, whole_endpoint):
    endpoint, listener, out, into = loop
    closing = endpoint if whole_endpoint else {"accept": listener, "send": out}.get(wait, into)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(WAITS[wait], listener, out, into)
        time.sleep(0.05)
        closing.close()
        closing.close()
        assert isinstance(waiting.exception(TIMEOUT), uccl_py.ClosedError)


def test_close__from_a_signal_handler_ends_a_wait():
    def body():
        endpoint, _, _, into = open_loop()
        signal.signal(signal.SIGALRM, lambda *_: endpoint.close())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        into.recv(bytearray(1))

    with Child(body) as child:
        assert isinstance(child.outcome(), uccl_py.ClosedError)


def test_close__keeps_results_and_spares_endpoints_that_share_the_engine(loop):
    endpoint, listener, out, into = loop
    with uccl_py.Endpoint("auto" if endpoint._native.shares_memory else "udp") as other:
        assert other.stats()["engine"] == endpoint.stats()["engine"]
        request = other.connect(listener.handle).isend(b"abc")
        accepted = listener.accept()
        accepted.recv(bytearray(3))
        eventually(request.test)
    assert request.wait() == 3
    with pytest.raises(uccl_py.ClosedError):
        other.stats()
    out.isend(b"abcd")
    assert into.recv(bytearray(4), timeout=TIMEOUT) == 4


def test_engine__is_not_shared_across_link_rates():
    with uccl_py.Endpoint("udp") as usual, uccl_py.Endpoint("udp", link_rate="400G") as other:
        assert other.stats()["engine"] != usual.stats()["engine"]


def test_threads__share_one_flow(loop):
    _, _, out, into = loop

    def exchange(tag):
        buffer = np.zeros(3000, int)
        for turn in range(50):
            request = out.isend(np.full(3000, tag * 100 + turn), tag)
            into.recv(buffer, tag, TIMEOUT)
            assert (buffer == tag * 100 + turn).all()
            request.wait(TIMEOUT)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(exchange, range(6)))


def test_buffer__is_borrowed_until_done_and_no_longer(loop):
    _, _, out, into = loop
    request = into.irecv(buffer := bytearray(3))
    with pytest.raises(BufferError):
        buffer.clear()
    out.send(b"abc")
    request.wait()
    buffer.clear()


def test_dropped_requests__are_delivered_and_their_buffers_released(loop):
    _, _, out, into = loop
    references, received = [], np.zeros(1000, int)
    for turn in range(500):
        message = np.full(1000, turn)
        references.append(weakref.ref(message))
        out.isend(message)
        del message
        into.recv(received, timeout=TIMEOUT)
        assert (received == turn).all()
    assert sum(reference() is not None for reference in references) < 200


def test_garbage__in_any_order_frees_the_engine():
    def body():
        gc.collect()  # Otherwise the garbage of earlier tests would change the counts.
        before = resources()
        for order in [*itertools.permutations(range(5)), ()][::5]:
            things = open_loop()
            things.append(things[3].irecv(bytearray(9)))
            things.append(things)
            for index in order:
                things[index] = None
        del things
        gc.collect()
        eventually(lambda: resources() == before)

    with Child(body) as child:
        child.result()


def test_fork__child_cannot_use_or_disturb_the_parent(loop):
    endpoint, listener, out, into = loop
    request = into.irecv(buffer := bytearray(2))

    def body():
        for call in (endpoint.listen, listener.accept, request.test, lambda: out.isend(b"no")):
            with pytest.raises(uccl_py.UsageError, match="forked"):
                call()
        endpoint.close()
        with uccl_py.Endpoint("udp") as own:
            return own.connect(listener.handle).send(b"hi", timeout=TIMEOUT)

    with Child(body) as child:
        assert listener.accept(TIMEOUT).recv(bytearray(2), timeout=TIMEOUT) == 2
        assert child.result() == 2
    out.send(b"ok", timeout=TIMEOUT)
    assert (request.wait(TIMEOUT), buffer) == (2, b"ok")


EXIT_SCRIPT = """
import sys, threading, uccl_py
endpoint = uccl_py.Endpoint("udp")
listener = endpoint.listen()
out = endpoint.connect(bytes.fromhex(sys.argv[1]))
pending = out.isend(bytes(100_000), tag=1)
if sys.argv[2] == "daemon":
    threading.Thread(target=listener.accept, daemon=True).start()
    threading.Thread(target=pending.wait, daemon=True).start()
out.send(b"last words")
"""


@pytest.mark.parametrize("threads", ["none", "daemon"])
def test_exit__without_close_is_clean_and_tells_the_peer(loop, threads):
    listener = loop[1]
    command = [sys.executable, "-c", EXIT_SCRIPT, listener.handle.hex(), threads]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        into = listener.accept(TIMEOUT)
        assert into.recv(bytearray(99), timeout=TIMEOUT) == 10
        assert (process.communicate(timeout=TIMEOUT)[1], process.returncode) == ("", 0)
    with pytest.raises(uccl_py.PeerError, match="closed"):
        into.recv(bytearray(1), timeout=TIMEOUT)


def test_import__works_in_the_root_of_a_clone():
    command = [sys.executable, "-c", "import uccl_py; print(uccl_py.Endpoint('udp').device)"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True) == "lo\n"


def test_extension__exports_only_its_entry_point():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", _native.__file__], text=True)
    assert listing.split()[2::3] == ["PyInit__native"]
