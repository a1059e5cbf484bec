import subprocess
import sys
from pathlib import Path

import pytest

from soak import supervisor


def test_soak__briefly():
    command = [sys.executable, "-m", "soak.supervisor", "--seconds=3", "--seed=1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for event in (*supervisor.KINDS, "while idle", "while sending", "closes"):
        assert f"{event}: " in done.stdout


@pytest.mark.parametrize(
    ("name", "each_round"), [("wrong", 1), ("heap", 1000), ("descriptors", 0.01), ("peers", 0.1)]
)
def test_failures__include_a_slow_leak(name, each_round):
    level = dict.fromkeys([*supervisor.GROWTH_MAX, "wrong"], 0)
    leaking = [level | {name: int(turn * each_round)} for turn in range(2000)]
    [failure] = supervisor.failures([[level] * 2000, leaking])
    assert failure.startswith("rank 1")
    assert name in failure
