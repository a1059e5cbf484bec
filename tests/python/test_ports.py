"""Striping and failover from Python, over udp between two hosts with two rails."""

import json
import os
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import uccl_py
from support.cluster import HEAD, add_rails, in_cluster, ip, on_hosts
from support.ranks import TIMEOUT
from uccl_bench.lab.fabric import run_tool
from uccl_bench.monitor import metrics, screen
from uccl_bench.monitor.reports import survey

COUNT = 1 << 19


def join(rank, size=2, **options):
    return uccl_py.Communicator(rank, size, HEAD, timeout=TIMEOUT, **options)


def reduce_until(comm, condition):
    """Checks AllReduces until every rank's condition holds."""
    deadline, turn = time.monotonic() + TIMEOUT, 0
    while comm.all_reduce(np.array([float(condition())]))[0] < comm.world_size:
        assert time.monotonic() < deadline, comm.stats()
        turn += 1
        values = np.arange(COUNT, dtype=np.int64) + turn
        assert (comm.all_reduce(values.copy()) == comm.world_size * values).all()


def devices_in_use(comm):
    return {route["device"] for peer in comm.stats()["peers"] for route in peer["routes"]}


def cut(rail, is_cut):
    """Drops all that crosses the rail, as a dead switch port would, but leaves the carrier."""
    rules = [
        "add table inet cut",
        "add chain inet cut in { type filter hook input priority 0; }",
        f"add rule inet cut in iifname {rail} drop",
    ]
    for node in ("host0", "host1"):
        run_tool(node, "nft", "-f", "-", lines=rules if is_cut else ["flush ruleset"])


def sent_by_interface():
    with open("/proc/self/net/dev") as file:
        rows = [line.replace(":", " ").split() for line in file.readlines()[2:]]
    return {row[0]: int(row[9]) for row in rows}


@pytest.mark.parametrize("isolated", [False, True], ids=["routed", "isolated"])
@pytest.mark.parametrize(
    "devices", [["all"] * 4, [["rail0", "rail1"], "rail1, rail0"] * 2], ids=["all", "listed"]
)
def test_striping__uses_both_rails_and_nobody_moves(isolated, devices, capfd):
    def body(rank):
        with join(rank, 4, device=devices[rank]) as comm:
            ports = lambda: comm.stats()["ports"]  # noqa: E731
            reduce_until(comm, lambda: all(port["bytes_sent"] > COUNT for port in ports()))
            return sorted(comm.endpoint.devices), sent_by_interface()

    def experiment(fabric):
        add_rails(isolated)
        return on_hosts([0, 1, 0, 1], body)

    for names, sent in in_cluster(experiment):
        assert names == ["rail0", "rail1"]
        assert min(sent["rail0"], sent["rail1"]) > COUNT
    assert "WARN" not in capfd.readouterr().err.upper()


def test_striping__with_a_host_that_has_only_one_of_the_rails():
    def body(rank):
        with join(rank, device="all") as comm:
            turns = iter(range(4))
            reduce_until(comm, lambda: next(turns) == 3)
            return devices_in_use(comm), comm.stats()["failovers"]

    def experiment(fabric):
        add_rails(isolated=True)
        ip("host1", "address flush dev rail0")
        return on_hosts([0, 1], body)

    assert in_cluster(experiment) == [({"rail1"}, 0)] * 2


