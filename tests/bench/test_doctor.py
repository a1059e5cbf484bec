"""`uccl-bench doctor` on loopback, and between two hosts of the lab's fabric."""

import json
import os
import re
import subprocess

import pytest

from bench.command import COMMAND, bench, bench_json
from formats.kept import assert_same_fields, kept
from support.cluster import HEAD, add_rails, in_cluster, ip, on_hosts
from support.fake_verbs import FakeVerbs
from support.ranks import TIMEOUT, Child, reserved_port
from uccl_bench import launch
from uccl_bench.doctor import host, links, main, nccl, probes
from uccl_bench.doctor.findings import Finding, Report
from uccl_bench.lab.fabric import run_tool
from uccl_bench.nccl.env import tuner_variables, variables
from uccl_py import Device, plugin_path, tuner_path
from uccl_py._bootstrap.job import Job

UDP = {"UCCL_PY_WIRE": "udp"}


@pytest.fixture
def conf(tmp_path, monkeypatch):
    """Writes these lines as NCCL's conf file."""
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return lambda *lines: (tmp_path / "nccl.conf").write_text("\n".join(lines) + "\n")


def found(report, check, level):
    """The text of each such finding."""
    chosen = [f for f in report["findings"] if (f["check"], f["level"]) == (check, level)]
    assert all(finding["fix"] for finding in chosen if level != "ok")
    return [f"{finding['message']}: {finding['fix']}" for finding in chosen]


def examined(paths=0, wait=1.0, environments=({}, {})):
    def body(rank):
        os.environ.update(environments[rank])
        job = Job(rank, 2, None, HEAD)
        return json.loads(main.examine_job(job, paths, wait, TIMEOUT, lambda: None).to_json())

    first, second = on_hosts([0, 1], body)
    assert first["findings"] == second["findings"]
    return first


# ---- One host


def test_alone__text_and_json_of_a_healthy_host(tmp_path):
    env = UDP | variables(plugin_path(), "", by_name=False)
    report, done = bench_json(tmp_path, "doctor", "--wait", 30, env=env)
    assert (report["format"], report["hosts"][0]["wire"], report["links"]) == (1, "udp", [])
    assert re.search(r"^ok +device +lo: 127.0.0.1, MTU 65536", done.stdout, re.MULTILINE)
    assert re.search(r"^ok +plugin +it starts, and NCCL will use it", done.stdout, re.MULTILINE)
    assert "WIRE=udp (UCCL_PY_WIRE" in found(report, "settings", "ok")[0]


@pytest.mark.skipif(os.path.exists("/sys/class/infiniband"), reason="needs a host without RDMA")
def test_alone__warnings_fail_only_when_strict():
    done = bench("doctor", "--strict", "--json", "--wait", 30, status=1)
    report = json.loads(done.stdout)
    assert report["status"] == "warning"
    assert "no RDMA device" in found(report, "wire", "warning")[0]
    assert "UCCL_PY_WIRE=udp" in found(report, "plugin", "warning")[0]


@pytest.mark.parametrize(
    ("env", "check", "level", "text"),
    [
        ({"UCCL_PY_TC": "many"}, "settings", "error", "UCCL_PY_TC"),
        ({"UCCL_PY_IFNAME": "absent"}, "wire", "error", "no network interface"),
        ({"UCCL_PY_TUNER_POLICY": "/absent.policy"}, "tuner", "error", "/absent.policy"),
        ({"NCCL_NET_PLUGIN": "/absent.so"}, "plugin", "error", "cannot load /absent.so"),
        ({"NCCL_NET_PLUGIN": plugin_path()}, "plugin", "warning", "without NCCL_NET"),
        ({"NCCL_NET_PLUGIN": plugin_path(), "NCCL_NET": "IB"}, "plugin", "error", "NCCL_NET=IB"),
    ],
)
def test_alone__faults_are_named_with_a_fix(env, check, level, text):
    def examine():
        os.environ.update(UDP | env)
        return host.examine(TIMEOUT)[1]

    with Child(examine) as child:
        (finding,) = [each for each in child.result() if each.check == check]
    assert finding.level == level
    assert text in finding.message
    assert finding.message.count("(") == finding.message.count(")")
    assert finding.fix


@pytest.mark.parametrize(
    ("lines", "selected", "level", "text"),
    [
        ("NCCL_NET_PLUGIN={ours} NCCL_NET=ucclpy", True, "ok", "NCCL will use it"),
        ("NCCL_NET_PLUGIN=absent,{ours} NCCL_NET=UCCLpy", True, "ok", "NCCL will use it"),
        ("NCCL_NET_PLUGIN={ours} NCCL_NET=Socket", False, "error", "NCCL_NET=Socket keeps"),
        ("NCCL_NET_PLUGIN=none", False, "ok", "only after"),
        ("NCCL_NET_PLUGIN=socket", False, "error", "cannot load libnccl-net-socket.so"),
        ("NCCL_NET=UCCLpy", False, "error", "NCCL would not load it"),
    ],
)
def test_plugin__is_chosen_as_by_nccl_from_its_conf_file(conf, lines, selected, level, text):
    conf(*lines.format(ours=plugin_path()).split())
    chosen, finding = nccl._selection()
    assert (chosen is not None, finding.level) == (selected, level)
    assert text in finding.message


