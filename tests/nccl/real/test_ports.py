"""The real libnccl on hosts with two NICs: fusing them, and outliving one."""

import contextlib
import json
import re
import subprocess

import pytest

from nccl.cards import describe_card, put_on_one_card
from nccl.real.job import needs_x86, plugin_environment, run_job
from nccl.real.two_nics import BOTH, RECEIVER, SENDER, check_all_reduces
from support.cluster import in_cluster, ip
from support.fake_verbs import FakeVerbs
from uccl_bench.lab.fabric import move_to_host, run_tool

pytestmark = needs_x86
MIB = 1 << 20


class Switch:
    """Joins nic0 and nic1 of both hosts to leaf0. NCCL's bootstrap stays on eth0."""

    def __init__(self):
        for host in (0, 1):
            for nic in (0, 1):
                subnet, port, table = f"10.50.{2 * host + nic}", f"port{host}{nic}", 50 + nic
                ip(
                    "leaf0",
                    f"link add {port} mtu 9000 type veth peer nic{nic} mtu 9000 netns host{host}",
                    f"address add {subnet}.254/24 dev {port}",
                    f"link set {port} up",
                )
                ip(
                    f"host{host}",
                    f"address add {subnet}.1/24 dev nic{nic}",
                    f"link set nic{nic} up",
                    f"route add default via {subnet}.254 table {table}",
                    f"rule add from {subnet}.1 lookup {table}",
                )
                shaper = f"qdisc add dev {port} root tbf rate 200mbit burst 100kb limit 1mb"
                run_tool("leaf0", "tc", "-batch", "-", lines=[shaper])

    def sent(self):
        links = json.loads(subprocess.check_output(["ip", "-n", "leaf0", "-j", "-s", "link"]))
        taken = {link["ifname"]: link["stats64"]["rx"]["bytes"] for link in links}
        return [[taken[f"port{host}{nic}"] for nic in (0, 1)] for host in (0, 1)]

    @contextlib.contextmanager
    def cut(self, hosts):
        rules = [f"{way} 10.50.{2 * h}.1 blackhole" for h in hosts for way in ("from", "to")]
        ip("leaf0", *(f"rule add {rule}" for rule in rules))
        yield
        ip("leaf0", *(f"rule delete {rule}" for rule in rules))


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "spare"])
def test_all_reduce__outlives_a_nic_at_either_end_or_both(tmp_path, fused):
    def enter(host):
        move_to_host(host)
        if fused:
            put_on_one_card(tmp_path / str(host), "net", ["nic0", "nic1"])

    def experiment(fabric):
        names = {"NCCL_SOCKET_IFNAME": "=eth0", "UCCL_PY_IFNAME": "nic"}
        environments = [plugin_environment("udp") | names] * 2
        cuts = SENDER, RECEIVER, BOTH
        check_all_reduces(Switch(), environments, fused, 2 * MIB, cuts, enter=enter)

    in_cluster(experiment)


def on_one_card(tmp_path):
    """The environment of a host whose two RDMA NICs are one card's ports."""
    verbs = FakeVerbs(tmp_path, nics=2, peermem=False, dmabuf=False)
    for index, function in enumerate(describe_card(tmp_path / "card")):
        link = verbs.folder / f"sys/class/infiniband/fake{index}/device"
        link.unlink()
        link.symlink_to(function)
    return plugin_environment("direct") | verbs.environment()


def devices_used(tmp_path, *arguments, **variables):
    """Runs a job. Returns the virtual devices that it made, and the indices that it used."""
    outcome, other = run_job(2, on_one_card(tmp_path) | variables, "--sizes", MIB, *arguments)
    for each in (outcome, other):
        assert (each.status, each.report["result"], set(each.report["wrong"])) == (0, 0, {0})
    made = re.findall(r"Made virtual device (\S+),", outcome.log)
    return made, set(map(int, re.findall(r"via NET/UCCLpy/(\d+)", outcome.log)))


@pytest.mark.parametrize(("keep", "times"), [("0", 2), ("1", 1)], ids=["unloaded", "kept"])
def test_fusion__serves_one_communicator_after_another(tmp_path, keep, times):
    made, used = devices_used(tmp_path, "--communicators", 2, NCCL_NET_PLUGIN_REF_COUNT=keep)
    assert (made, used) == (["[2]fake0+fake1"] * times, {2})


def test_fusion__forced(tmp_path):
    groups = {"NCCL_NET_FORCE_MERGE": "ucclpy-fake0,ucclpy-fake1", "NCCL_NET_MERGE_LEVEL": "LOC"}
    assert devices_used(tmp_path, **groups) == (["[2]fake0+fake1"], {2})


def test_fusion__off_by_nccls_level(tmp_path):
    assert devices_used(tmp_path, NCCL_NET_MERGE_LEVEL="LOC") == ([], {0, 1})
