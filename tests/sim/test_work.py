"""Scripts, and real plans on the engine and on the baseline."""

import pytest

import uccl_scheduler
from sim.simulated import MIB, RATE, pairs, round_trip_seconds, scenario, writing_seconds
from uccl_bench.sim.plans import Collective
from uccl_bench.sim.run import simulate
from uccl_bench.sim.work import Script

EITHER = pytest.mark.parametrize("transport", ["uccl-py", "nccl-4qp-split"])


def all_reduce(ranks, count, start=0.0):
    call = uccl_scheduler.Call("all_reduce", count, 4, algorithm="ring")
    flat = uccl_scheduler.Cluster.flat(len(ranks))
    return Collective(ranks, [uccl_scheduler.plan(call, r, flat) for r in range(flat.size)], start)


def test_a_step_waits_for_others_and_then_for_its_delay():
    script = Script()
    first, second = script.connect(0, 1), script.connect(1, 2)
    script.send(first, MIB, delay=1e-3)
    worked = script.send(script.connect(1, 1), 0, [script.receive(first, MIB)], delay=2e-3)
    script.send(second, MIB, [worked])
    script.receive(second, MIB)
    run = simulate(scenario(pairs(MIB)), "nccl-1qp", 1, script)
    each = writing_seconds(MIB) + round_trip_seconds(4)
    assert run.rank_seconds[0] == pytest.approx(1e-3 + each, rel=0.001)
    assert run.seconds == pytest.approx(3e-3 + 2 * each - 4e-6, rel=0.001)


@EITHER
def test_messages_of_any_size_arrive(transport):
    script = Script()
    connection = script.connect(0, 1, depth=3)
    for size in (0, 1, 512, 513, 4096, 40_000, 0, MIB + 1, 7):
        script.send(connection, size)
        script.receive(connection, size)
    for wire in ("udp", "ud", "direct"):
        run = simulate(scenario(pairs(MIB), wire=wire), transport, 1, script)
        assert (run.error, run.wrong) == (None, 0)


@EITHER
def test_work_that_cannot_finish_is_reported(transport):
    script = Script()
    script.send(script.connect(0, 1), MIB)
    assert "nothing arrived" in simulate(scenario(pairs(MIB)), transport, 1, script).error


@EITHER
@pytest.mark.parametrize("wire", ["ud", "direct"])
def test_a_ring_sends_twice_its_array(transport, wire):
    ring = scenario({"pattern": "allreduce", "size": 32 * MIB}, hosts=4, spines=32, wire=wire)
    run = simulate(ring, transport, 1)
    assert run.wrong == 0
    assert 1 < run.seconds / (2 * 3 / 4 * 32 * MIB / RATE) < 1.25


@EITHER
@pytest.mark.parametrize("count", [1, 100, 5000])
def test_small_collectives_finish(transport, count):
    work = [all_reduce([0, 1], count), all_reduce([2, 5, 3], count)]
    run = simulate(scenario(pairs(MIB)), transport, 1, work)
    assert (run.error, run.wrong) == (None, 0)


@EITHER
def test_collectives_share_links_and_start_when_told(transport):
    def finished(*starts):
        work = [all_reduce([0, 2], 4 * MIB, start) for start in starts]
        return simulate(scenario(pairs(MIB)), transport, 1, work).collective_seconds

    (alone,) = finished(0)
    assert finished(0, 0.01) == pytest.approx([alone, 0.01 + alone], rel=0.05)
    assert max(finished(0, 0)) == pytest.approx(2 * alone, rel=0.1)


def test_payloads_take_no_memory():
    def resident_bytes():
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * 4096

    work, before, seen = [all_reduce([0, 1], 64 * MIB)], resident_bytes(), []
    simulate(
        scenario(pairs(MIB)), "uccl-py", 1, work, on_sample=lambda *_: seen.append(resident_bytes())
    )
    assert max(seen) - before < 32 * MIB
