import os
import subprocess
import sys
from pathlib import Path

import pytest

import uccl_py
from uccl_bench import reference
from uccl_py import SettingError, _native

# For each setting: NCCL's variable, the default, a good text, its value, and some bad texts.
TABLE = {
    "wire": (None, "auto", "UDP", "udp", ["tcp", "udpp", "u"]),
    "hca": ("NCCL_IB_HCA", "", "^=mlx5_0:1,mlx5_1", "^=mlx5_0:1,mlx5_1", ["x" * 2048]),
    "merge_nics": ("NCCL_IB_MERGE_NICS", True, "0", False, ["2"]),
    "merge_vfs": ("NCCL_IB_MERGE_VFS", True, "0", False, ["2"]),
    "ifname": ("NCCL_SOCKET_IFNAME", "", "=lo", "=lo", ["x" * 2048]),
    "port_range": (None, None, "50000-50199", "50000-50199", ["50000", "5,9", "9-8", "1-65536"]),
    "gid_index": ("NCCL_IB_GID_INDEX", -1, "3", 3, ["-2", "256", "three"]),
    "addr_family": ("NCCL_IB_ADDR_FAMILY", None, "AF_INET6", "AF_INET6", ["AF_UNIX", "ipv6"]),
    "socket_family": ("NCCL_SOCKET_FAMILY", None, "AF_INET", "AF_INET", ["4"]),
    "addr_range": (
        "NCCL_IB_ADDR_RANGE",
        None,
        "192.0.2.0/24",
        "192.0.2.0/24",
        ["192.0.2.0/33", "192.0.2/24", "fd00::/", "fd00::/129"],
    ),
    "roce_version": ("NCCL_IB_ROCE_VERSION_NUM", 2, "1", 1, ["0", "3"]),
    "tc": ("NCCL_IB_TC", -1, "0x68", 104, ["256", "0x"]),
    "control_tc": ("NCCL_IB_FIFO_TC", -1, " 192 ", 192, ["256"]),
    "sl": ("NCCL_IB_SL", -1, "15", 15, ["16"]),
    "pkey": ("NCCL_IB_PKEY", 0, "1", 1, ["-1", "65536"]),
    "mtu": (None, 0, "1500", 1500, ["100", "9k", "65k", "1500.5", "4294968796"]),
    "link_rate": (None, "", "400G", "400G", ["400", "-1G", "G", "500k", "9" * 9 + "G"]),
    "paths": (None, 0, "64", 64, ["0", "65"]),
    "send_qps": (None, 0, "1", 1, ["0", "65"]),
    "inline": (None, True, "off", False, ["2"]),
    "chain_requests": (None, True, "off", False, ["2"]),
    "timestamps": (None, True, "off", False, ["2"]),
    "chunk_bytes": (None, 0, "32768", 32768, ["0", "1000", "2097152"]),
    "qps_per_peer": (None, 0, "8", 8, ["0", "33"]),
    "qps_total": (None, 16384, "64", 64, ["0"]),
    "qp_timeout": (None, 0, "50 ms", 0.05, ["-1"]),
    "ack_timeout": ("NCCL_IB_TIMEOUT", 20, "22", 22, ["32"]),
    "retry_count": ("NCCL_IB_RETRY_CNT", 7, "3", 3, ["-1"]),
    "ece": ("NCCL_IB_ECE_ENABLE", True, "0", False, ["2"]),
    "pci_relaxed_ordering": ("NCCL_IB_PCI_RELAXED_ORDERING", 2, "0", 0, ["3"]),
    "peer_timeout": (None, 30, "0.25", 0.25, ["-1", "nan", "5m", "1,5", ".", "9" * 20]),
    "connect_timeout": (None, 30, "0", 0, ["soon"]),
    "shared_memory": (None, "auto", "On", "on", ["2"]),
    "failover": (None, True, "off", False, ["2"]),
    "credit": (None, True, "0", False, ["2"]),
    "window": (None, True, "off", False, ["maybe"]),
    "stagger": (None, True, "No", False, ["sometimes"]),
    "watch": (None, True, "off", False, ["2"]),
    "watch_dir": (None, "", "/a/b", "/a/b", ["x" * 512]),
    "watch_group": (None, "", "ops", "ops", ["x" * 512]),
    "stall_time": (None, 20, "0", 0, ["-1"]),
    "dump_dir": (None, "", "dumps", "dumps", ["x" * 512]),
    "gpu_direct": (None, True, "off", False, ["near"]),
    "keep_registered": (None, 1 << 30, "0", 0, ["-1", "1X"]),
    "job_id": (None, "", "run-7", "run-7", ["x" * 512]),
    "topology": (None, "", "/a/b.policy", "/a/b.policy", ["x" * 512]),
    "tuner_policy": (None, "", "/a/b.policy", "/a/b.policy", ["x" * 512]),
    "log": (None, "warn", "INFO", "info", ["loud"]),
}


