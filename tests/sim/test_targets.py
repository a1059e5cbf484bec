"""What the engine achieves on the built-in fabrics, in virtual time.

Some are small versions of the rows of deploy/floors.py.
"""

from statistics import fmean

import pytest

from sim.simulated import built_in, pairs, scenario
from uccl_bench.scenario.model import ECN_PROFILES
from uccl_bench.sim import transports
from uccl_bench.sim.comparison import ONE_QP, SAME_PLAN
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


def over_nccl(given, **options):
    """Our time over that of NCCL with one QP, and our run's counters."""
    run = simulate(given, "uccl-py", 1, **options)
    assert (run.error, run.wrong) == (None, 0)
    theirs = min(simulate(given, name, 1).seconds for name in (*ONE_QP, SAME_PLAN))
    return run.seconds / theirs, run.counters


@pytest.mark.parametrize("timestamps", [True, False])
@pytest.mark.parametrize("jitter", ["100 us", "1 ms"])
def test_late_hosts_cost_no_more_than_with_nccl(jitter, timestamps):
    shape = {"hosts": 8, "leaves": 2, "pods": 1, "cores": 0}
    late = built_in(
        "late-hosts", {"size": "16M"}, host_jitter=jitter, timestamps=timestamps, **shape
    )
    ratio, counters = over_nccl(late)
    assert ratio <= 1
    assert counters["chunks_resent"] == counters["rnr_naks"] == 0


def test_more_peers_than_the_pool_has_pipes_cost_nothing():
    incast = built_in("many-peers", hosts=96, leaves=3)
    ratio, counters = over_nccl(incast, tuning={"pipes.shared_max": 16})
    assert ratio <= 1.1
    assert counters["pipes_evicted"] == 0


@pytest.mark.parametrize("wire", ["ud", "direct"])
@pytest.mark.parametrize(("told", "most"), [("0", 1.03), ("5000G", 1.03), ("2G", 1.2)])
def test_a_missing_or_wrong_rate_is_corrected(monkeypatch, wire, told, most):
    # The link has 100G. A rate that is 50 times too low still costs something in the second round.
    monkeypatch.setitem(transports.ENGINES, "misled", transports.Engine(link_rate=told))
    # The hosts share a leaf, so that no collision of paths blurs the result.
    flow = scenario(pairs("16M", (0, 2)) | {"warm_ups": 1}, wire=wire, host_delay="5us")
    misled, right = (simulate(flow, name, 1) for name in ("misled", "uccl-py"))
    assert misled.seconds <= most * right.seconds


@pytest.mark.parametrize(("told", "most"), [("0", 0.22), ("10G", 0.5)])
def test_processes_that_share_a_link_soon_stop_overflowing_it(monkeypatch, told, most):
    # Each receiver starts as if the link were its own, and takes the others for rivals elsewhere.
    monkeypatch.setitem(transports.ENGINES, "misled", transports.Engine(link_rate=told))
    run = simulate(built_in("lab/incast-processes"), "misled", 1)
    assert run.fraction_of_ideal > 0.98
    assert run.drop_fraction < most
    late = [n for at, n in zip(run.timeline.seconds, run.timeline.drops, strict=True) if at > 0.3]
    assert late[-1] - late[0] < 0.05 * late[-1]


def test_weights_balance_a_warm_permutation_over_pipes():
    permutation = built_in("early-ecn", {"warm_ups": 3}, hosts=32, leaves=8, pods=2)
    assert simulate(permutation, "uccl-py", 1).fraction_of_ideal >= 0.88


def test_a_wide_incast_on_a_slow_link_keeps_it_full():
    incast = built_in("many-peers", {"size": "4M"}, hosts=96, leaves=3, rate="25G")
    assert simulate(incast, "uccl-py", 1).fraction_of_ideal >= 0.98


@pytest.mark.parametrize("wire", ["ud", "direct"])
@pytest.mark.parametrize("vendor", ECN_PROFILES)
def test_a_flow_shares_a_link_with_dcqcn(wire, vendor):
    assert (
        0.25
        <= simulate(built_in("beside-dcqcn", wire=wire, ecn=vendor), "uccl-py", 1).share
        <= 0.75
    )


def test_one_packet_messages_among_many_peers_ask_for_no_credit():
    exchange = built_in("wide-alltoall", {"size": "80K"}, hosts=160, leaves=10, rate="10G")
    assert simulate(exchange, "uccl-py", 1).counters["probes_sent"] == 0
