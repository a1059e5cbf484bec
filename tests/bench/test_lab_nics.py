"""The lab with several NICs. These assert on data and counters; `make bench-nics` has the times."""

import pytest

from bench.command import bench, bench_json
from uccl_bench.scenario import load

BOTH = ("-t", "uccl-py,uccl-py-plugin")
SMALL = ("--seeds", 1, "--hosts", 2, "--size", "2M", "-T", 60)


def lab(folder, *arguments):
    document, done = bench_json(folder, "lab", *arguments)
    assert {(run["error"], run["wrong"]) for run in document["runs"]} == {(None, 0)}
    return document["runs"], done


@pytest.mark.parametrize(
    ("arguments", "share"),
    [
        (("two-nics", "--rate", "20M"), 1 / 2),
        (("unequal-nics", "--nics", "10M,30M", "--rate", "50M", "--rails", "isolated"), 1 / 4),
    ],
)
def test_striping__each_nic_carries_its_share(tmp_path, arguments, share):
    runs, _ = lab(tmp_path, *arguments, *SMALL, *BOTH)
    for run in runs:
        assert run["fraction_of_ideal"] < 1.05
        for first, second in run["nic_bytes"]:
            assert first + second > 2 * 2**20
            assert first / (first + second) == pytest.approx(share, abs=0.2)


def test_striping__a_transport_that_cannot_is_named(tmp_path):
    (run,), done = lab(tmp_path, "two-nics", *SMALL, "-t", "tcp-1")
    assert [second for _, second in run["nic_bytes"]] == [0, 0]
    assert "Only the first NIC was used by tcp-1" in done.stdout


@pytest.mark.parametrize(
    ("rails", "moved"), [("routed", [False, True]), ("isolated", [True, True])]
)
def test_cut__a_spare_finishes_the_all_reduce(tmp_path, rails, moved):
    path = tmp_path / "for-good.yaml"
    text = load.find("dead-nic").read_text()
    path.write_text(text.replace("until: 1500 ms", "").replace("500 ms", "100 ms"))
    runs, _ = lab(tmp_path, path, *SMALL, *BOTH, "--nics", "25M,25M", "--rails", rails)
    for run in runs:
        assert [spare > 2**19 for _, spare in run["nic_bytes"]] == moved
        assert run["longest_stall_seconds"] > 0.01


def test_cut__that_flaps_is_left_and_taken_back(tmp_path):
    path = tmp_path / "flap.yaml"
    path.write_text(
        "version: 1\ntopology: {nics: 2, stripe: false, rate: 5M, mtu: 1500}\n"
        "workload: {pattern: permutation, size: 2M}\n"
        "faults: [{kind: cut, hosts: [0], at: 100 ms, until: 600 ms, every: 1.5 s, times: 2}]\n"
    )
    (run,), _ = lab(tmp_path, path, *SMALL)
    assert run["counters"]["failovers"] > 2  # One cut moves each rank once.
    assert run["counters"]["failbacks"] >= 2
    assert run["counters"]["open_files"] == 0


def test_exec__offers_every_nic():
    script = 'echo "$UCCL_PY_IFNAME"; ls /sys/class/net'
    done = bench("lab", "exec", "--hosts", 2, "--nics", 2, "--", "sh", "-c", script)
    assert sorted(done.stdout.split()) == sorted(["=eth0,eth1", "eth0", "eth1", "lo"] * 2)
