"""The simulator against cases that arithmetic can decide."""

import pytest

from sim.simulated import MIB, RATE, SEGMENT, pairs, round_trip_seconds, scenario, writing_seconds
from uccl_bench.sim import transports
from uccl_bench.sim.run import simulate
from uccl_bench.sim.transports import BASELINES
from uccl_bench.sim.work import Script

THREE_TIERS = {"hosts": 16, "leaves": 8, "spines": 2, "pods": 4, "cores": 4}


def near(value):
    return pytest.approx(value, rel=0.01)


@pytest.mark.parametrize(("receiver", "hops"), [(8, 2), (4, 4), (1, 6)])
@pytest.mark.parametrize("size", [4096, MIB])
def test_a_message_takes_its_length_and_a_round_trip(receiver, hops, size):
    run = simulate(scenario(pairs(size, (0, receiver)), **THREE_TIERS), "nccl-1qp", 1)
    assert run.seconds == near(writing_seconds(size) + round_trip_seconds(hops))
    assert run.slowdown == pytest.approx(1, abs=0.08 if size == 4096 else 0.01)


def test_host_delay_and_jitter_come_before_each_reaction():
    def ping_pong_seconds(**host):
        script, last = Script(), ()
        there, back = script.connect(0, 1, 500), script.connect(1, 0, 500)
        for _ in range(500):
            script.send(there, 4096, last)
            script.send(back, 4096, [script.receive(there, 4096)])
            last = [script.receive(back, 4096)]
        return simulate(scenario(pairs(MIB), **host), "nccl-1qp", 1, script).seconds / 1000

    hop = 1e-6 + SEGMENT / RATE
    assert ping_pong_seconds(host_delay="50us") == near(4 * hop + 50e-6)
    # A completion waits for those before it, so it is later than the mean, but not the worst.
    assert 25e-6 < ping_pong_seconds(host_jitter="50us") - 4 * hop < 50e-6


@pytest.mark.parametrize("transport", BASELINES)
@pytest.mark.parametrize("pattern", ["permutation", "allreduce"])
def test_the_baseline_reaches_line_rate_on_an_idle_fabric(transport, pattern):
    idle = scenario(
        {"pattern": pattern, "size": 64 * MIB}, hosts=2, rate="400G", host_delay="5us", pfc={}
    )
    script = Script()
    connection = script.connect(0, 1)
    script.send(connection, 64 * MIB)
    script.receive(connection, 64 * MIB)
    run = simulate(idle, transport, 1, script, warm_up=False)
    best = writing_seconds(64 * MIB, 4 * RATE) + round_trip_seconds(4, rate=4 * RATE) + 5e-6
    # Whole slices on several queue pairs end together, and then all wait for their next buffers.
    in_step = transport in ("nccl-4qp", "nccl-16qp")
    assert run.seconds == pytest.approx(best, rel=0.04 if in_step else 0.01)


