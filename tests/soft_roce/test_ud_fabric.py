"""The ud wire across the guest's four-spine ECMP fabric."""

import contextlib

import pytest

import uccl_py
from soft_roce.rig import (
    TIMEOUT,
    eventually,
    kernel_queue_pairs,
    only_peer,
    open_flow,
    shell,
    spine_bytes,
    transfer,
)

pytestmark = [pytest.mark.soft_roce, pytest.mark.usefixtures("fabric")]
SIZE = 4 << 20


@contextlib.contextmanager
def changed(change, undo):
    shell(change)
    try:
        yield
    finally:
        shell(undo)


def spine_shares(sender, receiver):
    flow = open_flow(sender, receiver)
    before = spine_bytes()
    transfer(flow, SIZE)
    sent = [now - then for now, then in zip(spine_bytes(), before, strict=True)]
    assert sum(sent) > SIZE
    print(f"bytes by spine: {sent}")
    return [each / sum(sent) for each in sent]


def test_spraying__one_queue_pair_with_32_gids(engine):
    shares = spine_shares(engine("rxe_h0", send_qps=1), engine("rxe_h1", send_qps=1))
    assert len(kernel_queue_pairs("rxe_h0")) == 1
    assert min(shares) > 0.02


def test_spraying__default_settings_with_one_gid(engine):
    shares = spine_shares(engine("rxe_h2"), engine("rxe_h1"))
    assert len(kernel_queue_pairs("rxe_h2")) == 33
    assert min(shares) > 0.02


def test_spraying__many_gids_need_no_more_queue_pairs(engine):
    assert engine("rxe_h0").stats()["queue_pairs"] == 1


def test_spraying__a_set_gid_index_means_one_path(engine):
    """The control: one queue pair and one GID cannot spray on Soft-RoCE."""
    shares = spine_shares(engine("rxe_h0", send_qps=1, gid_index=1), engine("rxe_h1"))
    assert max(shares) > 0.99


def test_mtu__the_smaller_is_used(engine):
    with changed("ip link set rxe_h1 mtu 1500", "ip link set rxe_h1 mtu 4200"):
        large, small = engine("rxe_h0"), engine("rxe_h1")
        assert (large.stats()["packet_bytes"], small.stats()["packet_bytes"]) == (4096, 1024)
        transfer(open_flow(large, small), 200_000)
        transfer(open_flow(small, large), 200_000)
        assert only_peer(large)["chunk_bytes"] == only_peer(small)["chunk_bytes"] == 896


def test_loss__is_repaired(engine):
    sender, receiver = engine("rxe_h0"), engine("rxe_h1")
    flow = open_flow(sender, receiver)
    qdisc = "tc -n leaf1 qdisc {} dev host1 root"
    with changed(qdisc.format("add") + " netem loss 5%", qdisc.format("delete")):
        transfer(flow, 2 << 20)
    assert only_peer(sender)["chunks_resent"] > 0


def test_ah_cache__an_address_is_resolved_once_the_network_allows(engine, capfd):
    sender, listener = engine("rxe_h0"), engine("rxe_h1").listen()
    rule = "ip rule {} priority 5 to 10.1.1.0/24 unreachable"
    with changed(rule.format("add"), rule.format("delete")):
        flow = sender._native.connect(listener.handle, 0)
        eventually(lambda: "rxe_h0:1 cannot reach 10.1.1.1" in capfd.readouterr().err)
    transfer((uccl_py.Flow(flow), listener.accept(TIMEOUT)), 100_000)


def test_ah_cache__an_absent_neighbour_holds_up_nothing_else(engine):
    sender, receiver = engine("rxe_h0"), engine("rxe_h1")
    flow = open_flow(sender, receiver)
    # The handle's address follows 24 bytes of ids, and ends with the host's number.
    handle = bytearray(sender.listen().handle)
    handle[8] ^= 1
    handle[24 + 15] = 200
    with pytest.raises(uccl_py.WaitTimeoutError):
        sender.connect(bytes(handle), timeout=0.1)
    transfer(flow, 100_000)


@pytest.mark.parametrize("send_qps", [1, 8])
def test_link__a_flap_is_waited_out(engine, capfd, send_qps):
    sender, receiver = engine("rxe_h0", send_qps=send_qps), engine("rxe_h1")
    flow = open_flow(sender, receiver)
    transfer(flow, 1000)

    # A send now breaks its queue pair, and the GID table empties, to come back renumbered.
    with changed("ip link set rxe_h0 down", "ip link set rxe_h0 up"):
        eventually(lambda: "rxe_h0:1 went down" in capfd.readouterr().err)
        message, buffer = bytes(range(256)) * 1000, bytearray(256_000)
        requests = flow[0].isend(message), flow[1].irecv(buffer)
        eventually(lambda: sender.stats()["send_errors"] > 0)
    shell("ip route replace default via 10.0.0.254 table 100")
    assert [request.wait(TIMEOUT) for request in requests] == [len(message)] * 2
    assert buffer == message


@pytest.mark.parametrize("send_qps", [1, 8])
def test_queue_pair__restarted_after_a_send_error(engine, capfd, send_qps):
    sender, receiver = engine("rxe_h0", send_qps=send_qps), engine("rxe_h1")
    flow = open_flow(sender, receiver)
    qdisc = "tc qdisc {} dev rxe_h0 root"

    # Soft-RoCE fails a send that its interface's queue refuses.
    shell(qdisc.format("add") + " pfifo limit 0")

    def mend():
        try:
            eventually(lambda: "restarting a queue pair" in capfd.readouterr().err)
        finally:
            shell(qdisc.format("delete"))

    transfer(flow, 1 << 20, mend)
    assert sender.stats()["send_errors"] > 0
