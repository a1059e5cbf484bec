"""Communicators on hosts with two NICs and a management network, over udp in namespaces."""

import numpy as np
import pytest

import uccl_py
from support.cluster import HEAD, add_rails, in_cluster, ip, on_hosts
from support.ranks import TIMEOUT


def devices_used(hosts, **settings):
    def body(rank):
        chosen = {name: value[rank] for name, value in settings.items()}
        with uccl_py.Communicator(rank, len(hosts), HEAD, timeout=TIMEOUT, **chosen) as comm:
            assert (comm.all_reduce(np.ones(50_000)) == len(hosts)).all()
            return comm.stats()["device"]

    return on_hosts(hosts, body)


def test_routed_rails__each_rank_keeps_its_own(capfd):
    def experiment(fabric):
        add_rails(isolated=False)
        return devices_used([0, 0, 1, 1])

    assert in_cluster(experiment) == ["rail0", "rail1", "rail0", "rail1"]
    assert "share the rail" not in capfd.readouterr().err


def test_isolated_rails__ranks_move_to_rank_0s(capfd):
    def experiment(fabric):
        add_rails(isolated=True)
        return devices_used([0, 0, 1, 1], local_rank=[1, 0, 0, 1], connect_timeout=[6] * 4)

    assert in_cluster(experiment) == ["rail1"] * 4
    assert capfd.readouterr().err.count("share the rail of rank 0's rail1") == 1


def test_isolated_rails__a_host_has_lost_rank_0s():
    def experiment(fabric):
        add_rails(isolated=True)
        ip("host1", "address flush dev rail0")
        return devices_used([0, 0, 1], connect_timeout=[4] * 3)

    assert in_cluster(experiment) == ["rail1"] * 3


@pytest.mark.parametrize("fixed", ["device", "ifname"])
def test_isolated_rails__ranks_that_cannot_move_are_told_why(fixed):
    def experiment(fabric):
        add_rails(isolated=True)
        settings = {"connect_timeout": [0.5] * 2, "failover": [False] * 2}
        return devices_used([0, 1], **settings, **{fixed: ["rail0", "rail1"]})

    for error in in_cluster(experiment):
        assert isinstance(error, uccl_py.PeerError)
        for part in ("host0/rail0", "host1/rail1", "NCCL_CROSS_NIC"):
            assert part in str(error)
