"""Awaiting and cancelling requests, connects and accepts."""

import asyncio
import functools
import os
import random
import signal
import threading
import time

import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, eventually

LARGE = 1 << 20


def in_asyncio(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), TIMEOUT))

    return run


@pytest.fixture(scope="module")
def ends():
    with (
        uccl_py.Endpoint("udp", peer_timeout=102) as sender,
        uccl_py.Endpoint("udp", peer_timeout=103) as receiver,
    ):
        yield sender, receiver


@pytest.fixture
def flows(ends):
    with (
        ends[1].listen() as listener,
        ends[0].connect(listener.handle, TIMEOUT) as out,
        listener.accept(TIMEOUT) as into,
    ):
        yield out, into


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def assert_free(buffer):
    buffer += b"!"  # A bytearray that is borrowed cannot be resized.
    del buffer[-1]


@in_asyncio
async def test_await__connect_accept_and_many_requests(ends):
    with ends[1].listen() as listener:
        into, out = await asyncio.gather(
            listener.accept_async(), ends[0].connect_async(listener.handle)
        )
    messages = [os.urandom(size) for size in (0, 1, 513, LARGE) * 8]
    buffers = [bytearray(LARGE) for _ in messages]
    with into, out:
        sizes = await asyncio.gather(
            *(out.send_async(message, tag) for tag, message in enumerate(messages)),
            *(into.irecv(buffer, tag) for tag, buffer in enumerate(buffers)),
        )
        assert sizes == [len(message) for message in messages] * 2
        assert [buffer[:size] for buffer, size in zip(buffers, sizes, strict=False)] == messages
        group = into.irecv_group(buffers[:2])
        assert await asyncio.gather(group, out.isend(b"a"), out.isend(b"bc")) == [[1, 2], 1, 2]
        assert await group == [1, 2]


@in_asyncio
async def test_await__sleeps_without_threads_and_leaves_no_descriptor(flows):
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    task = await started(flows[1].recv_async(bytearray(8)))
    before = time.thread_time()
    await asyncio.sleep(0.3)
    assert time.thread_time() - before < 0.03
    assert threading.active_count() == threads
    assert await asyncio.gather(task, flows[0].isend(b"late")) == [4, 4]
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("arrives", ["before", "between", "after"])
@in_asyncio
async def test_cancel__a_receive_leaves_its_message_to_the_next(flows, size, arrives):
    out, into = flows
    message, first, second = os.urandom(size), bytearray(size), bytearray(size + 1)
    task = await started(into.recv_async(first))
    if arrives == "before":
        out.send(message, timeout=TIMEOUT)
    await cancel(task)
    assert_free(first)
    first[:] = bytes(size)
    if arrives == "between":
        await out.isend(message)
    request = into.irecv(second)
    if arrives == "after":
        await out.isend(message)
    assert await request == size
    assert second[:size] == message
    assert first == bytes(size)


@in_asyncio
async def test_cancel__at_random_moments_loses_and_repeats_nothing(flows):
    out, into = flows
    rng = random.Random(1)
    messages = [rng.randbytes(rng.choice([9, 3000, 4 * LARGE])) for _ in range(24)]

    async def send():
        for message in messages:
            while True:
                scratch = bytearray(message)
                request = out.isend(scratch)
                await asyncio.sleep(rng.random() / 500)
                cancelled = request.cancel()
                scratch.clear()
                if not cancelled:
                    await request
                    break

    async def receive():
        while True:
            buffer = bytearray(4 * LARGE)
            try:
                size = await asyncio.wait_for(into.recv_async(buffer), rng.random() / 500)
            except asyncio.TimeoutError:
                buffer.clear()
            else:
                return buffer[:size]

    sender = asyncio.create_task(send())
    for message in messages:
        assert await receive() == message
    await sender


