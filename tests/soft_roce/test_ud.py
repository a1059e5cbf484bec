"""The RDMA wires on one Soft-RoCE device."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import uccl_py
from soft_roce.rig import (
    DEVICE,
    TIMEOUT,
    eventually,
    kernel_queue_pairs,
    only_peer,
    open_flow,
    shell,
    transfer,
)

pytestmark = pytest.mark.soft_roce


def test_transfer__sizes_around_the_mtu(engine):
    flow = open_flow(engine(), engine())
    for size in (0, 1, 512, 513, 3967, 3968, 3969, 4096, 3 << 20):
        transfer(flow, size)


def test_transfer__direct_with_the_chunks_that_hardware_gets(engine):
    flow = open_flow(*(engine(wire="direct", chunk_bytes=65536) for _ in range(2)))
    for size in (65535, 65536, 65537, 1 << 20):
        transfer(flow, size)


@pytest.mark.parametrize("wire", ["ud", "direct"])
@pytest.mark.parametrize(("rate", "ending"), [(None, ""), ("1G", ", 1 Gbit/s")])
def test_speed__the_core_is_told_only_the_setting(engine, capfd, wire, rate, ending):
    engine(wire=wire, log="info", link_rate=rate)
    (line,) = [each for each in capfd.readouterr().err.splitlines() if f"wire {wire}," in each]
    assert line.endswith(f", no NIC timestamps{ending}")


def test_auto__picks_ud():
    with uccl_py.Endpoint() as endpoint:
        assert (endpoint.wire, endpoint.device) == ("ud", DEVICE)


def test_queue_pairs__one_per_engine_however_many_peers_and_flows(engine):
    engines = [engine(send_qps=1) for _ in range(4)]
    assert len(kernel_queue_pairs(DEVICE)) == 4
    flows = [open_flow(a, b) for a in engines for b in engines if a is not b for _ in range(5)]
    for flow in flows:
        transfer(flow, 10_000)
    assert [len(each.stats()["peers"]) for each in engines] == [3] * 4
    assert [qp["type"] for qp in kernel_queue_pairs(DEVICE)] == ["UD"] * 4
    for each in engines:
        each.close()
    assert kernel_queue_pairs(DEVICE) == []


@pytest.mark.parametrize(
    ("settings", "queue_pairs", "paths"),
    [({}, 33, 32), ({"send_qps": 4}, 5, 4), ({"paths": 8}, 9, 8), ({"paths": 1}, 1, 1)],
)
def test_paths__send_only_queue_pairs(guest, engine, settings, queue_pairs, paths):
    endpoint = engine(**settings)
    transfer(open_flow(endpoint, endpoint), 100_000)
    assert len(kernel_queue_pairs(DEVICE)) == endpoint.stats()["queue_pairs"] == queue_pairs
    assert len(only_peer(endpoint)["paths"]) == paths


def test_paths__flow_labels_where_the_driver_has_them(guest, engine, tmp_path):
    """Only the driver's name is faked: rxe accepts the labels, though it does not use them."""
    real = Path("/sys/class/infiniband", DEVICE).resolve()
    (tmp_path / DEVICE / "device").mkdir(parents=True)
    (tmp_path / DEVICE / "device" / "driver").symlink_to("../bus/pci/drivers/mlx5_core")
    for entry in real.iterdir():
        (tmp_path / DEVICE / entry.name).symlink_to(entry)
    shell(f"mount --bind {tmp_path} /sys/class/infiniband")
    try:
        endpoint = engine()
    finally:
        shell("umount /sys/class/infiniband")
    transfer(open_flow(endpoint, endpoint), 100_000)
    assert len(kernel_queue_pairs(DEVICE)) == 1
    assert len(only_peer(endpoint)["paths"]) == 64


def test_transfer__ipv6(guest, engine):
    sender, receiver = engine(addr_family="AF_INET6"), engine(addr_family="AF_INET6")
    transfer(open_flow(sender, receiver), 300_000)
    assert only_peer(sender)["address"] == "2001:db8::1"


def test_idle__no_thread_wakes(engine):
    def switches():
        others = {int(task) for task in os.listdir("/proc/self/task")} - {os.getpid()}
        statuses = [Path(f"/proc/self/task/{task}/status").read_text() for task in sorted(others)]
        return [line for text in statuses for line in text.splitlines() if "ctxt" in line]

    def quiet():
        before, cpu = switches(), time.process_time()
        time.sleep(1)
        return switches() == before and time.process_time() - cpu < 0.2

    transfer(open_flow(engine(), engine()), 100_000)
    eventually(quiet)


def test_fork__leaves_the_parent_working(engine):
    flow = open_flow(engine(), engine())
    transfer(flow, 100_000)
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(reader, 1)
        os._exit(0)
    try:
        transfer(flow, 1 << 20)
    finally:
        os.write(writer, b".")
        os.waitpid(child, 0)


def test_close__tells_the_peer(engine):
    sender, receiver = engine(), engine()
    _, incoming = open_flow(sender, receiver)
    request = incoming.irecv(bytearray(8))
    sender.close()
    with pytest.raises(uccl_py.Error, match=r"closed|shut down"):
        request.wait(TIMEOUT)


UNDER_LIMITS = """
import resource, uccl_py
from soft_roce.rig import open_flow, transfer
for wire, kib in (
    ("direct", 8192), ("ud", 8192), ("direct", 1536), ("ud", 1024),
    ("direct", 400), ("ud", 64), ("ud", 0),
):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (kib << 10, kib << 10))
    try:
        with uccl_py.Endpoint(wire) as a, uccl_py.Endpoint(wire, peer_timeout=200) as b:
            transfer(open_flow(a, b), 2 << 20)
        print("worked")
    except uccl_py.DeviceError as error:
        print(error)
"""


def test_memlock__small_limits_work_and_tiny_ones_are_named(guest):
    output = subprocess.check_output(
        ["setpriv", "--bounding-set=-ipc_lock", sys.executable, "-c", UNDER_LIMITS],
        cwd=Path(__file__).parents[1],
        text=True,
    )
    *enough, too_small, tiny, none = output.splitlines()
    assert enough == ["worked"] * 4
    assert "memlock limit is 400 KiB" in too_small
    assert "ulimit -l unlimited" in too_small
    assert "memlock limit is 64 KiB" in tiny
    assert "ulimit -l unlimited" in tiny
    assert "memlock limit is 0 KiB" in none
