"""Which address a rank takes, and which NIC its data leaves by, between hosts in namespaces."""

import json
import os
import subprocess

import numpy as np
import pytest

import uccl_py
from support.cluster import HEAD, in_cluster, ip, move_to_host, on_hosts
from support.ranks import TIMEOUT, eventually
from support.stores import FolderStore
from uccl_bench.lab.fabric import host_address, run_tool

ROUTED = [host_address(0), host_address(0), host_address(1)]


def cable(name, *addresses):
    """Joins the hosts directly. In an address, {} is 1 on the first host and 2 on the second."""
    ip("host0", f"link add {name} type veth peer name {name} netns host1")
    bring_up(name, *addresses)


def bridge(name, *addresses):
    """An interface on each host that leads nowhere."""
    for host in ("host0", "host1"):
        ip(host, f"link add {name} type veth peer name to-{name}", f"link set to-{name} up")
    bring_up(name, *addresses)


def bring_up(name, *addresses):
    for host in (0, 1):
        run_tool(f"host{host}", "sysctl", "-qw", f"net.ipv6.conf.{name}.disable_ipv6=0")
        lines = [f"address add {each.format(host + 1)} dev {name}" for each in addresses]
        ip(
            f"host{host}",
            *(line + " nodad" * (":" in line) for line in lines),
            f"link set {name} up",
        )


def addresses_used(join):
    def body(rank):
        with join(rank) as comm:
            assert (comm.all_reduce(np.ones(50_000)) == 3).all()
            return comm.stats()["address"]

    os.environ.pop("UCCL_PY_IFNAME", None)
    return on_hosts([0, 0, 1], body)


def at(address, **settings):
    return lambda rank: uccl_py.Communicator(rank, 3, address, timeout=TIMEOUT, **settings)


def through(folder, prefix, **settings):
    store = FolderStore(folder)
    return lambda rank: uccl_py.Communicator.from_store(store, rank, 3, prefix=prefix, **settings)


def test_filters_and_families__among_those_allowed_the_one_that_reaches(tmp_path):
    def experiment(fabric):
        bridge("docker0", "172.17.0.1/16")
        bridge("ib0", "172.18.0.1/16")
        bridge("cni0", "10.244.{}.1/24")
        cable("data", "192.0.2.10{}/32", "198.51.100.{}/24", "fd00::{}/64")
        return [
            addresses_used(at(HEAD, ifname="^docker0")),
            addresses_used(at(HEAD, ifname="^eth")),
            addresses_used(at(HEAD, ifname="lo,data")),
            addresses_used(at(HEAD, device="data", ifname="^lo")),
            addresses_used(at(HEAD, socket_family="AF_INET6")),
            addresses_used(at("fd00::1")),
            addresses_used(at("fd00::1", socket_family="AF_INET")),
            addresses_used(through(tmp_path, "file")),
            addresses_used(through(tmp_path, "tcp", address=HEAD, ifname="^docker")),
            on_hosts([0], lambda rank: [each.name for each in uccl_py.devices(ifname="^cni,ib")]),
        ]

    v4, v6 = ["198.51.100.1"] * 2 + ["198.51.100.2"], ["fd00::1"] * 2 + ["fd00::2"]
    assert in_cluster(experiment) == [
        ROUTED,
        v4,
        v4,
        v4,
        v6,
        v6,
        v4,
        v4,
        ROUTED,
        [["eth0", "data"]],
    ]


def test_misleading_subnet__is_tried_and_then_left(tmp_path, capfd):
    def experiment(fabric):
        bridge("weave", "10.32.0.{}/12")
        return addresses_used(through(tmp_path, "file", connect_timeout=4))

    assert in_cluster(experiment) == ROUTED
    log = capfd.readouterr().err
    assert f"use the network of rank 0's {HEAD} on eth0" in log
    assert "only by another interface" not in log


def test_address_on_lo__takes_the_mtu_of_the_nics():
    def experiment(fabric):
        cable("uplink", "192.0.2.{}/24")
        for own, other in ((1, 2), (2, 1)):
            route = f"route add 198.51.100.{other} via 192.0.2.{other} src 198.51.100.{own}"
            ip(f"host{own - 1}", f"address add 198.51.100.{own}/32 dev lo", route)
        return addresses_used(at("198.51.100.1"))

    assert in_cluster(experiment) == ["198.51.100.1"] * 2 + ["198.51.100.2"]


def bytes_sent():
    links = json.loads(subprocess.check_output(["ip", "-j", "-s", "link"]))
    return {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in links}


@pytest.mark.parametrize("address", ["198.51.100.{}/24", "fd00::{}/64"])
def test_two_nics_in_one_subnet__data_leaves_by_the_one_named(address):
    def body(rank):
        with uccl_py.Communicator(rank, 3, HEAD, ifname="fast", timeout=TIMEOUT) as comm:
            assert (comm.all_reduce(np.ones(200_000)) == 3).all()
            comm.barrier()
        return bytes_sent()

    def experiment(fabric):
        cable("slow", address.format("1{}") + " metric 100")
        cable("fast", address.format("2{}") + " metric 101")
        return on_hosts([0, 0, 1], body)

    for sent in in_cluster(experiment):
        assert sent["slow"] < 20_000 < 1_000_000 < sent["fast"]


def test_named_nic_without_a_route__still_works_and_says_so(capfd):
    def experiment(fabric):
        bridge("side", "198.51.10{}.1/24")
        cable("main", "192.0.2.{}/24")
        ip("host0", "route add 198.51.102.0/24 via 192.0.2.2")
        ip("host1", "route add 198.51.101.0/24 via 192.0.2.1")
        return addresses_used(at(HEAD, ifname="side"))

    assert in_cluster(experiment) == ["198.51.101.1"] * 2 + ["198.51.102.1"]
    assert "can reach 198.51.102.1 only by another interface" in capfd.readouterr().err


def test_nic_without_a_carrier__is_skipped_with_a_warning(capfd):
    def experiment(fabric):
        cable("early", "198.51.100.{}/24")
        ip("host1", "link set early down")
        return on_hosts([0], lambda rank: eventually(lambda: len(uccl_py.devices(ifname="e")) == 1))

    assert in_cluster(experiment) == [None]
    assert "skipping early, which has no carrier" in capfd.readouterr().err


def test_nic_that_has_just_come_up__is_used():
    def experiment(fabric):
        # With one index at both ends, the kernel takes up to a second to call a link running.
        move_to_host(1)
        for index in range(50, 54):
            end = f"name new{index} index {index}"
            ip("host0", f"link add {end} type veth peer {end} netns host1")
            ip("host0", f"link set new{index} up")
            ip("host1", f"address add 10.{index}.0.1/24 dev new{index}", f"link set new{index} up")
            assert f"new{index}" in [each.name for each in uccl_py.devices(ifname="lo,new")]
        return True

    assert in_cluster(experiment)
