"""Bad input gets an error that names the cause, and spoils nothing."""

import os
import pickle
import signal

import ml_dtypes
import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, fork
from uccl_py import UsageError

BAD_CALLS = [
    (UsageError, "read-only", lambda out, into: into.irecv(b"frozen")),
    (UsageError, "not C-contiguous", lambda out, into: out.isend(np.ones(8)[::2])),
    (UsageError, "not C-contiguous", lambda out, into: into.irecv(memoryview(bytearray(8))[::2])),
    (UsageError, "Python objects", lambda out, into: into.irecv(np.ones(2, object))),
    (UsageError, "Python objects", lambda out, into: out.isend(np.ones(2, object).data)),
    (TypeError, "buffer protocol.* is a str", lambda out, into: out.isend("text")),
    (UsageError, "a tag is an integer", lambda out, into: out.isend(b"", -1)),
    (UsageError, "a tag is an integer", lambda out, into: out.isend(b"", 2**64)),
    (UsageError, "a tag is an integer", lambda out, into: into.irecv(bytearray(), 1.5)),
    (UsageError, "only receives", lambda out, into: into.isend(b"")),
    (UsageError, "only sends", lambda out, into: out.irecv(bytearray())),
    (UsageError, "1 to 8 buffers", lambda out, into: into.irecv_group([])),
    (UsageError, "1 to 8 buffers", lambda out, into: into.irecv_group([bytearray()] * 9)),
    (UsageError, "as many tags", lambda out, into: into.irecv_group([bytearray()], [1, 2])),
    (UsageError, "read-only", lambda out, into: into.irecv_group([bytearray(9), b"frozen"])),
    (UsageError, "timeout must be", lambda out, into: out.send(b"", timeout=-1)),
    (UsageError, "timeout must be", lambda out, into: into.recv(bytearray(), timeout="1")),
    (UsageError, "timeout must be", lambda out, into: into.irecv(bytearray(), 5).wait(np.nan)),
]


def test_flow__bad_calls_leave_it_working(loop):
    _, _, out, into = loop
    for kind, text, call in BAD_CALLS:
        with pytest.raises(kind, match=text):
            call(out, into)
    sent = np.arange(5).astype(ml_dtypes.bfloat16)
    request = into.irecv(received := np.zeros_like(sent), np.uint8(0))
    assert out.send(sent, timeout=TIMEOUT) == request.wait(TIMEOUT) == 10
    assert received.tolist() == sent.tolist()


def test_connect__bad_handles(loop):
    endpoint, listener, _, _ = loop
    handle = listener.handle
    with pytest.raises(TypeError, match="not a str"):
        endpoint.connect(handle.hex())
    for bad, text in [
        (handle[:-1], "98 bytes, but this has 97"),
        (handle[:-2], "98 bytes, but this has 96"),
        (handle + b"x", "98 bytes, but this has 99"),
        (bytes(96), "handle"),
        (handle[:4] + b"\x63" + handle[5:], "version"),
        (handle[:4] + b"\x63" + handle[5:-2], "version"),
        (handle[:5] + b"\x02" + handle[6:], r"ud\b.*udp|udp.*ud\b"),
    ]:
        with pytest.raises(UsageError, match=text):
            endpoint.connect(bad)


def test_connect__silent_peer():
    handles = fork.SimpleQueue()

    def listen_and_freeze():
        listener = uccl_py.Endpoint("udp").listen()
        handles.put(listener.handle)
        signal.pause()

    with Child(listen_and_freeze) as child, uccl_py.Endpoint("udp", connect_timeout=1) as endpoint:
        handle = handles.get()
        os.kill(child.pid, signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        with pytest.raises(uccl_py.WaitTimeoutError, match="did not answer"):
            endpoint.connect(handle, timeout=0.01)
        with pytest.raises(uccl_py.PeerError):
            endpoint.connect(handle)


@pytest.mark.parametrize("device", ["lo", "lo:1", 0])
def test_device__by_name_or_position(device):
    with uccl_py.Endpoint("udp", device) as endpoint:
        assert (endpoint.wire, endpoint.device) == ("udp", "lo")


@pytest.mark.parametrize("device", ["nosuch0", 99, -1])
def test_device__unknown_lists_the_choices(device):
    with pytest.raises(uccl_py.DeviceError, match=f"no device '?{device}.*choices are: lo"):
        uccl_py.Endpoint("udp", device)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((2, 2), "rank must be an integer from 0 to 1, not 2"),
        ((0, 0), "world_size must be"),
        (("0", 1), "rank must be"),
        ((0, 2, ""), "address must be"),
        ((0, 2, "127.0.0.1", 0), "port must be"),
    ],
)
def test_communicator__bad_identity(arguments, text):
    with pytest.raises(UsageError, match=text):
        uccl_py.Communicator(*arguments)


def test_handles_to_native_state__cannot_be_pickled(loop):
    for thing in loop:
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(thing)
