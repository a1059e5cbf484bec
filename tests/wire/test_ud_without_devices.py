"""The ud wire on a machine with no RDMA device. tests/soft_roce has the rest."""

import subprocess
import sys
from pathlib import Path

import pytest

import uccl_py

pytestmark = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA device"
)


def test_ud__refused_with_the_reason():
    with pytest.raises(uccl_py.DeviceError, match=r"no RDMA device|built without RDMA"):
        uccl_py.Endpoint("ud")


def test_devices__lists_the_interfaces():
    assert uccl_py.devices("ud") == []
    (device,) = uccl_py.devices()
    assert (device.wire, device.name, device.address) == ("udp", "lo", "127.0.0.1")
    assert device.problem is device.gid_index is None


def test_devices__bad_setting():
    with pytest.raises(uccl_py.SettingError, match="GID_INDEX"):
        uccl_py.devices(gid_index="first")


def test_devices__leaves_logging_alone():
    script = "import logging, uccl_py; uccl_py.devices(); print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
