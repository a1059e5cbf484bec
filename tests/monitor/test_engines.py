"""Real engines on loopback, seen through their reports."""

import os
import re
import signal
import stat
import time
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import uccl_py
from bench.command import bench
from support.ranks import TIMEOUT, Child, eventually, fork, job
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import survey

PAYLOAD = b"do not show this"


def reports(folder):
    found = survey([folder] if folder.exists() else [])
    assert not found.skipped
    return found.reports


def first_finding(folder):
    """The kind of the first finding, and the ranks that it blames."""
    found = reports(folder)
    ranks = {report.key: report.rank for report in found}
    return next(((f.kind, [ranks.get(key) for key in f.culprits]) for f in diagnose(found)), None)


def set_rank_variable(rank):
    os.environ["RANK"] = str(rank)
    return {}


def test_job__slow_then_stopped_then_dead(live, tmp_path, capfd):
    dumps = tmp_path / "dumps"
    ours, theirs = fork.Pipe()

    def body(comm):
        array = np.frombuffer(PAYLOAD * 8192, np.int32).copy()
        comm.all_reduce(array, "max")
        if comm.rank == 1:
            theirs.recv()
        comm.all_reduce(array, "max")
        if comm.rank == 1:
            theirs.recv()
        comm.all_reduce(array, "max")

    settings = {"stall_time": 0.5, "dump_dir": str(dumps), "peer_timeout": 0}
    with job(body, 3, settings=set_rank_variable, **settings) as ranks:
        eventually(lambda: first_finding(live) == ("slow", [1]))
        screen = bench("top").stdout
        assert re.match(rf"culprit \(slow\): rank 1 \(\S+, pid {ranks[1].pid}\) answers", screen)
        assert re.search(rf":{ranks[1].pid} +slow .* it to (send|post), \d+ s", screen)
        eventually(
            lambda: first_finding(dumps) == ("slow", [None])
        )  # rank 1 has not stalled, so has no dump
        waiting = {path.name for path in dumps.iterdir()}
        assert "slow, not failed" in capfd.readouterr().err

        os.kill(ranks[1].pid, signal.SIGSTOP)
        eventually(lambda: any(peer.silent for r in reports(live) for peer in r.peers))
        assert first_finding(live) == ("failed", [1])
        assert [report.condition for report in reports(live)][1] == "stopped"
        log = []
        eventually(lambda: log.append(capfd.readouterr().err) or "it is silent" in "".join(log))
        line = (
            r"uccl-py: \S+/lo: all_reduce .* has waited \d+ s for rank \d at \S+/lo \(127.0.0.1\)"
        )
        assert re.match(line, "".join(log))

        os.kill(ranks[1].pid, signal.SIGCONT)
        ours.send("go on")
        eventually(lambda: not waiting <= {path.name for path in dumps.iterdir()})
        os.kill(ranks[1].pid, signal.SIGKILL)
        eventually(lambda: reports(live)[1].condition == "dead")
        for path in live.glob("*.live"):
            assert PAYLOAD not in path.read_bytes()


def test_dumps__name_the_rank_that_died(live, tmp_path):
    def body(comm):
        comm.barrier()
        if comm.rank == 2:
            time.sleep(0.1)
            os._exit(0)
        try:
            comm.all_reduce(np.ones(100_000))
        except uccl_py.PeerError:
            os._exit(0)  # with no chance to write anything later

    dumps = tmp_path / "dumps"
    with job(body, 4, settings=set_rank_variable, dump_dir=str(dumps)) as ranks:
        for rank in ranks:
            rank.outcome()
    found = reports(dumps)
    assert [(report.rank, bool(report.error)) for report in found] == [(r, True) for r in (0, 1, 3)]
    [dead] = [report for report in reports(live) if report.rank == 2]
    assert diagnose(found)[0].culprits == [dead.key]
    screen = bench("top", dumps, live).stdout
    assert screen.startswith("culprit (failed): rank 2 ")
    assert "its process died" in " ".join(screen.split())


def test_stall_lines__come_ever_more_rarely(live, capfd):
    with uccl_py.Endpoint(stall_time=0.1) as endpoint, endpoint.listen() as listener:
        with endpoint.connect(listener.handle) as flow:
            start = time.monotonic()
            for _ in range(100):
                flow.isend(bytes(1000), tag=7)
            eventually(lambda: any(p.waited_ns > 1.5e9 for r in reports(live) for p in r.peers))
        doublings = np.log2((time.monotonic() - start) / 0.1)
    lines = capfd.readouterr().err.splitlines()
    assert 2 <= len(lines) <= doublings + 2
    assert all("a send of 1000 bytes (tag 7)" in s and "not posted a buffer" in s for s in lines)


