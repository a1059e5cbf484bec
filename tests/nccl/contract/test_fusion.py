"""Virtual devices, which stripe over several ports, and handles that name several ports."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nccl.cards import put_on_one_card
from nccl.contract import connections, network
from nccl.contract.connections import carry, until
from nccl.contract.setups import STAND_IN, Setup, under
from nccl.contract.test_devices import warnings
from nccl.contract.test_errors import connect_error, edited
from support.fake_verbs import FakeVerbs
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import CUDA, DMABUF, HOST, Net, NetError
from uccl_bench.nccl.proxy_emulator.properties import members_max

FUSING = [Setup("direct", version, stand_in=True) for version in (9, 10, 11, 12)]
SANITIZED = [Setup(sanitizer=name) for name in ("address", "thread")]
MIB = 1 << 20
PORTS_AT = 6  # in a handle


def with_nics(rig, count):
    """Replaces the rig's NICs, before any is opened. The filter allows all the new ones."""
    (rig.folder / "more").mkdir()
    verbs = FakeVerbs(rig.folder / "more", nics=count)
    os.environ.update(verbs.environment(), NCCL_IB_HCA="fake")
    return verbs


def connect(rig, sender, receiver, devices, size=MIB):
    comms = connections.connect(sender, receiver, devices)
    return rig.end(sender, comms[0], True, size), rig.end(receiver, comms[1], False, size)


def refusal(net, *members):
    before = net.devices()
    with pytest.raises(NetError) as error:
        net.make_virtual_device(*members)
    assert net.devices() == before
    return str(error.value)


# ---- Properties


@under(FUSING)
def test_properties__are_those_of_all_the_members(rig):
    verbs = with_nics(rig, 9)
    verbs.write_sys("class/infiniband/fake2/ports/1/rate", "100 Gb/sec (4X EDR)")
    net = rig.net()
    ports = [net.properties(index).fields for index in range(9)]
    members = list(range(1, 1 + members_max(net.version)))
    assert net.make_virtual_device(*members) == 9
    assert net.devices() == 10
    assert net.properties(9).unwritten == ()
    assert net.properties(9).fields == ports[1] | {
        "name": "ucclpy-" + "+".join(f"fake{index}" for index in members),
        "speed": 400_000 * len(members) - 300_000,
        "vProps.ndevs": len(members),
        "vProps.devs": members,
    }
    assert [net.properties(index).fields for index in range(9)] == ports
    assert f"1 to {len(members)} devices" in refusal(net, 0, *members)


@under(FUSING[:2])
def test_properties__a_lone_port_keeps_its_own(rig):
    """NCCL 2.24 to 2.26 ask this for each port that they do not fuse."""
    os.environ["NCCL_IB_MERGE_NICS"] = "0"
    sender, receiver = rig.net(0), rig.net(1)
    assert sender.make_virtual_device(0) == 1
    assert sender.properties(1).fields == sender.properties(0).fields
    carry(*connect(rig, sender, receiver, (1, 0)), b"alone")


@under(STAND_IN)
def test_properties__gpu_memory_needs_every_member(rig):
    verbs = with_nics(rig, 3)
    verbs.nics[2].dmabuf = 0
    net = rig.net()
    fused = [net.make_virtual_device(0, other) for other in (1, 2)]
    support = [net.properties(device).fields["ptrSupport"] for device in fused]
    assert support == [HOST | CUDA | DMABUF, HOST | CUDA]


@under(STAND_IN)
def test_properties__rails_and_planes(rig):
    with_nics(rig, 6)
    os.environ["NCCL_IB_HCA"] = "fake0::0:20,fake1::0:6,fake2::1:20,fake3::1:6,fake4::2:34,fake5"
    net = rig.net()

    def fused(*members):
        fields = net.properties(net.make_virtual_device(*members)).fields
        return fields["railId"], fields["planeId"]

    (rail0, planes0), (rail1, planes1) = fused(0, 1), fused(3, 2)
    assert (rail0, rail1) == (0, 1)
    assert fused(0, 2) == (-1, 20)
    # NCCL keeps a ring within one plane, so the id must be equal just when the planes are.
    assert planes0 == planes1
    assert len({planes0, fused(1, 4)[1], fused(0, 1, 4)[1], fused(0, 5)[1], 20, 6, 34, -1}) == 8


