"""Each scenario, small. These assert on data and counters, never on speed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from bench.command import bench, bench_json, eventually, result_lines, running, with_patch
from support.marks import slow
from uccl_bench import transports
from uccl_bench.scenario import load

MIB = 2**20
# Slow links leave the CPU idle, and make the run outlast a timed fault.
SMALL = ("--seeds", 1, "--size", "1M", "--rate", "25Mbit", "-T", 60)
TINY = ("--seeds", 1, "--size", "1M", "--hosts", 4, "-T", 60)
HAVE_OWN_TESTS = {"beside-cubic", "collision", "racks", "two-nics", "unequal-nics", "dead-nic"}


def lab(folder, *arguments, **options):
    document, _ = bench_json(folder, "lab", *arguments, **options)
    assert (document["format"], document["evidence"]) == (1, "lab")
    return {run["transport"]: run for run in document["runs"]}


def spine_shares(run):
    totals = [series[-1] for series in run["timeline"]["spine_bytes"]]
    return [total / sum(totals) for total in totals]


def resent(run):
    return run["counters"]["chunks_resent"]


@pytest.mark.parametrize("name", sorted(set(load.builtin_names()) - HAVE_OWN_TESTS))
def test_scenario__delivers_every_byte(tmp_path, name):
    smaller = ("--size", "512K") if "incast" in name else ()
    run = lab(tmp_path, name, *SMALL, *smaller)["uccl-py"]
    assert (run["error"], run["wrong"]) == (None, 0)
    assert 0 < run["fraction_of_ideal"] < 1.05  # more would mean that links are not shaped
    assert run["counters"]["chunks_sent"] >= 7 * 2**19 // 9000
    assert min(spine_shares(run)) > 0
    assert len(run["rank_seconds"]) == (11 if name == "incast-processes" else 8)
    if name in ("loss", "dead-spine"):
        assert resent(run) > 0
    if name == "dead-spine":
        dead, *alive = run["timeline"]["spine_bytes"]
        assert dead[-1] == dead[-2]
        assert max(series[-1] for series in alive) > dead[-1]
    if name == "urgent":
        assert run["urgent_slowdown"] > 0
    if name == "slow-spine":
        quarter = 2 * 25e6 / 8 / 4 * run["timeline"]["seconds"][-1]
        assert run["timeline"]["spine_bytes"][0][-1] < 1.1 * quarter + 100_000


def test_collision__one_spine_unless_sprayed(tmp_path):
    runs = lab(tmp_path, "collision", *TINY, "--spines", 2, "-t", "uccl-py,tcp-1", "--ablate")
    assert list(runs) == ["uccl-py", "tcp-1", *transports.ABLATIONS]
    assert [run["wrong"] for run in runs.values()] == [0] * 5
    assert max(spine_shares(runs["uccl-py"])) < 0.9
    assert max(spine_shares(runs["tcp-1"])) > 0.9
    assert max(spine_shares(runs["uccl-py-no-spraying"])) > 0.9


def test_racks__a_ring_that_knows_them_crosses_a_quarter_as_often(tmp_path):
    runs = lab(tmp_path, "racks", *SMALL, "--size", "256K", "-t", "uccl-py,uccl-py-no-racks")
    assert [run["wrong"] for run in runs.values()] == [0, 0]
    with_racks, without_racks = (run["timeline"]["spine_bytes"][0][-1] for run in runs.values())
    assert without_racks > 3 * with_racks


# The machine's own controller may be CUBIC too, so the lab's hosts get another.
NOTE_THE_CONTROLLER = """
import os, socket
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from uccl_bench.transports.tcp import Tcp
real = Tcp._connect
def connect(self, *peer):
    with open("/proc/sys/net/ipv4/tcp_congestion_control", "w") as default:
        default.write("reno")
    sock = real(self, *peer)
    os.write(2, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16))
    return sock
