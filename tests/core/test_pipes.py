"""Chunks over pipes, against a NIC whose writes the core cannot filter."""

import pytest

from core import chaos, packets
from core.harness import (
    FAST,
    KIB,
    MIB,
    MS,
    PIPES,
    SECOND,
    TOLD,
    US,
    Cluster,
    Memory,
    Status,
    counters,
    peer_of,
    start,
)
from core.packets import FrameKind, Kind
from uccl_py._sim import ViolationError

STALL_NS = 500 * US
REGISTERED = {"memory": Memory.REGISTERED}


def piped(**settings):
    defaults = {"pipes": 32, "stall_ns": STALL_NS, "qp_command_ns": 10 * US, "retry_ns": 4 * SECOND}
    return Cluster(FAST, **{**defaults, **settings})


def warm_flow(cluster, *hosts):
    flow = cluster.flow(*hosts)
    cluster.finish(*start(flow, 4 * MIB, **REGISTERED))
    cluster.run(2 * MS)
    return flow


def delay_a_spine(cluster, delay_ns):
    cluster.net.set_spine(0, bits_per_second=FAST.bits_per_second, delay_ns=delay_ns)


@pytest.mark.parametrize("source", list(Memory))
@pytest.mark.parametrize("target", list(Memory))
def test_memory__every_pairing_delivers(source, target):
    cluster = piped()
    out, into = cluster.flow()
    log = packets.record(cluster.net)
    for length in (0, 8, 100 * KIB + 1):
        send = out.send(length, memory=source)
        cluster.run(10 * FAST.rtt_ns)
        cluster.finish(send, into.recv(length, memory=target))
    eager = any(frame.kind == FrameKind.EAGER for packet in log for frame in packet.frames)
    assert eager == (Memory.DEVICE not in (source, target))


@pytest.mark.parametrize("source", [Memory.PLAIN, Memory.REGISTERED])
@pytest.mark.parametrize("target", [Memory.PLAIN, Memory.DEVICE])
@pytest.mark.parametrize("copy_bytes", [(8 * KIB, 0), (20 * KIB, 9 * KIB)])
def test_chunks__are_small_only_if_either_end_must_copy_them(source, target, copy_bytes):
    cluster = Cluster(TOLD, **PIPES)
    out, into = cluster.flow(*(cluster.host(copy_bytes=size) for size in copy_bytes))
    log = packets.record(cluster.net)
    cluster.finish(into.recv(MIB + 1, memory=target), out.send(MIB + 1, memory=source))
    largest = max(packet.payload_bytes for packet in log if packet.kind == Kind.DATA)
    assert largest == (8 * KIB if Memory.PLAIN in (source, target) else 64 * KIB)


@pytest.mark.parametrize("to_host", [False, True])
def test_eager__goes_ahead_of_its_buffer_only_if_that_is_not_in_a_gpu(to_host):
    cluster = piped()
    out, into = cluster.flow()
    send = out.send(8, to_host=to_host)
    cluster.run(10 * FAST.rtt_ns)
    receive = into.recv(8, **REGISTERED)
    assert (receive.done, send.done) == (to_host, False)
    cluster.finish(send, receive)


@pytest.mark.parametrize("wait_ns", [0, 10 * FAST.rtt_ns], ids=["posted first", "arrived first"])
def test_eager__a_false_promise_fails_both_ends_and_spares_the_gpu(wait_ns):
    cluster = piped()
    out, into = cluster.flow()
    send = out.send(8, to_host=True)
    cluster.run(wait_ns)
    cluster.finish(into.recv(8, memory=Memory.DEVICE), status=Status.PROTOCOL)
    cluster.finish(send, status=Status.PEER_FAILED)


def test_spraying__moves_chunks_off_a_slow_spine():
    cluster = Cluster(TOLD, pipes=32, stall_ns=5 * MS, qp_command_ns=5 * US)
    flow = cluster.flow()
    cluster.net.set_spine(0, bits_per_second=TOLD.bits_per_second / 20, delay_ns=TOLD.delay_ns)
    cluster.finish(*start(flow, 32 * MIB, **REGISTERED))
    counts = [port["packets"] for port in cluster.net.ports(flow[1].host.number)["spines"]]
    assert counts[0] / sum(counts) < 0.08
    assert counters(flow)["pipes_fenced"] == 0


def test_stall__a_dead_spine_does_not_wait_for_the_nic():
    cluster = piped()
    flow = warm_flow(cluster)
    cluster.net.set_faults(dead_spines=[0])
    assert cluster.finish(*start(flow, 32 * MIB, **REGISTERED)) < 20 * MS
    assert counters(flow)["pipes_fenced"] > 0
    assert counters(flow)["pipes_opened"] > 32
    assert peer_of(flow[1].host, flow[0].host)["duplicates"] <= counters(flow)["control_resent"]