def test_metrics__match_the_engine_and_then_the_monitor_sleeps(live):
    def context_switches():
        [task] = [p for p in tasks() - before if (p / "comm").read_text() == "uccl-py-monitor\n"]
        return re.findall(r"ctxt_switches.*", (task / "status").read_text())

    def tasks():
        return set(Path("/proc/self/task").iterdir())

    before = tasks()
    with uccl_py.Endpoint(stall_time=0.2) as endpoint, endpoint.listen() as listener:
        outgoing, incoming = endpoint.connect(listener.handle), listener.accept()
        for total in (1_000_000, 2_000_000):  # the second message must wake the monitor
            request = incoming.irecv(bytearray(1_000_000))
            outgoing.send(bytes(1_000_000))
            request.wait()
            wanted = [("idle", total)]
            eventually(
                lambda wanted=wanted: (
                    wanted == [(r.condition, p.bytes_sent) for r in reports(live) for p in r.peers]
                )
            )
        text = bench("metrics").stdout
        counts = context_switches()
        time.sleep(0.3)
        assert context_switches() == counts
        stats = endpoint.stats()
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    assert samples["uccl_py_peer_received_bytes_total"].value == 2_000_000
    assert samples["uccl_py_sent_packets_total"].value == stats["packets_sent"]
    assert samples["uccl_py_peer_state"].labels["state"] == "idle"
    assert samples["uccl_py_flows"].labels["pid"] == str(os.getpid())
    assert not os.listdir(live)


def test_crashes__leave_one_file_however_many(live):
    def crash():
        with uccl_py.Endpoint():
            if os.fork() == 0:  # such as a data loader, which outlives its parent
                ours.close()
                theirs.poll(TIMEOUT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

    ours, theirs = fork.Pipe()
    with ours, uccl_py.Endpoint():
        (live / "notes.live").touch()
        for _ in range(3):
            with Child(crash) as child:
                wanted = (child.pid, "dead")
                eventually(
                    lambda wanted=wanted: wanted in [(r.pid, r.condition) for r in reports(live)]
                )
            assert {report.pid for report in reports(live)} == {os.getpid(), child.pid}
    assert (live / "notes.live").exists()


@pytest.mark.parametrize("shared", [False, True])
def test_files__are_for_the_user_and_a_named_group(live, tmp_path, shared):
    group = 54321 if os.geteuid() == 0 else max([*os.getgroups(), os.getegid()])
    settings = {"watch_group": group} if shared else {}
    dumps, umask = tmp_path / "dumps", os.umask(0)
    try:
        with uccl_py.Endpoint(dump_dir=str(dumps), **settings) as endpoint:
            with endpoint.listen() as listener:
                handle = listener.handle
            with pytest.raises(uccl_py.PeerError):
                endpoint.connect(handle)
            bench("metrics", "-o", tmp_path / "a.prom", *["--group", group] * shared)
            files = [*live.glob("*.live"), *dumps.iterdir(), tmp_path / "a.prom"]
            found = [path.stat() for path in (live, dumps, *files)]
            secret = endpoint.stats()["engine"]
            assert not any(re.search(f"{secret}|{secret:x}", p.read_text()) for p in files)
    finally:
        os.umask(umask)
    folder, file = (0o750, 0o640) if shared else (0o700, 0o600)
    assert [stat.S_IMODE(status.st_mode) for status in found] == [folder] * 2 + [file] * 3
    assert not shared or {status.st_gid for status in found} == {group}


@pytest.mark.parametrize("name", ["watch_dir", "dump_dir", "watch_group"])
def test_settings__that_cannot_work_are_refused(live, tmp_path, name):
    with pytest.raises(uccl_py.SettingError, match=f"UCCL_PY_{name.upper()} is '/"):
        uccl_py.Endpoint(**{name: str(tmp_path / "no" / "such")})


def test_live_report__can_be_turned_off(live):
    with uccl_py.Endpoint(watch=False):
        assert not live.exists()
        assert "No engine is reporting" in bench("top").stdout
