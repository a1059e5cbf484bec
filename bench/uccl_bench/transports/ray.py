"""Ray's object store. Each host of the lab runs a node, and its rank is a driver."""

import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uccl_bench.errors import BenchError
from uccl_bench.lab.sandbox import SCRATCH
from uccl_bench.transports.base import Call, Weights, WeightsTransport, World

_PORT = 6379
_ERROR_WORDS = 60
_STORE_BYTES_MIN = 100 << 20


class Ray(WeightsTransport):
    def weights(self, weights: Weights) -> Call:
        """Each trainer puts its shards as one object, and every worker gets them all."""
        ray = _join(self.world, 3 * weights.model.size)

        def run() -> None:
            own = None
            if weights.is_trainer:
                packed = np.empty(weights.model.bytes_of(self.world.rank), np.uint8)
                own = ray.cloudpickle.dumps(ray.put(weights.pack(packed))).hex()
            shared: Sequence[str] = self.world.all_gather(own)[: weights.model.trainers]
            if not weights.is_trainer:
                objects = [ray.cloudpickle.loads(bytes.fromhex(each)) for each in shared]
                weights.unpack(ray.get(objects))

        return run


def _join(world: World, store_bytes: int) -> Any:
    home = SCRATCH / f"ray{world.rank}"
    home.mkdir()
    # Told which provider it runs on, Ray does not look for a cloud's metadata service.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(home), RAY_TMPDIR=str(SCRATCH), RAY_USAGE_STATS_ENABLED="0")
    token = world.all_gather(secrets.token_hex(32))[0]
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    import ray  # It reads those variables.

    head = f"{world.all_gather(world.address)[0]}:{_PORT}"
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    command += ["--node-ip-address", world.address, "--num-cpus", "0", "--num-gpus", "0"]
    command += ["--object-store-memory", str(max(store_bytes, _STORE_BYTES_MIN))]
    first = ["--head", "--port", str(_PORT), "--include-dashboard", "false"]
    for rank in range(world.size):  # Nodes that start at once would take the same socket's name.
        if rank == world.rank:
            _start([*command, *(["--address", head] if rank else first)], home / "output")
        world.all_gather(None)
    ray.init(head, _node_ip_address=world.address, log_to_driver=False)
    return ray


def _start(command: list[str], log: Path) -> None:
    with log.open("w") as output:  # Its daemons would keep a pipe open.
        status = subprocess.run(command, stdout=output, stderr=output).returncode
    if status:
        last = log.read_text(errors="replace").split()[-_ERROR_WORDS:]
        raise BenchError(f"`ray start` failed: {' '.join(last)}")


def connect(world: World) -> WeightsTransport:
    return Ray(world)
