"""The seeded family of scenarios, and `uccl-bench sim family`."""

import hashlib
from collections import Counter

import pytest

from bench.command import bench, bench_json, result_lines, with_patch
from sim.pinned import PINNED, nanoseconds
from uccl_bench.results.model import Run
from uccl_bench.scenario import family, load, traffic
from uccl_bench.sim import fabric
from uccl_bench.sim.bound import least_seconds
from uccl_bench.sim.comparison import BASELINES, Comparison

CHEAP = 6


@pytest.mark.parametrize("seed", PINNED)
def test_a_pinned_seed_takes_exactly_as_long_as_it_did(seed):
    times = nanoseconds(seed)
    assert min(times) > 1e9 * least_seconds(family.scenario(seed), seed)
    assert times == PINNED[seed], "if this is meant, run `python tests/sim/pinned.py`"


def test_the_draw_never_changes():
    # Published figures name their seeds, so a new draw needs new figures.
    files = "".join(family.as_file(seed) for seed in range(100))
    assert hashlib.sha256(files.encode()).hexdigest()[:16] == "9be03ee9f770c875"


def test_the_draw_covers_its_ranges_within_its_cost():
    drawn = [family.scenario(seed) for seed in range(500)]
    topologies, workloads = [s.topology for s in drawn], [s.workload for s in drawn]
    for values, ends in [
        ([t.rate for t in topologies], (10e9, 800e9)),
        ([t.hosts for t in topologies], (8, 256)),
        ([t.hosts / t.leaves / t.spines for t in topologies], (1, 4)),
        ([t.host_jitter for t in topologies], (0, 1e-3)),
        ([w.size for w in workloads], (2**16, 2**28)),
        ([s.topology.hosts for s in drawn if s.workload.pattern == "alltoall"], (8, 256)),
    ]:
        assert (min(values), max(values)) == ends
    assert {t.pods > 1 for t in topologies} == {False, True}
    assert len({t.ecn for t in topologies}) == 4
    assert sum(not t.timestamps for t in topologies) == pytest.approx(500 / 4, rel=0.2)
    assert {w.placement for w in workloads} >= {"random", "racks", "rails"}
    assert min(Counter(w.pattern for w in workloads).values()) > 75
    for each in drawn:
        fabric.check_pfc_headroom(each.topology)
        assert not each.topology.control_class
    for each in drawn[:50]:
        sent = sum(transfer.size for transfer in traffic.transfers(each))
        assert sent * (1 + each.workload.warm_ups) <= family.SENT_BYTES_MAX


def test_a_file_holds_the_whole_scenario(tmp_path):
    for seed in range(20):
        (tmp_path / "a.yaml").write_text(family.as_file(seed))
        assert load.load(tmp_path / "a.yaml") == family.scenario(seed)


def test_a_printed_seed_runs_alone_as_it_does_in_the_family(tmp_path):
    path = tmp_path / "seed.yaml"
    path.write_text(bench("sim", "family", "--show", CHEAP).stdout)
    command = path.read_text().splitlines()[0].replace("FILE", str(path)).split()[2:]
    tune = "--tune=window.start_chunks=1", "--tune=window.max_chunks=1"
    alone, _ = bench_json(tmp_path, *command, *tune)
    among, printed = bench_json(tmp_path, "sim", "family", "--seed", CHEAP, "--seeds", 1, *tune)
    (seed,) = among["seeds"]
    assert seed["seconds"] == {run["transport"]: run["seconds"] for run in alone["runs"]}
    assert seed["scenario"] == alone["scenario"]
    assert round(seed["seconds"]["uccl-py"] * 1e9) != PINNED[CHEAP][0]
    assert (among["evidence"], among["settings"]["window.start_chunks"]) == ("simulated", "1")
    assert result_lines(printed)[0][:2] == [str(CHEAP), f"{seed['ratios']['one_qp']:.2f}"]


def test_the_summary_counts_losses_and_names_failures(monkeypatch):
    monkeypatch.setattr("uccl_bench.sim.comparison._bound_seconds", lambda seed: seed / 4)
    comparison = Comparison("uccl-py")
    # Seed 1 is an incast here, and the others are rings, where the last baseline has our plan.
    drawn = {seed: family.scenario(18 if seed == 1 else 10) for seed in range(1, 7)}
    monkeypatch.setattr(family, "scenario", drawn.get)
    times = {
        1: (1, 5, 3, 1, 4, 2),
        2: (8, 5, 1, 2, 2, 0.5),
        3: (None, 1, 1, 1, 1, 1),
        4: (1, None, None, 8, 9, 1),
        5: (9, 1),  # interrupted
    }
    for seed, row in times.items():
        for name, seconds in zip(comparison.names, row, strict=False):
            comparison.runs.append(Run(name, seed, seconds, error=None if seconds else "stalled"))
    comparison.runs += [Run(name, 6, 1, wrong=7) for name in comparison.names]
    summary = comparison.summary()
    both = {"worst": 8, "slower": 1}
    assert summary["one_qp"] == pytest.approx(
        both | {"geometric_mean": 2, "bound_geometric_mean": 1 / 4, "seeds": 2, "beyond_limit": 1}
    )
    assert summary["best"] == pytest.approx(
        both | {"geometric_mean": 1, "bound_geometric_mean": 1 / 4, "seeds": 3}
    )
    assert summary["same_plan"]["geometric_mean"] == pytest.approx(2)
    text = comparison.describe(worst=1)
    rows = [line.split()[:5] for line in text.splitlines() if not line.startswith("#")]
    assert rows == [["2", "8.00", "8.00", "16.00", "0.50"]]
    for failure in "uccl-py, seed 3: stalled", f"{BASELINES[0]}, seed 4", "seed 6: 7 bytes":
        assert failure in text


@pytest.mark.parametrize(("seconds", "beyond"), [(99e-6, 0), (101e-6, 1)])
def test_a_short_run_has_a_wider_limit(seconds, beyond):
    runs = [Run("uccl-py", CHEAP, 1.2 * seconds), *(Run(n, CHEAP, seconds) for n in BASELINES)]
    assert Comparison("uccl-py", runs=runs).summary()["one_qp"]["beyond_limit"] == beyond


def test_a_crash_is_listed_and_the_other_runs_go_on(tmp_path):
    crash = (
        "import os, uccl_bench.sim.comparison as c\n"
        "c.simulate = lambda _, name, seed, **__: "
        "os._exit(3) if (name, seed) == ('uccl-py', 1) else c.Run(name, seed, 1.0)"
    )
    options = {"status": 1, "env": with_patch(tmp_path, crash)}
    results, printed = bench_json(tmp_path, "sim", "family", "--seeds", 2, "-j", 2, **options)
    assert "uccl-py, seed 1: it ended with status 3" in printed.stdout
    assert [len(seed["seconds"]) for seed in results["seeds"]] == [5, 6]
