"""The sweeps take nccl-tests' command lines, with their meaning."""

import re
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import typer

from bench.command import bench_json, result_lines
from uccl_bench import launch
from uccl_bench.commands import sweeps
from uccl_bench.errors import UsageError
from uccl_bench.sweep import cases, standard
from uccl_bench.sweep.measure import Meter

QUICK = ("--wire", "udp", "-n", 1, "-w", 0)
# Every flag of nccl-tests 2.0 to 2.19, with its default.
NCCL_FLAGS = """
    t nthreads 1, g ngpus 1, b minbytes 32M, e maxbytes 32M, i stepbytes 1M, f stepfactor 1,
    n iters 20, m agg_iters 1, w warmup_iters 1, N run_cycles 1, p parallel_init 0, c check 1,
    o op sum, d datatype float, r root 0, z blocking 0, y stream_null 0, T timeout 0,
    G cudagraph 0, C report_cputime 0, S report_timestamps 0, J output_file out.json, a average 1,
    R local_register 0, x cta_policy 0, D device_implementation 0, V device_cta_count 16,
    M memory 0, u unalign 0, I per_iter_timing 0, K per_iter_skip 0
"""
DEFAULTS = [entry.split() for entry in NCCL_FLAGS.split(",")]


@pytest.fixture(scope="module")
def command():
    app = typer.Typer()
    sweeps.add_commands(app, "Sweeps")
    return typer.main.get_command(app)


@pytest.fixture
def parse(command, monkeypatch):
    """Gives the options of a command line, and starts no rank."""

    def options_of(line):
        found = []
        monkeypatch.setattr(sweeps, "_as_launcher", lambda options: found.append(options) or 0)
        command.main(line.split(), standalone_mode=False)
        return found[0]

    return options_of


def test_flags__all_are_taken_at_their_defaults_short_and_long(parse):
    plain = parse("all_reduce -n 20 -J out.json")
    assert parse("all_reduce " + " ".join(f"-{s} {value}" for s, _, value in DEFAULTS)) == plain
    assert parse("all_reduce " + " ".join(f"-{s}{value}" for s, _, value in DEFAULTS)) == plain
    assert parse("all_reduce_perf " + " ".join(f"--{n}={v}" for _, n, v in DEFAULTS)) == plain
    assert plain.remarks == []


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("-b 512KB", "minbytes", 524_288),
        ("-b 1.5mb", "minbytes", 1_572_864),
        ("-b 1e3", "minbytes", 1000),
        ("-b 0x400", "minbytes", 1024),
        ("-e 8GB", "maxbytes", 8 << 30),
        ("-e 2GiB", "maxbytes", 2 << 30),
        ("-i 4kbytes", "stepbytes", 4096),
        ("-b 64B", "minbytes", 64),
        ("-n 0x10", "iters", 16),
        ("-n 010", "iters", 8),
        ("-f 0", "stepfactor", 0),
        ("-r -1", "root", -1),
        ("-x -1 -c 2 -c 3", "check", 3),
        ("--warmup 7", "warmup_iters", 7),
        ("--w=7", "warmup_iters", 7),
        ("--agg-iters 4", "agg_iters", 4),
        ("-t 2 -g 4", "ranks_per_task", 8),
        ("-d f8e4m3", "types", ["f8e4m3"]),
        ("-o all", "ops", ["sum", "prod", "max", "min", "avg", "mulsum"]),
        # And uccl-bench's own, which are no abbreviations.
        ("-d Float16", "types", ["half"]),
        ("-T 0.5", "timeout", 0.5),
        ("-T 2min", "timeout", 120),
        ("--device cpu --np 3", "np", 3),
        ("--wire ud", "wire", "ud"),
        ("--algo Auto --no-stagger", "stagger", False),
        ("--topology racks.yaml --timeout 3", "timeout", 3),
    ],
)
def test_flags__have_their_meaning(parse, line, field, value):
    assert getattr(parse(f"reduce {line}"), field) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-G 10", "-G 10 needs a CUDA graph"),
        ("-R 2", "symmetric memory"),
        ("-x 1", "CTA policy"),
        ("-D 1", "device implementation"),
        ("-V 32", "CTA count"),
        ("-y 1", "add --device cuda"),
        ("-I 1 -K 20", "skip every iteration"),
        ("-S 1 --algo all", "--algo all replace"),
        ("-f 1.5", "give a whole number"),
        ("-r first", "give a rank, or all"),
    ],
)
def test_flags__that_cannot_be_honoured_say_why(parse, line, message):
    with pytest.raises(UsageError, match=message):
        parse(f"all_reduce {line}")


def test_flags__that_mean_nothing_to_a_test_are_named(parse):
    options = parse("sendrecv -o max -r 9 -i 8 -f 2 -K 1 -p 1")
    flags = [remark.split()[0] for remark in options.remarks]
    assert flags == ["-o", "-r", "-i", "-K", "-p"]
    assert parse("reduce -o max -r 1 -i 8 -I 1 -K 1 --no-stagger").remarks == []


@pytest.mark.parametrize("line", ["sendrecv --no-stagger", "incast --topology t.yaml"])
def test_flags__for_plans_are_refused_by_a_test_that_has_none(parse, line):
    with pytest.raises(UsageError, match=f"{line.split()[1]} .* follows no plan"):
        parse(line)


