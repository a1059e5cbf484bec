"""`uccl-bench advise`. `make bench-advise` asks it about a large cluster."""

import json
import re
from collections import Counter

import pytest

from bench.command import bench, bench_json
from uccl_bench.advice import timing, words
from uccl_bench.advice.question import Case, Job
from uccl_bench.advice.timing import OURS, STOCK, TUNED
from uccl_bench.advice.verdict import Advice
from uccl_bench.errors import UsageError
from uccl_bench.results.model import Run
from uccl_bench.scenario import traffic
from uccl_bench.sim.run import simulate

MIB = 1 << 20


def conf(folder, *sizes, name="topology.conf"):
    path = folder / name
    path.write_text("".join(f"SwitchName=s{i} Nodes=r{i}n[1-{n}]\n" for i, n in enumerate(sizes)))
    return path


def job(path, hosts=None, ecn="nvidia", rate=None, uplink=None, nics=None, rail_optimized=False):
    return Job.read(path, hosts, ecn, rate, uplink, nics, rail_optimized)


def advice(folder, *rows):
    """Each row is the times of the plugin, of stock NCCL and of NCCL's other settings."""
    runs = {
        Case("random", "all_reduce", MIB << index): {
            setting: [Run("name", 1, seconds, error=None if seconds else "it broke")]
            for settings, seconds in zip(([OURS], STOCK, TUNED), row, strict=True)
            for setting in settings
        }
        for index, row in enumerate(rows)
    }
    return Advice(job(conf(folder, 2, 2)), [1], runs)


@pytest.mark.parametrize(
    ("rows", "recommendation", "said"),
    [
        (
            [(1, 1, 1), (1, 3, 2), (1, 2, 2)],
            "plugin",
            "wins all_reduce of 2 MiB to 4 MiB: 2.0 to 3",
        ),
        ([(1.3, 1, 1), (1, 3, 2)], "plugin", "Stock NCCL is 1.3x as fast as the plugin in all_"),
        ([(1, 2, 1.05)], "plugin_or_tuned", "NCCL_IB_QPS_PER_CONNECTION=4"),
        ([(1.5, 2, 1)], "tuned", "Do not use the plugin here: tune NCCL"),
        ([(1, 1.09, 1.09)], "stock", "Do not use the plugin here: keep stock NCCL"),
        ([(2, 1, 1), (1, 1.2, 1.2)], "stock", "The plugin wins all_reduce of 2 MiB"),
        ([(1, 2, 2), (1, None, 2)], "unknown", "a simulated run failed"),
        ([(None, 1, 1)], "unknown", "failed"),
    ],
)
def test_verdict(tmp_path, capsys, rows, recommendation, said):
    given = advice(tmp_path, *rows)
    document = json.loads(json.dumps(words.to_json(given), allow_nan=False))
    assert [each["recommendation"] for each in document["verdicts"]] == [recommendation]
    words.print_all(given)
    assert said in " ".join(capsys.readouterr().out.split())


def test_command__recommends_the_plugin_for_a_ring_across_racks(tmp_path):
    path = conf(tmp_path, 3, 3, 3, name="<i>$x$.conf")
    flags = "--rate 25G --placement random --collective AllReduce -b 16M -e 16M --seeds 1"
    page = tmp_path / "advice.html"
    results, done = bench_json(tmp_path, "advise", path, *flags.split(), "--report", page)
    (row,), (verdict,) = results["results"], results["verdicts"]
    assert (results["evidence"], row["plugin"]["algorithm"]) == ("simulated", "ring")
    assert row["over_stock"] > results["margin"]
    assert row["tuned"]["seconds"] == min(run["seconds"] for run in row["runs"][1:])
    assert verdict["recommendation"].startswith("plugin")
    html = page.read_text()
    for text in (" ".join(done.stdout.split()), html):
        assert all(part in text for part in ("Use the plugin", "simulated", "never been checked"))
    assert "<svg" in html
    assert "<i>" not in html
    assert not re.search(r'(src|href)="http', html)


def test_command__claims_no_gain_under_one_switch(tmp_path):
    env = {"UCCL_PY_TOPOLOGY": str(conf(tmp_path, 6))}
    results = json.loads(bench("advise", "-e", "1M", "--seeds", 1, "--json", env=env).stdout)
    assert [each["recommendation"] for each in results["verdicts"]] == ["stock"]
    assert {row["collective"] for row in results["results"]} == {"all_reduce", "alltoall"}
    assert max(row["over_stock"] for row in results["results"]) < results["margin"]


@pytest.mark.parametrize("setting", [OURS, STOCK[1]])
def test_a_ring__extended_from_short_ones_takes_as_long_as_a_whole_one(tmp_path, setting):
    scenario = job(conf(tmp_path, 8, 8, 8, 8), rate="25G").scenario(
        Case("random", "all_reduce", 4 * MIB), 1
    )
    extended = timing.ring(scenario, setting, 1, None)
    assert extended.extended
    assert extended.seconds == pytest.approx(
        simulate(scenario, setting.transport(), 1).seconds, rel=0.1
    )


def test_job__is_packed_or_scattered_or_where_its_names_are(tmp_path):
    path = conf(tmp_path, 4, 8, 8, 8)
    assert job(path, "10").in_racks("racks", 1) == [0, 8, 2, 0]
    scattered = job(path, "10").in_racks("random", 1)
    assert sum(scattered) == 10
    assert sum(map(bool, scattered)) > 2
    assert job(path, "r0n[1-2],R3N8.example.org").in_racks("random", 1) == [2, 0, 0, 1]
    assert job(conf(tmp_path, 100, 100)).hosts == 128


@pytest.mark.parametrize(("rail_optimized", "rails", "spines"), [(False, 4, 8), (True, 1, 2)])
def test_job__has_a_ring_for_each_nic(tmp_path, rail_optimized, rails, spines):
    asked = job(conf(tmp_path, 4, 4), nics=4, uplink="3200G", rail_optimized=rail_optimized)
    scenario = asked.scenario(Case("random", "all_reduce", 4 * MIB), 1)
    topology = scenario.topology
    assert (topology.hosts, topology.spines, scenario.workload.size) == (8 * rails, spines, MIB)
    orders = Counter(tuple(map(topology.leaf_of, ring)) for ring in traffic.groups(scenario))
    assert [*orders.values()] == [rails]  # Every ring passes the hosts in the same order.


@pytest.mark.parametrize(
    ("ecn", "high"), [("Cisco", 3_000_000), ("1M,2M,5%", 2 * MIB), ("none", None)]
)
def test_job__takes_an_ecn_profile(tmp_path, ecn, high):
    marks = job(conf(tmp_path, 2), ecn=ecn).scenario(Case("racks", "alltoall", MIB), 1).topology.ecn
    assert (marks and marks.max) == high


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hosts": "9"}, "has 8; so it cannot have 9"),
        ({"hosts": "1"}, "2 hosts or more"),
        ({"hosts": "r0n[1-5]"}, "r0n5 is in no rack"),
        ({"hosts": "r0n[1-"}, "not a range"),
        ({"ecn": "arista"}, "choose nvidia"),
        ({"rate": "400"}, "--rate"),
    ],
)
def test_job__refuses_a_bad_flag(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        job(conf(tmp_path, 4, 4), **given)
