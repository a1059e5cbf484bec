"""The guest, from the inside."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.soft_roce


def test_device__is_active():
    info = subprocess.check_output(["ibv_devinfo", "-d", os.environ["SOFT_ROCE_DEVICE"]], text=True)
    assert "PORT_ACTIVE" in info
