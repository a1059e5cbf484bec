import json
import re
from xml.etree import ElementTree

import pytest

from uccl_bench.errors import UsageError
from uccl_bench.results import publish
from uccl_bench.results.model import Results, Run, Timeline
from uccl_bench.results.progress import Progress, describe_run
from uccl_bench.scenario import load, traffic


def test_longest_stall__counts_only_unfinished_transfers():
    samples = [(0, [0, 0]), (1, [9, 2]), (2, [9, 2]), (4, [9, 2]), (5, [9, 3]), (30, [9, 9])]
    assert Progress(samples, [9, 9]).longest_stall() == 3


def test_fairness__is_taken_when_the_first_finishes():
    in_turn = [(0, [0, 0, 0, 0]), (1, [8, 0, 0, 0]), (4, [8, 8, 8, 8])]
    assert Progress(in_turn, [8] * 4).fairness() == 0.25
    assert Progress([(0, [0] * 4), (4, [8] * 4)], [8] * 4).fairness() == 1


def test_recovery__is_when_the_old_rate_is_back():
    def progress(slow_until):
        """The first transfer runs at a tenth of its rate from 1 s; the second is never slowed."""
        times = [step / 100 for step in range(501)]
        lost = [900 * min(max(time - 1, 0), slow_until - 1) for time in times]
        rows = zip(times, lost, strict=True)
        return Progress([(t, [round(1000 * t - x), round(1e6 * t)]) for t, x in rows], [10**7] * 2)

    assert progress(2.7).recovery(1, 2, [0]) == pytest.approx(0.7, abs=0.03)
    assert progress(2.7).recovery(1, 2, [1]) == 0
    assert progress(9).recovery(1, 2, [0]) is None
    assert progress(2.7).recovery(1, 6, [0]) is None


def half_speed_after_the_fault(scenario, transport, seed):
    size, rate = scenario.workload.size, scenario.topology.payload_rate
    end = 0.2 + 2 * (size / rate - 0.2)
    samples = [(0.0, [0] * 8), (0.2, [round(0.2 * rate)] * 8), (end, [size] * 8)]
    timeline = Timeline([0, 0.2, end], [[0, 10**7, 3 * 10**7]] * 4, [0, 0, 150])
    return describe_run(
        scenario, transport, seed, Progress(samples, [size] * 8), timeline, [end] * 8
    )


@pytest.fixture
def results():
    scenario = load.load(load.find("dead-spine")).model_copy(update={"name": "<b>$x$"})
    runs = [half_speed_after_the_fault(scenario, "uccl-py", seed) for seed in (1, 2)]
    runs += [half_speed_after_the_fault(scenario, "gloo", 1), Run("gloo", 2, error="<lost>")]
    return Results("simulated", scenario, runs, {"open-mpi": "install it"})


def test_describe_run__figures(results):
    run = results.runs[0]
    assert run.fraction_after_fault == pytest.approx(0.5)
    assert run.fraction_of_ideal == traffic.ideal_seconds(results.scenario) / run.seconds
    assert run.drop_fraction == pytest.approx(150 / (150 + 8 * 2**24 / 8972))


def test_publish__a_failed_seed_counts_as_zero(results, tmp_path, capsys):
    publish.publish(results, tmp_path / "out.json", [])
    text = capsys.readouterr().out
    rows = [line.split()[:4] for line in text.splitlines() if not line.startswith("#")]
    assert rows[-3:] == [
        ["gloo", "1", "1.148", "0.587"],
        ["gloo", "2", "failed", "0.000"],
        ["gloo", "mean", "1-failed", "0.294"],
    ]
    assert "uccl-py ran at 2.00x gloo" in text
    assert "open-mpi was skipped: install it" in text
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["format"], document["evidence"]) == (1, "simulated")
    assert {"transport", "seed", "seconds", "fraction_of_ideal", "wrong"} < set(document["runs"][3])


def test_publish__reports_stand_alone(results, tmp_path):
    page, svg, png = (tmp_path / f"report.{suffix}" for suffix in ("html", "svg", "png"))
    publish.publish(results, None, [page, svg, png])
    text = page.read_text()
    assert text.count("<svg") == 3
    for expected in ("simulated", "spine 3", "1 of 2 runs failed", "&lt;b&gt;$x$", "&lt;lost&gt;"):
        assert expected in text
    assert not re.search(r'(href|src)="[^#]|url\([^#]|<script', text)
    assert ElementTree.parse(svg).getroot().tag.endswith("svg")
    assert png.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing/a.html", "does not exist"), ("a.txt", "must end in"), (".", "is a directory")],
)
def test_check_destinations__before_anything_runs(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        publish.check_destinations(None, [tmp_path / name])
