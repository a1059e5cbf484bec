"""Builds the fabric inside a sandbox: a network namespace for each host and switch.

Every hop is routed. Across a bridge, socket back-pressure would throttle the sender, and no switch
would ever drop a packet. Addresses come from the range reserved for benchmarks, and no route leads
out.

Each NIC of a host has a subnet and a route of its own, but no rule ties an address to it. So as on
an ordinary host, Linux sends everything by the first NIC unless a program names another.
"""

import json
import os
import random
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from uccl_bench.errors import BenchError, UsageError
from uccl_bench.lab import linux
from uccl_bench.lab.sandbox import SCRATCH
from uccl_bench.scenario.model import Scenario, Topology

INTERFACE = "eth0"  # the first NIC
HASH_SEED = Path("/proc/sys/net/ipv4/fib_multipath_hash_seed")

_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "ethtool": "ethtool", "nft": "nftables"}
_LIMITS = {"hosts": 250, "leaves": 64, "spines": 64}
_HOST_QUEUE_BYTES = 4_000_000  # enough that packets are dropped by switches, and not by hosts
_NEXT_HOPS_MAX = 64  # of one multipath route
_LATENCY = "200 us"  # of a small message, between ranks that share a few cores
_EVERY_NODE = {
    "ipv4/conf/all/rp_filter": 0,  # The way back is usually through another spine.
    "ipv4/conf/default/rp_filter": 0,
}
_SWITCH = {
    "ipv4/ip_forward": 1,
    # Under policy 1 the sending socket's own hash survives the veth: the 5-tuple would be ignored,
    # and TCP would escape a dead link by itself.
    "ipv4/fib_multipath_hash_fields": 0x37,  # the addresses, the protocol and the ports
    "ipv4/fib_multipath_hash_policy": 3,
}


class Port(NamedTuple):
    node: str
    name: str
    address: IPv4Address
    rate: int

    @property
    def mac(self) -> str:
        return f"02:00:{self.address.packed.hex(':')}"


def host_address(host: int, nic: int = 0) -> str:
    return f"198.18.{host}.{4 * nic + 1}"


def interfaces(count: int) -> list[str]:
    return [f"eth{nic}" for nic in range(count)]


def leaf_port(host: int, nic: int) -> str:
    """The name of the leaf's interface that leads to this NIC."""
    return f"host{host}-{nic}" if nic else f"host{host}"


def tool(name: str) -> str:
    """The path of a program, even if it is outside an ordinary user's PATH."""
    path = shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")
    if path is None:
        package = _PACKAGES.get(name, "util-linux")
        raise BenchError(f"the lab needs the program {name}; run `sudo apt install {package}`")
    return path


def check_possible(scenario: Scenario) -> None:
    topology = scenario.topology
    if fields := scenario.simulator_only:
        raise UsageError(
            f"the lab cannot build {', '.join(fields)}; remove that, or use `uccl-bench sim`"
        )
    for name, limit in _LIMITS.items():
        if getattr(topology, name) > limit:
            raise UsageError(f"the lab has room for {limit} {name}, not {getattr(topology, name)}")


def namespace(node: str, kind: str = "net") -> Path:
    """The file of a node's namespace, where `ip netns exec` and nsenter find it."""
    return SCRATCH / f"{kind}ns" / node


def _enter(path: Path) -> None:
    with path.open("rb") as file:
        linux.setns(file.fileno())


@contextmanager
def inside(node: str) -> Iterator[None]:
    """Sockets and processes made in this block belong to `node`."""
    with open("/proc/thread-self/ns/net", "rb") as home:
        _enter(namespace(node))
        try:
            yield
        finally:
            linux.setns(home.fileno())


def move_to_host(host: int) -> None:
    """Moves this process for good to `host`, with that host's network, name and /sys."""
    for kind in ("net", "uts"):
        _enter(namespace(f"host{host}", kind))
    linux.unshare(linux.CLONE_NEWNS)
    with suppress(PermissionError):  # Some containers forbid this, and few programs read /sys.
        linux.mount("sysfs", "/sys", "sysfs", linux.MS_RESTRICTED)


