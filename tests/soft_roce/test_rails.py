"""Two hosts with two NICs each, whose ranks rendezvous over loopback.

The fabric's leaves are the rails: rxe_h0 and rxe_h1 are one host's NICs, and rxe_h2 and rxe_h3 the
other's. Ranks are threads, because starting a process is slow under emulation.
"""

import contextlib
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import uccl_py
from nccl.contract import connections
from soft_roce.rig import (
    TIMEOUT,
    TOOLS,
    eventually,
    kernel_queue_pairs,
    only_peer,
    open_flow,
    rc_qp_numbers,
    shell,
    transfer,
)
from support.marks import slow
from support.ranks import reserved_port
from uccl_bench.doctor import host, probes
from uccl_bench.doctor import links as doctor
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import Handle, Net, NetError

pytestmark = [pytest.mark.soft_roce, pytest.mark.usefixtures("rails")]
on_each_wire = pytest.mark.parametrize("wire", ["ud", "direct"])
HOSTS = ("=rxe_h0,rxe_h1", "=rxe_h2,rxe_h3")
NICS = [f"rxe_h{index}" for index in range(4)]
COUNT = 50_000


@pytest.fixture(scope="module")
def rails(guest):
    shell(f"{TOOLS}/fabric up --hosts 4 --rate 1000")
    yield
    shell(f"{TOOLS}/fabric down")


