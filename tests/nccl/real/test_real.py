"""The real libnccl, creating communicators and moving data through the plugin."""

import os
import re
import signal

import pytest

from nccl.real.job import RING, TIMEOUT_SECONDS, needs_x86, plugin_environment, run_job

pytestmark = needs_x86

INVALID_USAGE, REMOTE_ERROR = 5, 6
MIB = 1 << 20
# To each rank: every power of four, and either side of the engine's and NCCL's thresholds.
SIZES = sorted({4**power for power in range(13)} | {7, 511, 513, 16383, 16385, 131073, MIB + 1})
FEW_SIZES = [1, 513, 16384, MIB + 1]
LL = {"NCCL_ALLOC_P2P_NET_LL_BUFFERS": "1"}
OUT_OF_BAND = {"NCCL_OOB_NET_ENABLE": "1"}
SOCKET = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}


def udp(**more):
    return plugin_environment("udp") | more


def soft_roce(**more):
    return plugin_environment("auto") | {"NCCL_IB_HCA": "=" + os.environ["SOFT_ROCE_DEVICE"]} | more


def exchange(ranks, environment, sizes, *arguments, communicators=1):
    """Run an all-to-all of each size, and require every byte to be right on every rank."""
    arguments += ("--sizes", *sizes, "--communicators", communicators)
    outcomes = run_job(ranks, environment, *arguments)
    for outcome in outcomes:
        assert outcome.status == 0
        assert outcome.report["result"] == 0
        assert outcome.report["release"] == "2.30.7"
        assert outcome.report["wrong"] == [0] * len(sizes) * communicators
        assert set(re.findall(r"via NET/(\w+)/", outcome.log)) == {environment["NCCL_NET"]}
        assert "WARN NET/UCCLpy" not in outcome.log  # NCCL itself warns of rxe's lack of PCI
    return outcomes


def failure(outcome, result):
    """The warnings of a rank that NCCL gave this error, and that then exited in good order."""
    assert (outcome.status, outcome.report["result"]) == (0, result)
    return "\n".join(re.findall(r"NCCL WARN NET/UCCLpy: (.*)", outcome.log))


# ---- The harness itself


def test_harness__passes_on_nccls_own_transport():
    for outcome in exchange(4, SOCKET | LL, SIZES):
        assert outcome.report["chunks"].keys() == {"LL", "Simple"}


@pytest.mark.parametrize("network", ["Socket", "UCCLpy"])
def test_harness__sees_one_flipped_bit(network):
    environment = SOCKET if network == "Socket" else udp()
    outcomes = run_job(2, environment, "--sizes", MIB, MIB, "--spy", "--corrupt", 0)
    assert [outcome.report["wrong"] for outcome in outcomes] == [[0, 0], [1, 0]]


@pytest.mark.parametrize(("ranks", "corrupt", "wrong"), [(3, [], 0), (2, ["--corrupt", 0], 1)])
def test_harness__sums_in_a_ring_on_nccls_own_transport(ranks, corrupt, wrong):
    def stop(folder, processes):
        (folder / "stop").touch()

    arguments = "--all-reduce", 9 * MIB + 5, "--spy", *corrupt
    for outcome in run_job(ranks, SOCKET | RING, *arguments, meanwhile=stop):
        assert outcome.report["wrong"] == [wrong]


# ---- Data


@pytest.mark.parametrize("ranks", [2, 4])
def test_all_to_all__udp(ranks):
    for outcome in exchange(ranks, udp(), SIZES):
        assert "Loaded net plugin UCCLpy (v12)" in outcome.log
        assert (
            len(re.findall(r"UCCLpy: .*/lo: wire udp.*127\.0\.0\.1.*MTU.*path", outcome.log)) == 1
        )


