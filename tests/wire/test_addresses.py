"""How the RDMA wires find their peers: address handles, partitions and paths."""

import os

import pytest

import uccl_py
from nccl.contract import network
from nccl.contract.connections import carry, drive, until
from soft_roce.rig import only_peer, open_flow, transfer
from wire.nics import DIRECT, GpuLink, endpoint, logged, more_nics, on, start


@on()
def test_auto__carries_messages_and_leaves_nothing_behind(rig):
    with endpoint(0) as near, endpoint(1) as far:
        assert near.wire == ("direct" if rig.setup.profile in DIRECT else "ud")
        for flow in (open_flow(near, far), open_flow(far, near)):
            for size in (0, 100, 300_000):
                transfer(flow, size)
    for nic in rig.verbs.nics:
        assert nic.queues == nic.ahs == nic.regions == nic.rnr_naks == nic.access_errors == 0


@on("irdma", "ionic")
def test_auto__without_shared_receive_queues_says_so_and_offers_no_gpu_memory(rig):
    del os.environ["UCCL_PY_WIRE"]
    sender, receiver = rig.connect()
    carry(sender, receiver, rig.random.randbytes(100_000))
    assert "no shared receive queues" in logged(sender.net, "using the ud wire")
    assert sender.net.properties(0).fields["ptrSupport"] == 1
    with pytest.raises(uccl_py.DeviceError, match="fake0 has no shared receive queues"):
        endpoint(0, "direct")


@on("mlx5")
def test_ipv6(rig):
    for nic in rig.verbs.nics:
        nic.ipv6 = 1
    with endpoint(0) as sender, endpoint(1) as receiver:
        transfer(open_flow(sender, receiver), 300_000)
        assert only_peer(sender)["address"] == "2001:db8::2"


@on("mlx5", "ionic")
def test_mac__a_restarted_peer_with_a_new_mac_is_reached(rig):
    with endpoint(0, connect_timeout=10) as survivor:
        with endpoint(1) as first:
            transfer(open_flow(survivor, first), 100_000)
        ahs = rig.verbs.nics[0].ahs
        rig.verbs.nics[1].mac += 1
        with endpoint(1) as second:
            transfer(open_flow(survivor, second), 100_000)
            until(lambda: rig.verbs.nics[0].ahs == ahs)


@on("bnxt_re")
def test_mac__changes_under_a_connection(rig):
    with endpoint(0, peer_timeout=10) as sender, endpoint(1) as receiver:
        flow = open_flow(sender, receiver)
        transfer(flow, 100_000)
        rig.verbs.nics[0].mac += 1
        transfer(flow, 100_001)


@on("mlx5", "bnxt_re", "irdma", "ionic")
def test_ah_cache__ahs_outlive_their_sends_when_a_gid_moves(rig):
    nic = rig.verbs.nics[0]
    sender, receiver = rig.connect()
    carry(sender, receiver, bytes(100_000))
    nic.held_datagrams, sent = 1, nic.datagrams
    message = start(rig, sender, receiver, 100_000)
    until(lambda: nic.datagrams > sent)
    attempts = nic.ah_attempts
    nic.gid_index += 1
    until(lambda: nic.ah_attempts > attempts)
    nic.held_datagrams = 0
    drive(sender, receiver)
    assert receiver.holds(0, message, 100_000)


@on("mlx5")
def test_ah_cache__traffic_waits_only_for_the_first_ah(rig):
    nic = rig.verbs.nics[0]
    nic.ahs_allowed = 1
    with endpoint(0, connect_timeout=5) as sender, endpoint(1) as receiver:
        try:
            transfer(open_flow(sender, receiver), 300_000)
        finally:
            nic.ahs_allowed = 0
        until(lambda: nic.ahs == 32)


@on("mlx5")
def test_ah_cache__addresses_that_do_not_resolve_hold_up_no_other(rig):
    nics = more_nics(rig, 12)
    for nic in nics[2:]:
        nic.silent = 1
    with endpoint(0, connect_timeout=5) as sender, endpoint(1) as receiver:
        lost = [endpoint(index, "direct", chunk_bytes=1024) for index in range(2, 12)]
        for each in lost:
            with pytest.raises(TimeoutError):
                sender.connect(each.listen().handle, timeout=0.001)
        transfer(open_flow(sender, receiver), 100_000)


@on("infiniband")
@pytest.mark.parametrize("variable", ["UCCL_PY_PKEY", "NCCL_IB_PKEY"])
def test_partition__is_used_by_datagrams_pipes_and_flushes(rig, variable):
    nic = rig.verbs.nics[0]
    nic.pkey0, nic.pkey1 = 0x7FFF, 0x8005
    os.environ.update({variable: "1", "UCCL_PY_CONNECT_TIMEOUT": "5"})
    carry(*rig.connect(), rig.random.randbytes(100_000))
    link = GpuLink(rig)
    request = link.receiver.iflush(link.into, [link.target])
    until(lambda: link.receiver.test(request, 0) is not None)
    assert nic.reads == 1


@on("infiniband")
def test_partition__a_limited_or_missing_key_is_named(rig):
    rig.verbs.nics[0].pkey0 = 0x7FFF
    net = rig.net()
    net.close_listen(net.listen()[0])
    assert "NCCL_IB_PKEY" in logged(net, "limited member of the partition at index 0")
    with pytest.raises(uccl_py.DeviceError, match="fake0:1 has no partition key at index 2"):
        endpoint(0, "direct", pkey=2)


@on("mlx5")
def test_partition__the_pkey_setting_is_ignored_on_roce(rig):
    with endpoint(0, pkey=2) as both:
        transfer(open_flow(both, both), 100_000)


@on("infiniband")
def test_infiniband__virtual_functions_behind_one_lid_are_told_apart(rig):
    nics = more_nics(rig, 3)
    nics[2].lid = nics[1].lid
    for nic in nics:
        nic.grh_required = 1
    with endpoint(0, connect_timeout=5) as sender, endpoint(1) as first, endpoint(2) as second:
        for receiver in (first, second):
            transfer(open_flow(sender, receiver), 100_000)


@pytest.mark.parametrize("gids", [1, 3])
@on()
def test_paths__are_as_many_as_switches_can_tell_apart(rig, gids):
    nic = rig.verbs.nics[0]
    nic.gid_count = gids
    network.command("ip", "address", "replace", "192.0.2.1/24", "dev", "lo")
    expected = {"mlx5": 64, "infiniband": 1, "bnxt_re": 32}.get(rig.setup.profile, gids)
    with endpoint(0, "ud") as sender, endpoint(1, "ud") as receiver:
        flow = open_flow(sender, receiver)
        assert len(only_peer(sender)["paths"]) == expected
        while (nic.datagram_paths % 2**64).bit_count() <= expected / 2:
            transfer(flow, 300_000)
