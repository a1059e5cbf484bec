"""The exact times of the family's first cheap seed of each pattern, which pinned.json keeps.

They are nanoseconds for uccl-py and for each of BASELINES, and record what is, losses included.
A change to the engine may move only the first of each, and one to a plan also the last. This
records them anew:

    .venv/bin/python tests/sim/pinned.py
"""

import json
from pathlib import Path

from uccl_bench.scenario import family
from uccl_bench.sim.comparison import BASELINES
from uccl_bench.sim.run import simulate

PATH = Path(__file__).with_name("pinned.json")
PINNED = {int(seed): times for seed, times in json.loads(PATH.read_text()).items()}


def nanoseconds(seed):
    runs = [simulate(family.scenario(seed), name, seed) for name in ("uccl-py", *BASELINES)]
    assert {(run.error, run.wrong) for run in runs} == {(None, 0)}
    return [round(run.seconds * 1e9) for run in runs]


if __name__ == "__main__":
    rows = [f'  "{seed}": {nanoseconds(seed)}' for seed in PINNED]
    PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")
