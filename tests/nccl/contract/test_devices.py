"""What NCCL is told of RDMA devices, and which ones its variables select."""

import os

import pytest

from nccl.contract.connections import until
from nccl.contract.setups import PLAIN, STAND_IN, under
from nccl.contract.test_setup import describe
from uccl_bench.nccl.proxy_emulator.net import LOG_WARN, NetError


def seen(rig, *keys, **variables):
    """These properties of each device, when the plugin starts afresh under these variables."""
    os.environ.update(variables)
    net = rig.net()
    found = [tuple(fields[key] for key in keys) for fields in describe(net)]
    rig.finalize(net)
    return found


def warnings(net):
    return "\n".join(text for level, text in net.log() if level == LOG_WARN)


@under(STAND_IN)
def test_filter__selects_what_it_does_for_nccl(rig):
    both = ["fake0", "fake1"]
    others = ",".join(f"rocep{bus}s0f0:1:{bus}:0" for bus in range(100, 131))
    for text, names in {
        "fake": both,
        "^fake0": ["fake1"],
        "^=fake": both,
        "=fake1,,fake": ["fake1"],
        ",": both,
        "=": both,
        "fake0:2,fake1:1x": ["fake1"],
        "fake0:x,fake1:": ["fake1"],
        "fake0:-1": ["fake0"],
        "fake0, fake1": ["fake0"],
        f"{others},fake1": ["fake1"],
    }.items():
        assert seen(rig, "name", NCCL_IB_HCA=text) == [(f"ucclpy-{n}",) for n in names], text
    assert len(seen(rig, "name", UCCL_PY_HCA="fake0, fake1")) == 2


@under(STAND_IN)
def test_filter__gives_rails_and_planes(rig):
    for text, expected in {
        "fake": [(-1, -1), (-1, -1)],
        "=fake1:1:4:1,fake0::3": [(3, -1), (4, 1)],
        "fake0:::2,fake::7:7": [(-1, 2), (7, 7)],
        "^fake1::5:5": [(-1, -1)],
    }.items():
        assert seen(rig, "railId", "planeId", NCCL_IB_HCA=text) == expected, text


@under(STAND_IN)
@pytest.mark.parametrize(
    ("functions", "merge_vfs", "expected"),
    [
        (["3b:00.0", "3b:00.1"], "1", [("3b:00.0", 1), ("3b:00.0", 2)]),
        (["3b:02.1", "3b:02.2", "3b:00.0"], "1", [("3b:00.0", 1), ("3b:00.0", 2)]),
        (["3b:02.0", "3b:03.1", "3b:03.0", "3b:00.0"], "0", [("3b:02.0", 1), ("3b:03.0", 1)]),
        (["3b:02.1", "3c:00.0"], "1", [("3b:02.1", 1), ("3c:00.0", 1)]),
    ],
    ids=["two-ports", "virtual", "virtual-apart", "alone-in-a-guest"],
)
def test_pci_path__is_the_cards(rig, functions, merge_vfs, expected):
    bridge = rig.verbs.folder / "sys/devices/pci0000:3a"
    for function in functions:
        (bridge / f"0000:{function}").mkdir(parents=True)
    for index, function in enumerate(functions[:2]):
        link = rig.verbs.folder / f"sys/class/infiniband/fake{index}/device"
        link.unlink()
        link.symlink_to(bridge / f"0000:{function}")
    found = seen(rig, "pciPath", "port", NCCL_IB_HCA="fake", NCCL_IB_MERGE_VFS=merge_vfs)
    assert found == [(f"{bridge.resolve()}/0000:{function}", port) for function, port in expected]


@under(STAND_IN)
@pytest.mark.parametrize(
    ("name", "nccl_name", "text"),
    [
        ("ROCE_VERSION", "ROCE_VERSION_NUM", "1"),
        ("ADDR_FAMILY", "ADDR_FAMILY", "AF_INET6"),
        ("ADDR_RANGE", "ADDR_RANGE", "198.51.100.0/24"),
    ],
)
def test_gid__nccls_variables_are_hints_and_ours_are_rules(rig, name, nccl_name, text):
    os.environ[f"NCCL_IB_{nccl_name}"] = text
    net = rig.net()
    rig.check_connection(net)
    assert net.devices() == 1
    rig.close()
    os.environ[f"UCCL_PY_{name}"] = text
    with pytest.raises(NetError, match="GID"):
        rig.net()


@under(PLAIN)
def test_speed__the_setting_reaches_nccl_and_the_core_on_udp(rig):
    assert seen(rig, "speed", UCCL_PY_LINK_RATE="50 GBps") == [(400_000,)]
    sender, _ = rig.connect()
    until(lambda: any(text.endswith(", 400 Gbit/s") for _, text in sender.net.log()))
    assert not warnings(sender.net)


@under(STAND_IN)
def test_ll128__forced_through_host_memory_is_warned_of(rig):
    def warns(wire, protocols):
        os.environ.update(UCCL_PY_WIRE=wire, NCCL_PROTO=protocols)
        net = rig.net()
        said = warnings(net)
        rig.finalize(net)
        return "forces LL128" in said

    for protocols in ("LL128", "simple,ll128", "^LL", "^LL128;allreduce:LL128", "LL;reduce:^LL"):
        assert warns("ud", protocols), protocols
        assert not warns("direct", protocols), protocols
    for protocols in ("", "LL", "Simple,LL", "^LL128", "^ll,ll128;allreduce:Simple"):
        assert not warns("ud", protocols), protocols
