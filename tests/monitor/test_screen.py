"""`top` in a terminal, and on a folder that several hosts share."""

import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import termios
import time
from contextlib import ExitStack

import pytest

import uccl_py
from bench.command import COMMAND, bench
from monitor.made_up import SLOW, report
from support.ranks import TIMEOUT
from uccl_bench.monitor import screen
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import survey

OTHER_BOOT = "another!"


def write(folder, host, document, suffix="live"):
    path = folder / f"uccl-py.{host}.{suffix}"
    path.write_text(json.dumps(document))
    return path


def test_screen__fits_its_width_and_keeps_every_column(tmp_path):
    for host in range(3):
        names = [f"gpu-node-{n:04}.cluster.example.org/mlx5_bond_0" for n in (host, host + 1)]
        peer = SLOW | {"name": names[1], "send_rate": 10**10, "credit_waits": 10**12, "pipes": 32}
        values = {"name": names[0], "pid": 4_000_000 + host, "error": "a long error " * 30}
        write(tmp_path, host, report(host, {1: peer}, **values), "json")
    wide = bench("top", tmp_path, env={"COLUMNS": "300"}).stdout
    narrow = bench("top", tmp_path, env={"COLUMNS": ""}).stdout

    def titles(text):
        return {word for word in text.split() if word.isupper()}

    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, wide.splitlines()))
    assert titles(narrow) == titles(wide)
    assert all(f":400000{host} " in narrow for host in range(3))
    assert max(map(len, screen.lines(survey([tmp_path]), 9, width=50))) <= 50


def test_top__quits_on_q_and_restores_the_terminal(live):
    ours, terminal = pty.openpty()
    modes = termios.tcgetattr(terminal)
    command = [COMMAND, "top", "--interval", "3600"]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=env) as top:
        try:
            shown = b""
            while b"No engine is reporting" not in shown:
                assert select.select([ours], [], [], TIMEOUT)[0]
                shown += os.read(ours, 65536)
            os.write(ours, b"xq")
            assert top.wait(TIMEOUT) == 0
        finally:
            top.kill()
    assert termios.tcgetattr(terminal) == modes
    os.close(ours)
    os.close(terminal)


@pytest.mark.parametrize(
    ("active", "age", "locked", "condition"),
    [(1, 0, False, "running"), (0, 60, False, "idle"), (1, 60, False, "dead"), (1, 60, 1, "hung")],
)
def test_another_host__is_judged_by_its_reports_age(tmp_path, active, age, locked, condition):
    """Its locks may not show here, and its process ids are not ours."""
    with subprocess.Popen(["sleep", str(TIMEOUT)]) as stopped, ExitStack() as stack:
        stack.callback(stopped.kill)
        stopped.send_signal(signal.SIGSTOP)
        own = {"pid": stopped.pid, "pid_namespace": os.stat("/proc/self/ns/pid").st_ino}
        then = time.time_ns() - age * 10**9
        path = write(tmp_path, 0, report(0, boot=OTHER_BOOT, active=active, time_ns=then, **own))
        if locked:
            fcntl.flock(stack.enter_context(path.open()), fcntl.LOCK_EX)
        assert [engine.condition for engine in survey([tmp_path]).reports] == [condition]


def test_another_host__keeps_its_reports_for_a_day(live):
    live.mkdir()
    fresh, old = (write(live, f"{name}.1.{OTHER_BOOT}-0", report(0)) for name in ("fresh", "old"))
    os.utime(old, (0, time.time() - 90_000))
    with uccl_py.Endpoint():
        assert (fresh.exists(), old.exists()) == (True, False)


def test_dead_engine__is_named_though_nobody_missed_it(tmp_path):
    write(tmp_path, 0, report(0, rank=4, time_ns=time.time_ns()))
    found = survey([tmp_path])
    assert [finding.kind for finding in diagnose(found.reports)] == ["failed"]
    assert "rank 4 (host0, pid 0) died without closing" in next(screen.lines(found, 9))
