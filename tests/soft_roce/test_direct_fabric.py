"""The direct wire under faults in the guest's fabric. The plugin's buffers take RDMA writes."""

import json
import random
import shutil
import subprocess
import time

import pytest

import uccl_py
from nccl.contract import connections
from soft_roce.rig import (
    TIMEOUT,
    TOOLS,
    eventually,
    only_peer,
    open_flow,
    rc_qp_numbers,
    shell,
    spine_bytes,
    transfer,
)
from support.fake_verbs import remove_fence
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import Handle, Net

pytestmark = [pytest.mark.soft_roce, pytest.mark.usefixtures("spines")]
SIZE = 2 << 20
SPINES = [f"spine{index}" for index in range(4)]
LEAVES = ["leaf0", "leaf1"]


@pytest.fixture(scope="module")
def spines(guest):
    shell(f"{TOOLS}/fabric up")
    yield
    shell(f"{TOOLS}/fabric down")


def set_queues(switch, ports, queue):
    lines = "".join(f"qdisc replace dev {port} root {queue}\n" for port in ports)
    subprocess.run(["tc", "-n", switch, "-batch", "-"], input=lines, text=True, check=True)


def shape(switch, ports, rate="10mbit", burst=10000):
    set_queues(switch, ports, f"tbf rate {rate} burst {burst} limit 131072")


@pytest.fixture
def link(monkeypatch, tmp_path):
    """Connects rxe_h0 to rxe_h1 through a copy of the plugin, and opens its queue pairs."""
    monkeypatch.setenv("UCCL_PY_WIRE", "direct")
    monkeypatch.setenv("UCCL_PY_HCA", "=rxe_h0,rxe_h1")
    monkeypatch.setenv("UCCL_PY_FAILOVER", "off")  # or each end's NIC would be the other's spare
    ends = []

    def connect(fence=True):
        plugin = shutil.copy(uccl_py.plugin_path(), tmp_path / "plugin.so")
        if not fence:
            remove_fence(plugin, "-libverbs")
        net = Net(Library(str(plugin)).table)
        listener, handle = net.listen(1)
        copy = Handle(handle)
        comms = (
            connections.until(lambda: net.connect(copy, 0)),
            connections.until(lambda: net.accept(listener)),
        )
        net.close_listen(listener)
        ends.extend(connections.End(net, comm, comm == comms[0], SIZE) for comm in comms)
        connections.carry(*ends, random.randbytes(SIZE // 2))
        return ends

    yield connect
    shape("spine2", LEAVES)
    for end in ends:
        end.close()
    ends[0].net.finalize()


def start(sender, receiver, size=SIZE):
    message = random.randbytes(size)
    receiver.wipe()
    receiver.receive(receiver.buffer(0, size))
    sender.put(0, message)
    assert receiver.post()
    assert sender.post()
    return message


def interrupt(sender, receiver, fault):
    """Calls `fault` while a message is on its way, and checks the message."""
    # With the spines slow, the transfer cannot end before the fault has been made.
    shape("leaf0", SPINES, "500kbit")
    message = start(sender, receiver)
    connections.until(lambda: receiver.bytes[:1024] == message[:1024])
    fault(lambda: shape("leaf0", SPINES))
    connections.drive(sender, receiver)
    assert receiver.holds(0, message, SIZE)


def test_spraying__one_flow_uses_every_spine(engine):
    sender, receiver = engine("rxe_h0", "direct"), engine("rxe_h1", "direct")
    flows = [open_flow(sender, receiver) for _ in range(2)]
    before = spine_bytes()
    for flow in flows:
        transfer(flow, SIZE // 2)
    sent = [now - then for now, then in zip(spine_bytes(), before, strict=True)]
    assert min(sent) > 0.02 * sum(sent)
    assert 8 < len(rc_qp_numbers("rxe_h0")) <= 32
    assert sum(path["chunks"] > 0 for path in only_peer(sender)["paths"]) > 8


def test_black_hole__in_mid_transfer(link, monkeypatch):
    monkeypatch.setenv("NCCL_IB_TIMEOUT", "0")  # so the NIC's own resending cannot be what helps
    sender, receiver = link()
    before = rc_qp_numbers("rxe_h1")

    def black_hole(restore_speed):
        set_queues("spine2", LEAVES, "netem loss 100%")
        assert not receiver.step()
        restore_speed()

    interrupt(sender, receiver, black_hole)
    assert before - rc_qp_numbers("rxe_h1"), "no queue pair was fenced"


def test_link__down_for_five_seconds_in_mid_transfer(link):
    sender, receiver = link()

    def unplug(restore_speed):
        shell("ip link set rxe_h0 down")
        try:
            restore_speed()
            time.sleep(5)
            assert not receiver.step()
        finally:
            shell("ip link set rxe_h0 up")
            shell("ip route replace default via 10.0.0.254 table 100")

    interrupt(sender, receiver, unplug)


def test_cut_off_sends__do_not_use_up_the_shared_receive_queue(engine, capfd):
    # With chunks this large there are 64 slots, and each chunk is one send of several packets.
    sender, receiver = (
        engine(device, "direct", chunk_bytes=1 << 20, qp_timeout="20 ms", log="info")
        for device in ("rxe_h0", "rxe_h1")
    )
    out, into = open_flow(sender, receiver)
    messages = [random.randbytes(40_000) for _ in range(16)]
    buffers = [bytearray(40_000) for _ in messages]
    set_queues("leaf0", SPINES, "netem loss 60%")
    try:
        requests = [*map(into.irecv, buffers), *map(out.isend, messages)]
        eventually(lambda: "renewing the shared receive queue" in capfd.readouterr().err)
    finally:
        shape("leaf0", SPINES)
    assert {request.wait(TIMEOUT) for request in requests} == {40_000}
    assert buffers == messages


def held_bytes():
    return json.loads(shell("tc -n spine2 -j -s qdisc show dev leaf1"))[0]["backlog"]


@pytest.mark.parametrize("fence", [True, False], ids=["fenced", "control"])
def test_late_write__lands_only_without_the_fence(link, fence):
    sender, receiver = link(fence)
    # At this rate a chunk waits in the spine for half a minute, or until the spine is mended.
    shape("spine2", ["leaf1"], "1kbit", 4300)
    message = start(sender, receiver, SIZE // 2)
    connections.until(lambda: (sender.step(), receiver.step())[1])
    assert receiver.holds(0, message, SIZE)
    receiver.wipe()
    assert held_bytes() > 4000
    shape("spine2", LEAVES)
    shell("ip netns exec spine2 bash -c 'echo >/dev/udp/10.101.2.2/9'")  # restarts its queue
    eventually(lambda: held_bytes() == 0)
    if fence:
        time.sleep(0.5)
        assert receiver.holds(0, b"", SIZE)
    else:
        eventually(lambda: not receiver.holds(0, b"", SIZE))