def test_posted_receives_limit_the_baseline_on_a_long_link():
    run = simulate(scenario(pairs(32 * MIB), delay="100us"), "nccl-1qp", 1, warm_up=False)
    cycle = writing_seconds(MIB // 8) + round_trip_seconds(4, 100e-6)
    assert run.seconds == near(32 * cycle + writing_seconds(7 * MIB // 8))


@pytest.mark.parametrize(
    ("wire", "payload", "sent"),
    [("ud", 3968, 3968 + 46 + 66), ("udp", 4096, 4096 + 46 + 42), ("direct", 65536, 66584)],
)
def test_the_engine_fills_an_idle_link(wire, payload, sent):
    run = simulate(scenario(pairs(256 * MIB), wire=wire), "uccl-py", 1)
    assert run.seconds == near(256 * MIB / payload * sent / RATE)
    assert run.wrong == 0


def test_a_slow_link_sets_the_pace():
    slow = [{"kind": "slow", "spine": 0, "leaf": 1, "direction": "down", "speed": "25%"}]
    forth, back = (
        simulate(scenario(pairs(16 * MIB, ends), slow, spines=1), "nccl-1qp", 1).seconds
        for ends in [(0, 1), (1, 0)]
    )
    assert forth == near(4 * writing_seconds(16 * MIB))
    assert back == near(writing_seconds(16 * MIB))


def test_a_pause_costs_its_length():
    pause = [{"kind": "pause", "spine": 0, "leaf": 0, "at": "100us", "until": "3100us"}]
    run = simulate(scenario(pairs(16 * MIB), pause, spines=1), "nccl-1qp", 1)
    assert run.seconds == near(writing_seconds(16 * MIB) + 3e-3)
    assert run.pause_seconds == near(3e-3)


@pytest.mark.parametrize("topology", [{"spines": 1}, THREE_TIERS | {"spines": 1, "cores": 1}])
def test_four_hosts_share_one_link(topology):
    congested = scenario({"pattern": "permutation", "size": 16 * MIB}, **topology)
    run = simulate(congested, "nccl-1qp", 1, warm_up=False)
    assert run.fraction_of_ideal == near(0.25)
    assert run.slowdown == near(1)


def test_a_queue_holds_what_is_in_flight_beyond_the_cables():
    run = simulate(scenario(pairs(MIB, (2, 0), (4, 0), (6, 0))), "nccl-1qp", 1)
    assert run.tiers["leaf down"].queue_bytes == near(2 * MIB / 4096 * SEGMENT)
    assert run.seconds == near(writing_seconds(3 * MIB) + round_trip_seconds(2))


def test_a_full_port_drops_the_excess():
    congested = scenario(pairs(MIB, (2, 0), (4, 0)), buffer=56 * SEGMENT + 200)
    run = simulate(congested, "nccl-1qp", 1, warm_up=False)
    first_burst = next(drops for time, drops in zip(*samples(run), strict=True) if time > 100e-6)
    assert run.queue_bytes == near(56 * SEGMENT)
    assert first_burst >= 256 - 56 - 1
    assert run.wrong == 0


def samples(run):
    return run.timeline.seconds, run.timeline.drops


def test_pfc_fills_the_buffer_to_its_threshold_and_loses_nothing():
    senders = range(2, 18, 2)
    congested = scenario(
        pairs(4 * MIB, *((sender, 0) for sender in senders)),
        hosts=18,
        delay="100ns",
        pfc={"buffer": "8 MB"},
    )
    run = simulate(congested, "nccl-1qp", 1, warm_up=False)
    pool = 8e6 - (9 + 4) * (3 * RATE * 100e-9 + 2 * 4214)
    # Each of 8 links may hold an eighth of what is free, so together they hold half, and
    # what arrives while a pause travels.
    assert run.queue_bytes == near(pool / 2 + 8 * (SEGMENT + 2 * RATE * 100e-9))
    assert run.switch_drops == 0
    assert run.seconds == near(writing_seconds(32 * MIB))
    assert run.tiers["host up"].pauses > 0


@pytest.mark.parametrize(("chunks", "naks"), [(4, 0), (5, 4)])
def test_a_chunk_that_finds_no_slot_waits_for_the_rnr_timer(monkeypatch, chunks, naks):
    few = transports.Engine(paths=1, credit=False, window=False, slots=4)
    monkeypatch.setitem(transports.ENGINES, "few-slots", few)
    script = Script()
    connection = script.connect(0, 1)
    for _ in range(chunks):
        script.send(connection, 4096)
        script.receive(connection, 4096)
    # The receiver frees no slot for 2 ms, which outlasts three waits of 0.64 ms but not four.
    paused = scenario(pairs(MIB), wire="direct", host_pause={"hosts": [1], "length": "2ms"})
    run = simulate(paused, "few-slots", 1, script)
    assert (run.counters["rnr_naks"], run.counters["segments_resent"]) == (naks, naks)
    assert run.seconds == near(max(2e-3, naks * (640e-6 + round_trip_seconds(4))))
    assert (run.wrong, run.pipes_fenced) == (0, 0)


def test_marks_rise_in_proportion_to_the_queue():
    congested = scenario(pairs(MIB, (2, 0), (4, 0)), ecn={"min": 0, "max": "100 MB"})
    runs = [simulate(congested, "nccl-1qp", seed, warm_up=False) for seed in range(200)]
    expected = sum(512 * run.tiers["leaf down"].mean_queue_bytes / 100e6 for run in runs)
    assert sum(run.tiers["leaf down"].marks for run in runs) == pytest.approx(expected, rel=0.15)


def test_random_loss_strikes_once_at_a_spine():
    lossy = scenario(pairs(256 * MIB), [{"kind": "loss", "share": "10%"}], wire="udp")
    run = simulate(lossy, "uccl-py", 1)
    counted = run.counters
    arrived = counted["chunks_received"] + counted["duplicates"]
    assert arrived == near(0.9 * (counted["chunks_sent"] + counted["chunks_resent"]))


def test_each_tier_hashes_on_its_own():
    # With one hash for all switches, a flow's spine would fix its core, and half would sit idle.
    seen = []
    crossing = scenario({"pattern": "alltoall", "size": 16 * 4096 * 32}, **THREE_TIERS)
    simulate(crossing, "nccl-32qp-split", 1, on_sample=lambda cluster, _: seen.append(cluster))
    loads = [link["bytes"] for link in seen[-1].link_counters(4)]
    assert len(loads) == 16
    assert max(loads) < 1.4 * min(loads)
