"""The tuner library and its policy files."""

import itertools
import json
import os
import random
import re
import subprocess
import sys

import pytest

import uccl_py
from nccl import tuner_calls
from nccl.tuner_calls import CELLS, COLLECTIVES, COSTS, Tuner
from uccl_bench.errors import UsageError
from uccl_bench.nccl.env import policy_digest

POLICY = """# Rules
version 1
allreduce  0-64K     16    2    ring  simple  4
all_reduce 0-1M      8-32  *    tree  simple  *
allgather  1M-       *     2-   ring  ll      8
*          2G        *     *    *     *       2
"""
UNCHANGED = (COSTS, 0)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a policy and names it. Each gets a new path, since a process reads a path once."""
    for name in ("NCCL_ALGO", "NCCL_PROTO"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", os.devnull)
    numbers = itertools.count()

    def write(content):
        path = tmp_path / f"{next(numbers)}.policy"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("UCCL_PY_TUNER_POLICY", str(path))
        return path

    return write


def start(*arguments, **options):
    return Tuner(uccl_py.tuner_path(), *arguments, **options)


def test_library__needs_only_libc_and_exports_only_its_tables():
    listing = subprocess.check_output(["nm", "-D", uccl_py.tuner_path()], text=True)
    exported = set(re.findall(r"^[0-9a-f]+ \w (\w+)", listing, re.MULTILINE))
    assert exported == {f"ncclTunerPlugin_v{v}" for v in range(2, 7)} | {"ucclpyPolicyDigest_v1"}
    assert "Py" not in listing


@pytest.mark.parametrize("version", range(2, 7))
def test_rules__the_first_that_covers_applies(write, version):
    write(POLICY)
    tuner = start(version)
    assert (tuner.result, tuner.name) == (0, b"UCCLpy")
    assert tuner.choose("allreduce", 65536) == ("ring", "simple", 4)
    assert tuner.choose("allreduce", 65537) == ("tree", "simple", 0)
    assert tuner.ask("allreduce", (1 << 20) + 1) == UNCHANGED
    assert tuner.ask("allgather", (1 << 20) - 1) == UNCHANGED
    assert tuner.choose("allgather", 1 << 40) == ("ring", "ll", 8)
    assert tuner.choose("broadcast", 2 << 30) == ("tree", "ll", 2)
    other = start(version, ranks=33, nodes=1)
    assert other.ask("allreduce", 1) == other.ask("allgather", 1 << 20) == UNCHANGED
    other.close()
    tuner.close()


def test_rules__an_open_column_takes_nccls_best(write):
    write("version 1\nallreduce * * * ring * *\nallgather * * * * simple *")
    costs = [1000 - cost for cost in COSTS]
    assert start().choose("allreduce", 1, costs) == ("ring", "simple", 0)
    assert start().choose("allgather", 1, costs[:18]) == ("nvlstree", "simple", 0)  # as in 2.22


@pytest.mark.parametrize("version", range(3, 7))
def test_ruled_out__stays_ruled_out(write, version):
    rules = [(a, p) for a, p in CELLS if p == "simple" or a in ("tree", "ring")][::-1]
    write("version 1\n" + "".join(f"* * * * {a} {p} {n + 1}\n" for n, (a, p) in enumerate(rules)))
    tuner, rng = start(version), random.Random(version)
    for _ in range(300):
        allowed = rng.sample(CELLS, rng.randint(1, 4))
        costs = [cost if cell in allowed else -1 for cell, cost in zip(CELLS, COSTS, strict=True)]
        collective = rng.choice(COLLECTIVES)
        left, channels = tuner.ask(collective, 8, costs)
        assert [cost < 0 for cost in left] == [cost < 0 for cost in costs]
        if first := next((rule for rule in rules if rule in allowed), None):
            assert tuner.choose(collective, 8, costs) == (*first, rules.index(first) + 1)
        else:
            assert (left, channels) == (costs, 0)
    assert len(tuner.log) == len(set(tuner.log))


def test_ruled_out__a_ring_that_would_lose_precision(write):
    write("version 1\nallreduce * * * ring simple 4")
    costs = [c * (1024 if cell[0] == "ring" else 1) for cell, c in zip(CELLS, COSTS, strict=True)]
    assert start().ask("allreduce", 1, costs) == (costs, 0)


@pytest.mark.parametrize(
    ("rule", "conf"),
    [
        ("ring ll128", ""),
        ("nvls simple", ""),
        ("tree simple", ""),
        ("ring *", ""),
        ("ring simple", "NCCL_ALGO=^Ring"),
        ("ring simple", "NCCL_PROTO=LL"),
    ],
)
def test_ruled_out__v2_cannot_see_so_does_not_guess(write, monkeypatch, rule, conf):
    monkeypatch.setenv("NCCL_CONF_FILE", str(write(conf)))
    write(f"version 1\n* * * * {rule} 4")
    tuner = start(2)
    assert tuner.ask("allgather", 1) == UNCHANGED
    assert "line 2 is skipped" in tuner.log[-1]


def test_ranks__decide_alike_whatever_their_host(write):
    write(POLICY)
    script = [sys.executable, "-S", tuner_calls.__file__, uccl_py.tuner_path()]
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    elsewhere = ["unshare", "-Uru", "sh", "-c", 'hostname other && exec "$@"', "sh"]
    if subprocess.run([*elsewhere, "true"], capture_output=True).returncode:
        elsewhere = []
    odd = {"NCCL_HOSTID": "other", "LC_ALL": "C", "UCCL_PY_PATHS": "1", "UCCL_PY_MTU": "1500"}
    first = subprocess.check_output([*script, "0"])
    second = subprocess.check_output([*elsewhere, *one_cpu, *script, "1"], env=os.environ | odd)
    assert first == second
    assert len({tuple(choice) for choice in json.loads(first)}) == 5


def test_policy__a_later_edit_does_not_reach_a_running_process(write):
    path = write(POLICY)
    digest = policy_digest(path)
    path.write_text("version 1")
    tuner = start()
    assert f"policy {digest:016x}" in tuner.log[0]
    assert tuner.choose("allreduce", 1) == ("ring", "simple", 4)


def test_policy__missing_fails_init(write, monkeypatch):
    write(POLICY).unlink()
    assert (tuner := start()).result == 5
    assert "No such file" in tuner.log[0]
    monkeypatch.delenv("UCCL_PY_TUNER_POLICY")
    assert (tuner := start(3)).result == 5
    assert "set UCCL_PY_TUNER_POLICY" in tuner.log[0]


def test_digest__follows_the_rules_and_not_their_spelling(write):
    digest = policy_digest(write(POLICY))
    for same in (
        "\ufeff" + POLICY.replace("\n", " # caf\u00e9\r\n\r\n"),
        POLICY.upper().replace("  ", "\t").replace("\n", "\r"),
        POLICY.replace("\n", " \t\n  ").rstrip(),
        POLICY.replace("64K", "65536").replace("0-1M", "0B-1 MiB").replace("2G", "2048.0m"),
        POLICY.replace("64K", "65.536 kB"),
    ):
        assert policy_digest(write(same)) == digest
    edits = {"64K": "64KB", "16": "17", "2-": "2", "ring": "*", " ll": " ll128", " 8\n": " 9\n"}
    others = {policy_digest(write(POLICY.replace(*edit))) for edit in edits.items()}
    assert len(others - {digest}) == len(edits)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing", "is empty"),
        ("allreduce * * * * * *", "line 1: a policy starts with"),
        ("\r\nversion 2", "line 2: version is '2'"),
        ("version: 1", "line 1: a policy starts with"),
        ("version = 1", "line 1: a policy starts with"),
        ("version1", "line 1: a policy starts with"),
        ("version 1.5", "line 1: a policy starts with"),
        ("version 1 allreduce * * * * * *", "line 1: a policy starts with"),
        ("version 1".encode("utf-16"), "save it as UTF-8"),
        (POLICY + "alltoall * * * * * *", "line 7: collective is 'alltoall'"),
        (POLICY + "alltoall * * * * * *", "'alltoall', but must be all_reduce"),
        (POLICY + "* any * * * * *", "line 7: bytes is 'any'"),
        (POLICY + "* * * * * * auto", "line 7: channels is 'auto'"),
        (POLICY + "*\N{NO-BREAK SPACE}* * * * * *", "line 7: outside comments"),
        (POLICY + "* 2M-1M * * * * *", "line 7: bytes is '2m-1m'"),
        (POLICY + "* 1.024 * * * * *", "line 7: bytes is"),
        (POLICY + "* 1,5M * * * * *", "line 7: bytes is"),
        (POLICY + f"* {'9' * 30} * * * * *", "line 7: bytes is"),
        (POLICY + "* * 8x * * * *", "line 7: ranks is '8x'"),
        (POLICY + "* * * -1 * * *", "line 7: nodes is '-1'"),
        (POLICY + "* * * * * fast *", "line 7: protocol is 'fast'"),
        (POLICY + "* * * * * * 65", "line 7: channels is '65'"),
        (POLICY + "* * * * * *", "line 7: channels is missing"),
        (POLICY + "* * * * * * * *", "line 7: a rule has seven columns"),
        (POLICY + "* 1\N{EN DASH}2 * * * * *", "line 7: outside comments"),
        (POLICY + "allgather * * * tree * *", "line 7: NCCL has the algorithm tree only"),
        (POLICY + "* * * * pat ll *", "line 7: NCCL runs this algorithm only with"),
        pytest.param(POLICY + "* " * 200, "line 7: this is too long", id="long"),
        pytest.param(POLICY + "* * * * * * *\n" * 4093, "line 4099: a policy holds", id="many"),
        pytest.param(POLICY + " " * 2**20, "larger than 1 MiB", id="large"),
    ],
)
def test_policy__malformed_is_refused_with_its_line(write, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        policy_digest(write(content))
