"""UCCL_PY_PORT_RANGE, in namespaces whose ports are all the test's own."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import uccl_py
from support.cluster import HEAD, firewall, in_cluster, needs_nft, on_hosts
from support.ranks import TIMEOUT
from support.stores import TorchLikeStore
from uccl_bench import launch
from uccl_py import _native
from uccl_py._bootstrap import bootstrap_socket

pytestmark = needs_nft


def announce_in(folder):
    """Makes rank 0 publish its port in a store, as under torchrun, which holds MASTER_PORT."""

    class Store(TorchLikeStore):
        def set(self, key, value):
            super().set(key, value.encode())

    bootstrap_socket.BootstrapSocket._find_store = lambda self: Store(folder)


def all_reduce(hosts, **settings):
    def body(rank):
        for _ in range(2):
            with uccl_py.Communicator(rank, len(hosts), HEAD, **settings) as comm:
                total = comm.all_reduce(np.ones(50_000)).min()
        return total

    return on_hosts(hosts, body)


def test_range__holds_every_port_at_both_ends(tmp_path):
    def experiment(fabric):
        ends = [f"{kind} {end}" for kind in ("tcp", "udp") for end in ("sport", "dport")]
        firewall(*(f"{end} != 7000-7011 drop" for end in ends))
        options = {"port_range": "7000-7011", "timeout": TIMEOUT / 3}
        direct = all_reduce([0, 0, 1, 1], **options)
        announce_in(tmp_path)
        return direct, all_reduce([0, 0, 1, 1], **options)

    assert in_cluster(experiment) == ([4] * 4, [4] * 4)


def test_blocked_ports__are_the_ones_that_errors_name(tmp_path):
    def experiment(fabric):
        firewall("tcp sport 29500 accept", "tcp dport != 29500 drop", "meta l4proto udp drop")
        udp = all_reduce(
            [0, 1], port=29500, port_range="7000-7001", connect_timeout=0.2, timeout=30
        )
        announce_in(tmp_path)
        return udp, all_reduce([0, 1], port_range="7000-7001", timeout=1)

    firewall_udp, firewall_tcp = in_cluster(experiment)
    assert all("UDP port 7000" in str(error) for error in firewall_udp), firewall_udp
    assert all(re.search("firewall blocks TCP port 700[01]", str(e)) for e in firewall_tcp)


def test_engines__share_their_sending_ports_and_name_the_range_when_it_is_full():
    def fill(**settings):
        with ExitStack() as stack, pytest.raises(uccl_py.DeviceError) as caught:  # noqa: PT012
            for count in range(100):
                stack.enter_context(uccl_py.Endpoint(peer_timeout=count + 1, **settings))
        return count, str(caught.value)

    def body(rank):
        within = fill(port_range="7000-7007")
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("50000 50100")
        kernel = fill()
        os.environ["UCCL_PY_PORT_RANGE"] = "7000-7001"
        with launch.reserved_port() as first, launch.reserved_port() as second:
            return within, kernel, {first, second}

    [(within, kernel, reserved)] = in_cluster(lambda fabric: on_hosts([0], body))
    assert within[0] == 4
    assert "UDP ports from 7000 to 7007 on eth0; widen UCCL_PY_PORT_RANGE" in within[1]
    assert "widen net.ipv4.ip_local_port_range" in kernel[1]
    assert reserved == {7000, 7001}


def test_setting__is_read_as_firewalls_and_sysctl_write_it():
    for text in ("7000-7100", "7000:7100", "7000\t7100", " 7000 - 7100\r"):
        assert _native.settings([f"PORT_RANGE={text}"])["port_range"] == "7000-7100"
    for text in ("7000", "7100-7000", "0-10", "1-65536", "7000-7100,8000"):
        with pytest.raises(uccl_py.SettingError, match="must be a range of two or more ports"):
            _native.settings([f"PORT_RANGE={text}"])