Tcp._connect = connect
"""


def test_jobs__share_a_link_with_cubic(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text(load.find("beside-cubic").read_text().replace("64 MiB", "1 MiB"))
    env = with_patch(tmp_path, NOTE_THE_CONTROLLER)
    document, done = bench_json(tmp_path, "lab", path, *SMALL, env=env)
    (run,) = document["runs"]
    assert "cubic" in done.stderr
    assert (run["error"], run["wrong"]) == (None, 0)
    assert run["timeline"]["spine_bytes"][0][-1] > 2 * MIB
    assert max(run["seconds"], *run["job_seconds"]) > 1.9 * document["ideal_seconds"]
    assert len(run["job_shares"]) == 2
    assert 0 < sum(run["job_shares"]) < 1.05


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("workload: {pattern: allreduce, size: 1M}", "only on the links"),
        ("workload: {pattern: permutation, size: 1M, hosts: [0, 1]}", "jobs[0].workload.hosts"),
        ("transport: nccl-1qp, workload: {pattern: incast, size: 1M}", "no transport is called"),
    ],
)
def test_jobs__that_the_lab_cannot_run(tmp_path, job, message):
    path = tmp_path / "jobs.yaml"
    path.write_text(f"version: 1\nworkload: {{pattern: incast, size: 1M}}\njobs: [{{{job}}}]\n")
    assert message in bench("lab", path, status=2).stderr


def test_incast__switches_drop_what_they_cannot_hold(tmp_path):
    run = lab(tmp_path, "incast", *TINY, "--size", "256K", "--buffer", "32K", "-t", "tcp-16")
    assert run["tcp-16"]["switch_drops"] > 0
    assert run["tcp-16"]["wrong"] == 0


@pytest.mark.parametrize("name", ["allreduce", *slow("alltoall", "permutation")])
def test_compare__every_installed_peer_delivers(tmp_path, name):
    runs = lab(tmp_path, name, *TINY, "--buffer", "4M", "--compare")
    peers = [peer for peer, kind in transports.PEERS.items() if not kind.missing()]
    assert list(runs) == ["uccl-py", "uccl-py-plugin", *peers]
    for run in runs.values():
        assert (run["error"], run["wrong"]) == (None, 0), run["transport"]
        assert sum(series[-1] for series in run["timeline"]["spine_bytes"]) > 2 * MIB


def test_faults__a_flap_is_waited_out_and_seen_as_a_stall(tmp_path):
    path = tmp_path / "flap.yaml"
    path.write_text(
        "version: 1\nworkload: {pattern: permutation, size: 1M}\n"
        "faults: [{kind: blackhole, spine: all, until: 1 s}]\n"
    )
    run = lab(tmp_path, path, *TINY)["uccl-py"]
    assert run["wrong"] == 0
    assert run["seconds"] > 1
    assert run["longest_stall_seconds"] > 0.3


def test_faults__a_peer_that_never_finishes_is_a_result(tmp_path):
    path = tmp_path / "dead.yaml"
    faults = ", ".join(f"{{kind: blackhole, spine: {spine}}}" for spine in range(3))
    path.write_text(
        f"version: 1\nworkload: {{pattern: permutation, size: 64K}}\nfaults: [{faults}]"
    )
    document, done = bench_json(tmp_path, "lab", path, "--seeds", 1, "-T", 1, "-t", "tcp-1")
    (run,) = document["runs"]
    assert (run["seconds"], run["fraction_of_ideal"], run["wrong"]) == (None, 0, None)
    assert "tcp-1 failed (seed 1): nothing arrived for 1 s" in done.stdout


CORRUPT_ONE_BYTE = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from uccl_bench.transports.engine import Engine
real = Engine.exchange
def corrupt(self, sends, receives):
    run = real(self, sends, receives)
    def run_and_corrupt():
        run()
        for data in receives.values():
            data[1000] ^= 1
    return run_and_corrupt
Engine.exchange = corrupt
"""


def test_check__fails_on_wrong_data(tmp_path):
    env = with_patch(tmp_path, CORRUPT_ONE_BYTE)
    assert lab(tmp_path, "incast", *TINY, env=env, status=1)["uccl-py"]["wrong"] == 3


def test_collision__on_a_kernel_without_a_hash_seed(tmp_path):
    patch = "from uccl_bench.lab import fabric\nfabric.HASH_SEED /= 'absent'"
    env = with_patch(tmp_path, patch)
    runs = lab(tmp_path, "collision", *TINY, "--spines", 2, "-t", "tcp-1", env=env)
    assert max(spine_shares(runs["tcp-1"])) > 0.9


def test_exec__runs_a_job_on_every_host():
    job = sys.executable, "-m", "uccl_bench", "all_reduce", "-b", "1M", "-e", "1M", "-n", 1
    done = bench("lab", "exec", "--hosts", 3, "--", *job)
    assert "Using the udp wire (lab)" in done.stdout
    assert all(f"on host{host} device eth0" in done.stdout for host in range(3))
    assert result_lines(done)[0][8] == "0"
    assert "the spines carried" in done.stderr


