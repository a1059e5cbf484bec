"""Files of format 1 go on opening, whole and with the same values."""

import json
import os
import shlex
import shutil
import sys

import pytest

import uccl_py
from bench import fake_perf
from bench.command import bench
from formats.kept import FOLDER, assert_same_fields, assert_same_values, kept
from nccl.tuner_calls import Tuner
from uccl_bench import transports
from uccl_bench.monitor import reports, screen
from uccl_bench.scenario import load
from uccl_py import _native
from uccl_py._settings import to_overrides
from uccl_scheduler import read_topology

VALUES = kept("values.json")
NCCLS_OWN = ("tree", "ll", 0)  # the cheapest in the costs that `Tuner` offers


def test_config():
    settings = _native.settings(to_overrides(uccl_py.read_config(FOLDER / "config.yaml")))
    assert_same_values(VALUES["config.yaml"], settings)
    assert settings["topology"] == str(FOLDER / "topology.yaml")
    assert settings["tuner_policy"] == str(FOLDER / "tuner.policy")


def test_topology():
    topology = read_topology(FOLDER / "topology.yaml")
    assert_same_values(VALUES["topology.yaml"], topology.model_dump(mode="json"))


@pytest.mark.parametrize("kind", ["lab", "simulated", "pairs", "groups"])
def test_scenario(kind):
    name = f"{kind}-scenario.yaml"
    assert_same_values(VALUES[name], load.load(FOLDER / name).model_dump(mode="json"))


@pytest.mark.parametrize(
    ("collective", "size", "ranks", "nodes", "choice"),
    [
        ("allreduce", 999_999, 32, 4, NCCLS_OWN),
        ("allreduce", 1_000_000, 32, 4, ("nvlstree", "simple", 8)),
        ("allreduce", 16 << 20, 64, 8, ("nvlstree", "simple", 8)),
        ("allreduce", (16 << 20) + 1, 64, 8, NCCLS_OWN),
        ("allreduce", 256 << 20, 512, 64, ("ring", "simple", 16)),
        ("allgather", 8, 16, 2, ("tree", "ll", 4)),
        ("reducescatter", 64 << 10, 16, 2, ("pat", "simple", 0)),
        ("broadcast", 1 << 20, 16, 2, ("ring", "ll128", 2)),
        ("reduce", 2 << 30, 16, 2, ("tree", "ll", 32)),
    ],
)
def test_policy(monkeypatch, collective, size, ranks, nodes, choice):
    monkeypatch.setenv("NCCL_CONF_FILE", os.devnull)
    monkeypatch.setenv("UCCL_PY_TUNER_POLICY", str(FOLDER / "tuner.policy"))
    tuner = Tuner(uccl_py.tuner_path(), ranks=ranks, nodes=nodes)
    assert tuner.choose(collective, size) == choice
    tuner.close()


def test_dump():
    shown = screen.document(reports.survey([FOLDER / "dump.json"]))
    assert_same_values(kept("dump.json"), shown["engines"][0] | {"format": 1})
    assert_same_fields(kept("results/top.json"), shown, fixed={"format", "kind", "culprits"})


@pytest.mark.parametrize(
    "name", ["compare", "cost", "idle", "lab", "plugin", "sim", "sweep", "sweep-algorithms"]
)
def test_result__its_command_still_writes_every_field(tmp_path, name):
    """The slower commands' own tests do the same, with results that they have anyway."""
    if name == "plugin" and (fix := transports.KINDS["nccl-socket"].missing()):
        pytest.skip(fix)
    for scenario in FOLDER.glob("*-scenario.yaml"):
        shutil.copy(scenario, tmp_path)
    (tmp_path / "results").mkdir()
    program = tmp_path / "all_reduce_perf"
    program.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-S', fake_perf.__file__])}")
    program.chmod(0o755)

    old = kept(f"results/{name}.json")
    env = {"UCCL_PY_WIRE": "udp", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    bench(*shlex.split(old["command"])[1:], cwd=tmp_path, env=env)
    assert_same_fields(old, json.loads((tmp_path / f"results/{name}.json").read_text()))


@pytest.mark.parametrize("new", [{}, {"rows": []}, {"rows": [{"size": 9}]}, {"rows": [{}]}])
def test_a_changed_result_would_be_noticed(new):
    with pytest.raises(AssertionError):
        assert_same_fields({"rows": [{"size": 8}]}, new)
