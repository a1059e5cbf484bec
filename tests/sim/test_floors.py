"""deploy/floors.py, which prints each simulated figure beside its floor."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sim.simulated import MIB, pairs, scenario
from uccl_bench.results.model import Run

SCRIPT = Path(__file__).parents[2] / "deploy" / "floors.py"
floors = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_every_row_can_be_set_up():
    for name, row in floors.ROWS.items():
        labels = [figure.label for figure in row()]
        assert 0 < len(labels) == len(set(labels)), name


@pytest.mark.parametrize(
    ("ours", "passed", "text"),
    [
        (Run("ours", 1, 2.1), True, "1.050"),
        (Run("ours", 1, 2.3), False, "1.150"),
        (Run("ours", 1, 1.0, wrong=3), False, "3 bytes too many"),
        (Run("ours", 1, error="stalled"), False, "stalled"),
    ],
)
def test_a_figure_is_judged_against_the_fastest_nccl(ours, passed, text):
    figure = next(floors.ROWS["many-peers"]())
    runs = {case: [Run("nccl", 1, s)] for case, s in zip(figure.nccl, (9, 2, 5), strict=True)}
    runs[figure.ours] = [ours]
    verdict, line = floors.judge(figure, runs)
    assert verdict == passed
    assert text in line


@pytest.mark.parametrize(("least", "verdict", "status"), [(0.5, "PASS", 0), (1.0, "MISS", 1)])
def test_a_row_runs_by_name_and_a_miss_fails(monkeypatch, capsys, least, verdict, status):
    flow = floors.Figure("flow", floors.of_ideal, floors.Case(scenario(pairs(MIB))), least=least)
    monkeypatch.setitem(floors.ROWS, "small", lambda: iter([flow]))
    monkeypatch.setattr(sys, "argv", ["floors.py", "small", "--seeds", "2"])
    assert floors.main() == status
    line, _ = capsys.readouterr().out.splitlines()
    assert line.split()[:3] == [verdict, "small", "flow"]