@in_asyncio
async def test_cancel__receives_keep_their_order_and_tags(flows):
    out, into = flows
    requests = [into.irecv(bytearray(8), tag) for tag in (1, 1, 2)]
    assert all(request.cancel() for request in reversed(requests))
    await asyncio.gather(out.isend(b"one", 1), out.isend(b"three", 1), out.isend(b"", 2))
    with pytest.raises(uccl_py.UsageError, match="tag 2 was cancelled"):
        into.irecv_group([bytearray(8)] * 2, [0, 2])
    with pytest.raises(uccl_py.TruncationError, match="receive it again"):
        await into.irecv(bytearray(2), 1)
    assert [await into.irecv(bytearray(8), tag) for tag in (2, 1, 1)] == [0, 3, 5]
    with pytest.raises(uccl_py.ClosedError, match="cancelled"):
        requests[0].wait()


@in_asyncio
async def test_cancel__an_unmatched_send_never_arrives(flows):
    out, into = flows
    message = bytearray(LARGE)
    await cancel(await started(out.send_async(message)))
    assert_free(message)
    assert await asyncio.gather(into.irecv(message), out.isend(b"next")) == [4, 4]


@in_asyncio
async def test_cancel__a_seen_result_stands(flows):
    requests = flows[0].isend(b"done"), flows[1].irecv(bytearray(8))
    await asyncio.gather(*requests)
    assert [(request.cancel(), request.wait()) for request in requests] == [(False, 4)] * 2


@in_asyncio
async def test_cancel__wakes_the_task_that_awaits_it(flows):
    request = flows[1].irecv(bytearray(8))
    task = asyncio.ensure_future(request)
    await asyncio.sleep(0)
    assert request.cancel()
    flows[1].irecv(bytearray(8))
    with pytest.raises(uccl_py.ClosedError, match="cancelled"):
        await task


@in_asyncio
async def test_cancel__a_group_ends_the_flow_at_both_ends(flows):
    buffers = [bytearray(8), bytearray(8)]
    unrelated = flows[0].isend(b"x", 9)
    assert flows[1].irecv_group(buffers).cancel()
    assert_free(buffers[1])
    with pytest.raises(uccl_py.PeerError, match="cancelled"):
        await unrelated


@in_asyncio
async def test_cancel__an_accept_leaves_the_flow_to_the_next(ends):
    with ends[1].listen() as listener:
        task = await started(listener.accept_async())
        with ends[0].connect(listener.handle, TIMEOUT) as out:
            await cancel(task)
            with await listener.accept_async() as into:
                assert await asyncio.gather(out.isend(b"a"), into.irecv(bytearray(1))) == [1, 1]


@pytest.mark.parametrize("closed", ["endpoint", "each"])
@in_asyncio
async def test_close__ends_every_await(loop, closed):
    endpoint, listener, out, into = loop
    waits = [listener.accept_async(), into.recv_async(bytearray(1), 1)]
    tasks = [await started(wait) for wait in waits]
    for thing in [endpoint] if closed == "endpoint" else [listener, into]:
        await asyncio.to_thread(thing.close)
    for task in [*tasks, listener.accept_async()]:
        with pytest.raises(uccl_py.ClosedError):
            await task
    out.close()


def client(handle, dies):
    with uccl_py.Endpoint("udp") as endpoint, endpoint.connect(handle, TIMEOUT) as flow:
        flow.send(b"hello", timeout=TIMEOUT)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)


@in_asyncio
async def test_peers__come_leave_and_die():
    buffer = bytearray(8)
    with uccl_py.Endpoint("udp", peer_timeout=9) as endpoint, endpoint.listen() as listener:
        for dies, complaint in [(False, "closed"), (True, "was killed"), (False, "closed")]:
            with (
                Child(client, listener.handle, dies) as child,
                await listener.accept_async() as flow,
            ):
                assert await flow.recv_async(buffer) == 5
                with pytest.raises(uccl_py.PeerError, match=complaint):
                    await flow.recv_async(buffer)
                child.outcome()
        eventually(lambda: not any(peer["connected"] for peer in endpoint.stats()["peers"]))


@in_asyncio
async def test_connect__to_a_peer_that_has_gone():
    with uccl_py.Endpoint("udp", peer_timeout=104) as gone:
        handle = gone.listen().handle
    with uccl_py.Endpoint("udp", connect_timeout=0.2) as endpoint:
        await cancel(await started(endpoint.connect_async(handle)))
        with pytest.raises(uccl_py.PeerError):
            await endpoint.connect_async(handle)
