"""The simulator against the manual's figures, and against measurements made elsewhere."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest

from sim.simulated import built_in
from uccl_bench.scenario import load
from uccl_bench.sim._cluster import RECORD_BYTES
from uccl_bench.sim.run import simulate

PERFORMANCE = Path(__file__).parents[2] / "docs" / "performance.md"
LAB = "all_reduce permutation alltoall incast incast-shallow incast-processes slow-spine dead-spine"


def measured_in_the_lab(name):
    """The Python API's figure, from the table that the documentation publishes."""
    row = re.search(rf"^\| `{name}`[^|]*\| [\d.]+ \| \**(0\.\d+)", PERFORMANCE.read_text(), re.M)
    assert row, f"the lab's table in {PERFORMANCE} has no row for {name}"
    return float(row[1])


@pytest.mark.parametrize("name", [*LAB.split(), "loss"])
def test_it_predicts_the_lab(name):
    runs = [simulate(load.load(load.find(name)), "uccl-py", seed) for seed in (1, 2, 3)]
    predicted = fmean(run.fraction_after_fault or run.fraction_of_ideal for run in runs)
    assert predicted == pytest.approx(measured_in_the_lab(name), rel=0.1)


def test_one_path_loses_as_much_as_in_the_ultra_ethernet_simulator():
    # There, the slowest flow takes 3.9 to 4.1 times the ideal, which is four flows on one link.
    # That is the likeliest outcome of the hashes; some put three there, and some five or six.
    permutation = built_in("permutation", ecn={"min": "36 kB", "max": "142 kB"})  # as there
    seen, by_flows = [], defaultdict(list)
    for seed in range(1, 13):
        run = simulate(
            permutation, "uccl-py-no-spraying", seed, on_sample=lambda c, _: seen.append(c)
        )
        busiest = max(link["bytes"] for tier in range(6) for link in seen[-1].link_counters(tier))
        by_flows[busiest // permutation.workload.size].append(run.slowdown)
    assert max(by_flows, key=lambda flows: len(by_flows[flows])) == 4
    assert 3.7 < min(by_flows[4]) <= max(by_flows[4]) < 4.3


def test_the_manual_gives_the_size_of_each_record():
    section = PERFORMANCE.read_text().partition("### An engine's records")[2]
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", section, re.MULTILINE)
    published = {name: int(size.replace(",", "")) for name, size in rows}
    assert published == pytest.approx(RECORD_BYTES, rel=0.1)
