"""What an Endpoint must do on every wire."""

import array
import os

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, eventually, fork

RDMA = [pytest.param(wire, marks=pytest.mark.soft_roce) for wire in ("ud", "direct")]


@pytest.fixture(scope="module", params=["udp", *RDMA])
def ends(request):
    # Different settings give them an engine each.
    with (
        uccl_py.Endpoint(request.param, peer_timeout=100) as sender,
        uccl_py.Endpoint(request.param, peer_timeout=101) as receiver,
    ):
        assert sender.stats()["engine"] != receiver.stats()["engine"]
        yield sender, receiver


@pytest.fixture
def flows(ends):
    with (
        ends[1].listen() as listener,
        ends[0].connect(listener.handle, TIMEOUT) as out,
        listener.accept(TIMEOUT) as into,
    ):
        yield out, into


def deliver(out, into, message):
    buffer = bytearray(len(message))
    request = out.isend(message)
    assert into.recv(buffer, timeout=TIMEOUT) == request.wait(TIMEOUT) == len(message)
    assert buffer == message


def test_messages__of_any_size_and_shorter_than_their_buffers(flows):
    out, into = flows
    for size in (0, 1, 512, 513, 4096, 70_001):
        message, buffer = os.urandom(size), bytearray(b"." * (size + 9))
        request = into.irecv(buffer)
        assert out.send(message, timeout=TIMEOUT) == request.wait(TIMEOUT) == size
        assert buffer == message + b"." * 9


def test_tags__keep_order_and_an_unmatched_send_blocks_nothing(flows):
    out, into = flows
    last = 2**64 - 1
    messages = [(7, b"a" * 3000), (last, b"b"), (7, b"c"), (last, b"d" * 3000)]
    sends = [out.isend(message, tag) for tag, message in messages]
    buffer = bytearray(3000)
    for position in (1, 3, 0, 2):
        tag, message = messages[position]
        assert position == 2 or not sends[2].test()
        assert buffer[: into.recv(buffer, tag, TIMEOUT)] == message
    assert [request.wait(TIMEOUT) for request in sends] == [3000, 1, 1, 3000]


def test_group__is_done_when_every_buffer_is(flows):
    out, into = flows
    buffers = [bytearray(2000) for _ in range(8)]
    request = into.irecv_group(buffers, range(8))
    for tag in reversed(range(8)):
        assert not request.test()
        out.send(bytes([tag]) * 250 * tag, tag, TIMEOUT)
    assert request.wait(TIMEOUT) == [250 * tag for tag in range(8)]
    assert all(buffer[: 250 * tag].count(tag) == 250 * tag for tag, buffer in enumerate(buffers))


def test_test__alone_finishes_a_request(flows):
    out, into = flows
    sent, received = np.arange(6000.0).reshape(2, -1), array.array("d", bytes(48000))
    requests = out.isend(sent), into.irecv(received)
    eventually(lambda: all([request.test() for request in requests]))  # noqa: C419
    assert received.tolist() == sent.ravel().tolist()
    assert [request.wait(0) for request in requests] == [48000, 48000]


@pytest.mark.parametrize("size", [11, 5000])
def test_message_too_large__fails_both_requests_but_not_the_flow(flows, size):
    out, into = flows
    memory = bytearray(size)
    for request in (into.irecv(memoryview(memory)[:10]), out.isend(b"x" * size)):
        with pytest.raises(uccl_py.TruncationError):
            request.wait(TIMEOUT)
    assert not any(memory[10:])
    deliver(out, into, b"next")


def test_wait__can_be_repeated_after_a_timeout(flows):
    out, into = flows
    request = into.irecv(buffer := bytearray(4))
    with pytest.raises(uccl_py.WaitTimeoutError, match=r"receive from .* within 0\.01 s"):
        request.wait(0.01)
    out.send(b"late", timeout=TIMEOUT)
    assert (request.wait(TIMEOUT), buffer) == (4, b"late")


def test_recv__timeout_aborts_the_flow_rather_than_lose_a_message(flows):
    out, into = flows
    with pytest.raises(TimeoutError):
        into.recv(buffer := bytearray(4), timeout=0.01)
    with pytest.raises(uccl_py.PeerError, match="timed out"):
        out.send(b"late", timeout=TIMEOUT)
    assert buffer == bytes(4)


def test_close__fails_requests_at_both_ends(flows):
    out, into = flows
    send, receive = out.isend(b"x" * 2000, tag=1), into.irecv(bytearray(1), tag=2)
    into.close()
    with pytest.raises(uccl_py.ClosedError):
        receive.test()
    with pytest.raises(uccl_py.PeerError, match="closed"):
        send.wait(TIMEOUT)
    with pytest.raises(uccl_py.ClosedError, match="flow is closed"):
        into.irecv(bytearray(1))


def test_listener__flows_outlive_it_and_later_ones_are_refused(ends):
    with ends[1].listen() as listener:
        with pytest.raises(uccl_py.WaitTimeoutError):
            listener.accept(0)
        outs = [ends[0].connect(listener.handle) for _ in range(3)]
        intos = [listener.accept(TIMEOUT) for _ in outs]
    with pytest.raises(uccl_py.PeerError):
        ends[0].connect(listener.handle, TIMEOUT)
    for out, into in zip(outs, intos, strict=True):
        deliver(out, into, os.urandom(8))


def test_connect__to_itself(ends):
    with ends[0].listen() as listener, ends[0].connect(listener.handle) as out:
        deliver(out, listener.accept(TIMEOUT), os.urandom(20_000))


def test_stats__count_per_peer_and_path(ends, flows):
    def totals():
        stats = ends[0].stats()
        (peer,) = (p for p in stats["peers"] if p["engine"] == ends[1].stats()["engine"])
        assert (stats["wire"], stats["device"]) == (ends[0].wire, ends[0].device)
        chunks = sum(path["chunks"] for path in peer["paths"]) - peer["chunks_resent"]
        return np.array([peer["bytes_sent"], chunks]), peer["chunk_bytes"]

    before, chunk_bytes = totals()
    deliver(*flows, bytes(3 * chunk_bytes))
    assert (totals()[0] - before).tolist() == [3 * chunk_bytes, 3]


def test_another_process__receives(ends):
    handles = fork.SimpleQueue()

    def receive():
        with uccl_py.Endpoint(ends[0].wire) as endpoint, endpoint.listen() as listener:
            handles.put(listener.handle)
            buffer = bytearray(30_000)
            listener.accept(TIMEOUT).recv(buffer, timeout=TIMEOUT)
            return buffer

    message = os.urandom(30_000)
    with Child(receive) as child, ends[0].connect(handles.get()) as out:
        out.send(message, timeout=TIMEOUT)
        assert child.result() == message


def test_stats__outlive_the_peer():
    with uccl_py.Endpoint("udp", peer_timeout=102) as staying, staying.listen() as listener:
        with uccl_py.Endpoint("udp", peer_timeout=103) as leaving:
            out = leaving.connect(listener.handle, TIMEOUT)
            deliver(out, listener.accept(TIMEOUT), bytes(1000))
            assert staying.stats()["peers"][0]["connected"]
        eventually(lambda: not staying.stats()["peers"][0]["connected"])
        assert [peer["bytes_received"] for peer in staying.stats()["peers"]] == [1000]