# ---- Refusals


@under(FUSING[-2:])
def test_refusal__leaves_the_ports_usable(rig):
    verbs = with_nics(rig, 3)
    verbs.nics[2].ipv6 = 1
    net = rig.net()
    assert net.make_virtual_device(0, 1) == 3
    assert "fake0 and fake2 have addresses of different families" in refusal(net, 0, 2)
    assert "same port" in refusal(net, 1, 1)
    assert "needs 1 to" in refusal(net)
    for stranger in (-1, 3, 99):
        assert f"device {stranger}, which is not one of the 3 ports" in refusal(net, 0, stranger)
    rig.check_connection(net, net)


@under(FUSING[:2])
def test_refusal__old_nccls_get_each_port_alone_instead(rig):
    os.environ.update(NCCL_IB_HCA="fake", NCCL_IB_MERGE_NICS="0")
    net = rig.net()
    assert (net.make_virtual_device(0, 1), net.devices()) == (2, 4)
    assert [net.properties(2), net.properties(3)] == [net.properties(0), net.properties(1)]


@under(STAND_IN)
@pytest.mark.parametrize("forced", ["", "ucclpy-fake0,ucclpy-fake1"], ids=["offered", "forced"])
def test_refusal__of_a_nic_that_is_not_on_pci(rig, forced):
    (rig.verbs.folder / "sys/class/infiniband/fake1/device").unlink()
    os.environ.update(NCCL_IB_HCA="fake", NCCL_NET_FORCE_MERGE=forced)
    assert ("fake1, which is not a PCI device" in refusal(rig.net(), 0, 1)) == bool(forced)


@under(STAND_IN)
def test_refusal__when_the_list_is_full(rig):
    net = rig.net()
    assert [net.make_virtual_device(0) for _ in range(127)] == list(range(1, 128))
    assert "more than 128" in refusal(net, 0)


@under(STAND_IN)
def test_merge_nics__off_is_no_cause_for_a_warning(rig):
    os.environ.update(NCCL_IB_HCA="fake", NCCL_IB_MERGE_NICS="0")
    net = rig.net()
    assert "ncclInvalidUsage" in refusal(net, 0, 1)
    assert any("not fusing fake0 with fake1" in text for _, text in net.log())
    assert not warnings(net)


@under(STAND_IN)
def test_force_merge__a_name_without_the_prefix_is_warned_of(rig):
    def said(groups):
        os.environ.update(NCCL_IB_HCA="fake", NCCL_NET_FORCE_MERGE=groups)
        net = rig.net()
        text = warnings(net)
        rig.finalize(net)
        return text

    assert "names fake1, which NCCL knows as ucclpy-fake1" in said("ucclpy-fake0;fake1:1,fake")
    assert not said("ucclpy-fake0,ucclpy-fake1")


# ---- Initialising again


@under(FUSING)
def test_init_again__serves_an_nccl_that_remembers_and_one_that_forgets(rig):
    with_nics(rig, 4)
    peer = rig.net(1)

    def load():
        library = Library(rig.source(0), rig.setup.version)
        return library, Net(library.table)

    def use_and_unload(library, net, device):
        ends = connect(rig, net, peer, (device, 0))
        carry(*ends, b"fused")
        for end in ends:
            end.close()
        net.finalize()
        library.close()

    library, net = load()
    assert [net.make_virtual_device(0, 1), net.make_virtual_device(2, 3)] == [4, 5]
    described = net.properties(5)
    use_and_unload(library, net, 5)

    library, net = load()
    assert net.properties(5) == described
    use_and_unload(library, net, 5)

    library, net = load()
    assert net.devices() == 4
    assert (net.make_virtual_device(1, 2), net.devices()) == (4, 5)
    assert net.properties(4).fields["name"] == "ucclpy-fake1+fake2"
    use_and_unload(library, net, 4)


