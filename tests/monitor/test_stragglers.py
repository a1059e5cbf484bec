"""Who is named as late: in made-up reports, in a real job, and in the lab."""

import json
import re
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import uccl_py
from bench.command import bench, running
from monitor.made_up import report
from support.ranks import TIMEOUT, eventually, job
from uccl_bench.monitor import metrics, screen
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import Report, Survey, survey

RECENT_NS = 10**10


def waits(**shares):
    return {"recent_waits": {f"{cause}_ns": round(s * RECENT_NS) for cause, s in shares.items()}}


def engine(host, peer, glances=500, values=None, **shares):
    """A running engine that waits only for `peer`, for these shares of the time."""
    group = {"name": "world", "size": 8, "rank": host}
    recent = {"recent_ns": RECENT_NS, "recent_glances": glances, "time_ns": time.time_ns()}
    fields = {"groups": [group], "condition": "running", **recent, **waits(**shares)}
    return Report.model_validate(report(host, {peer: waits(**shares)}, **fields | (values or {})))


def ring(usual, unusual=None, hosts=range(6), **options):
    return [
        engine(host, hosts[index - 1], **options, **(unusual or {}).get(host, usual))
        for index, host in enumerate(hosts)
    ]


WAITING, BUSY = {"program": 0.3, "network": 0.2}, {"program": 0.05, "network": 0.2}
AHEAD = {"early": 0.5, "program": 0.3, "network": 0.2}
CASES = {
    "all wait alike": (ring(WAITING), []),
    "one late": (ring(WAITING, {3: BUSY}), [3]),
    "two late, the later first": (ring(WAITING, {1: BUSY, 4: {"network": 0.2}}), [4, 1]),
    "one of two": (ring(WAITING, {0: BUSY}, hosts=range(2)), [0]),
    "one with less to do": (ring(BUSY, {3: WAITING}), []),
    "waits for the network": (ring({"network": 0.5}, {3: {"network": 0.2}}), []),
    "too few glances": (ring(WAITING, {3: BUSY}, glances=20), []),
    "no communicator": (ring(WAITING, {3: BUSY}, values={"groups": []}), []),
    "long since idle": (ring(WAITING, {3: BUSY}, values={"condition": "idle", "time_ns": 0}), []),
    "two jobs, each even": (ring(WAITING) + ring(BUSY, hosts=range(6, 9)), []),
    "a late GPU": (ring(AHEAD, {2: {"early": 0.8, "network": 0.2}}), [2]),
    "GPUs alike": (ring(AHEAD), []),
    "a tree's root, which sends last": (ring(WAITING, {0: {"early": 0.3, "network": 0.2}}), []),
    "a late CPU, before a rank that only passes data on": (
        ring(WAITING, {2: BUSY, 3: {"early": 0.3, "network": 0.2}}),
        [2],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_diagnosis__names_the_late_ranks(name):
    reports, late = CASES[name]
    findings = [(finding.kind, finding.culprits) for finding in diagnose(reports)]
    assert findings == [("straggler", [(f"host{host}", "0")]) for host in late]


def test_finding__says_how_late_and_how_many_wait():
    (finding,) = diagnose(CASES["one late"][0])
    assert finding.text == (
        "rank 3 (host3, pid 0) is late: the others wait for it 25% of the time, or 2.5 s of the "
        "last 10.0 s. It holds up 1 directly, and 4 more through them"
    )


def test_chain__that_leaves_the_reports_blames_nobody():
    text = " ".join(screen.lines(Survey(CASES["one late"][0][4:]), rows=9))
    assert text.startswith("Nothing is failed or stalled. The chain of waits leaves these reports")
    assert "at host3, which is waited for 30% of the time" in text


def findings_in(folder):
    return diagnose(survey([folder] if folder.exists() else []).reports)


def test_job__with_a_late_rank(live):
    def body(comm):
        array = np.zeros(1000)
        with suppress(uccl_py.PeerError):
            for _ in range(10 * TIMEOUT):
                time.sleep(0.1 if comm.rank == 2 else 0.02)
                comm.all_reduce(array)

    with job(body, 4):
        eventually(lambda: [finding.kind for finding in findings_in(live)] == ["straggler"])
        found = survey([live])
    assert re.match(r"culprit \(straggler\): rank 2 ", next(screen.lines(found, 9, 80)))
    families = text_string_to_metric_families(metrics.exposition(found))
    samples = [sample for family in families for sample in family.samples]

    def values(name):
        return [sample.value for sample in samples if sample.name == f"uccl_py_{name}"]

    assert [ratio > 0 for ratio in values("straggler_ratio")] == [False, False, True, False]
    assert np.argmin(values("waiting_seconds_total")) == 2
    assert sum(values("peer_program_wait_seconds_total")) > 1
    assert sum(values("peer_credit_wait_seconds_total")) == 0


KEEP_SENDING = """
import numpy, signal, uccl_py
signal.alarm(120)
with uccl_py.Communicator.from_env() as comm:
    outgoing, incoming = numpy.zeros((2, 1 << 20))
    while True:
        receive = comm.irecv(incoming, (comm.rank - 1) % comm.world_size)
        comm.send(outgoing, (comm.rank + 1) % comm.world_size)
        receive.wait()
"""


def test_lab__a_slow_spine_is_reported(live):
    # At this rate the spine is the limit, even on a busy machine.
    fabric = "--scenario", "slow-spine", "--hosts", 4, "--rate", "40Mbit"
    with running("lab", "exec", *fabric, "--", sys.executable, "-c", KEEP_SENDING):
        eventually(lambda: time.sleep(0.5) or "path" in [f.kind for f in findings_in(live)])
        shown = json.loads(bench("top", "--json").stdout)
    slow = [peer for each in shown["engines"] for peer in each["peers"] if peer["slow_paths"]]
    worst = max(slow, key=lambda peer: len(peer["slow_paths"]))
    assert worst["slow_paths_delay_ns"] > worst["other_paths_delay_ns"] > 0
    assert len(worst["slow_paths"]) < worst["paths"] / 2  # A quarter cross that spine.
    assert worst["waits"]["network_ns"] > 0
