"""`uccl-bench plugin`, as a user runs it."""

import json
import os
import subprocess

import pytest

import uccl_py
from uccl_bench import launch
from uccl_bench.nccl.library import NcclLibraryError, find_library

QUICK = ["-n", "2", "--trials", "2", "-b", "1K", "-e", "256K", "-f", "256"]
COMMAND = launch.python_module("uccl_bench", "plugin")


def bench(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def rows(finished):
    assert finished.returncode == 0, finished.stderr
    return [line.split() for line in finished.stdout.splitlines() if not line.startswith("#")]


def test_compare__reports_both_transports_in_the_table_and_in_json(tmp_path):
    try:
        find_library()
    except NcclLibraryError as error:
        pytest.skip(str(error))
    path = tmp_path / "plugin.json"
    table = rows(bench("--compare", "--wire", "udp", "--np", 3, *QUICK, "-J", path))
    document = json.loads(path.read_text())
    assert (document["format"], document["evidence"], document["test"]) == (1, "loopback", "plugin")
    assert [(t["name"], t["table"]) for t in document["transports"]] == [
        ("UCCLpy", 12),
        ("Socket", 12),
    ]
    cases = [("latency", 8), ("bandwidth", 512 << 10)]
    cases += [(pattern, size) for pattern in ("ring", "tree") for size in (1 << 10, 256 << 10)]
    cases += [("alltoall", 1023), ("alltoall", 262_143)]
    expected = [(*case, name) for case in cases for name in ("UCCLpy", "Socket")]
    runs = document["runs"]
    assert [(run["pattern"], run["size"], run["transport"]) for run in runs] == expected
    assert [(row[0], int(row[1]), row[3]) for row in table] == expected
    for row, run in zip(table, runs, strict=True):
        assert (run["wrong"], run["rounds"], len(run["trial_seconds"])) == (0, 2, 2)
        assert float(row[4]) == pytest.approx(run["seconds"] * 1e6, abs=0.01)
        assert run["algbw"] == pytest.approx(run["size"] / run["seconds"] / 1e9)
    assert runs[0]["speedup"] == pytest.approx(runs[1]["seconds"] / runs[0]["seconds"])


def test_library__by_suffix_and_an_older_table():
    folder = os.path.dirname(uccl_py.plugin_path())
    finished = bench(
        *("ucclpy", "--table", 8, "--wire", "udp", "-p", "ring", "--protocol", "LL128", *QUICK),
        LD_LIBRARY_PATH=folder,
    )
    assert [row[2] for row in rows(finished)] == ["LL128"] * 2
    assert "# UCCLpy v8 (loopback)" in finished.stdout


def test_launcher__ranks_with_different_options_are_refused():
    with launch.reserved_port() as port, launch.ProcessGroup() as group:
        for rank, pattern in enumerate(("ring", "tree")):
            identity = launch.job_environment("127.0.0.1", port, "lo")
            identity |= launch.rank_environment(rank, [0, 0])
            group.start(
                [*COMMAND, "--wire", "udp", "-p", pattern], identity, stderr=subprocess.PIPE
            )
        for process in group.processes:
            assert b"different options" in process.stderr.read()
            assert process.wait() != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["/no/such/plugin.so"], "cannot load /no/such/plugin.so"),
        (["libm.so.6"], "exports none of ncclNetPlugin_v8 to ncclNetPlugin_v12"),
        (["-p", "star"], "choose from latency, bandwidth"),
        (["-b", "2M", "-e", "1M"], "the smaller one first"),
        (["--np", 1], "at least 2 ranks"),
        (["--wire", "udp", "--device", 7], "has no device 7"),
        (["--wire", "copper"], "UCCL_PY_WIRE is 'copper'"),
    ],
)
def test_mistake__is_explained(arguments, message):
    finished = bench(*arguments)
    assert finished.returncode != 0
    assert message in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.slow
@pytest.mark.soft_roce
def test_baseline__nccls_ib_transport_on_soft_roce():
    finished = bench("--baseline", "ib", "-p", "latency,ring", "-e", "1K", "-n", 2, "--trials", 1)
    assert [row[3] for row in rows(finished)] == ["UCCLpy", "IB"] * 2
    assert finished.stdout.count("(Soft-RoCE)") == 2
