"""NCCL's variables mean what they do to NCCL, which starts with any value of them."""

import os
import subprocess
import sys

import pytest

from uccl_py import _native

HUGE = "9" * 20  # NCCL takes its default for what does not fit 64 bits
# For each variable: the setting that it feeds, and the value that each text gives.
MEANINGS = {
    "NCCL_IB_TIMEOUT": (
        "ack_timeout",
        {"31": 31, "32": 0, "100": 0, "-1": 0, "0x16": 22, "022": 18, "22s": 22, "22.9": 22}
        | {" +22": 22, "long": 0, '"22"': 0, "22 # why": 22, "": 20, HUGE: 20, "08": 0},
    ),
    "NCCL_IB_RETRY_CNT": ("retry_count", {"0": 0, "8": 7, "10000": 7, "-1": 7, "3x": 3, HUGE: 7}),
    "NCCL_IB_TC": ("tc", {"106": 106, "362": 106, "-1": -1, "-2": 254, "1e2": 1, "x": 0, "": -1}),
    "NCCL_IB_FIFO_TC": ("control_tc", {"0xc0": 192, "256": 0, "-1": -1, HUGE: -1}),
    "NCCL_IB_SL": ("sl", {"15": 15, "16": 0, "21": 5, "-1": -1, "1,2": 1}),
    "NCCL_IB_PKEY": ("pkey", {"1": 1, "0x10001": 1, "default": 0}),
    "NCCL_IB_GID_INDEX": ("gid_index", {"3\r": 3, "-7": -1, "300": 300, "auto": 0, HUGE: -1}),
    "NCCL_IB_ROCE_VERSION_NUM": ("roce_version", {"1": 1, "0": 2, "3": 2, "v2": 2}),
    "NCCL_IB_PCI_RELAXED_ORDERING": ("pci_relaxed_ordering", {"1": 2, "2": 2, "3": 0, "on": 0}),
    "NCCL_IB_ECE_ENABLE": ("ece", {"0": False, "2": True, "-1": True, "true": False, HUGE: True}),
    "NCCL_IB_MERGE_VFS": ("merge_vfs", {"0": False, "7": True, "yes": False}),
    "NCCL_IB_MERGE_NICS": ("merge_nics", {"0": False, "2": True, "yes": False}),
    "NCCL_IB_ADDR_FAMILY": ("addr_family", {"AF_INET6": "AF_INET6", "af_inet6": None, "6": None}),
    "NCCL_SOCKET_FAMILY": ("socket_family", {"AF_INET": "AF_INET", "ipv6": None, "AF_UNIX": None}),
    "NCCL_IB_ADDR_RANGE": (
        "addr_range",
        {"192.0.2.0/24,x": "192.0.2.0/24", "192.0.2.1": None, "192.0.2.0/33": None}
        | {"192.0.2/24": None, "192.0.2.0/": None, "192.0.2.0/-1": None, "fd00::/64": None},
    ),
    "NCCL_SOCKET_IFNAME": ("ifname", {"e": "", "^": "", "en": "en", "eth0, eth1": "eth0, eth1"}),
    "NCCL_IB_HCA": ("hca", {"m": "m", "a," * 1500: "a," * 1022 + "a"}),
}


@pytest.fixture(autouse=True)
def conf(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "UCCL_PY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return tmp_path / "nccl.conf"


def test_table__has_every_variable():
    assert {row["nccl_name"] for row in _native.settings_table([])} - {None} == set(MEANINGS)


@pytest.mark.parametrize("variable", MEANINGS)
def test_value__means_what_it_does_to_nccl(variable, monkeypatch, conf):
    name, meanings = MEANINGS[variable]
    for text, expected in meanings.items():
        conf.write_text(f"{variable}={text}\n")
        assert _native.settings([])[name] == expected, f"{text!r} in a conf file"
        conf.unlink()
        with monkeypatch.context() as patch:
            patch.setenv(variable, text)
            assert _native.settings([])[name] == expected, f"{text!r} in the environment"


def test_address_range__of_ipv6_needs_that_family(conf):
    conf.write_text("NCCL_IB_ADDR_FAMILY=AF_INET6\nNCCL_IB_ADDR_RANGE=fd00::/64")
    assert _native.settings([])["addr_range"] == "fd00::/64"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"NCCL_IB_TC=1\nNCCL_IB_TC=2", 1),
        (b"NCCL_IB_TC=\nNCCL_IB_TC=2", -1),
        (b"export NCCL_IB_TC=1\nNCCL_IB_TC =2\n NCCL_IB_TC=3\nNCCL_IB_TC=4", 4),
        (b"\0\xff junk\n[section]\n=\nNCCL_IB_TC=5\0", 5),
        pytest.param(b"# padding\n" * 50_000 + b"NCCL_IB_TC=6", 6, id="large"),
        ("NCCL_IB_TC=7\n".encode("utf-16"), -1),
    ],
)
def test_conf_file__is_read_as_nccl_reads_it(conf, content, expected):
    conf.write_bytes(content)
    assert _native.settings([])["tc"] == expected


def test_conf_file__is_found_where_nccl_looks(conf, monkeypatch, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=1\nNCCL_NET=IB")
    monkeypatch.setenv("HOME", str(tmp_path))
    for named in (conf, tmp_path):
        monkeypatch.setenv("NCCL_CONF_FILE", str(named))
        assert _native.nccl_variable("NCCL_NET") != "IB"
    monkeypatch.setenv("NCCL_CONF_FILE", "")
    assert (_native.settings([])["tc"], _native.nccl_variable("NCCL_NET")) == (1, "IB")
    monkeypatch.setenv("NCCL_IB_TC", "")
    assert _native.settings([])["tc"] == -1


@pytest.mark.parametrize("ending", ["", "\r"])
def test_conf_file__reads_the_same_once_nccl_has_copied_it(conf, monkeypatch, ending):
    conf.write_bytes(b'UCCL_PY_WIRE="udp" # no RDMA\r\nNCCL_IB_HCA=mlx5_0\r\n')
    monkeypatch.setenv("UCCL_PY_WIRE", f'"udp" # no RDMA{ending}')
    monkeypatch.setenv("NCCL_IB_HCA", f"mlx5_0{ending}")
    settings = _native.settings([])
    assert (settings["wire"], settings["hca"]) == ("udp", "mlx5_0")


def test_surprises__are_warned_of_once_and_the_usual_is_not(conf):
    conf.write_text(
        'NCCL_IB_TC="106"\nexport NCCL_IB_SL=1\nNCCL_SOCKET_FAMILY=ipv6\nNCCL_IB_HCA=a, b\n'
        "NCCL_IB_TIMEOUT=100\nNCCL_IB_GID_INDEX=3 # RoCEv2\n"
    )
    script = "from uccl_py import _native; _native.settings([]); _native.settings([])"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stderr.replace(f" in {conf}", "").replace("uccl-py: ", "").splitlines() == [
        "NCCL_IB_HCA is 'a, b', which to NCCL, and so to uccl-py, means names with spaces or "
        "quotes in them, which no device has",
        "NCCL_SOCKET_FAMILY is 'ipv6', which to NCCL, and so to uccl-py, means that it is not set",
        "NCCL_IB_TC is '\"106\"', which to NCCL, and so to uccl-py, means 0",
        "the line 'export NCCL_IB_SL=1' has no effect, on NCCL either; write NCCL_IB_SL=1",
    ]
