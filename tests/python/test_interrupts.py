"""Ctrl-C at every bytecode of every call."""

import asyncio
import gc
import os
import threading
from contextlib import suppress

import pytest

import uccl_py
from support.interrupts import every_instant
from support.ranks import TIMEOUT

# An interruption can come between making a coroutine and awaiting it.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def descriptors():
    gc.collect()  # A traceback keeps the objects of its frames alive.
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def run():
    """Runs a coroutine to its end, on a loop that is started again after Ctrl-C."""
    loop = asyncio.new_event_loop()
    before = descriptors()

    def run(coroutine):
        task = loop.create_task(coroutine)
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            if not task.done():
                run.results.append(loop.run_until_complete(asyncio.wait_for(task, TIMEOUT)))
            raise

    # The results of tasks that went on, because the interruption came in a callback of the loop.
    run.results = []
    yield run
    assert descriptors() <= before
    loop.close()


def new_flow(loop):
    endpoint, listener, _, _ = loop
    return endpoint.connect(listener.handle, TIMEOUT), listener.accept(TIMEOUT)


RECEIVES = {
    "recv": lambda into, buffer, run: into.recv(buffer, timeout=TIMEOUT),
    "irecv": lambda into, buffer, run: into.irecv(buffer),
    "group": lambda into, buffer, run: into.irecv_group([buffer]),
    "recv_async": lambda into, buffer, run: run(into.recv_async(buffer)),
}


@pytest.mark.parametrize("call", RECEIVES)
@pytest.mark.parametrize("message", [b"x", b"x" * 600], ids=["eager", "chunk"])
def test_receive__leaves_its_message_or_fails_both_ends(loop, run, call, message):
    for interruption in every_instant():
        out, into = new_flow(loop)
        with out, into:
            send, buffer = out.isend(message), bytearray(600)
            with interruption:
                result = RECEIVES[call](into, buffer, run)
            if not interruption.happened or run.results:
                run.results.clear()
                continue
            buffer.clear()
            try:
                assert into.recv(again := bytearray(600), timeout=TIMEOUT) == len(message)
                assert again.startswith(message)
            except uccl_py.PeerError:
                assert call == "recv"
                with pytest.raises(uccl_py.PeerError, match="interrupted"):
                    send.wait(TIMEOUT)
    assert result


SENDS = {
    "send": lambda out, message: out.send(message, timeout=TIMEOUT),
    "isend": lambda out, message: out.isend(message),
}


@pytest.mark.parametrize("call", SENDS)
def test_send__sends_nothing_or_ends_the_flow(loop, call):
    for interruption in every_instant():
        out, into = new_flow(loop)
        with out, into:
            receive, message = into.irecv(bytearray(600)), bytearray(600)
            with interruption:
                SENDS[call](out, message)
            if interruption.happened:
                message.clear()
                with suppress(uccl_py.PeerError):
                    out.isend(b"next")
                    assert receive.wait(TIMEOUT) == 4


def test_send_async__releases_its_buffer(loop, run):
    for interruption in every_instant():
        out, into = new_flow(loop)
        with out, into:
            receive, message = into.irecv(buffer := bytearray(600)), bytearray(b"x" * 600)
            with interruption:
                run(out.send_async(message))
            message.clear()
            out.isend(b"next")
            assert buffer[: receive.wait(TIMEOUT)] in (b"x" * 600, b"next")


@pytest.mark.parametrize("call", ["wait", "test", "cancel"])
def test_request__can_be_used_again(loop, call):
    _, _, out, into = loop
    for turn, interruption in enumerate(every_instant()):
        request = into.irecv(buffer := bytearray(1))
        out.send(bytes([turn]), timeout=TIMEOUT)
        with interruption:
            getattr(request, call)()
        if call == "cancel":
            assert request.cancel()
            request = into.irecv(buffer := bytearray(1))
        assert (request.wait(TIMEOUT), buffer[0]) == (1, turn)


def test_await__gives_the_message_or_leaves_it(loop, run):
    _, _, out, into = loop

    async def wait(request, message):
        asyncio.get_running_loop().call_soon(send, message)
        return await request

    def send(message):
        threading.Thread(target=out.send, args=(message, 0, TIMEOUT)).start()

    for turn, interruption in enumerate(every_instant()):
        request, message = into.irecv(buffer := bytearray(2)), turn.to_bytes(2, "big")
        with interruption:
            run(wait(request, message))
        run(asyncio.sleep(0))
        if request.cancel():
            assert into.recv(buffer := bytearray(2), timeout=TIMEOUT) == 2
        assert buffer == message


@pytest.mark.parametrize("call", ["accept", "accept_async"])
def test_accept__leaves_the_flow_to_the_next(loop, run, call):
    endpoint, listener, _, _ = loop
    for interruption in every_instant():
        with endpoint.connect(listener.handle, TIMEOUT) as out:
            with interruption:
                into = listener.accept() if call == "accept" else run(listener.accept_async())
            if interruption.happened:
                into = listener.accept(TIMEOUT)
            out.isend(b"x")
            assert into.recv(bytearray(1), timeout=TIMEOUT) == 1


@pytest.mark.parametrize("call", ["connect", "connect_async"])
def test_connect__leaves_no_flow_open(loop, run, call):
    endpoint, listener, _, _ = loop
    handle, connect = listener.handle, getattr(endpoint, call)
    for interruption in every_instant():
        with interruption:
            out = connect(handle) if call == "connect" else run(connect(handle))
    out.close()
    for out in run.results:
        out.close()
    with endpoint.connect(handle, TIMEOUT) as last:
        last.isend(b"last")
        while True:
            with suppress(uccl_py.PeerError):
                assert listener.accept(TIMEOUT).recv(bytearray(4), timeout=TIMEOUT) == 4
                break


def test_work__can_be_waited_for_again_and_calls_back():
    with uccl_py.Communicator(0, 1, wire="udp") as comm:
        for interruption in every_instant():
            work, calls, later = comm.irecv(bytearray(1), 0), [], threading.Event()
            with interruption:
                work.add_done_callback(calls.append)
                work.test()
            work.add_done_callback(lambda _, later=later: later.set())
            comm.send(b"x", 0)
            assert later.wait(TIMEOUT)
            assert calls in ([work], [] if interruption.happened else [work])
        for interruption in every_instant():
            work = comm.irecv(bytearray(1), 0)
            comm.isend(b"x", 0)
            with interruption:
                work.wait()
            assert work.wait(TIMEOUT) == 1