def test_stall__a_pause_shorter_than_the_stall_time_rebuilds_nothing():
    cluster = piped()
    flow = warm_flow(cluster)
    delay_a_spine(cluster, STALL_NS * 3 // 4)
    cluster.finish(*start(flow, 8 * MIB, **REGISTERED))
    assert counters(flow)["pipes_fenced"] == counters(flow)["chunks_resent"] == 0


def test_stall__a_stopped_receiver_rebuilds_nothing():
    cluster = piped()
    flow = warm_flow(cluster)
    transfers = start(flow, 8 * MIB, **REGISTERED)
    cluster.run(100 * US)
    flow[1].host.stop()
    cluster.run(200 * MS)
    flow[1].host.resume()
    cluster.finish(*transfers)
    assert counters(flow)["pipes_fenced"] == 0


def outrun_a_slow_spine(**settings):
    cluster = piped(**settings)
    flow = warm_flow(cluster)
    delay_a_spine(cluster, 200 * STALL_NS)
    assert cluster.finish(*start(flow, MIB, **REGISTERED)) < 200 * STALL_NS
    cluster.run(SECOND)


def test_fence__no_write_lands_after_the_receive_is_done():
    outrun_a_slow_spine()


def test_fence__without_it_one_does():
    with pytest.raises(ViolationError, match="late write"):
        outrun_a_slow_spine(use_fence=False)


def test_fence__without_it_the_seeded_test_fails():
    def failure(seed):
        run = chaos.Chaos(seed, use_fence=False)
        try:
            if run.piped:  # A stalled pipe is never replaced now, so many runs could not finish.
                run.run(deadline_ns=2 * run.storm_ns)
        except AssertionError as error:
            return str(error)
        return ""

    assert any("late write" in failure(seed) for seed in range(2000))


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("ending", ["deregister", "release", "abort"])
def test_fence__memory_is_given_back_without_the_peer(end, ending):
    cluster = piped(retry_ns=100 * US)
    flow = warm_flow(cluster)
    other = cluster.flow(flow[0].host, flow[1].host)
    transfers = start(flow, 8 * MIB, region=1, **REGISTERED)
    survivors = start(other, 8 * MIB, **REGISTERED)
    cluster.run(100 * US)
    cluster.net.set_faults(drop=0.5)
    flow[1 - end].host.stop()
    if ending == "deregister":
        flow[end].host.deregister(1)
    elif ending == "release":
        transfers[end].release()
    else:
        flow[end].abort(0, "")
    assert transfers[end].done
    cluster.net.set_faults()
    cluster.run(MS)
    flow[1 - end].host.resume()
    cluster.finish(*survivors)
    assert transfers[1 - end].status in (Status.CLOSED, Status.ABORTED)


@pytest.mark.parametrize("closer", [0, 1], ids=["sender", "receiver"])
def test_fence__holds_up_only_the_requests_of_the_flow_that_ended(closer):
    cluster = piped(pipes=2)
    slow = cluster.host(qp_command_ns=200 * MS)
    ending = warm_flow(cluster, *((cluster.host(), slow) if closer == 0 else (slow, None)))
    other = warm_flow(cluster, None, slow)
    exposed = start(ending, 8 * MIB, **REGISTERED)[1 - closer]
    cluster.run(100 * US)
    cluster.net.set_faults(largest_bytes=1024)  # so that chunks stay in their pipes
    cluster.run(100 * US)
    ending[closer].close()
    cluster.until(lambda: ending[1 - closer].error)
    cluster.net.set_faults()
    cluster.finish(*start(other, MIB, **REGISTERED), within_ns=5 * MS)
    assert not exposed.done
    cluster.finish(exposed, status=Status.CLOSED)


def test_fence__a_peer_that_dies_before_answering_is_given_up():
    cluster = piped(pipes=1, pipes_total=1, peer_timeout_ns=SECOND)
    sender, victim = cluster.host(), cluster.host(qp_command_ns=100 * MS)
    for flow in cluster.flow(sender, victim), cluster.flow(sender):
        cluster.finish(*start(flow, 8 * KIB, **REGISTERED))  # the second evicts the first's pipe
    assert sender.records["pipes"] == 2
    victim.kill()
    cluster.run(3 * SECOND)
    assert sender.records["pipes"] == 1


def test_room__lost_nic_acks_do_not_hold_it_until_the_nic_retries():
    cluster = piped(pipes=1, pipe_depth=1)
    flow = cluster.flow()
    cluster.net.set_faults(drop=0.1)
    assert cluster.finish(*start(flow, 200 * KIB, **REGISTERED)) < SECOND


def test_failure__a_nic_that_makes_no_pipe_is_named():
    cluster = piped(connect_timeout_ns=SECOND)
    flow = cluster.flow(cluster.host(qp_failure_probability=1.0))
    send, _ = start(flow, MIB, **REGISTERED)
    cluster.finish(send, status=Status.DEVICE, within_ns=5 * SECOND)
    assert "the NIC is out of queue pairs" in str(send.error)


def test_failure__a_peer_that_refuses_every_pipe_is_named():
    cluster = piped(connect_timeout_ns=SECOND)
    flow = cluster.flow(cluster.host(), cluster.host(qp_failure_probability=1.0))
    send, _ = start(flow, MIB, **REGISTERED)
    cluster.finish(send, status=Status.DEVICE, within_ns=5 * SECOND)
    assert "host1" in str(send.error)


def test_frames__spell_a_pipes_life():
    cluster = piped(pipes=1)
    log = packets.record(cluster.net)
    flow = cluster.flow()
    cluster.finish(*start(flow, 8 * KIB, **REGISTERED))
    cluster.net.set_faults(largest_bytes=1024)
    start(flow, 2 * KIB, **REGISTERED)
    cluster.run(2 * STALL_NS)
    segments = {(p.source, p.segment): p.frames for p in log if p.frames}  # less their repeats
    frames = [f for segment in segments.values() for f in segment if f.kind >= FrameKind.OFFER]
    offer, join, fence, fenced = frames[:4]
    assert [f.kind for f in frames[:4]] == [8, 9, 10, 11]
    assert offer.flow == join.flow == fence.flow == fenced.flow != frames[4].flow
    assert (len(join.body), fence.body, fenced.body) == (20, b"", (3).to_bytes(8, "little"))
    labels = [packets.OFFER.read(f.body)["flow_label"] for f in (offer, frames[4])]
    assert labels[0] != labels[1]
    assert {packet.path for packet in log if packet.kind == Kind.DATA} == {32}
