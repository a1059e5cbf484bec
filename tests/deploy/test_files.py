"""That the deployment files agree with the product. `make lint-deploy` checks their form."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from uccl_bench.cli import app
from uccl_bench.nccl.env import variables

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


def manifests(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))


def test_dockerfile__sets_what_env_prints():
    settings = (DEPLOY / "Dockerfile").read_text().partition("\nENV ")[2]
    plugin = "/opt/uccl-py/libnccl-net-ucclpy.so"
    assert dict(re.findall(r"(\w+)=(\S+)", settings)) == variables(plugin, "", False)


def test_kubernetes__the_job_asks_for_what_is_offered():
    (devices,), (service, job) = manifests("shared-devices.yaml"), manifests("job.yaml")
    (offer,) = json.loads(devices["data"]["config.json"])["configList"]
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    limits, command = container["resources"]["limits"], container["command"]
    assert f"rdma/{offer['resourceName']}" in limits
    assert pod["subdomain"] == service["metadata"]["name"]
    assert {
        f"--nnodes={job['spec']['completions']}",
        f"--nproc-per-node={limits['nvidia.com/gpu']}",
        f"--master-addr={job['metadata']['name']}-0.{pod['subdomain']}",
    } <= set(command)
    assert (ROOT / "examples" / Path(command[-2]).name).exists()


def test_kubernetes__the_isolated_pod_joins_its_network():
    network, pod = manifests("sriov.yaml")
    (container,) = pod["spec"]["containers"]
    plugins = json.loads(network["spec"]["config"])["plugins"]
    assert [plugin["type"] for plugin in plugins] == ["sriov", "rdma"]
    assert [*pod["metadata"]["annotations"].values()] == [network["metadata"]["name"]]
    assert [*container["resources"]["limits"]] == [*network["metadata"]["annotations"].values()]
    commands = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert container["command"][1] in commands


def test_slurm__checks_the_fabric_then_trains_through_the_plugin(tmp_path):
    for name, body in [("srun", 'echo "$NCCL_NET $*"'), ("scontrol", r"printf 'n1\nn2\n'")]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "4017", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    doctor, train = subprocess.check_output(
        ["bash", DEPLOY / "slurm/train.sbatch", "train.py", "--fast"],
        env=job | {"PATH": path},
        text=True,
    ).splitlines()
    assert doctor == "UCCLpy uccl-bench doctor"
    assert re.fullmatch(r"UCCLpy .* torchrun --nnodes 2 .* n1:29017 train.py --fast", train)
