"""A flag takes effect, or is refused with the reason. The sweeps have tests of their own."""

import json
import os
import sys

import pytest

from uccl_bench import cli, config
from uccl_bench.errors import UsageError
from uccl_bench.sim import transports


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, with this config, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "applied", {})
    config.add_option(cli.app)
    saved = dict(os.environ)

    def run(line, settings=None):
        words = line.split()
        if settings:
            (tmp_path / "site.yaml").write_text(f"{{version: 1, {settings}}}")
            words += ["--config", "site.yaml"]
        monkeypatch.setattr(sys, "argv", ["uccl-bench", *words])
        cli.app(words, standalone_mode=False)
        return capsys.readouterr().out

    yield run
    os.environ.clear()
    os.environ.update(saved)


@pytest.mark.parametrize(
    ("line", "settings", "reason"),
    [
        ("sim incast", "credit: off, hca: mlx5_0", "sets hca, but the simulator takes only"),
        ("sim incast -t nccl-1qp", "credit: off", "uccl-py is not among"),
        ("sim incast -t nccl-1qp --wire direct", None, "--wire changes nothing"),
        ("sim allreduce -t uccl-py-plugin --algo tree", None, "--algo does not reach"),
        ("sim allreduce --buffer 1M", None, "--buffer does not apply with PFC"),
        ("sim family -t nccl-1qp", None, "what to compare with NCCL"),
        ("sim family --show 1 --seeds 2", None, "--seeds does not apply with --show"),
        ("sim family", "hca: mlx5_0", "sets hca, but the simulator takes only"),
        ("lab incast", "wire: direct", "sets wire, but the lab"),
        ("lab ddp", "ifname: eth1", "sets ifname, but the lab"),
        ("lab incast -t tcp-1", "credit: off", "uccl-py is not among"),
        ("lab allreduce -t tcp-1,uccl-py-plugin --algo tree", None, "--algo is for the Python"),
        ("plan all_reduce --root 1", None, "has no root"),
        ("plan barrier --size 1M", None, "moves no data"),
        ("plan", "credit: off", "a plan follows only"),
        ("plugin -p latency -b 1M", None, "--minbytes applies only"),
        ("plugin -p bandwidth --channels 2", None, "--channels applies only"),
        ("plugin -p alltoall --protocol ll", None, "--protocol applies only"),
        ("plugin --compare --baseline ib", None, "--compare would choose"),
        ("top . --json --rows 3", None, "--rows does not apply"),
        ("top . --once --interval 2s", None, "--interval does not apply"),
        ("doctor --paths 8", None, "needs a launcher"),
        ("doctor -T 5", None, "--timeout is about the other ranks"),
    ],
)
def test_a_flag_that_could_do_nothing_is_refused(run, line, settings, reason):
    with pytest.raises(UsageError, match=reason):
        run(line, settings)


@pytest.mark.parametrize(
    ("name", "settings", "ablation"),
    [("permutation", "paths: 1", "no-spraying"), ("incast", "credit: off", "no-credit")],
)
def test_sim__a_config_reaches_the_engine(run, tmp_path, name, settings, ablation):
    def seconds():
        return [each["seconds"] for each in json.loads((tmp_path / "a.json").read_text())["runs"]]

    line = f"sim lab/{name} --size 256K --mtu 4K --seeds 1 -j 1 -J a.json"
    run(f"{line} -t uccl-py,uccl-py-{ablation}")
    usual, ablated = seconds()
    run(line, settings)
    assert seconds() == [ablated] != [usual]
    assert not transports.named("uccl-py-no-window").window


@pytest.mark.parametrize(("wire", "usual"), [("udp", "0"), ("ud", "200M"), ("direct", "200M")])
def test_sim__a_link_rate_replaces_the_wires_estimate(run, tmp_path, wire, usual):
    def seconds(settings=None):
        run(f"sim lab/permutation --size 1M --wire {wire} --seeds 1 -j 1 -J a.json", settings)
        os.environ.pop("UCCL_BENCH_CONFIG_APPLIED", None)
        return json.loads((tmp_path / "a.json").read_text())["runs"][0]["seconds"]

    unset = seconds()
    told = {rate: seconds(f"link_rate: {rate}") for rate in ("0", "200M", "10G")}
    assert [rate for rate in told if told[rate] == unset] == [usual]


def test_sim__the_wire_sets_the_frames_of_a_baseline_too(run, tmp_path):
    def seconds(flags):
        run(f"sim lab/permutation --size 64K --seeds 1 -j 1 -t nccl-1qp -J a.json {flags}")
        return json.loads((tmp_path / "a.json").read_text())["runs"][0]["seconds"]

    assert seconds("--wire ud") != seconds("")


def test_plan__a_flag_comes_before_the_topology_and_that_before_the_config(run, tmp_path):
    (tmp_path / "t.yaml").write_text("{version: 1, rate: 40G, latency: 9us, racks: [{hosts: a b}]}")
    settings = "topology: t.yaml, link_rate: 25G, stagger: off"
    assert "not staggered\nRanks 2, hosts 2, racks 1, 40 Gbit/s, latency 9" in run("plan", settings)
    assert "10 Gbit/s, latency 2 us" in run("plan --rate 10G --latency 2us", settings)
