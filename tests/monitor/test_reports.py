"""Made-up reports: diagnoses of larger jobs, and files that no engine wrote."""

import fcntl
import json
import os
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bench.command import bench
from monitor.made_up import SILENT, SLOW, STALLED, TIMED_OUT, blank, report
from uccl_bench.monitor import metrics, screen
from uccl_bench.monitor.diagnosis import diagnose
from uccl_bench.monitor.reports import Port, Report, survey


def ring(size, view=SLOW, but=()):
    return [report(host, {(host + 1) % size: view}) for host in range(size) if host not in but]


EARLY = SLOW | {"early": 1}
CASES = {
    "healthy": (ring(4, {"pending": 1}), []),
    "straggler": ([*ring(6, but=[3]), report(3)], [("slow", [3])]),
    "straggler without a dump": (ring(6, but=[3]), [("slow", [3])]),
    "deadlock": ([*ring(3), report(7, {0: SLOW})], [("deadlock", [0, 1, 2])]),
    "a GPU behind its receives": ([*ring(4, but=[2]), report(2, {3: EARLY})], [("slow", [2])]),
    "all GPUs behind their receives": (ring(4, EARLY), []),
    "dead": ([*ring(6, but=[2, 3]), report(2, {3: TIMED_OUT})], [("failed", [3])]),
    "cut off": (
        [report(0, {1: SILENT, 2: SILENT, 3: SILENT}), *(report(h, {0: SILENT}) for h in (1, 2))],
        [("failed", [0])],
    ),
    "two that are silent to each other": (
        [report(0, {1: SILENT}), report(1, {0: SILENT})],
        [("network", [0, 1])],
    ),
    "one that left on the first error": (
        [report(0, {1: TIMED_OUT}, error="x"), *(report(h, {0: TIMED_OUT}) for h in (2, 3))],
        [("failed", [1]), ("failed", [0])],
    ),
    "small mtu": (
        [report(0, {2: STALLED}), report(1, {2: STALLED}), report(3, {0: SLOW})],
        [("network", [2])],
    ),
    "device": ([report(0, {1: SILENT}), report(1, device_error="gone")], [("failed", [1])]),
    "left early": (
        [report(0, {1: {"ended": "closed"}, 2: {"ended": "closed"}}, error="peer host1 has shut")],
        [("failed", [1])],
    ),
    "an error alone": ([report(0, error="too large")], [("failed", [])]),
}


@pytest.mark.parametrize("name", CASES)
def test_diagnosis__names_the_culprits(name):
    documents, expected = CASES[name]
    findings = diagnose([Report.model_validate(document) for document in documents])
    assert [(f.kind, sorted(int(n[4:]) for n, _ in f.culprits)) for f in findings] == expected


def test_names__stay_text(tmp_path):
    name = 'a"} 1\nevil{x="\\ \x1b[2J\x9b[bold]\u202eé'
    document = report(0, {1: SILENT | {"name": name}}, name=name, id="1", error=name, program=name)
    (tmp_path / "uccl-py.0.json").write_text(json.dumps(document))
    (tmp_path / "uccl-py.\x1b[2J.json").write_text("")
    found = survey([tmp_path])
    shown = r'a"} 1\nevil{x="\ \x1b[2J\x9b[bold]\u202eé'
    lines = list(screen.lines(found, 10))
    assert all(line.isprintable() for line in lines)
    assert shown in lines[0]
    families = {f.name: f for f in text_string_to_metric_families(metrics.exposition(found))}
    assert all(family.startswith("uccl_py_") for family in families)
    assert families["uccl_py_peer_state"].samples[0].labels["peer"] == shown


