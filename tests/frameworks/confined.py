"""Runs a program that starts Ray, in such a way that it reaches nothing and leaves nothing."""

import os
import subprocess
import tempfile
from pathlib import Path

# Ray listens on every interface and looks for a cloud's metadata service, so it gets a network of
# its own with only loopback; and processes of its own, all of which end with the driver.
CONFINED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
CONFINED += ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && "$@"', "sh"]


def output_of(python, driver):
    """What a driver in this folder prints. It must succeed."""
    with tempfile.TemporaryDirectory() as folder:  # short, because Ray's sockets go in it
        # Told which provider it runs on, Ray does not go asking.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {"HOME": folder, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "UCCL_PY_PEER_TIMEOUT": "5"}
        settings |= {"RAY_worker_niceness": "0"}  # or the other tests would starve its workers
        # Each of Ray's dozen processes would otherwise compile it anew.
        settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run(
            [*CONFINED, python, Path(__file__).with_name(driver)],
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    return done.stdout
