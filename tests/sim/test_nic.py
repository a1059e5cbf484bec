"""The model of an RC NIC, and the `direct` wire on top of it."""

import pytest

from sim.simulated import ECN, MIB, built_in, pairs, scenario, writing_seconds
from uccl_bench.scenario.traffic import Transfer
from uccl_bench.sim.run import simulate
from uccl_bench.sim.work import all_at_once

INCAST = pairs(32 * MIB, *((sender, 0) for sender in range(1, 8)))


def test_go_back_n_resends_a_round_trip_for_each_loss():
    loss = {"kind": "loss", "leaf": 1, "direction": "down", "share": "0.2%", "until": "2ms"}
    run = simulate(scenario(pairs(64 * MIB), [loss]), "nccl-1qp", 1, warm_up=False)
    lost = run.tiers["spine down"].losses
    assert lost > 5
    assert run.counters["segments_resent"] / lost == pytest.approx(29, rel=0.15)  # 9.3 us of them
    assert run.wrong == 0


def test_a_lost_tail_waits_for_the_timeout():
    hole = {"kind": "blackhole", "at": "1us", "until": "1ms"}
    run = simulate(scenario(pairs(MIB), [hole]), "nccl-1qp", 1)
    assert run.seconds == pytest.approx(4.096e-6 * 2**20, rel=0.01)


def test_a_dead_link_ends_the_baseline_and_not_the_engine():
    dead = [{"kind": "blackhole", "spine": 0, "at": "20us"}]
    broken = scenario(pairs(4 * MIB), dead, wire="direct")
    assert "ran out of retries" in simulate(broken, "nccl-16qp-split", 1).error
    run = simulate(broken, "uccl-py", 1)
    assert (run.error, run.wrong) == (None, 0)
    assert run.pipes_fenced > 0
    assert run.seconds > 0.5e-3  # a fence closes a queue pair first


def test_dcqcn_drains_the_queue_that_pfc_only_holds():
    alone = simulate(scenario(INCAST, pfc={"buffer": "8 MB"}), "nccl-1qp", 1)
    paced = simulate(scenario(INCAST, pfc={"buffer": "8 MB"}, ecn=ECN), "nccl-1qp", 1)
    assert alone.pause_seconds > 0.5 * alone.seconds
    assert alone.counters["notifications"] == 0 < paced.counters["notifications"]
    assert paced.pause_seconds < 0.05 * paced.seconds
    assert paced.tiers["leaf down"].mean_queue_bytes < 1e6 < alone.queue_bytes / 3
    assert paced.fraction_of_ideal > 0.7


def test_pauses_spread_to_a_victim_unless_credit_prevents_them():
    congested = built_in("victim", {"size": "4 MiB"}, hosts=16, spines=8, pfc={"buffer": "8 MB"})
    baseline, ours = (simulate(congested, name, 1) for name in ("nccl-4qp", "uccl-py"))
    assert baseline.pause_seconds > 0
    assert baseline.victim_slowdown > 2 * ours.victim_slowdown


@pytest.mark.parametrize(("until", "fences"), [("5ms", False), ("200ms", True)])
def test_a_pause_rebuilds_no_queue_pair_unless_it_outlasts_the_stall_limit(until, fences):
    pause = [{"kind": "pause", "spine": 0, "at": "100us", "until": until}]
    paused = scenario(pairs(16 * MIB, (0, 1), (2, 3)), pause, wire="direct", pfc={}, ecn=ECN)
    run = simulate(paused, "uccl-py", 1)
    assert run.pause_seconds > 4e-3
    assert run.seconds > 4e-3 > writing_seconds(16 * MIB)  # so chunks were caught in it
    assert (run.pipes_fenced > 0, run.counters["chunks_resent"] > 0) == (fences, fences)
    assert run.wrong == 0


def test_pauses_under_congestion_rebuild_no_queue_pair():
    tight = scenario(INCAST | {"size": 4 * MIB}, wire="direct", pfc={"buffer": "600 kB"})
    run = simulate(tight, "uccl-py", 1)
    assert sum(tier.pauses for tier in run.tiers.values()) > 10
    assert run.pipes_fenced == run.counters["chunks_resent"] == run.switch_drops == 0


def test_a_control_class_serves_the_baseline_too():
    # Host 1's CTS reaches host 0 through the port that an incast has filled.
    script = all_at_once(Transfer(sender, 0, 4 * MIB) for sender in (2, 4, 6))
    connection = script.connect(0, 1)
    script.send(connection, 4096)
    script.receive(connection, 4096, delay=200e-6)
    queued, urgent = (
        simulate(scenario(pairs(MIB), control_class=flag), "nccl-1qp", 1, script).rank_seconds[1]
        for flag in (False, True)
    )
    assert urgent < 215e-6 < 400e-6 < queued


def test_the_first_pipe_is_made_while_connecting():
    run = simulate(scenario(pairs(MIB) | {"warm_ups": 0}, wire="direct"), "uccl-py", 1)
    assert run.cold_seconds > 2.7e-3
    assert run.seconds < 1.2 * writing_seconds(MIB)