def test_files__that_are_not_reports_are_named_and_skipped(tmp_path):
    good = json.dumps(report(0), indent=1)
    contents = {
        "newer": json.dumps(report(1, format=2)),
        "short": good[:50],
        "deep": "[" * 100_000,
        "list": "[]",
        "negative": json.dumps(report(2, flows=-1)),
        "saved": "\ufeff" + good.replace("\n", "\r\n"),
    }
    for name, content in contents.items():
        (tmp_path / f"uccl-py.{name}.json").write_text(content)
    os.mkfifo(tmp_path / "uccl-py.fifo.json")
    (tmp_path / "uccl-py.link.json").symlink_to("uccl-py.saved.json")
    with open(tmp_path / "uccl-py.huge.json", "wb") as huge:
        huge.truncate(2**30)
    document = json.loads(bench("top", "--json", tmp_path).stdout)
    assert [engine["name"] for engine in document["engines"]] == ["host0"]
    reasons = {note.split(".json: ")[0].rpartition(".")[2]: note for note in document["skipped"]}
    assert set(reasons) == {*contents, "fifo", "link", "huge"} - {"saved"}
    assert "format 2" in reasons["newer"]
    assert "flows" in reasons["negative"]
    assert "does not exist" in bench("top", tmp_path / "nothing", status=2).stderr


def two_ports(host, peers, error=""):
    """`peers` has, for each, the pair of ports in use and the pair that failed, or None."""

    def route(peer, pair):
        return [{"port": pair[0], "address": f"10.{pair[1]}.0.{peer}"}] if pair else []

    ports = [
        blank(Port, host, device=f"nic{n}", number=1, address=f"10.{n}.0.{host}", spare=n)
        for n in (0, 1)
    ]
    ports[0]["error"] = error
    views = {
        peer: {"routes": route(peer, used), "failed_routes": route(peer, failed)}
        for peer, (used, failed) in peers.items()
    }
    return Report.model_validate(report(host, views, ports=ports))


def test_ports__the_one_that_all_have_left_is_blamed():
    others = [two_ports(h, {0: ((1, 1), (0, 0)), 3 - h: ((0, 0), None)}) for h in (1, 2)]
    own = two_ports(0, dict.fromkeys((1, 2), ((1, 1), (0, 0))), "nic0:1 is down")
    (finding,) = diagnose([own, *others])
    assert (finding.kind, finding.culprits) == ("port", [own.key])
    assert finding.text.endswith("nic0:1 is down, so its traffic goes by nic1")
    (finding,) = diagnose(others)  # as from another host
    assert finding.culprits == [own.key]
    assert "does not answer at 10.0.0.0, so host1, pid 0, host2, pid 0 moved" in finding.text


def test_ports__a_route_by_a_missing_port_is_no_report(tmp_path):
    document = report(0, {1: {"routes": [{"port": 2, "address": ""}]}})
    (tmp_path / "uccl-py.0.json").write_text(json.dumps(document))
    assert "a route is missing or wrong" in survey([tmp_path]).skipped[0]


def test_engine__that_promised_a_report_and_wrote_none_is_hung(tmp_path):
    for host, (active, age) in enumerate([(1, 0), (0, 60), (1, 60)]):
        document = report(host, active=active, time_ns=time.time_ns() - age * 10**9)
        (tmp_path / f"uccl-py.{host}.live").write_text(json.dumps(document))
    held = [path.open() for path in tmp_path.iterdir()]
    for file in held:
        fcntl.flock(file, fcntl.LOCK_EX)
    found = survey([tmp_path]).reports
    for file in held:
        file.close()
    assert [engine.condition for engine in found] == ["running", "idle", "hung"]
    assert [finding.culprits for finding in diagnose(found)] == [[found[2].key]]


@pytest.mark.parametrize(
    ("counts", "quarantined", "words"),
    [
        ([1] * 16, [], None),
        ([3] * 16, [], "48 of 1024 paths are slow, with a delay of 2 ms against 50 us"),
        ([0] * 15 + [9], [], "9 of 1024 paths are slow"),
        ([4] * 16, [0, 1, 2], "64 of 1024 paths lose their packets"),
    ],
)
def test_paths__are_reported_unless_they_may_be_chance(counts, quarantined, words):
    view = {"paths": 64, "slow_paths_delay_ns": 2_000_000, "other_paths_delay_ns": 50_000}
    view["quarantined"] = quarantined
    documents = [
        report(h, {h + 1: view | {"slow_paths": [*range(n)]}}) for h, n in enumerate(counts)
    ]
    findings = diagnose([Report.model_validate(document) for document in documents])
    assert [(f.kind, words in f.text) for f in findings] == [("path", True)] * bool(words)