@pytest.mark.parametrize("by_config", [False, True])
def test_run__tells_its_ranks_the_link_rate(tmp_path, by_config):
    patch = (
        "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'\n"
        "from uccl_bench import internals, units\n"
        "from uccl_bench.transports.engine import Engine\n"
        "told = lambda: units.parse_rate(internals.settings([])['link_rate'])\n"
        "totals = iter([lambda: 0, told])  # before the run and after\n"
        "Engine.counters = lambda self: {'told': next(totals)()}"
    )
    (tmp_path / "site.yaml").write_text("{version: 1, link_rate: 10G}")
    env = with_patch(tmp_path, patch) | ({} if by_config else {"UCCL_PY_LINK_RATE": "10G"})
    flags = ("--config", tmp_path / "site.yaml") if by_config else ()
    run = lab(tmp_path, "permutation", *TINY, "--hosts", 2, *flags, env=env)["uccl-py"]
    assert run["counters"] == {"told": 2 * 10**10}


def test_exec__passes_on_a_failure_and_has_no_way_out():
    script = 'ip route show default; ls /sys/class/net; [ "$RANK" = 0 ] || exit 7'
    done = bench("lab", "exec", "--hosts", 2, "--", "sh", "-c", script, status=7)
    assert sorted(done.stdout.split()) == ["eth0", "eth0", "lo", "lo"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(
    "arguments",
    [
        ("permutation", "--rate", "20Mbit", "--size", "32M", "--hosts", 4),
        ("exec", "--hosts", 2, "--", "sh", "-c", "setsid sleep 120 & sleep 120"),
    ],
)
def test_sandbox__leaves_nothing(ending, arguments):
    def host_state():
        links = os.listdir("/sys/class/net")
        return links, Path("/proc/self/mounts").read_text(), Path("/run/control").exists()

    def on_hosts():
        count = 0
        for pid in descendants():
            with suppress(OSError):
                count += "198.18." in Path(f"/proc/{pid}/net/arp").read_text()
        return count

    before = host_state()
    with running("lab", *arguments) as (process, descendants):
        eventually(lambda: on_hosts() >= 4)
        os.killpg(process.pid, ending)
        assert process.wait() == (130 if ending == signal.SIGINT else -ending)
        eventually(lambda: not descendants())
        assert "Traceback" not in process.stderr.read()
    assert host_state() == before


DROP_ROOT = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import ctypes, encodings.idna, encodings.utf_8_sig, numpy.random, uccl_scheduler._topology
import uccl_bench.cli, uccl_bench.lab.session, uccl_bench.transports.engine
from uccl_bench.lab import sandbox
from uccl_bench.lab.run import run_once
from uccl_bench.scenario import load

small = {"topology": {"hosts": 2}, "workload": {"size": "1M"}}
scenario = load.load(load.find("loss"), small)
if os.geteuid() == 0:  # after the imports, which may lie in root's home
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as starting a program would
os.environ["PATH"] = "/usr/bin:/bin"
run = sandbox.call(lambda: run_once(scenario, "uccl-py", 1, 60))
print(os.geteuid() != 0, run.error, run.wrong)
"""


def test_sandbox__needs_no_root():
    done = subprocess.run(
        [sys.executable, "-c", DROP_ROOT], capture_output=True, text=True, cwd="/"
    )
    assert done.stdout.split() == ["True", "None", "0"], done.stderr


def test_sandbox__says_what_to_enable():
    # The limits belong to the new user namespace, so the machine's own stay as they are.
    forbid = 'cd /proc/sys/user; echo 0 >max_user_namespaces; echo 0 >max_net_namespaces; exec "$@"'
    prefix = "unshare", "-Ur", "sh", "-c", forbid, "sh"
    done = bench("lab", "incast", prefix=prefix, status=1)
    assert "sudo sysctl -w user.max_user_namespaces=10000" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["incast", "-t", "quic"], "no transport is called quic"),
        (["incast", "--hosts", 1000], "room for 250 hosts"),
        (["incast", "--size", "64T"], "lower --size"),
        (["exec", "--", "no-such-program"], "not a program"),
    ],
)
def test_lab__bad_usage(arguments, message):
    assert message in bench("lab", *arguments, status=2).stderr
