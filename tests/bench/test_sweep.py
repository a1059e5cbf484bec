import os
import signal

import pytest

from bench.command import bench, bench_json, eventually, result_lines, running, with_patch
from formats.kept import assert_same_fields, kept
from support.ranks import run_job
from uccl_bench import launch, transports
from uccl_bench.sweep.job import Job
from uccl_scheduler import ALGORITHMS

UDP = ("--wire", "udp")
QUICK = (*UDP, "-n", 1, "-w", 0)
ENDLESS = ("all_reduce", *UDP, "-b", "1M", "-e", "1M", "-N", 10_000)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_all_reduce__no_wrong_values(tmp_path, ranks):
    arguments = "all_reduce", *QUICK, "-b", 0, "-e", "4M", "-f", 5, "--np", ranks
    document, done = bench_json(tmp_path, *arguments)
    lines = result_lines(done)
    counts = [0, *(5**power // 4 for power in range(10))]
    assert [line[:5] for line in lines] == [
        [str(4 * count), str(count), "float", "sum", "-1"] for count in counts
    ]
    assert all(len(line) == 13 and line[8] == line[12] == "0" for line in lines)
    assert "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : " in done.stdout

    assert (document["format"], document["evidence"]) == (1, "loopback")
    assert len(document["ranks"]) == ranks
    last = document["results"][-1]
    assert last["in_place"]["algbw"] == pytest.approx(last["size"] / last["in_place"]["time"] / 1e3)
    factor = 2 * (ranks - 1) / ranks
    assert last["in_place"]["busbw"] == pytest.approx(factor * last["in_place"]["algbw"])


def test_all_reduce__every_type_and_operation():
    sizes = "-b", 80_008, "-e", 80_008
    done = bench("all_reduce", *QUICK, *sizes, "-d", "all", "-o", "all", "-u", 1, "--np", 3)
    lines = result_lines(done)
    assert len({tuple(line[2:4]) for line in lines}) == 12 * 6
    assert {(line[8], line[12]) for line in lines} == {("0", "0")}


@pytest.mark.parametrize(
    ("test", "last", "factor"),
    [
        ("alltoall", [399_984, 33_332, -1], 2 / 3),
        ("alltoallv", [399_984, 33_332, -1], 2 / 3),
        ("all_gather", [399_984, 33_332, -1], 2 / 3),
        ("reduce_scatter", [399_984, 33_332, -1], 2 / 3),
        ("gather", [399_984, 33_332, 1], 2 / 3),
        ("scatter", [399_984, 33_332, 1], 2 / 3),
        ("broadcast", [400_000, 100_000, 1], 1),
        ("reduce", [400_000, 100_000, 1], 1),
        ("sendrecv", [400_000, 100_000, -1], 1),
        ("barrier", [0, 0, -1], 1),
        ("permutation", [400_000, 100_000, -1], 1),
        ("incast", [400_000, 100_000, 1], 2),
    ],
)
def test_patterns__no_wrong_values(tmp_path, test, last, factor):
    sizes = "-b", 0, "-e", 400_000, "-i", 200_000
    document, _ = bench_json(tmp_path, test, *QUICK, *sizes, "-r", 1, "-c", 2, "--np", 3)
    rows = document["results"]
    assert [row[half]["wrong"] for row in rows for half in ("out_of_place", "in_place")] == [0] * 6
    assert [rows[-1][name] for name in ("size", "count", "root")] == last
    assert rows[-1]["in_place"]["busbw"] == pytest.approx(factor * rows[-1]["in_place"]["algbw"])


def test_algo_all__judges_the_choice_that_a_topology_leads_to(tmp_path):
    path = tmp_path / "topology.yaml"
    path.write_text("version: 1\nrate: 1G\nlatency: 20 us\nracks: [{hosts: 127.0.0.1}]\n")
    options = "--algo", "all", "--topology", path, "--no-stagger", "--np", 4
    document, _ = bench_json(
        tmp_path, "all_reduce", *QUICK, "-b", 64, "-e", "256K", "-f", 4096, *options
    )
    small, large = (row["auto"] for row in document["results"])
    assert (small in ("doubling", "tree"), large) == (True, "ring")  # by the machine's cores
    for row in document["results"]:
        measured = [row[name] for name in ALGORITHMS["all_reduce"]]
        assert {each["wrong"] for each in measured} == {0}
        assert row["auto_over_best"] == row[row["auto"]]["time"] / min(x["time"] for x in measured)


def test_all_gather__values_of_unequal_lengths():
    gathered = run_job(lambda comm: Job(comm, None).all_gather("ab" * comm.rank), 3)
    assert gathered == [["", "ab", "abab"]] * 3


def test_algo__of_another_collective_is_refused():
    done = bench("reduce_scatter", "--algo", "tree", status=2)
    assert "reduce_scatter has no tree; try auto, ring, all" in done.stderr


CORRUPT_ONE_VALUE = """
import uccl_py
real = uccl_py.Communicator.all_reduce
def corrupt(self, array, *arguments, **options):
    result = real(self, array, *arguments, **options)
    if self.rank == 1 and result.size == 1000:
        result[-1] += 1
    return result
uccl_py.Communicator.all_reduce = corrupt
"""
MOVE_NOTHING = """
from uccl_bench.transports.engine import Engine
Engine.exchange = Engine.collective = lambda *_, **__: lambda: None
"""


@pytest.mark.parametrize(
    ("test", "patch", "wrong"),
    [("all_reduce", CORRUPT_ONE_VALUE, 1), ("permutation", MOVE_NOTHING, 2000)],
    ids=["one value corrupted", "nothing moved"],
)
def test_check__fails_on_wrong_data(tmp_path, test, patch, wrong):
    done = bench(test, *QUICK, "-b", 4000, "-e", 4000, env=with_patch(tmp_path, patch), status=1)
    (line,) = result_lines(done)
    assert int(line[8]) == int(line[12]) == wrong
    assert f"# Out of bounds values : {2 * wrong} FAILED" in done.stdout


@pytest.mark.parametrize("test", ["all_gather", "reduce_scatter", "broadcast"])
def test_check__fails_when_a_collective_does_nothing(tmp_path, test):
    env = with_patch(tmp_path, MOVE_NOTHING)
    (line,) = result_lines(bench(test, *QUICK, "-b", 4096, "-e", 4096, env=env, status=1))
    assert min(int(line[8]), int(line[12])) > 900


def test_compare__times_each_installed_peer(tmp_path):
    peers = [name for name in ("gloo", "open-mpi") if not transports.KINDS[name].missing()]
    if not peers:
        pytest.skip("neither torch nor Open MPI is installed")
    sizes = "-b", 8, "-e", "32K", "-f", 4096
    document, done = bench_json(tmp_path, "all_reduce", *QUICK, *sizes, "--compare")
    assert len(document["results"]) == len(result_lines(done)) == 2
    for row in document["results"]:
        assert [row[name]["wrong"] for name in ("uccl-py", *peers)] == [0] * (1 + len(peers))
        assert row["ratios"] == {x: row["uccl-py"]["time"] / row[x]["time"] for x in peers}
    if len(peers) == 2:
        assert_same_fields(kept("results/sweep-compare.json"), document, fixed={"format", "test"})


def test_all_reduce__is_one_rank_under_mpirun():
    if transports.KINDS["open-mpi"].missing():
        pytest.skip("Open MPI is not installed")
    with launch.reserved_port() as port:
        env = launch.job_environment("127.0.0.1", port, "lo")
        mpirun = transports.mpirun_command(3, "lo")
        done = bench("all_reduce", *QUICK, "-b", "1K", "-e", "1K", prefix=mpirun, env=env)
    assert "nRanks 3" in done.stdout
    assert [line[8] for line in result_lines(done)] == ["0"]


def test_idle__reports_both_states(tmp_path):
    document, done = bench_json(tmp_path, "idle", *UDP, "--seconds", 0.1)
    assert [line[0] for line in result_lines(done)] == ["connected", "receives-posted"]
    assert all(share > 0 for share in document["core_share"].values())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-e", "1M"], 2, "-b (32 MiB) is larger than -e (1 MiB)"),
        (["-b", "8Q"], 2, "-b: '8Q' is not a size"),
        (["-d", "complex"], 2, "there is no type complex"),
        (["-J", "missing/out.json"], 2, "does not exist"),
        (["--wire", "pigeon"], 1, "pigeon"),
        ([*UDP, "-n", 10**6, "-T", 0.05, "--np", 1], 1, "took more than -T"),
    ],
)
def test_all_reduce__failure_is_one_line(arguments, status, message):
    (line,) = bench("all_reduce", *arguments, status=status).stderr.splitlines()
    assert line.startswith("uccl-bench: ")
    assert message in line


@pytest.mark.parametrize("ending", ["interrupt", "kill", "kill a rank"])
def test_launch__leaves_no_process(ending):
    with running(*ENDLESS) as (process, descendants):
        while process.stdout.readline().startswith("#"):
            pass
        ranks = sorted(set(descendants()) - {process.pid})
        assert len(ranks) == 2
        if ending == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait() == 130
        elif ending == "kill":
            process.kill()
        else:
            os.kill(ranks[1], signal.SIGKILL)
            assert process.wait() == 137
        eventually(lambda: not descendants())
        errors = process.stderr.read()
    assert "Traceback" not in errors
    assert ("was killed by signal 9" in errors) == (ending == "kill a rank")
