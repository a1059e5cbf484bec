"""Commands and checks that the Soft-RoCE tests share."""

import json
import os
import random
import shlex
import subprocess
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / "deploy" / "soft-roce"
DEVICE = os.environ.get("SOFT_ROCE_DEVICE", "")
TIMEOUT = 120


def shell(command, **environment):
    done = subprocess.run(
        shlex.split(command), env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def kernel_queue_pairs(device):
    """This process's queue pairs on a device, as the kernel lists them."""
    listed = json.loads(shell(f"rdma -j resource show qp link {device}/1"))
    threads = os.listdir("/proc/self/task")  # the kernel gives the creating thread's id as `pid`
    return [qp for qp in listed if str(qp.get("pid")) in threads]


def rc_qp_numbers(device):
    """Those of every process, since the kernel names none for a QP whose thread has ended."""
    listed = json.loads(shell(f"rdma -j resource show qp link {device}/1"))
    return {qp["lqpn"] for qp in listed if qp["type"] == "RC"}


def open_flow(sender, receiver):
    with receiver.listen() as listener:
        return sender.connect(listener.handle, TIMEOUT), listener.accept(TIMEOUT)


def transfer(flow, size, meanwhile=lambda: None):
    """Moves one message of random bytes and checks it."""
    message, buffer = random.Random(size).randbytes(size), bytearray(size)
    received, sent = flow[1].irecv(buffer), flow[0].isend(message)
    meanwhile()
    assert received.wait(TIMEOUT) == sent.wait(TIMEOUT) == size
    assert buffer == message


def only_peer(endpoint):
    (peer,) = endpoint.stats()["peers"]
    return peer


def spine_bytes():
    """What leaf 0 has sent to each spine."""
    rows = [line.split() for line in shell(f"{TOOLS}/fabric counters").splitlines()]
    return [int(sent) for leaf, _, sent in rows if leaf == "leaf0"]