@pytest.mark.parametrize("ranks", [2, 4])
def test_all_to_all__ll_buffers(ranks):
    for outcome in exchange(ranks, udp(**LL), SIZES):
        assert outcome.report["chunks"].keys() == {"LL", "Simple"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_all_to_all__bootstrap_over_the_plugin(ranks):
    for outcome in exchange(ranks, udp(**OUT_OF_BAND), SIZES, "--spy"):
        assert outcome.report["sends_during_init"] > 0


def test_all_to_all__dedicated_buffers_and_ethernet_mtu():
    exchange(2, udp(NCCL_NET_SHARED_BUFFERS="0", UCCL_PY_MTU="1500"), FEW_SIZES)


@pytest.mark.soft_roce
@pytest.mark.timeout(TIMEOUT_SECONDS + 20)
@pytest.mark.parametrize(
    ("wire", "ranks", "settings"),
    [
        ("ud", 2, {}),
        pytest.param("ud", 4, LL | OUT_OF_BAND, marks=pytest.mark.slow),
        ("direct", 2, LL | OUT_OF_BAND),
    ],
    ids=["ud-2", "ud-4-ll-bootstrap", "direct-2-ll-bootstrap"],
)
def test_all_to_all__soft_roce(wire, ranks, settings):
    sizes = [*FEW_SIZES, 16 * MIB]
    environment = soft_roce(**settings) | ({"UCCL_PY_WIRE": wire} if wire != "ud" else {})
    for outcome in exchange(ranks, environment, sizes, "--poll-seconds", 0.01):
        device = os.environ["SOFT_ROCE_DEVICE"]
        assert (
            len(re.findall(rf"UCCLpy: .*/{device}: wire {wire}, GID.*MTU.*path", outcome.log)) == 1
        )
        assert ("LL" in outcome.report["chunks"]) == bool(settings)


# ---- Loading


def test_load__again_after_nccl_unloads_it():
    environment = udp(NCCL_NET_PLUGIN_REF_COUNT="0", NCCL_DEBUG_SUBSYS="INIT,NET,DESTROY")
    for outcome in exchange(2, environment, FEW_SIZES, communicators=3):
        assert outcome.log.count("Unloading plugin") == 3


def test_load__by_name():
    exchange(2, plugin_environment("udp", by_name=True), [1])


def test_load__a_host_without_the_file_fails_rather_than_falls_back():
    (outcome,) = run_job(1, udp() | {"NCCL_NET_PLUGIN": "/absent/libnccl-net-ucclpy.so"})
    failure(outcome, INVALID_USAGE)
    assert "Using network" not in outcome.log


def test_load__refuses_to_fall_back_to_udp():
    (outcome,) = run_job(1, plugin_environment("auto") | {"NCCL_IB_HCA": "=absent"})
    assert "UCCL_PY_WIRE=udp" in failure(outcome, INVALID_USAGE)
    assert "Using network" not in outcome.log


# ---- Settings


def test_settings__bad_value_is_named():
    (outcome,) = run_job(1, udp(UCCL_PY_TC="many"))
    assert "UCCL_PY_TC" in failure(outcome, INVALID_USAGE)


def test_settings__conf_file_is_honoured_and_ignored_variables_are_logged(tmp_path):
    conf = tmp_path / "nccl.conf"
    # NCCL copies these into the environment, with their quotes and comments.
    conf.write_text(
        "NCCL_IB_TC=0x68 # lossless\nNCCL_IB_QPS_PER_CONNECTION=4\nNCCL_IB_TIMEOUT=100\n"
        'UCCL_PY_PEER_TIMEOUT="5 min" # for checkpoints\n'
    )
    for outcome in exchange(2, udp(NCCL_CONF_FILE=str(conf), NCCL_IB_AR_THRESHOLD="0"), [1]):
        said = "\n".join(re.findall(r"NET/UCCLpy: (.*)", outcome.log))
        assert "NCCL_IB_QPS_PER_CONNECTION" in said
        assert "NCCL_IB_AR_THRESHOLD" in said
        assert outcome.report["traffic_classes"] == [104]


@pytest.mark.parametrize(("settings", "expected"), [({}, 40), ({"NCCL_IB_TC": "96"}, 96)])
def test_settings__communicators_traffic_class_unless_the_user_set_one(settings, expected):
    for outcome in exchange(2, udp(**settings), [1], "--traffic-class", 40):
        assert outcome.report["traffic_classes"] == [expected]


# ---- Failures


def test_failure__killed_peer_is_an_error_that_names_it():
    environment = udp(UCCL_PY_PEER_TIMEOUT="3")
    survivor, victim = run_job(2, environment, "--sizes", 1, MIB, "--kill", 1)
    assert victim.status == -signal.SIGKILL
    warning = failure(survivor, REMOTE_ERROR)
    assert "on lo failed" in warning
    assert os.uname().nodename.split(".")[0][:16] in warning