@under(STAND_IN)
def test_init_again__a_second_communicator_changes_nothing(rig):
    os.environ["NCCL_IB_HCA"] = "fake"
    first = rig.net()
    fused = first.make_virtual_device(0, 1)
    second = rig.net()
    assert second.devices() == 3
    ends = connect(rig, second, rig.net(1), (fused, 0))
    rig.finalize(first)
    carry(*ends, b"still fused")


@under(STAND_IN)
def test_init_again__with_other_ports_forgets_the_virtual_devices(rig):
    with_nics(rig, 3)
    os.environ["NCCL_IB_HCA"] = "^fake2"
    net = rig.net()
    fused = net.make_virtual_device(0, 1)
    rig.finalize(net)
    os.environ["NCCL_IB_HCA"] = "^fake0"
    with pytest.raises(NetError, match="If a port has gone"):
        rig.net().properties(fused)


# ---- Traffic


@under(STAND_IN)
@pytest.mark.parametrize(
    ("sending", "receiving"),
    [((0, 1), (2, 3)), ((0,), (2, 3)), ((0, 1, 2, 3), (4, 5, 6, 7))],
    ids=["two", "one-to-two", "more-than-a-handle-names"],
)
def test_traffic__goes_to_every_member(rig, sending, receiving):
    verbs = with_nics(rig, 8)
    sender, receiver = rig.net(0), rig.net(1)
    devices = sender.make_virtual_device(*sending), receiver.make_virtual_device(*receiving)
    data = rig.random.randbytes(16 * MIB)  # more than one port can take at once
    ends = connect(rig, sender, receiver, devices, len(data))

    def reached():
        carry(*ends, data)
        return tuple(index for index, nic in enumerate(verbs.nics) if nic.writes)

    until(lambda: len(reached()) >= len(receiving))
    assert reached() == receiving
    # On a busy machine, one of the stand-in's NICs can be late enough for traffic to leave it.
    assert all(" has moved " in line for line in warnings(sender).splitlines())


@under(SANITIZED)
def test_threads__fuse_while_others_connect(rig):
    script = "".join(
        f"link add rail{i} type veth peer name far{i}\n"
        f"address add 192.0.2.{16 * i + 1}/28 dev rail{i}\n"
        f"link set far{i} up\nlink set rail{i} up\n"
        for i in range(2)
    )
    network.command("ip", "-batch", "-", text=script)
    until(lambda: network.command("ip", "-br", "link").count(" UP ") == 4)
    os.environ["NCCL_SOCKET_IFNAME"] = "rail"
    put_on_one_card(rig.folder / "card", "net", ["rail0", "rail1"])
    nets = [rig.net() for _ in range(3)]

    def fuse_and_use(net):
        device = net.make_virtual_device(0, 1)
        names = {net.properties(index).fields["name"] for index in range(net.devices())}
        assert names == {"rail0", "rail1", "rail0+rail1"}
        carry(*connect(rig, net, net, (device, device)), bytes(range(256)) * 400)
        return device

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(fuse_and_use, nets)) == [2, 3, 4]


# ---- Handles


@under(STAND_IN)
def test_handle__its_second_port_serves_when_the_first_is_dead(rig):
    verbs = with_nics(rig, 3)
    os.environ["NCCL_IB_HCA"] = "=fake0"
    sender = rig.net(0)
    os.environ["NCCL_IB_HCA"] = "^=fake0"
    receiver = rig.net(1)
    listener, handle = receiver.listen(0)
    verbs.nics[1].down = 1
    comms = connections.join(sender, receiver, listener, handle)
    ends = rig.end(sender, comms[0], True), rig.end(receiver, comms[1], False)
    carry(*ends, rig.random.randbytes(100_000))
    assert [bool(nic.writes) for nic in verbs.nics] == [False, False, True]


@under(SANITIZED[:1])
def test_handle__that_claims_more_ports_than_it_holds_is_foreign(rig):
    net = rig.net()
    _, handle = net.listen()
    for ports in (0, 3, 8, 255):
        assert "foreign" in connect_error(net, edited(handle, PORTS_AT, ports), "ncclInvalidUsage")