@pytest.mark.parametrize("device", [None, "all"], ids=["spare", "striped"])
def test_failover__moves_logs_reports_and_moves_back(device, capfd, tmp_path):
    def shown():
        found = survey([tmp_path])
        return "\n".join(screen.lines(found, 20)), metrics.exposition(found), screen.document(found)

    def body(rank):
        with join(rank, device=device, watch_dir=str(tmp_path)) as comm:
            reduce_until(comm, lambda: len(devices_in_use(comm)) == len(comm.endpoint.devices))
            healthy, spare = devices_in_use(comm), comm.stats()["ports"][1]
            if rank == 0:
                cut("rail0", True)
            reduce_until(comm, lambda: shown()[0].count("its traffic goes by rail1") == 2)
            during = devices_in_use(comm), *shown()
            comm.barrier()
            if rank == 0:
                cut("rail0", False)
            reduce_until(comm, lambda: devices_in_use(comm) == healthy)
            return spare, during, comm.stats()

    def experiment(fabric):
        add_rails(isolated=True)
        return on_hosts([0, 1], body)

    for spare, (used, top, exposition, document), stats in in_cluster(experiment):
        assert spare["spare"] == (device is None)
        assert spare["bytes_sent"] == 0 or not spare["spare"]
        assert used == {"rail1"}
        assert (stats["failovers"], stats["failbacks"]) == (1, 1)
        assert "host0/rail0, pid" in top
        assert "rail0 gets no answers, so its traffic goes by rail1" in top
        assert {finding["kind"] for finding in json.loads(json.dumps(document))["findings"]} == {
            "port"
        }
        families = {each.name: each.samples for each in text_string_to_metric_families(exposition)}
        failed = {(s.labels["port"], s.value) for s in families["uccl_py_port_failed"]}
        assert failed == {("rail0", 1), ("rail1", 0)}
        assert [sample.value for sample in families["uccl_py_failovers"]] == [1, 1]
    log = capfd.readouterr().err
    assert log.count("has moved from rail0 -> 10.0.0.2 to rail1 -> 10.1.0.2, because") == 1
    assert log.count("has moved back to rail0 -> 10.0.0.2") == 1


@pytest.mark.parametrize("settings", [{"failover": False}, {"ifname": "rail0"}], ids=str)
def test_failover__without_a_spare_the_error_is_the_usual_one(settings):
    def body(rank):
        with join(rank, peer_timeout=0.5, connect_timeout=TIMEOUT, **settings) as comm:
            assert len(comm.stats()["ports"]) == 1
            comm.barrier()
            if rank == 0:
                cut("rail0", True)
            reduce_until(comm, lambda: False)

    def experiment(fabric):
        add_rails(isolated=True)
        return on_hosts([0, 1], body)

    for error in in_cluster(experiment):
        assert isinstance(error, uccl_py.PeerError)
        assert "has been silent for 0.5 s" in str(error)


def test_failover__joins_two_ranks_that_name_different_rails():
    def body(rank):
        with join(rank, device=f"rail{rank}") as comm:
            return comm.all_reduce(np.ones(COUNT)).min(), comm.stats()["peers"][0]["on_spare"]

    def experiment(fabric):
        add_rails(isolated=True)
        return on_hosts([0, 1], body)

    assert in_cluster(experiment) == [(2, True)] * 2


def test_closing__leaves_no_file_of_any_port():
    def body(rank):
        before = os.listdir("/proc/self/fd")
        for device in (None, "all"):
            uccl_py.Endpoint(device=device, watch=False).close()
        return len(os.listdir("/proc/self/fd")) - len(before)

    def experiment(fabric):
        add_rails(isolated=True)
        return on_hosts([0], body)

    assert in_cluster(experiment) == [0]


@pytest.mark.parametrize(
    ("device", "error", "words"),
    [
        ([], uccl_py.UsageError, "the list of devices is empty"),
        (["lo", "lo"], uccl_py.DeviceError, "are the same port; name it once"),
        ("lo,nothing", uccl_py.DeviceError, "there is no device 'nothing'"),
        (1.5, uccl_py.DeviceError, "there is no device 1.5"),
    ],
)
def test_devices__a_bad_list_is_explained(device, error, words):
    with pytest.raises(error, match=words):
        uccl_py.Endpoint("udp", device)


def test_devices__loopback_has_no_spare():
    with uccl_py.Endpoint("udp", "all") as endpoint:
        assert endpoint.devices == [port["device"] for port in endpoint.stats()["ports"]] == ["lo"]
