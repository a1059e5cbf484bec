"""Which RDMA ports and GIDs are chosen, and how `uccl_py.devices` reports them."""

import importlib.util
import logging
import sys

import pytest

import uccl_py
from soft_roce.rig import eventually, only_peer, open_flow, shell, transfer

pytestmark = [pytest.mark.soft_roce, pytest.mark.usefixtures("guest")]
needs_pyverbs = pytest.mark.skipif(
    importlib.util.find_spec("pyverbs") is None,
    reason="python3-pyverbs is missing, or is for another version of Python",
)


def usable(**settings):
    return [device for device in uccl_py.devices("ud", **settings) if device.problem is None]


def refusal(**settings):
    with pytest.raises(uccl_py.DeviceError) as caught:
        uccl_py.Endpoint("ud", **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "index", "address"),
    [
        ({}, 1, "192.0.2.1"),
        ({"addr_family": "AF_INET6"}, 2, "2001:db8::1"),
        ({"addr_range": "2001:db8::/32"}, 2, "2001:db8::1"),
        ({"gid_index": 2}, 2, "2001:db8::1"),
    ],
)
def test_gid__chosen(settings, index, address):
    (device,) = usable(**settings)
    assert (device.name, device.interface, device.mtu) == ("rxe0", "rxe0", 4096)
    assert (device.gid_index, device.address) == (index, address)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"gid_index": 9}, "rxe0:1 has no GID at index 9"),
        ({"roce_version": 1}, "rxe0:1 has no RoCEv1 GID"),
        ({"addr_range": "203.0.113.0/24"}, "in the address range"),
        ({"hca": "mlx5"}, "the devices are rxe0"),
        ({"hca": "rxe0:2"}, "no RDMA port matches"),
    ],
)
def test_gid__none_fits(settings, reason):
    assert reason in refusal(**settings)


def test_gid__holes_and_other_subnets_are_passed_over(add_device, engine):
    addresses = ["203.0.113.1/24", "198.51.100.1/25", "198.51.100.129/25", "198.51.100.2/25"]
    add_device("holed", *addresses)
    shell("ip address delete 203.0.113.1/24 dev holed")
    eventually(lambda: usable(hca="holed")[0].gid_index == 2)
    endpoint = engine("holed", send_qps=1)
    transfer(open_flow(endpoint, endpoint), 100_000)
    assert len(only_peer(endpoint)["paths"]) == 2


def test_order__numeric_and_filtered_as_in_nccl(add_device):
    add_device("nic10", "198.51.100.10/24")
    add_device("nic2", "198.51.100.2/24")
    add_device("nic1", "198.51.100.1/24")
    for hca, names in {
        "": ["nic1", "nic2", "nic10", "rxe0"],
        "nic1": ["nic1", "nic10"],
        "=nic1:1,rxe0": ["nic1", "rxe0"],
        "^=nic1": ["nic2", "nic10", "rxe0"],
    }.items():
        assert [device.name for device in usable(hca=hca or None)] == names


def test_ports__unusable_ones_are_skipped_with_one_warning(add_device, capfd):
    add_device("small", "198.51.100.1/24", mtu=1000)
    add_device("bare")
    add_device("unplugged", "203.0.113.1/24")
    shell("ip link set unplugged down")
    for _ in range(2):
        assert [device.name for device in usable()] == ["rxe0"]
    warnings = capfd.readouterr().err
    for reason in ("unplugged:1 is down", "small:1 has a verbs MTU of 512", "bare:1 has only a"):
        assert warnings.count(reason) == 1
    assert "unplugged:1 is down" in refusal(hca="unplugged")
    assert "raise its interface's MTU" in refusal(hca="small")
    assert usable(hca="bare")[0].address.startswith("fe80:")


@needs_pyverbs
def test_devices__pyverbs_adds_details_and_unusable_ports(add_device):
    add_device("unplugged", "203.0.113.1/24")
    shell("ip link set unplugged down")
    level = logging.root.level
    working, down = uccl_py.devices()
    assert (working.state, working.link_layer, working.problem) == ("active", "Ethernet", None)
    assert uccl_py.Gid(1, "192.0.2.1", "RoCEv2") in working.gids
    assert (down.name, down.state) == ("unplugged", "down")
    assert "unplugged:1 is down" in down.problem
    assert "not chosen" in uccl_py.devices("ud", hca="^rxe0")[0].problem
    assert logging.root.level == level


def test_devices__without_pyverbs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs.device", None)
    assert "not chosen" in uccl_py.devices("ud", hca="^rxe0")[0].problem
    (device,) = uccl_py.devices()
    assert (device.wire, device.name, device.address) == ("ud", "rxe0", "192.0.2.1")
    assert device.gids is None