def test_tuner__counts_only_if_it_loads_and_has_a_policy(conf, tmp_path):
    policy = tmp_path / "a.policy"
    policy.write_text("version 1")
    conf(f"NCCL_TUNER_PLUGIN={tuner_path()}")
    assert [each.level for each in nccl._tuner(str(policy))[1] + nccl._tuner("")[1]] == [
        "ok",
        "error",
    ]
    conf("NCCL_TUNER_PLUGIN=/absent/libnccl-tuner-ucclpy.so")
    digest, (finding,) = nccl._tuner(str(policy))
    assert (digest, finding.level) == (None, "warning")


@pytest.mark.parametrize(("code", "warns"), [(22803, 0), (22807, 1), (22903, 1), (22907, 0)])
def test_nccl__releases_that_lose_gin_to_the_plugin(monkeypatch, tmp_path, code, warns):
    library = tmp_path / "libnccl.so.2"
    source = f"int ncclGetVersion(int* code) {{ *code = {code}; return 0; }}"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source.encode(), check=True)
    monkeypatch.setattr(nccl, "find_library", lambda: library)
    assert sum(str(library) in each.message for each in nccl._releases()) == warns


@pytest.mark.parametrize(
    ("forced", "ours", "fix"),
    [
        ("", -1, None),
        ("Global tclass=106", -1, "set UCCL_PY_TC=106"),
        ("Global tclass=106", 104, None),  # the same DSCP
        ("Global tclass=106", 160, "set UCCL_PY_TC=106"),
        ("Global tclass=0", -1, None),
    ],
)
def test_device__a_traffic_class_that_its_driver_forces(monkeypatch, tmp_path, forced, ours, fix):
    file = tmp_path / "mlx5_0/tc/1/traffic_class"
    file.parent.mkdir(parents=True)
    file.write_text(forced + "\n")
    monkeypatch.setattr(host, "_RDMA_DEVICES", tmp_path)
    findings = host._traffic_class(Device("direct", "mlx5_0", 1), "mlx5_0:1", {"tc": ours})
    assert [each.fix for each in findings] == [fix] * bool(fix)


# ---- Between hosts


