"""Two hosts of the lab's fabric, with rails beside it, in namespaces that vanish afterwards."""

import os
import shutil
import subprocess

import pytest

from support.ranks import children
from uccl_bench.lab import sandbox
from uccl_bench.lab.fabric import Fabric, host_address, interfaces, move_to_host, run_tool
from uccl_bench.scenario.model import Topology

HEAD = host_address(0)
needs_nft = pytest.mark.skipif(
    not shutil.which("nft", path=os.environ["PATH"] + ":/usr/sbin:/sbin"), reason="nft is absent"
)


def in_cluster(function, mtu=4200, nics=1, rate="1Gbit/s"):
    """Runs `function(fabric)` in a sandbox, with two hosts on two leaves, and four spines."""
    if subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    topology = Topology(hosts=2, leaves=2, spines=4, rate=rate, mtu=mtu, nics=nics)

    def main():
        os.environ["UCCL_PY_IFNAME"] = ",".join(interfaces(nics))
        os.environ["UCCL_PY_WIRE"] = "udp"
        return function(Fabric(topology, seed=1))

    return sandbox.call(main)


def ip(node, *lines):
    run_tool(node, "ip", "-batch", "-", lines=lines)


def firewall(*rules):
    """Replaces both hosts' rules for incoming packets."""
    chain = [
        "add table inet f",
        "flush table inet f",
        "add chain inet f i { type filter hook input priority 0; }",
    ]
    for host in ("host0", "host1"):
        run_tool(host, "nft", "-f", "-", lines=chain + [f"add rule inet f i {r}" for r in rules])


def add_rails(isolated):
    """Joins the hosts by rail0 and rail1 too. Host H has 10.R.0.(H + 1) on rail R."""
    os.environ["UCCL_PY_IFNAME"] = "rail"
    for rail in (0, 1):
        ip("host0", f"link add rail{rail} type veth peer name rail{rail} netns host1")
        for host in (0, 1):
            ip(
                f"host{host}",
                f"address add 10.{rail}.0.{host + 1}/24 dev rail{rail}",
                f"link set rail{rail} up",
                *[f"rule add from 10.{rail}.0.0/24 to 10.{1 - rail}.0.0/24 blackhole"] * isolated,
            )


def on_hosts(hosts, body):
    """What `body(rank)` returned or raised, in one process on each of these hosts."""

    def main(rank):
        move_to_host(hosts[rank])
        return body(rank)

    with children(main, range(len(hosts))) as ranks:
        return [rank.outcome() for rank in ranks]
