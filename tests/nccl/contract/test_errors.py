"""Each way in which a peer can be wrong gives an error that says which."""

import ctypes
import os
import signal
import socket
from contextlib import contextmanager

import pytest

from nccl.contract import network
from nccl.contract.connections import drive, until
from nccl.contract.setups import ADDRESS, OURS, PLAIN, TABLES, VERBS, under
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import HANDLE_BYTES, Handle, Net, NetError

VERSION_AT, WIRE_AT, TOKEN_AT = 4, 5, 16
PR_SET_PDEATHSIG = 1
HOST = socket.gethostname().partition(".")[0][:20]


def connect_error(net, handle, result):
    """The reason why connect fails, which a second attempt with the same copy must repeat."""
    copy, reasons = Handle(handle), []
    for _ in range(2):
        with pytest.raises(NetError) as raised:
            until(lambda: net.connect(copy))
        assert raised.value.result == result
        reasons.append(str(raised.value))
    print(reasons[0])
    return reasons[0]


def edited(handle, offset, value):
    return handle[:offset] + bytes([value]) + handle[offset + 1 :]


@under(OURS, VERBS)
def test_connect__foreign_handle(rig):
    net = rig.net()
    for handle in (bytes(HANDLE_BYTES), b"\xff" * HANDLE_BYTES, rig.random.randbytes(HANDLE_BYTES)):
        assert "foreign" in connect_error(net, handle, "ncclInvalidUsage")
    rig.check_connection(net)


@under(PLAIN)
def test_connect__handle_of_nccls_socket_transport(rig):
    _, handle = Net(Library("socket").table).listen()
    assert "foreign" in connect_error(rig.net(), handle, "ncclInvalidUsage")


@under(TABLES, ADDRESS, VERBS)
def test_connect__peer_on_another_wire_or_version(rig):
    sender, receiver = rig.net(0), rig.net(1)
    listener, handle = receiver.listen()
    number, name = (2, "ud") if rig.setup.transport == "udp" else (1, "udp")
    reason = connect_error(sender, edited(handle, WIRE_AT, number), "ncclInvalidUsage")
    words = reason.replace(",", " ").replace(";", " ").split()
    assert {"wire", name, rig.setup.transport} <= set(words)
    reason = connect_error(sender, edited(handle, VERSION_AT, 99), "ncclInvalidUsage")
    assert "version 99" in reason
    receiver.close_listen(listener)


@under(PLAIN, ADDRESS)
def test_connect__listener_closed_or_unknown(rig):
    sender, receiver = rig.net(0), rig.net(1)
    (kept, handle), (closed, stale) = receiver.listen(), receiver.listen()
    receiver.close_listen(closed)
    for bad in (stale, edited(handle, TOKEN_AT + 7, handle[TOKEN_AT + 7] ^ 0x80)):
        assert "listen" in connect_error(sender, bad, "ncclRemoteError")
    assert not receiver.accept(kept)
    receiver.close_listen(kept)


@under(PLAIN, ADDRESS)
def test_connect__unreachable_peer(rig):
    os.environ["UCCL_PY_CONNECT_TIMEOUT"] = "0.3"
    sender, receiver = rig.net(0), rig.net(1)
    listener, handle = receiver.listen()
    network.drop("")
    reason = connect_error(sender, handle, "ncclRemoteError")
    assert "unreachable" in reason
    assert f"{HOST}/lo" in reason
    receiver.close_listen(listener)


@contextmanager
def peer_process(rig):
    """A process that has accepted one connection and opened another. Yields its id and our ends."""
    ours, theirs = socket.socketpair()

    def connect_both_ways(net, channel):
        listener, handle = net.listen()
        channel.sendall(handle)
        copy = Handle(channel.recv(HANDLE_BYTES))
        sender = rig.end(net, until(lambda: net.connect(copy)), True)
        receiver = rig.end(net, until(lambda: net.accept(listener)), False)
        net.close_listen(listener)
        channel.sendall(b".")
        channel.recv(1)
        return sender, receiver

    rig.source()
    if not (child := os.fork()):
        try:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            ours.close()
            connect_both_ways(rig.net(), theirs)
            theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    try:
        yield child, *connect_both_ways(rig.net(), ours)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@under(PLAIN, ADDRESS, VERBS)
def test_request__killed_peer(rig):
    os.environ["UCCL_PY_PEER_TIMEOUT"] = "3" if rig.setup.rdma else "1"
    with peer_process(rig) as (child, sender, receiver):
        sender.put(0, bytes(50_000))
        receiver.receive(receiver.buffer(0, 100))
        assert not sender.step()
        assert not receiver.step()
        os.kill(child, signal.SIGKILL)
        with pytest.raises(NetError, match=rf"ncclRemoteError.*{HOST}.*silent") as raised:
            drive(sender)
        print(raised.value)
        with pytest.raises(NetError, match="ncclRemoteError"):
            drive(receiver)


@under(PLAIN, ADDRESS)
def test_request__peer_closed_with_a_request_pending(rig):
    sender, receiver = rig.connect()
    sender.put(0, bytes(5000))
    sender.post()
    receiver.close()
    with pytest.raises(NetError, match=rf"ncclRemoteError.*{HOST}.*closed"):
        drive(sender)


@under(TABLES, ADDRESS, VERBS)
@pytest.mark.parametrize("closer", ["sender", "receiver"])
def test_request__posted_after_the_peer_closed_fails_in_test(rig, closer):
    sender, receiver = rig.connect()
    end, other = (receiver, sender) if closer == "sender" else (sender, receiver)
    net, buffer = end.net, end.buffer(0, 5000)

    def post():
        return net.isend(end.comm, buffer) if end.sending else net.irecv(end.comm, [buffer] * 2)

    def fails(request):
        with pytest.raises(NetError, match=rf"test returned ncclRemoteError.*{HOST}.*closed"):
            until(lambda: net.test(request, 2))

    other.close()
    fails(post())  # after which this end knows of the close
    for _ in range(40):
        fails(post())
    assert all(post() for _ in range(8))
    end.close()  # with those never tested
    rig.check_connection(sender.net, receiver.net)