def ip(*lines, namespace=None):
    within = ["-n", namespace] if namespace else []
    subprocess.run(["ip", *within, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@contextlib.contextmanager
def changed(namespace, change, undo):
    ip(change, namespace=namespace)
    try:
        yield
    finally:
        ip(undo, namespace=namespace)


@pytest.fixture
def isolated():
    """What crosses from one rail to the other vanishes, with no error to the sender."""
    with changed("leaf0", "rule add to 10.1.0.0/16 blackhole", "rule delete to 10.1.0.0/16"):
        yield


def bytes_sent(interface):
    return int(Path("/sys/class/net", interface, "statistics/tx_bytes").read_text())


def run_communicators(*layouts, **settings):
    """Runs one communicator for each list of (host, local rank). Returns the ranks' devices."""

    def rank(layout, port, index):
        on, local_rank = layout[index]
        with uccl_py.Communicator(
            index, len(layout), port=port, local_rank=local_rank, hca=HOSTS[on], paths=2, **settings
        ) as comm:
            assert (comm.all_reduce(np.ones(COUNT)) == len(layout)).all()
            return comm.stats()["device"]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        ports = [stack.enter_context(reserved_port()) for _ in layouts]
        ranks = [
            [pool.submit(rank, layout, port, index) for index in range(len(layout))]
            for layout, port in zip(layouts, ports, strict=True)
        ]
        return [[each.result() for each in layout] for layout in ranks]


@on_each_wire
@pytest.mark.usefixtures("isolated")
def test_job__runs_on_both_rails(wire):
    before = {name: bytes_sent(name) for name in ("lo", *NICS)}
    devices = run_communicators([(0, 0), (1, 0)], [(0, 1), (1, 1)], wire=wire)
    sent = {name: bytes_sent(name) - then for name, then in before.items()}
    assert devices == [["rxe_h0", "rxe_h2"], ["rxe_h1", "rxe_h3"]]
    assert sent.pop("lo") < COUNT
    assert min(sent.values()) >= 8 * COUNT


@on_each_wire
@pytest.mark.usefixtures("isolated")
def test_job__a_communicator_that_spans_rails_moves_to_one(wire, capfd):
    everyone = [(0, 0), (0, 1), (1, 0), (1, 1)]
    (devices,) = run_communicators(everyone, wire=wire, connect_timeout=8)
    assert devices == ["rxe_h0", "rxe_h0", "rxe_h2", "rxe_h2"]
    assert capfd.readouterr().err.count("share the rail of rank 0's rxe_h0") == 1


@on_each_wire
@pytest.mark.usefixtures("isolated")
def test_plugin__uses_both_rails_and_names_a_connection_across_them(wire, monkeypatch):
    settings = {"WIRE": wire, "HCA": "rxe_h", "CONNECT_TIMEOUT": "2", "PATHS": "2"}
    settings["FAILOVER"] = "off"  # or a spare on the other rail would make the connection
    for name, value in settings.items():
        monkeypatch.setenv(f"UCCL_PY_{name}", value)
    with contextlib.ExitStack() as stack:
        net = Net(Library(uccl_py.plugin_path()).table)
        stack.callback(net.finalize)
        names = [net.properties(index).fields["name"] for index in range(net.devices())]
        assert names == [f"ucclpy-{name}" for name in NICS]

        def connect(source, target):
            listener, handle = net.listen(target)
            copy = Handle(handle)
            sender = connections.until(lambda: net.connect(copy, source))
            receiver = connections.until(lambda: net.accept(listener))
            return connections.End(net, sender, True, 1 << 17), connections.End(
                net, receiver, False, 1 << 17
            )

        for rail in (0, 1):
            assert kernel_queue_pairs(NICS[rail]) == [], "engines start on first use"
            connections.carry(*connect(rail, rail + 2), os.urandom(COUNT))
        with pytest.raises(NetError, match=r"rxe_h3 \(seen from .*/rxe_h0\).*NCCL_CROSS_NIC=0"):
            connect(0, 3)


def test_gid__a_wrong_index_is_named(engine):
    """GID 0 is link-local, so it works with no other, and never across a router."""
    wrong = engine("rxe_h0", gid_index=0, connect_timeout=0.5, paths=1)
    for other in (engine("rxe_h1", paths=1), engine("rxe_h1", gid_index=0, paths=1)):
        with pytest.raises(uccl_py.Error, match="UCCL_PY_GID_INDEX"):
            open_flow(wrong, other)


@on_each_wire
def test_mtu__a_switch_with_a_smaller_one_is_named_and_the_remedy_works(wire):
    def send(**settings):
        with (
            uccl_py.Endpoint(wire, "rxe_h0", paths=2, **settings) as sender,
            uccl_py.Endpoint(wire, "rxe_h2", paths=2) as receiver,
        ):
            out, into = open_flow(sender, receiver)
            buffer = bytearray(COUNT)
            request = into.irecv(buffer)
            assert out.send(b"x" * COUNT, timeout=TIMEOUT) == request.wait(TIMEOUT)
            assert buffer == b"x" * COUNT

    with changed("leaf0", "link set host2 mtu 1500", "link set host2 mtu 4200"):
        with pytest.raises(uccl_py.PeerError, match=r"drops large packets.*UCCL_PY_MTU"):
            send(peer_timeout=1.5, connect_timeout=TIMEOUT)
        send(mtu=1500)
    ip("route flush cache")  # or the kernel keeps the smaller MTU for ten minutes


def test_bond__every_member_carries_traffic(engine):
    members = ("member0", "member1")
    ip(
        "link add lag mtu 4200 type bond mode balance-xor xmit_hash_policy layer3+4",
        "link add far netns leaf0 mtu 4200 type bond mode balance-xor",
        *(f"link add {name} mtu 4200 type veth peer name {name} netns leaf0" for name in members),
        *(f"link set {name} master lag" for name in members),
        "link set lag up",
        "address add 10.0.9.1/24 dev lag",
        *(f"address add 10.0.9.{index}/24 dev lag" for index in range(2, 18)),
        "route add default via 10.0.9.254 table 109",
        "rule add priority 11 iif lag lookup local",
        "rule add priority 21 from 10.0.9.0/24 lookup 109",
    )
    try:
        enslave = [f"link set {name} master far" for name in members]
        ip(*enslave, "link set far up", "address add 10.0.9.254/24 dev far", namespace="leaf0")
        Path("/proc/sys/net/ipv4/conf/lag/accept_local").write_text("1")
        shell("rdma link add lag type rxe netdev lag")
        (device,) = eventually(lambda: [d for d in uccl_py.devices(hca="lag") if not d.problem])
        assert device.speed_mbps == 2 * int(Path("/sys/class/net/member0/speed").read_text())
        sender = engine("lag", paths=16)
        transfer(open_flow(sender, engine("rxe_h2", paths=1)), 1 << 19)
        assert sender.stats()["queue_pairs"] == 17, "though its GIDs alone could spray"
        assert min(map(bytes_sent, members)) > 8_000
        sender.close()
    finally:
        shell("rdma link delete lag")
        ip("rule delete priority 11", "rule delete priority 21", "link delete lag")
        ip(*(f"link delete {name}" for name in members))


# ---- Striping and failover


@contextlib.contextmanager
def cut(host, how):
    """Cuts a NIC off at its switch. Unless the link goes down, the NIC is not told."""
    leaf, port = f"leaf{host % 2}", f"host{host}"
    if how == "down":
        change, undo = (f"link set {port} {state}" for state in ("down", "up"))
    else:
        ends = (f"iif {port}", f"to 10.{host % 2}.{host}.1")
        change, undo = (
            "\n".join(f"rule {verb} {end} blackhole" for end in ends) for verb in ("add", "delete")
        )
    with changed(leaf, change, undo):
        yield


class Job:
    """A rank on each host, which makes one AllReduce after another and checks them."""

    def __init__(self, wire, device):
        self.wire, self.device, self.calls = wire, device, 0
        self.comms, self.ending = [None, None], False

    def rank(self, index, port):
        settings = {"wire": self.wire, "device": self.device, "hca": HOSTS[index], "paths": 2}
        with uccl_py.Communicator(index, 2, port=port, **settings) as comm:
            self.comms[index] = comm
            for call in itertools.count():
                values = np.arange(COUNT) + call
                total = comm.all_reduce(np.append(values * (1 + index), self.ending))
                assert np.array_equal(total[:-1], 3 * values)
                self.calls = call
                if total[-1]:
                    return

    @contextlib.contextmanager
    def running(self):
        with reserved_port() as port, ThreadPoolExecutor(2) as pool:
            self.ranks = [pool.submit(self.rank, index, port) for index in range(2)]
            try:
                self.reach(lambda: all(self.comms))
                yield self
            finally:
                self.ending = True
                for rank in self.ranks:
                    rank.result()

    def reach(self, condition):
        """Waits for the condition, and then for a whole call that starts after it."""
        eventually(lambda: any(rank.done() for rank in self.ranks) or condition())
        calls = self.calls
        eventually(lambda: any(rank.done() for rank in self.ranks) or self.calls > calls + 1)
        assert not any(rank.done() for rank in self.ranks)

    def routes(self):
        """Each rank's routes, as the numbers of their NICs."""
        return [
            sorted(
                (NICS.index(route["device"]), int(route["address"].split(".")[2]))
                for route in only_peer(comm)["routes"]
            )
            for comm in self.comms
        ]

    def uses(self, nic):
        return any(nic in route for routes in self.routes() for route in routes)


def spares_have_rc_qps():
    return any(map(rc_qp_numbers, NICS[1::2]))


@on_each_wire
@pytest.mark.parametrize("apart", [False, True], ids=["joined", "isolated"])
def test_striping__uses_both_nics_and_outlives_one(wire, apart, request):
    if apart:
        request.getfixturevalue("isolated")
    both = [[(0, 2), (1, 3)], [(2, 0), (3, 1)]]
    with Job(wire, "all").running() as job:
        job.reach(lambda: job.routes() == both)
        with cut(0, "silent"):
            job.reach(lambda: not job.uses(0))
        job.reach(lambda: job.routes() == both)
        before = {name: bytes_sent(name) for name in NICS}
        job.reach(lambda: all(bytes_sent(name) > then + COUNT for name, then in before.items()))


@on_each_wire
def test_failover__from_either_end_or_both_and_back(wire):
    usual = [[(0, 2)], [(2, 0)]]
    with Job(wire, 0).running() as job:
        assert job.routes() == usual
        assert not spares_have_rc_qps()
        for nics, how in [([0], "silent"), ([2], "down"), ([0, 2], "silent")]:
            with contextlib.ExitStack() as stack:
                for nic in nics:
                    stack.enter_context(cut(nic, how))
                job.reach(lambda nics=nics: not any(map(job.uses, nics)))
            job.reach(lambda: job.routes() == usual)
        job.reach(lambda: not spares_have_rc_qps())


# ---- uccl-bench doctor


def test_doctor__this_host(add_device, monkeypatch):
    add_device("unplugged", "203.0.113.1/24")
    add_device("narrow", "198.51.100.1/24", mtu=1500)
    shell("ip link set unplugged down")
    monkeypatch.setenv("NCCL_IB_HCA", "unplugged,narrow")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "0")
    facts, findings = host.examine(TIMEOUT)
    assert (facts["wire"], facts["nccl"]["starts"]) == ("ud", True)
    faults = {each.check: f"{each.message}: {each.fix}" for each in findings if each.level != "ok"}
    assert faults.keys() == {"device", "gid", "mtu"}
    assert "unplugged:1 is down: check its link" in faults["device"]
    assert "GID 0 of narrow:1 is link-local, and cannot be routed: unset" in faults["gid"]
    assert "verbs MTU of 1024" in faults["mtu"]


@pytest.mark.parametrize("wire", ["ud", *slow("direct")])
def test_doctor__a_small_mtu_and_dead_spines_between_hosts(wire):
    def local(name):
        def opener(**settings):
            return uccl_py.Endpoint(wire, hca=f"={name}", **probes.own_engine(**settings))

        endpoint = stack.enter_context(opener())
        handle = probes.Responder(endpoint).handle.hex()
        nic = doctor.Nic("host", name, wire, endpoint.stats()["address"], 4096, handle)
        return doctor.LocalNic(nic, endpoint, opener)

    with contextlib.ExitStack() as stack:
        narrow = ("link set host1 mtu 2500", "link set host1 mtu 4200")
        stack.enter_context(changed("leaf1", *narrow))
        for spine in ("spine0", "spine1"):
            dead = ("route add blackhole 10.1.1.1", "route delete 10.1.1.1")
            stack.enter_context(changed(spine, *dead))
        options = doctor.Options(paths=12, wait=2, engines=12)
        (link,), findings = doctor.examine([local("rxe_h0")], [local("rxe_h1").nic], options)
    assert (link.reachable, link.largest_mtu) == (True, 2048)
    assert 0 < link.path_seconds.count(None) < 12
    text = "\n".join(f"{each.level} {each.message}: {each.fix}" for each in findings)
    assert "at least 4200, or set UCCL_PY_MTU=2048" in text
    assert "of 12 sampled paths from host/rxe_h0 to host/rxe_h1 are dead" in text
