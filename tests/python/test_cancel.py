"""Cancelled receives: who gets their messages, and what they keep."""

import asyncio
import mmap
import random
import threading
from pathlib import Path

import pytest

import uccl_py
from support.ranks import TIMEOUT, eventually

LARGE = 1 << 18


def received(request, buffer):
    return bytes(buffer[: request.wait(TIMEOUT)])


@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("sent", [0, 1, 2, 3], ids="{}-sent-first".format)
@pytest.mark.parametrize("victim", [0, 1])
def test_cancel__moves_every_later_message_up(loop, size, sent, victim):
    _, _, out, into = loop
    messages = [bytes([turn + 1]) * (size + turn) for turn in range(3)]
    buffers = [bytearray(size + 2) for _ in range(4)]
    requests = [into.irecv(buffer) for buffer in buffers[:3]]
    for message in messages[:sent]:
        out.send(message, timeout=TIMEOUT)
    assert requests.pop(victim).cancel()
    buffers.pop(victim).clear()
    for message in messages[sent:]:
        out.isend(message)
    assert received(requests[1], buffers[1]) == messages[1]
    assert received(requests[0], buffers[0]) == messages[0]
    assert received(into.irecv(buffers[2]), buffers[2]) == messages[2]


@pytest.mark.parametrize("seed", range(8))
def test_cancel__in_any_order_matches_a_plain_queue(loop, seed):
    _, _, out, into = loop
    rng = random.Random(seed)
    messages, receives = {0: [], 1: []}, {0: [], 1: []}
    for _ in range(1500):
        tag = rng.randrange(2)
        waiting, sent = receives[tag], messages[tag]
        step = rng.choice(["send", "post", "post", "cancel", "wait", "wait", "poll"])
        if step == "send":
            sent.append(rng.randbytes(rng.choice([0, 4, 600, 70_000])))
            out.isend(sent[-1], tag)
        elif step == "post" and len(waiting) < 6:
            buffer = bytearray(70_000 + rng.randrange(2))
            waiting.append((into.irecv(buffer, tag), buffer))
        elif step == "cancel" and waiting:
            request, buffer = waiting.pop(rng.randrange(len(waiting)))
            assert request.cancel()
            buffer.clear()
        elif step == "wait" and waiting and sent:
            assert received(*waiting.pop(0)) == sent.pop(0)
        elif step == "poll" and len(waiting) > len(sent):
            assert not waiting[-1][0].test()


@pytest.mark.parametrize("arrives", ["before", "after"])
def test_cancel__wakes_the_thread_or_task_behind_it(loop, arrives):
    _, _, out, into = loop
    buffers = [bytearray(1) for _ in range(3)]
    first, second, third = (into.irecv(buffer) for buffer in buffers)

    async def main():
        waits = [asyncio.ensure_future(second), asyncio.to_thread(third.wait, TIMEOUT)]
        both = asyncio.gather(*waits)
        if arrives == "before":
            await out.isend(b"a")
        await asyncio.sleep(0.02)
        assert first.cancel()
        if arrives == "after":
            out.isend(b"a")
        await asyncio.wait_for(asyncio.shield(waits[0]), TIMEOUT)
        out.isend(b"b")
        assert await both == [1, 1]

    asyncio.run(main())
    assert buffers[1:] == [b"a", b"b"]


def test_cancel__threads_that_share_a_tag_get_each_message_once(loop):
    _, _, out, into = loop
    count, seen = 600, []

    def consume():
        while len(seen) < count:
            request = into.irecv(buffer := bytearray(2))
            try:
                request.wait(0.001)
                seen.append(int.from_bytes(buffer, "big"))
            except TimeoutError:
                assert request.cancel()

    threads = [threading.Thread(target=consume, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for turn in range(count):
        out.send(turn.to_bytes(2, "big"), timeout=TIMEOUT)
    for thread in threads:
        thread.join(TIMEOUT)
    assert sorted(seen) == list(range(count))


def test_cancel__kept_messages_outlive_the_sender(loop):
    _, _, out, into = loop
    requests = [into.irecv(bytearray(1)) for _ in range(3)]
    for message in (b"a", b"b", b"c"):
        out.send(message, timeout=TIMEOUT)
    lost = into.irecv(bytearray(1), 1)
    out.close()
    with pytest.raises(uccl_py.PeerError):
        lost.wait(TIMEOUT)
    assert all(request.cancel() for request in requests)
    buffers = [bytearray(1) for _ in range(3)]
    assert [*map(received, [into.irecv(each) for each in buffers], buffers)] == [b"a", b"b", b"c"]
    with pytest.raises(uccl_py.PeerError):
        into.irecv(bytearray(1))


def test_cancel__a_small_buffer_stops_limiting_the_message(loop):
    _, _, out, into = loop
    assert into.irecv(bytearray(1)).cancel()
    request = into.irecv(bytearray(LARGE))
    out.isend(bytes(600), 1)
    into.recv(bytearray(600), 1, TIMEOUT)  # The sender has now learnt of the cancel.
    out.isend(bytes(LARGE))
    assert request.wait(TIMEOUT) == LARGE
    group = into.irecv_group([bytearray(1)] * 2)
    out.isend(b"a")
    out.isend(b"")
    assert group.wait(TIMEOUT) == [1, 0]


@pytest.mark.parametrize("sent", [0, 3], ids="{}-sent-first".format)
def test_cancel__ahead_of_a_group_ends_the_flow(loop, sent):
    _, _, out, into = loop
    first, group = into.irecv(bytearray(1)), into.irecv_group([bytearray(1)] * 2, [1, 0])
    for tag in [0, 1, 0][:sent]:
        out.send(b"a", tag, TIMEOUT)
    assert first.cancel()
    with pytest.raises(uccl_py.PeerError, match="a later receive"):
        group.wait(TIMEOUT)


def test_cancel__keeps_no_buffer_and_few_posts(loop):
    _, _, out, into = loop
    buffer = bytearray(64 << 20)

    def pages():
        return int(Path("/proc/self/statm").read_text().split()[0])

    before = pages()
    for tag in range(3000):
        assert into.irecv(buffer, tag).cancel()
    assert (pages() - before) * mmap.PAGESIZE < 10 * len(buffer)
    out.send(b"late", 2999, TIMEOUT)
    unmatched = out.isend(b"later", 0)
    assert into.recv(buffer, 2999, TIMEOUT) == 4
    with pytest.raises(TimeoutError):
        unmatched.wait(0.05)
    assert into.recv(buffer, 0, TIMEOUT) == 5
    eventually(unmatched.test)


@pytest.mark.parametrize("cancelled", ["before", "after"])
@pytest.mark.parametrize("followed", [False, True])
def test_cancel__passes_on_the_loss_of_a_message(loop, cancelled, followed):
    _, _, out, into = loop
    huge, buffer = bytearray(64 << 20), bytearray(1)
    first, second = into.irecv(huge), into.irecv(buffer)
    other = into.irecv(bytearray(1), 1)
    cut = out.isend(bytes(len(huge)))
    out.send(b"b", timeout=TIMEOUT)  # It overtakes the first, which the close then cuts off.
    if cancelled == "before":
        assert first.cancel()
    out.close()
    with pytest.raises(uccl_py.PeerError):
        other.wait(TIMEOUT)
    if not cut.cancel():
        pytest.skip("this thread stalled, and the first message got through")
    assert first.cancel()
    if not followed:
        assert second.cancel()
    with pytest.raises(uccl_py.PeerError, match="closed the flow"):
        second.wait(TIMEOUT) if followed else into.irecv(buffer)
    assert received(into.irecv(buffer), buffer) == b"b"