@pytest.fixture(autouse=True)
def conf(monkeypatch, tmp_path):
    """Clears the environment, and gives the path of an NCCL conf file."""
    for name in TABLE:
        monkeypatch.delenv(f"UCCL_PY_{name.upper()}", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    yield tmp_path / "nccl.conf"
    monkeypatch.undo()
    _native.settings([])  # The log level is the process's.


def test_defaults():
    assert _native.settings([]) == {name: row[1] for name, row in TABLE.items()}


@pytest.mark.parametrize("name", TABLE)
def test_setting__from_each_source(name, monkeypatch, conf):
    nccl_name, _, text, value, _ = TABLE[name]
    assert _native.settings([f"{name.upper()}={text}"])[name] == value
    for variable in filter(None, (f"UCCL_PY_{name.upper()}", nccl_name)):
        with monkeypatch.context() as patch:
            patch.setenv(variable, text)
            assert _native.settings([])[name] == value
        conf.write_text(f"{variable}={text}\n")
        assert _native.settings([])[name] == value
        conf.unlink()


@pytest.mark.parametrize("name", TABLE)
def test_bad_value__names_the_variable_and_the_value(name, monkeypatch):
    variable = f"UCCL_PY_{name.upper()}"
    for text in TABLE[name][-1]:
        monkeypatch.setenv(variable, text)
        with pytest.raises(SettingError, match=f"{variable} is '{text[:60]}', but must be"):
            _native.settings([])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5s", 1.5), ("200 ms", 0.2), ("2.5 Min", 150), (".5 s ", 0.5)],
)
def test_times__take_units(text, seconds):
    assert _native.settings([f"PEER_TIMEOUT={text}"])["peer_timeout"] == seconds


def test_leading_zero__is_octal_only_where_nccl_reads_it_so(monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "010")
    assert _native.settings([])["tc"] == 8
    assert _native.settings(["TC=010"])["tc"] == 10


def test_reference_page__is_current():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text("utf-8")
    assert page == reference.updated(page), "run: python -m uccl_bench.reference docs/settings.md"


def test_precedence(monkeypatch, conf):
    conf.write_text("NCCL_IB_TC=1\n")
    assert _native.settings([])["tc"] == 1
    monkeypatch.setenv("NCCL_IB_TC", "2")
    assert _native.settings([])["tc"] == 2
    monkeypatch.setenv("UCCL_PY_TC", "3")
    assert _native.settings([])["tc"] == 3
    assert _native.settings(["TC=4"])["tc"] == 4


@pytest.mark.parametrize(
    "content",
    [
        b"# NCCL_IB_TC=1\n\nNCCL_IB_SL=2\nNCCL_IB_TC=96",
        b"\xef\xbb\xbfNCCL_IB_TC=96\r\nNCCL_IB_SL=2\r\n",
        b'export UCCL_PY_TC="96"\n  UCCL_PY_SL = 2\t# why\n',
    ],
)
def test_conf_file__as_people_write_it(conf, content):
    conf.write_bytes(content)
    settings = _native.settings([])
    assert (settings["tc"], settings["sl"]) == (96, 2)


def test_conf_file__is_named_when_it_is_wrong(conf):
    conf.write_text("UCCL_PY_TC=high\n")
    with pytest.raises(SettingError, match=str(conf)):
        _native.settings([])


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"wire": "tcp"}, "UCCL_PY_WIRE is 'tcp', but must be one of: auto, udp, ud"),
        ({"peer_timout": 3}, "the nearest is UCCL_PY_PEER_TIMEOUT"),
        ({"chunk_bytes": "64\xa0K"}, "such as 4096 or 32K; replace its no-break space"),
        ({"mtu": [1500]}, "give text or a number"),
        ({"hca": "a\0b"}, "give text or a number"),
    ],
)
def test_keywords__bad_ones_fail_before_any_waiting(keywords, text):
    with pytest.raises(SettingError, match=text):
        uccl_py.Endpoint(ifname="lo", **keywords)
    with pytest.raises(SettingError, match=text):
        uccl_py.Communicator(0, 1, ifname="lo", **keywords)


def test_keywords__take_python_values():
    keywords = {"paths": 3, "credit": False, "peer_timeout": 1e-5, "mtu": 1500.0, "sl": None}
    settings = _native.settings(uccl_py._settings.to_overrides(keywords))
    assert [settings[name] for name in keywords] == [3, False, 1e-5, 1500, -1]


def test_interface__that_matches_nothing_is_an_error():
    with pytest.raises(uccl_py.DeviceError, match=r"UCCL_PY_IFNAME.*nosuch"):
        uccl_py.Endpoint("udp", ifname="nosuch")


def test_misspelt_variable__is_reported_once():
    script = "import uccl_py; uccl_py.Endpoint('udp'); uccl_py.Endpoint('udp')"
    environment = {**os.environ, "UCCL_PY_IFNAME": "lo", "UCCL_PY_PATH": "4"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert run.returncode == 0
    assert run.stderr.count(b"no setting UCCL_PY_PATH; the nearest is UCCL_PY_PATHS") == 1
