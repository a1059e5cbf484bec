"""Config files, and the YAML reader that they share with scenarios and topologies."""

import re
import subprocess

import pytest

import uccl_py
from bench.command import COMMAND, bench_json
from uccl_parsing import yaml_file
from uccl_py import SettingError, _native
from uccl_py._settings import to_overrides


def read(folder, text, encoding="utf-8"):
    path = folder / "site.yaml"
    path.write_bytes(text.encode(encoding))
    return uccl_py.read_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config__as_people_write_it(tmp_path, encoding):
    text = (
        "Version: 1\r\nWire: UDP\r\nPeer-Timeout: 2 min\r\nUCCL_PY_TC: 010\r\nstagger: No\r\n"
        "hca: [mlx5_0:1, mlx5_1]\r\nifname: =lo\r\nmtu:\r\ntuner policy: a.policy\r\n"
    )
    settings = _native.settings(to_overrides(read(tmp_path, text, encoding)))
    names = ["wire", "peer_timeout", "tc", "stagger", "hca", "ifname", "mtu", "tuner_policy"]
    assert [settings[name] for name in names] == [
        *("udp", 120, 10, False, "mlx5_0:1,mlx5_1", "=lo", 0, str(tmp_path / "a.policy"))
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [("64k", 65536), ("64KiB", 65536), ("64 kB", 64000), ("0.5 M", 1 << 19), ("0x1000", 4096)],
)
def test_config__sizes_read_as_in_scenarios(tmp_path, text, size):
    settings = read(tmp_path, f"version: 1\nchunk_bytes: {text}\nqp_timeout: 500\tus")
    settings = _native.settings(to_overrides(settings))
    assert (settings["chunk_bytes"], settings["qp_timeout"]) == (size, 0.0005)


def test_config__folders_are_relative_to_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert read(tmp_path, "version: 1\ndump_dir: ~/dumps\nwatch_dir: live") == {
        "dump_dir": "/home/someone/dumps",
        "watch_dir": str(tmp_path / "live"),
    }


def test_config__mends_a_bad_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("UCCL_PY_PATHS", "many")
    assert read(tmp_path, "version: 1\npaths: 2") == {"paths": "2"}


ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("peer_timout: 5", "line 2: peer_timout: unknown setting; did you mean peer_timeout?"),
        ("\npaths: 65", "line 3: paths is '65', but must be a whole number from 1 to 64"),
        ("mtu: 9k", "line 2: mtu is '9k', but must be a whole number"),
        ("chunk_bytes: 2M", "line 2: chunk_bytes is '2M', but must be a size of 1024 to 1048576"),
        ("stall_time: 9999999 h", "line 2: stall_time is '9999999 h', but must be a time"),
        ("hca: a,\xa0b", "line 2: hca has a no-break space; replace it"),
        ("stall_time: 2 days", "but must be a time such as 30, 0.5 s, 200 ms or 10 min"),
        ("```", "remove the ``` lines"),
        ("tc: 1\nTC: 2", "line 3: tc is given twice"),
        ("tc: 1\nuccl_py_tc: 2", "line 3: uccl_py_tc is the same setting as tc"),
        ("hca: {a: b}", "line 2: hca must be one value"),
        ('hca: "a\\e[2J"', "line 2: this holds a control character"),
        ("hca: !!python/name:os.system x", "line 2: tags such as"),
        ("hca: &a [*a]", "line 2: no &a ends before here"),
        ("---\ntc: 1", "expected one set of settings"),
        pytest.param("a: " + "[" * 500, "line 2: this is nested more than 16", id="deep"),
        pytest.param(ALIASES, "more than 500,000 values", id="aliases"),
        pytest.param("#" * (4 << 20), "larger than 4 MiB", id="large"),
    ],
)
def test_config__refusals_name_the_file_the_line_and_the_fix(tmp_path, text, message):
    with pytest.raises(SettingError, match=rf"site\.yaml: .*{re.escape(message)}"):
        read(tmp_path, f"version: 1\n{text}")


def test_yaml__merges_and_leaves_names_as_they_are(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("version: 1\nA: &a {No: 1:30, x: ~}\nb: {<<: *a, x: 'null'}")
    assert yaml_file.read(path, version=1, expected="").fields == {
        "a": {"No": "1:30", "x": None},
        "b": {"No": "1:30", "x": "null"},
    }


def test_env__exports_a_config_and_its_policy_as_text(tmp_path):
    policy = tmp_path / "it's $(a) policy"
    policy.write_text("version 1")
    read(tmp_path, f"version: 1\nhca: $(touch ran);`x`'\ntuner_policy: {policy.name}")
    script = 'eval "$("$0" env --config site.yaml)" && env -0'
    listing = subprocess.check_output(["sh", "-c", script, COMMAND], cwd=tmp_path, text=True)
    exported = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    assert exported["UCCL_PY_HCA"] == "$(touch ran);`x`'"
    assert exported["UCCL_PY_TUNER_POLICY"] == str(policy)
    assert exported["NCCL_TUNER_PLUGIN"] == uccl_py.tuner_path()
    assert not (tmp_path / "ran").exists()


def test_commands__ranks_get_the_config_over_the_environment(tmp_path):
    read(tmp_path, "version: 1\nwire: udp\npaths: 3\nifname: nowhere")
    options = ["-b", 8, "-e", 8, "-n", 1, "--config", tmp_path / "site.yaml"]
    results, _ = bench_json(tmp_path, "all_reduce", *options, env={"UCCL_PY_PATHS": "5"})
    assert results["settings"]["UCCL_PY_PATHS"] == "3"
