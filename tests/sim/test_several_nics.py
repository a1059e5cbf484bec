"""Hosts with several NICs, and cuts."""

import pytest

from sim.simulated import MIB, built_in, pairs, scenario, writing_seconds
from uccl_bench.sim.run import simulate

each_wire = pytest.mark.parametrize("wire", ["udp", "ud", "direct"])


def finished(*arguments, **options):
    run = simulate(*arguments, **options)
    assert (run.error, run.wrong) == (None, 0)
    return run


@each_wire
@pytest.mark.parametrize(
    ("nics", "rails", "share"), [(2, "routed", 1 / 2), ("25G,100G", "isolated", 1 / 5)]
)
def test_striping__fills_every_nic(wire, nics, rails, share):
    striped = scenario(pairs("64M"), hosts=2, spines=16, wire=wire, nics=nics, rails=rails)
    run = finished(striped, "uccl-py", 1)
    assert 0.93 < run.fraction_of_ideal < 1.05
    assert run.nic_bytes[0][0] / sum(run.nic_bytes[0]) == pytest.approx(share, abs=0.02)


@each_wire
def test_spare__carries_nothing_and_costs_nothing(wire):
    alone, spared = (
        finished(scenario(pairs("16M"), hosts=2, wire=wire, **nics), "uccl-py", 1)
        for nics in ({}, {"nics": 4, "stripe": False})
    )
    assert spared.nic_bytes[0][1:] == [0, 0, 0]
    assert spared.seconds == pytest.approx(alone.seconds, rel=0.02)


@each_wire
@pytest.mark.parametrize(("transport", "stripe"), [("uccl-py", True), ("uccl-py-plugin", False)])
def test_cut__pauses_briefly_and_is_taken_back(wire, transport, stripe):
    cut = {"kind": "cut", "hosts": [1], "at": 0.2, "until": 0.5}
    workload = {"pattern": "allreduce", "size": "160M"}
    nics = {"nics": "1G,400M", "stripe": stripe, "rate": "1G"}
    run = finished(scenario(workload, [cut], hosts=2, wire=wire, **nics), transport, 1)
    assert run.counters["failovers"] == run.counters["failbacks"] == 2
    assert run.longest_stall_seconds < 0.15
    assert stripe or run.longest_stall_seconds > 0.01  # A second stripe may go on meanwhile.
    assert 0.05 < run.recovery_seconds < 0.5


@pytest.mark.parametrize(("rails", "spare_used"), [("routed", False), ("isolated", True)])
def test_rails__decide_whether_the_healthy_host_moves_too(rails, spare_used):
    run = finished(built_in("lab/dead-nic", {"size": "8M"}, rails=rails), "uccl-py", 1)
    assert (run.nic_bytes[0][1] > MIB) == spare_used
    assert run.nic_bytes[1][1] > MIB


# Timeouts grow with a chunk's time on the link, and the chunks of `direct` are large.
@pytest.mark.parametrize(("wire", "megabits"), [("udp", 20), ("ud", 20), ("direct", 100)])
def test_flapping__leaves_no_records(wire, megabits):
    def records_after(times):
        cut = {"kind": "cut", "hosts": [0], "at": 0.2, "until": 0.5, "every": 1, "times": times}
        nics = {"nics": 2, "stripe": False, "rate": f"{megabits}M", "wire": wire}
        flapping = scenario(pairs(megabits * 125_000 * (times + 2)), [cut], hosts=2, **nics)
        clusters = set()
        run = finished(flapping, "uccl-py", 1, on_sample=lambda each, _: clusters.add(each))
        assert run.counters["failbacks"] >= times
        (cluster,) = clusters
        cluster.run(cluster.now_ns + 10**10)
        return cluster.records()

    assert records_after(100) == records_after(3)


@pytest.mark.parametrize("transport", ["nccl-1qp", "nccl-4qp-split"])
@pytest.mark.parametrize(("nics", "slowest"), [("100G,100G", 100e9), ("100G,50G", 50e9)])
def test_baseline__gives_each_nic_an_equal_part(transport, nics, slowest):
    run = finished(scenario(pairs("64M"), hosts=2, rate="400G", nics=nics), transport, 1)
    assert run.seconds == pytest.approx(writing_seconds(32 * MIB, slowest / 8), rel=0.02)


def test_baseline__does_not_fail_over():
    cut = {"kind": "cut", "hosts": [0], "at": "100 us"}
    run = simulate(scenario(pairs("16M"), [cut], hosts=2, nics=2, stripe=False), "nccl-1qp", 1)
    assert "ran out of retries" in run.error