def test_variables__a_split_is_refused_unless_it_leaves_one_group(parse, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 8")
    with pytest.raises(UsageError, match="NCCL_TESTS_SPLIT divides"):
        parse("all_reduce")
    monkeypatch.setenv("NCCL_TESTS_SPLIT_MASK", "0x0")  # which takes precedence
    assert parse("all_reduce").test == "all_reduce"


def test_order__is_type_operation_root_cycle_size(parse):
    options = parse("reduce -b 8 -e 16 -f 2 -N 2 -r all -o all -d all")
    found = Meter(SimpleNamespace(rank=0, size=2), options).cases()
    order = [(case.type_name, case.op, case.root, case.size) for case in found]
    assert order[:9] == [
        *(("int8", "sum", root, size) for root in (0, 1) for size in (8, 16, 8, 16)),
        ("int8", "prod", 0, 8),
    ]
    assert list(dict.fromkeys(name for name, *_ in order)) == [
        *("int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double"),
        *("bfloat16", "f8e4m3", "f8e5m2"),
    ]


@pytest.mark.parametrize(
    ("spread", "parts"), [("", [480, 0, 160, 320]), ("0", [240] * 4), ("0.5", [352, 112, 192, 272])]
)
def test_alltoallv__sends_more_to_ranks_further_ahead(parse, monkeypatch, spread, parts):
    monkeypatch.setenv("NCCL_TESTS_ALLTOALLV_SPREAD", spread)
    world = SimpleNamespace(rank=1, size=4)
    case = cases.UnevenAllToAll(world, parse("alltoallv"), 1000, "float", "none", -1)
    # Blocks of 250 bytes round down to 240, so 960 bytes are shared out.
    assert [case._bytes(1, peer) for peer in range(4)] == parts
    assert (case.size, case.count) == (sum(parts), 60)


@pytest.mark.parametrize(("mode", "barriers", "seconds"), [(1, 6, 11), (2, 0, 1), (3, 2, 1)])
def test_blocking__only_mode_1_times_its_barriers(parse, monkeypatch, mode, barriers, seconds):
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    communicator = SimpleNamespace(barrier=lambda: spent.append(10))
    job = SimpleNamespace(communicator=communicator, all_gather_number=lambda own: [own])
    timing = Meter(job, parse(f"all_reduce -m 3 -z {mode}")).time(lambda: spent.append(1), 2)
    assert (spent.count(1), spent.count(10), timing.seconds) == (6, barriers, seconds)


def test_iteration_statistics__skip_the_first_and_take_the_nearest_rank():
    found = standard.iteration_statistics([1.0, *(n * 1e-6 for n in range(200, 0, -1))], 1)
    assert [found[name] for name in ("min_us", "max_us", "p99_us", "cv_pct")] == pytest.approx(
        [1, 200, 198, 57.447], abs=0.001
    )
    assert len(found["times_us"]) == 201


def test_reports__on_the_ranks_that_g_starts(tmp_path):
    flags = "-g 4 -b 1KB -e 1KB -C 1 -S 1 -I 1 -K 1 -n 3 -M 1 -a 3 -o max -R 1"
    env = {"NCCL_TESTS_MIN_BW": "1000"}
    document, done = bench_json(tmp_path, "hypercube", *QUICK, *flags.split(), env=env, status=1)
    (line,), (row,) = result_lines(done), document["results"]
    half = row["in_place"]
    assert (len(document["ranks"]), row["size"], row["count"], half["wrong"]) == (4, 1024, 64, 0)
    assert half["busbw"] == half["algbw"] == pytest.approx(768 / half["time"] / 1e3)
    assert half["cpu_time"] <= half["time"]
    assert line[13] == f"{half['cpu_time']:.2f}"
    assert line[17] == f"{min(half['per_iter']['times_us'][1:]):.2f}"
    assert time.strptime(" ".join(line[21:]), "%Y-%m-%d %H:%M:%S")
    assert document["memory"]["user_allocated"] == 1024 + 256
    for text in ("cputime", "# -o has no", "# -R has no", "# Host memory usage", "values : 0 OK"):
        assert text in done.stdout
    assert re.search(r"Avg bus bandwidth +: \S+ FAILED", done.stdout)


def test_g__gives_each_task_of_a_launcher_several_ranks(capfd):
    flags = *map(str, QUICK), "-b", "256", "-e", "256", "-g", "2", "-o", "mulsum", "-r", "all"
    assert launch.run_local(launch.python_module("uccl_bench", "reduce", *flags), 2) == 0
    rows = [line.split() for line in capfd.readouterr().out.splitlines() if line[0] != "#"]
    assert [(row[4], row[8], row[12]) for row in rows] == [(root, "0", "0") for root in "0123"]


def test_register__holds_both_buffers_while_their_size_runs(parse):
    held = []

    @contextmanager
    def register(array):
        held.append(array)
        yield
        held.pop()

    communicator = SimpleNamespace(endpoint=SimpleNamespace(register=register))
    job = SimpleNamespace(rank=0, size=2, communicator=communicator)
    meter = Meter(job, parse("all_gather -b 64 -e 128 -f 2 -R 1"))
    assert [[array.nbytes for array in held] for _ in meter.cases()] == [[32, 64], [64, 128]]
    assert held == []


def test_hypercube__needs_a_power_of_two(parse):
    with pytest.raises(UsageError, match="power of two of ranks, not 3"):
        next(Meter(SimpleNamespace(rank=0, size=3), parse("hypercube")).cases())
