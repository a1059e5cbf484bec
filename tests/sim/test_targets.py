"""What the engine achieves on the built-in fabrics, in virtual time."""

from statistics import fmean

import pytest

from sim.simulated import built_in
from uccl_bench.sim.run import simulate

LIMITS = {"permutation": 1.15, "oversubscribed": 1.2, "slow-links": 1.3, "dead-link": 1.5}


@pytest.mark.parametrize("name", LIMITS)
def test_the_slowest_flow_is_near_the_ideal(name):
    runs = [simulate(built_in(name), "uccl-py", seed) for seed in range(1, 6)]
    assert fmean(run.slowdown for run in runs) <= LIMITS[name]


def test_an_incast_fills_its_link_without_a_pause():
    run = simulate(built_in("incast", pfc={}), "uccl-py", 1)
    assert run.slowdown <= 1.02
    assert (run.resent_fraction, run.pause_seconds) == (0, 0)