def show_as_one_card(names: Iterable[str]) -> None:
    """Gives NICs a PCI card in the /sys of a process that has moved to its host.

    The plugin fuses no others. /sys then says nothing else about any interface.
    """
    folder = SCRATCH / f"card{os.getpid()}"
    for number, name in enumerate(names):
        function = folder / f"0000:00:00.{number}"
        function.mkdir(parents=True)
        (folder / "net" / name).mkdir(parents=True)
        (folder / "net" / name / "device").symlink_to(function)
    linux.mount(str(folder / "net"), "/sys/class/net", flags=linux.MS_BIND)


def run_tool(node: str, name: str, *arguments: str, lines: Iterable[str] = ()) -> None:
    with inside(node):
        done = subprocess.run(
            [tool(name), *arguments], input="\n".join(lines) + "\n", capture_output=True, text=True
        )
    if done.returncode:
        raise tool_failure(name, done.stderr)


def tool_failure(name: str, output: str) -> BenchError:
    return BenchError(
        f"{name} could not set up the fabric: {' '.join(output.split())} "
        "(if a kernel module is missing: `sudo modprobe -a veth sch_tbf nf_tables nft_numgen`)"
    )


class Fabric:
    def __init__(self, topology: Topology, seed: int) -> None:
        self.topology = topology
        self.hosts = [f"host{host}" for host in range(topology.hosts)]
        self.leaves = [f"leaf{leaf}" for leaf in range(topology.leaves)]
        self.spines = [f"spine{spine}" for spine in range(topology.spines)]
        self._rng = random.Random(seed)
        # For each node, its ports and the far end of each, by name. A switch names them by where
        # they lead.
        self._links: dict[str, dict[str, tuple[Port, Port]]] = {}

        for node in self.hosts + self.leaves + self.spines:
            self._add_node(node)
        self._add_links()
        for node in self._links:
            self._configure(node)
        if topology.rails == "isolated":
            self._isolate_rails()
        self.rehash()
        names = "".join(f"{host_address(h)} {name}\n" for h, name in enumerate(self.hosts))
        (SCRATCH / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        with suppress(FileNotFoundError):
            linux.mount(str(SCRATCH / "hosts"), "/etc/hosts", flags=linux.MS_BIND)

    def rehash(self) -> None:
        """Gives each leaf a new ECMP hash, drawn from the seed."""
        for leaf in self.leaves:
            hops = [self._links[leaf][spine][1].address for spine in self.spines]
            with inside(leaf):
                if HASH_SEED.exists():
                    HASH_SEED.write_text(str(self._rng.randrange(1, 2**32)))
                else:  # Before Linux 6.11 the hash is fixed, so shuffle the next hops instead.
                    hops *= _NEXT_HOPS_MAX // len(hops)
                    self._rng.shuffle(hops)
            route = "route replace 198.18.0.0/16" + "".join(f" nexthop via {hop}" for hop in hops)
            run_tool(leaf, "ip", "-batch", "-", lines=[route])

    def shaping(self, node: str, port: str, speed: float = 1.0) -> str:
        """The `tc` line that sets the rate and buffer of one port."""
        topology = self.topology
        limit = _HOST_QUEUE_BYTES if node in self.hosts else topology.buffer
        return (
            f"qdisc replace dev {port} root handle 1: tbf "
            f"rate {max(8, round(self._links[node][port][0].rate * speed))}bit "
            f"burst {topology.burst_bytes} limit {limit}"
        )

    def tell_planner(self, racks: bool) -> None:
        """Describes the fabric to the ranks' planner, because virtual NICs report a false speed.

        It sets UCCL_PY_TOPOLOGY, unless the user has. Without `racks`, all hosts are in one rack.
        """
        topology = self.topology
        leaves: dict[int, list[str]] = {}
        for host, name in enumerate(self.hosts):
            leaves.setdefault(topology.leaf_of(host) if racks else 0, []).append(name)
        document = {
            "version": 1,
            "rate": f"{topology.host_rate} bit/s",
            "uplink": f"{topology.rate * topology.spines} bit/s",
            "latency": _LATENCY,
            "racks": [{"hosts": hosts} for hosts in leaves.values()],
        }
        path = SCRATCH / "topology.yaml"
        path.write_text(json.dumps(document))
        os.environ.setdefault("UCCL_PY_TOPOLOGY", str(path))

    def _add_node(self, node: str) -> None:
        self._links[node] = {}
        linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWUTS)
        socket.sethostname(node)
        for kind in ("net", "uts"):
            path = namespace(node, kind)
            path.parent.mkdir(exist_ok=True)
            path.touch()
            linux.mount(f"/proc/thread-self/ns/{kind}", str(path), flags=linux.MS_BIND)
        settings = _EVERY_NODE if node in self.hosts else _EVERY_NODE | _SWITCH
        try:
            for name, value in settings.items():
                Path("/proc/sys/net", name).write_text(str(value))
        except FileNotFoundError as error:
            raise BenchError(
                f"the lab needs Linux 5.14 or later with multipath routing, but "
                f"{os.uname().release} has no {error.filename}"
            ) from None
        with suppress(FileNotFoundError):  # IPv6's own packets would show in the counters.
            Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")

    def _add_links(self) -> None:
        pairs = []
        for index, host in enumerate(self.hosts):
            for nic, name in enumerate(interfaces(self.topology.nic_count)):
                address, rate = IPv4Address(host_address(index, nic)), self.topology.nic_rates[nic]
                far = Port(self._leaf(index), leaf_port(index, nic), address + 1, rate)
                pairs.append((Port(host, name, address, rate), far))
        address, rate = IPv4Address("198.19.0.1"), self.topology.rate
        for leaf in self.leaves:
            for spine in self.spines:
                far = Port(spine, leaf, address + 1, rate)
                pairs.append((Port(leaf, spine, address, rate), far))
                address += 4

        def end(port: Port) -> str:
            return f"name {port.name} address {port.mac} mtu {self.topology.mtu} netns {port.node}"

        lines = [f"link add {end(near)} type veth peer {end(far)}" for near, far in pairs]
        run_tool(self.leaves[0], "ip", "-batch", "-", lines=lines)
        for near, far in pairs:
            self._links[near.node][near.name] = near, far
            self._links[far.node][far.name] = far, near

    def _configure(self, node: str) -> None:
        links = self._links[node]
        lines = ["link set lo up"]
        for near, far in links.values():
            lines += [
                f"address add {near.address}/30 dev {near.name}",
                f"link set dev {near.name} up",
                f"neighbour add {far.address} lladdr {far.mac} dev {near.name} nud permanent",
            ]
        if node in self.hosts:
            for nic, (name, (_, far)) in enumerate(links.items()):
                lines.append(f"route add 198.18.0.0/15 via {far.address} metric {nic}")
                # Otherwise switches would queue, and drop, 64 KB super-packets whole.
                run_tool(node, "ethtool", "-K", name, "tso", "off", "tx-udp-segmentation", "off")
        elif node in self.spines:
            for host in range(self.topology.hosts):
                leaf = links[self._leaf(host)][1]
                lines.append(f"route add 198.18.{host}.0/24 via {leaf.address}")
        run_tool(node, "ip", "-batch", "-", lines=lines)
        run_tool(node, "tc", "-batch", "-", lines=[self.shaping(node, port) for port in links])

    def _isolate_rails(self) -> None:
        """Has each leaf silently drop what a NIC sends to a NIC of another number."""
        for number, leaf in enumerate(self.leaves):
            lines = [
                "add table ip lab",
                "add chain ip lab rails { type filter hook forward priority 0; }",
            ]
            hosts = [h for h in range(self.topology.hosts) if self.topology.leaf_of(h) == number]
            for nic in range(self.topology.nic_count) if hosts else ():
                ports = ", ".join(f'"{leaf_port(host, nic)}"' for host in hosts)
                rail = ", ".join(host_address(host, nic) for host in range(self.topology.hosts))
                lines.append(
                    f"add rule ip lab rails iifname {{{ports}}} ip daddr != {{{rail}}} drop"
                )
            run_tool(leaf, "nft", "-f", "-", lines=lines)

    def _leaf(self, host: int) -> str:
        return self.leaves[self.topology.leaf_of(host)]
