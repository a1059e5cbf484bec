"""What plans gain from priorities and from knowing the racks, in virtual time."""

from sim.simulated import built_in
from uccl_bench.sim.run import simulate


def test_an_urgent_collective_is_hardly_slowed():
    scenario = built_in("urgent", {"size": "16M", "urgent": {"size": "4M", "at": "50 us"}}, hosts=4)
    assert simulate(scenario, "uccl-py", 1, warm_up=True).urgent_slowdown < 1.2
    assert simulate(scenario, "uccl-py-no-stagger", 1, warm_up=True).urgent_slowdown > 1.5


def test_a_ring_that_knows_the_racks_avoids_a_narrow_spine():
    scenario = built_in("racks", {"size": "4M"}, hosts=8, leaves=2, spines=1)
    knowing, blind = (simulate(scenario, name, 1) for name in ("uccl-py", "uccl-py-no-racks"))
    assert blind.seconds > 2.5 * knowing.seconds


def test_resends_while_a_tree_connects_do_not_shorten_the_base_round_trip():
    shortest = []

    def watch(cluster, _):
        for rank in range(32):
            peers = cluster.engine(rank)["peers"]
            shortest.extend(p["base_rtt_ns"] for r, p in peers.items() if (r - rank) % 4)

    simulate(built_in("tree", {"size": "1M"}), "uccl-py", 1, watch=watch)
    assert min(shortest) > 7000  # four hops of 1 us each way, give or take a packet
