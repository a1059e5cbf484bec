"""deploy/floors.py, which prints each simulated figure beside its floor."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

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


def test_a_miss_is_printed_and_fails_the_script():
    one_packet = "--tune=window.start_chunks=1", "--tune=window.max_chunks=1"
    command = sys.executable, SCRIPT, "lab-allreduce", *one_packet
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("MISS  lab-allreduce")
