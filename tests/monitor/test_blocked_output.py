"""A log that nobody reads, or a file system that hangs, holds up neither calls nor exit."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import TIMEOUT

FAILING_RECEIVE = """
import os, pathlib, sys, time, uccl_py
from uccl_py import _native

def open_endpoint():
    return uccl_py.Endpoint("udp", ifname="=lo", stall_time=0.05, log="info")

def fail_a_receive(endpoint):
    listener = endpoint.listen()
    sending = endpoint.connect(listener.handle)
    request = listener.accept().irecv(bytearray(9))
    time.sleep(0.2)
    sending.close()
    try:
        request.wait()
    except uccl_py.PeerError:
        return
    sys.exit("the receive did not fail")
"""


@pytest.fixture
def start():
    processes = []

    def start(script, **options):
        command = [sys.executable, "-c", FAILING_RECEIVE + script]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@contextlib.contextmanager
def full_pipe(blocking=True):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, blocking)
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


def test_stderr__that_is_never_read(start, live):
    script = "with open_endpoint() as endpoint: fail_a_receive(endpoint)\nprint('closed')"
    with full_pipe() as (_, writer):
        process = start(script, stderr=writer)
        assert process.communicate(timeout=TIMEOUT)[0] == "closed\n"
    assert process.returncode == 0


@pytest.mark.parametrize("blocking", [True, False])
def test_stderr__that_is_read_only_at_exit_gets_the_last_lines(start, blocking):
    script = "for n in range(100): _native.warn(f'line {n}')\nprint('exiting', flush=True)"
    with full_pipe(blocking) as (reader, writer):
        process = start(script, stderr=writer)
        writer.close()
        assert process.stdout.readline() == "exiting\n"
        assert reader.read().decode().strip() == "\n".join(f"uccl-py: line {n}" for n in range(100))


def test_fork__the_child_logs_its_own_lines_and_not_its_parents(start):
    script = """
_native.warn("parent 1"); _native.warn("parent 2")
if os.fork() == 0:
    os.dup2(1, 2)
    _native.warn("child")
    sys.exit()
os.wait()
os._exit(0)
"""
    with full_pipe() as (_, writer):
        output = start("import warnings; warnings.simplefilter('ignore')" + script, stderr=writer)
        assert output.communicate(timeout=TIMEOUT)[0] == "uccl-py: child\n"


def test_file_system__that_hangs(start, tmp_path):
    library, folder = tmp_path / "hung_files.so", tmp_path / "hung-folder"
    source = Path(__file__).with_name("hung_files.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
    environment = os.environ | {"LD_PRELOAD": str(library), "HUNG_WHILE": str(tmp_path / "hung")}
    environment |= {"UCCL_PY_WATCH_DIR": str(folder), "UCCL_PY_DUMP_DIR": str(folder)}
    script = f"""
hung, folder = pathlib.Path(os.environ["HUNG_WHILE"]), pathlib.Path({str(folder)!r})
with open_endpoint() as endpoint:
    fail_a_receive(endpoint)
    print(next(folder.glob("*.json")).read_text())
    hung.touch()
    fail_a_receive(endpoint)
with open_endpoint() as endpoint:
    fail_a_receive(endpoint)
# The threads that were left behind have no engines now, and must end in good order.
hung.unlink()
while list(folder.glob("*.live")):
    time.sleep(0.01)
"""
    process = start(script, env=environment, stderr=subprocess.PIPE)
    dump, log = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, log
    assert "closed" in json.loads(dump)["error"]
    assert log.count("does not answer, so reports are late or missing") == 2
