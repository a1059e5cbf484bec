"""What plans gain from priorities and from knowing the racks, in virtual time."""

import pytest

from sim.simulated import built_in
from uccl_bench.sim.run import simulate
from uccl_scheduler import ALGORITHMS


class EnoughError(Exception):
    pass


def test_an_urgent_collective_is_hardly_slowed():
    scenario = built_in("urgent", {"size": "16M", "urgent": {"size": "4M", "at": "50 us"}}, hosts=4)
    assert simulate(scenario, "uccl-py", 1, warm_up=True).urgent_slowdown < 1.2
    assert simulate(scenario, "uccl-py-no-stagger", 1, warm_up=True).urgent_slowdown > 1.5


def test_a_ring_that_knows_the_racks_avoids_a_narrow_spine():
    scenario = built_in("racks", {"size": "4M"}, hosts=8, leaves=2, spines=1)
    knowing, blind = (simulate(scenario, name, 1) for name in ("uccl-py", "uccl-py-no-racks"))
    assert blind.seconds > 2.5 * knowing.seconds


def test_an_all_to_all_fills_the_links_through_shallow_buffers():
    scenario = built_in("rotation", {"size": "8M"}, buffer="100 kB")
    assert simulate(scenario, "uccl-py", 1).fraction_of_ideal > 0.89


@pytest.mark.parametrize(("pattern", "size"), [("allreduce", "64K"), ("broadcast", "16K")])
def test_a_small_ring_takes_far_less_than_nccls_own(pattern, size):
    workload = {"pattern": pattern, "size": size, "algorithm": "ring"}
    scenario = built_in("tree", workload, wire="direct")
    ours, theirs = (simulate(scenario, name, 1) for name in ("uccl-py", "nccl-1qp-4ch"))
    assert ours.seconds < 0.7 * theirs.seconds


def test_a_tiny_all_to_all_waits_for_no_rounds_of_signatures():
    scenario = built_in("rotation", {"size": "4K", "start_together": True}, wire="direct")
    assert (
        simulate(scenario, "uccl-py", 1).seconds < 4 * 4e-6
    )  # a round takes up to 4 us, and there would be five


@pytest.mark.parametrize("size", ["1K", "16K", "64K", "128K", "256K", "1M"])
def test_the_automatic_choice_is_near_the_best(size):
    def seconds(algorithm):
        scenario = built_in("racks", {"size": size, "algorithm": algorithm})
        return simulate(scenario, "uccl-py", 1, warm_up=True).seconds

    assert seconds("auto") <= 1.1 * min(map(seconds, ALGORITHMS["all_reduce"]))


def test_resends_while_a_tree_connects_do_not_shorten_the_base_round_trip():
    shortest = []

    def on_sample(cluster, done):
        for rank in range(32):
            peers = cluster.peers(rank)
            shortest.extend(p["base_rtt_ns"] for r, p in peers.items() if (r - rank) % 4)
        if done > 0.15:
            raise EnoughError

    with pytest.raises(EnoughError):
        simulate(built_in("tree"), "uccl-py", 1, on_sample=on_sample)
    assert min(shortest) > 7000  # four hops of 1 us each way, give or take a packet
