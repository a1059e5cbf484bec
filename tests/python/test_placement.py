import subprocess
import sys
from ipaddress import ip_interface

import pytest

from support.ranks import TIMEOUT, has_ipv6, run_job
from uccl_py import _native
from uccl_py._bootstrap import placement
from uccl_py._bootstrap.addresses import HostAddress, RankInfo
from uccl_py._bootstrap.bootstrap_socket import listening_address
from uccl_py._bootstrap.placement import Placement, assign_placements
from uccl_py._settings import to_overrides

needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address")


def own(*addresses):
    return [HostAddress(name, ip_interface(text), 1, name[0] != "^") for name, text in addresses]


def test_placements__one_host_uses_loopback_whatever_was_dialled():
    addresses = own(("eth0", "192.0.2.1/24"), ("lo", "127.0.0.1/8"))
    ranks = [RankInfo("a", None), RankInfo("a", None, [], "192.0.2.1", "192.0.2.1")]
    assert assign_placements(addresses, ranks) == [(0, "127.0.0.1"), (1, "127.0.0.1")]


def test_placements__name_that_is_loopback_on_rank_0s_host():
    addresses = own(("lo", "127.0.0.1/8"), ("ib0", "198.51.100.1/24"), ("eth0", "192.0.2.1/24"))
    offered = ["198.51.100.2/24", "192.0.2.2/24"]
    ranks = [
        RankInfo("a", None),
        RankInfo("a", None, [], "127.0.0.1", "127.0.1.1"),
        RankInfo("b", None, offered, "192.0.2.2", "192.0.2.1"),
        RankInfo("b", 5, offered, "192.0.2.2", "192.0.2.1"),
    ]
    assert assign_placements(addresses, ranks) == [(n, "192.0.2.1") for n in (0, 1, 0, 5)]


@pytest.mark.parametrize(
    ("addresses", "offered"),
    [
        ([("br-1", "172.18.0.1/16")], ["172.18.0.1/16", "10.9.0.2/24"]),
        ([("cni0", "10.244.0.1/24")], ["10.244.1.1/24", "10.1.0.2/24"]),
        ([("eth1", "fd00::1/64")], ["10.9.0.2/24"]),
        ([("^eth1", "192.0.2.1/24")], ["192.0.2.2/24", "10.9.0.2/24"]),
    ],
    ids=["same-on-every-host", "other-subnet", "other-family", "excluded"],
)
def test_placements__addresses_that_cannot_serve_are_passed_over(addresses, offered):
    ranks = [RankInfo("a", 0), RankInfo("b", 0, offered, None, "192.0.2.1")]
    assert assign_placements(own(*addresses, ("eth0", "10.1.0.1/24")), ranks)[1] == (0, "10.1.0.1")


def test_listening_address__is_every_interface_only_for_a_host_name():
    names = ["node1", "localhost", "192.0.2.1", "::1"]
    assert [listening_address(name) for name in names] == ["", "127.0.0.1", "192.0.2.1", "::1"]


@pytest.mark.parametrize(
    ("address", "family", "expected"),
    [
        ("127.0.0.1", None, "127.0.0.1"),
        pytest.param("::1", None, "::1", marks=needs_ipv6),
        pytest.param("127.0.0.1", "AF_INET6", "::1", marks=needs_ipv6),
    ],
)
def test_udp__with_no_interface_set_uses_loopback(address, family, expected, monkeypatch):
    # Checked without an engine first, so that a wrong choice never binds another interface.
    monkeypatch.delenv("UCCL_PY_IFNAME")
    with monkeypatch.context() as patch:
        patch.setattr(placement, "_open", lambda device, settings, narrowing: settings | narrowing)
        chosen = placement.open_endpoint(
            Placement(1, address), None, {"wire": "udp", "socket_family": family}
        )
    overrides = to_overrides({"wire": "udp", **chosen})
    assert _native.devices(overrides)[0]["address"] == expected

    options = {"address": address, "wire": "udp", "socket_family": family}
    assert run_job(lambda comm: comm.stats()["address"], 2, **options) == [expected] * 2


def test_rdma__nics_go_round_by_local_rank(monkeypatch):
    nics = [{"wire": "ud", "name": f"mlx5_{n}", "port": 1, "pci_path": ""} for n in range(3)]
    monkeypatch.setattr(_native, "devices", lambda overrides: nics)
    monkeypatch.setattr(placement, "_open", lambda device, settings, narrowing: device)
    chosen = [placement.open_endpoint(Placement(rank, None), None, {}) for rank in range(5)]
    assert chosen == [f"mlx5_{n}:1" for n in (0, 1, 2, 0, 1)]
    assert placement.open_endpoint(Placement(1, None), "mlx5_2", {}) == "mlx5_2:1"


# Two hosts in namespaces, each with a decoy interface that the wire would choose by itself. As on
# Debian, the first host knows its own name as 127.0.1.1.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
echo 127.0.1.1 head >/run/a.hosts
echo 192.0.2.1 head >/run/b.hosts
for host in a b; do
    ip netns add $host
    ip -n $host link add ib0 type veth peer name ib1
    ip -n $host address add 198.51.100.1/24 dev ib0
    for link in lo ib0 ib1; do ip -n $host link set $link up; done
done
ip -n a link add cable type veth peer name cable netns b
ip -n a address add 192.0.2.1/24 dev cable
ip -n b address add 192.0.2.2/24 dev cable
for host in a b; do ip -n $host link set cable up; done
unset UCCL_PY_IFNAME
rank=0
for host in a a b; do
    RANK=$rank WORLD_SIZE=3 MASTER_ADDR=head ip netns exec $host \\
        sh -c 'mount --bind /run/$0.hosts /etc/hosts && exec "$@"' $host "$@" &
    rank=$((rank + 1))
done
wait
"""
RANK = """
import os, numpy, uccl_py
with uccl_py.Communicator.from_env("udp", timeout=60) as comm:
    total = comm.all_reduce(numpy.ones(100_000)).min()
    os.write(1, f"{comm.rank},{comm.stats()['address']},{total} ".encode())
"""


def test_udp__across_hosts_uses_the_interface_that_reaches_the_others():
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    command = [*isolated, "sh", "-c", TWO_HOSTS, "sh", sys.executable, "-c", RANK]
    output = subprocess.check_output(command, text=True, timeout=2 * TIMEOUT)
    assert sorted(output.split()) == ["0,192.0.2.1,3.0", "1,192.0.2.1,3.0", "2,192.0.2.2,3.0"]