def launched(*environments):
    """The exit status and output of rank 0. The other ranks print nothing, and end likewise."""
    with reserved_port() as port:
        shared = os.environ | launch.job_environment("127.0.0.1", port, "lo")
        ranks = [
            subprocess.Popen(
                [COMMAND, "doctor", "--paths", "2", "--wait", "30"],
                env=shared | own | launch.rank_environment(rank, [0, 0]),
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, own in enumerate(environments)
        ]
        text, nothing = [rank.communicate(timeout=TIMEOUT)[0] for rank in ranks]
    assert (ranks[1].returncode, nothing) == (ranks[0].returncode, "")
    print(text)
    return ranks[0].returncode, text


def test_launcher__two_rails_of_rdma_nics(tmp_path):
    net = FakeVerbs(tmp_path, nics=4)
    status, text = launched(
        net.environment() | {"NCCL_IB_HCA": "fake0,fake1"},
        net.environment() | {"NCCL_IB_HCA": "fake2,fake3"},
    )
    assert status == 0
    assert re.search(r"ok +wire +direct, because there is an RDMA NIC", text)
    assert re.search(r"ok +device +fake1:1: GID 1 .*MTU 4096, 400 Gbit/s", text)
    assert re.search(r"ok +mtu +full packets.* from .*/fake1 to .*/fake3", text)
    assert re.search(r"ok +rails +every NIC reaches every NIC", text)
    assert re.search(r"ok +failover +\S+/fake1 took over from \S+/fake0 towards \S+/fake2", text)
    assert min(nic.requests for nic in net.nics) > 0


def test_launcher__nics_without_shared_receive_queues_or_paths(tmp_path):
    net = FakeVerbs(tmp_path, nics=2, profile="ionic")
    _, text = launched(*(net.environment() | {"NCCL_IB_HCA": f"fake{i}"} for i in (0, 1)))
    assert re.search(r"warning +wire +ud, .* because fake0 has no shared receive queues", text)
    assert re.search(r"ok +paths +none of 1 sampled", text)


def test_launcher__every_rank_fails_on_a_difference(tmp_path):
    policy, dumps = tmp_path / "a.policy", tmp_path / "dumps"
    policy.write_text("version 1")
    status, text = launched(
        UDP | variables(plugin_path(), "", by_name=False) | tuner_variables(policy, by_name=False),
        UDP | {"NCCL_IB_TC": "96", "UCCL_PY_DUMP_DIR": str(dumps)},
    )
    assert status == 1
    assert re.search(r"error +agreement +the tuner's policy differs: \w{16} on .*; none on", text)
    assert "DUMP_DIR differs" not in text
    assert list(dumps.glob("*")) == []
    assert re.search(r"error +agreement +NCCL's network differs: .*\n +fix: .*env", text)
    assert re.search(r"warning +agreement +UCCL_PY_TC differs: -1 on .*; 96 on", text)
    assert re.search(r"ok +mtu +full packets", text)


def test_fabric__a_dead_and_a_slow_spine():
    def experiment(fabric):
        ip("spine0", "route replace blackhole 198.18.1.1")
        run_tool("spine1", "tc", "-batch", "-", lines=[fabric.shaping("spine1", "leaf0", 0.02)])
        return examined(paths=32, wait=0.7)

    report = in_cluster(experiment)
    assert report["status"] == "warning"
    warnings = "\n".join(found(report, "paths", "warning"))
    assert re.search(r"of 32 sampled paths from host0/eth0 to host1/eth0 are dead", warnings)
    assert re.search(r"from host1/eth0 to host0/eth0 are up to \d+ times slower", warnings)
    assert 0 < report["links"][0]["path_seconds"].count(None) < 24
    assert_same_fields(kept("results/doctor.json"), report, fixed={"format", "reachable"})


def test_fabric__a_dead_spine_is_found_within_a_range_of_ports():
    def experiment(fabric):
        ip("spine0", "route replace blackhole 198.18.1.1")
        ports = {"UCCL_PY_PORT_RANGE": "20000-20199"}
        return examined(paths=32, wait=0.4, environments=(ports, ports))

    assert 0 < in_cluster(experiment)["links"][0]["path_seconds"].count(None) < 24


def test_fabric__a_range_that_suffices_for_a_job_suffices_for_the_probes():
    ports = {"UCCL_PY_PORT_RANGE": "20000-20009"}
    report = in_cluster(lambda fabric: examined(paths=16, environments=(ports, ports)))
    assert found(report, "paths", "error") == []
    assert [len(link["path_seconds"]) for link in report["links"]] == [5, 5]


def test_fabric__a_switch_with_a_smaller_mtu():
    def experiment(fabric):
        ip("leaf1", "link set host1 mtu 1500")
        return examined(wait=0.7)

    report = in_cluster(experiment)
    assert report["status"] == "error"
    # That is 11 times 128 bytes of payload, and the headers. 128 more would exceed 1500.
    assert [link["largest_mtu"] for link in report["links"]] == [1482, 1482]
    assert all("UCCL_PY_MTU=1482" in text for text in found(report, "mtu", "error"))


def test_rails__isolated_and_then_one_lost():
    def experiment(fabric):
        add_rails(isolated=True)
        isolated = examined(wait=0.7, environments=({"NCCL_CROSS_NIC": "0"}, {}))
        ip("host1", "address flush dev rail0")
        return isolated, examined(wait=0.7)

    isolated, lacking = in_cluster(experiment)
    assert [link["reachable"] for link in isolated["links"]] == [True] * 4
    assert len(found(isolated, "rails", "ok")) == 1
    spares = " ".join(found(isolated, "failover", "ok"))
    assert "rail1 would take over from rail0" in spares
    assert "host0/rail0 took over from host0/rail1 towards host1/rail1" in spares
    assert not found(isolated, "failover", "warning")
    assert "set NCCL_CROSS_NIC=0" in found(isolated, "rails", "warning")[0]

    (unreachable,) = found(lacking, "reach", "error")
    assert unreachable.startswith("host0/rail0 (10.0.0.1) cannot reach host1/rail1")
    assert "host1/rail1 reaches host0/rail1: None" in found(lacking, "reach", "ok")
    (stranded,) = found(lacking, "failover", "warning")
    assert "host0/rail0 would take over from host0/rail1, but reaches neither" in stranded
    assert "NICs differs: 2 on host0; 1 on host1" in found(lacking, "agreement", "warning")[0]


def test_rails__one_gap_is_named_and_not_blamed_on_all(conf):
    assert "some rails do not reach others (a/0 to b/1)" in links._rails(["a/0 to b/1"], 2).message
    conf("NCCL_CROSS_NIC=0")
    assert links._rails(["a/0 to b/1"], 2).level == "ok"


def test_slow_paths__stand_out_from_the_best_quarter():
    assert probes.slowdowns([0.01, 0.012, None, 0.02, 0.1]) == [pytest.approx(0.1 / 0.012)]
    assert probes.slowdowns([1e-4, 1e-4, 1e-4, 1e-3]) == probes.slowdowns([None]) == []


@pytest.mark.parametrize(
    ("level", "statuses"), [("ok", [0, 0]), ("warning", [0, 1]), ("error", [1, 1])]
)
def test_report__exit_status_and_printable_text(level, statuses):
    report = Report([{"name": "node\x1b[2J"}], [Finding("ok", "a", ""), Finding(level, "b", "")])
    assert [report.exit_status(strict) for strict in (False, True)] == statuses
    assert "on node?[2J" in report.to_text()
