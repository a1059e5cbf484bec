"""The time that no transport can beat."""

import pytest

from sim.simulated import MIB, RATE, scenario
from uccl_bench.sim.bound import least_seconds
from uccl_bench.sim.run import simulate

LINK = RATE * 4172 / 4214  # bytes of payload a second
NEAR, FAR = 2e-6 + 5e-6, 4e-6 + 5e-6  # within a leaf and across the spines, with the host's delay


@pytest.mark.parametrize(
    ("workload", "spines", "seconds"),
    [
        ({"pattern": "permutation", "size": MIB}, 4, MIB / LINK + FAR),
        ({"pattern": "permutation", "size": MIB}, 1, 4 * MIB / LINK + FAR),
        ({"pattern": "permutation", "size": MIB, "placement": "racks"}, 1, MIB / LINK + FAR),
        ({"pattern": "incast", "size": MIB}, 4, 7 * MIB / LINK + NEAR),
        ({"pattern": "alltoall", "size": MIB}, 1, 2 * MIB / LINK + NEAR),
        ({"pattern": "broadcast", "size": 4096, "algorithm": "ring"}, 4, 4096 / LINK + 4 * FAR),
        ({"pattern": "allreduce", "size": 4096, "placement": "racks"}, 4, 6 * NEAR + 2 * FAR),
        ({"pattern": "allreduce", "size": 4 * MIB}, 4, 7 * MIB / LINK + FAR),
    ],
)
def test_the_bound_is_as_arithmetic_says_and_no_run_beats_it(workload, spines, seconds):
    given = scenario(workload, spines=spines, wire="direct", host_delay="5us", pfc={})
    assert least_seconds(given, 1) == pytest.approx(seconds)
    names = "uccl-py", "nccl-1qp", "nccl-16qp-split-4ch"
    assert seconds < min(simulate(given, name, 1).seconds for name in names) < 1.5 * seconds
