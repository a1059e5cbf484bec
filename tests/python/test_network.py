"""Misconfigured networks, between two hosts of the lab's fabric."""

import os

import numpy as np

import uccl_py
from support.cluster import HEAD, in_cluster, ip, on_hosts
from support.ranks import TIMEOUT


def all_reduce(**settings):
    def body(rank):
        with uccl_py.Communicator(rank, 2, HEAD, connect_timeout=TIMEOUT, **settings) as comm:
            return comm.all_reduce(np.ones(50_000)).min()

    return on_hosts([0, 1], body)


def test_mtu__a_switch_with_a_smaller_one_is_named_and_the_remedy_works():
    def experiment(fabric):
        for leaf in (0, 1):
            ip(f"leaf{leaf}", f"link set host{leaf} mtu 1500")
        return all_reduce(peer_timeout=1), all_reduce(mtu=1500)

    errors, sums = in_cluster(experiment)
    assert all(isinstance(error, uccl_py.PeerError) for error in errors)
    assert any("drops large packets" in str(e) and "UCCL_PY_MTU" in str(e) for e in errors)
    assert sums == [2, 2]


def test_interface__dockers_bridge_is_passed_over():
    def experiment(fabric):
        del os.environ["UCCL_PY_IFNAME"]
        ip("host0", "link add docker0 type veth peer name stub", "link set docker0 up")
        ip("host0", "address add 172.17.0.1/16 dev docker0")
        return on_hosts([0], lambda rank: [device.name for device in uccl_py.devices()])

    assert in_cluster(experiment) == [["eth0"]]
