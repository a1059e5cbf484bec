"""What `uccl-bench advise` must answer, and how soon, each figure beside its limit.

Run it with `make bench-advise`, on an idle machine. The exit status is 1 if any figure misses.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nics import Figure, main

from uccl_bench.advice import timing
from uccl_bench.advice.question import Case, Job
from uccl_bench.advice.verdict import MARGIN
from uccl_bench.errors import BenchError
from uccl_bench.sim.run import simulate

CORES, SECONDS = 2, 120


@contextmanager
def topology(racks: int, hosts: int) -> Iterator[Path]:
    lines = [f"SwitchName=leaf{rack} Nodes=r{rack}n[1-{hosts}]\n" for rack in range(racks)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "topology.conf")
        path.write_text("".join([*lines, f"SwitchName=spine Switches=leaf[0-{racks - 1}]\n"]))
        yield path


def advise(racks: int, hosts: int, seed: int) -> tuple[dict[str, Any], Figure]:
    """The command's answer with its defaults, and the time that it took."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with topology(racks, hosts) as path:
        began = time.monotonic()
        command = [sys.executable, "-m", "uccl_bench", "advise", str(path), f"--seed={seed}"]
        done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        raise BenchError(f"advise ended with status {done.returncode}")
    label = f"{racks} x {hosts} hosts: seconds on {CORES} cores"
    return json.loads(done.stdout), Figure(label, time.monotonic() - began, most=SECONDS)


def across_racks(seed: int) -> Iterator[Figure]:
    answer, seconds = advise(8, 16, seed)
    yield seconds
    verdict = next(each for each in answer["verdicts"] if each["placement"] == "random")
    recommended = verdict["recommendation"].startswith("plugin")
    yield Figure(f"in random order: {verdict['headline']}", recommended, least=1)
    rows = [row for row in answer["results"] if row["placement"] == "random"]
    ring = [row for row in rows if row["plugin"]["algorithm"] == "ring"][-1]
    yield Figure("the largest ring's speed over stock NCCL's", ring["over_stock"], least=MARGIN)


def one_switch(seed: int) -> Iterator[Figure]:
    answer, seconds = advise(1, 128, seed)
    yield seconds
    (verdict,) = answer["verdicts"]
    yield Figure(verdict["headline"], verdict["recommendation"] in ("stock", "tuned"), least=1)
    gain = max(row["over_stock"] for row in answer["results"])
    yield Figure("the greatest speed over stock NCCL's", gain, most=MARGIN)


def short_rings(seed: int) -> Iterator[Figure]:
    """Extending a ring's time must not give the plugin a gain that whole rings do not show."""
    with topology(8, 8) as path:
        job = Job.read(path, None, "nvidia", None, None, None, False)
    scenario = job.scenario(Case("random", "all_reduce", 128 << 20), seed)
    errors = {}
    for setting in timing.OURS, timing.STOCK[-1], timing.TUNED[-1]:
        extended = timing.ring(scenario, setting, seed, None).seconds
        whole = simulate(scenario, setting.transport(), seed).seconds
        if extended is None or whole is None:
            raise BenchError(f"{setting.transport()} failed")
        errors[setting] = extended / whole
        if setting != timing.OURS:
            label = f"gain on {setting.transport()}: by short rings over by whole ones"
            yield Figure(label, errors[setting] / errors[timing.OURS], most=MARGIN)


if __name__ == "__main__":
    rows = {"racks": across_racks, "switch": one_switch, "rings": short_rings}
    sys.exit(main(rows, __doc__, " (simulated, but for the seconds)"))
