"""`uccl-bench compare` and `tune`, with a stand-in for nccl-tests."""

import json
import os
import random
import re
import shlex
import sys

import pytest

from bench import fake_perf
from bench.command import bench, result_lines
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl.perf import compare, learning, parser, trials
from uccl_bench.nccl.perf.learning import DEFAULT, Choice
from uccl_bench.nccl.perf.runner import Runner, with_variables

TIMES = {1024: 20.5, 65536: 31.25, 1048576: 1200.0}
TEXT = fake_perf.text(TIMES)
INFO = "node1:4100:4177 [0] NCCL INFO Connected all rings\n"


@pytest.fixture
def job(tmp_path):
    """Makes a command whose launcher, like mpirun, passes no variables on."""
    program = tmp_path / "all_reduce_perf"
    program.write_text(
        f"#!/bin/sh\nexec {shlex.join([sys.executable, '-S', fake_perf.__file__])}\n"
    )
    program.chmod(0o755)
    keep = f"PATH={os.environ['PATH']}"
    return lambda faults="": [
        "env",
        "-i",
        keep,
        f"FAKE_PERF={faults}",
        str(program),
        "-f",
        "16",
    ]


def read(folder, text, name="out.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return parser.read(folder / name)


def prefixed(prefix, text=TEXT):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def older(text):
    """As nccl-tests 2.11 prints it."""
    text = re.sub(r"(?m)^# (nccl-tests|Collective).*\n| Group  0|    root|      -1", "", text)
    return re.sub(r"       0\b(?!\.)", "  2e-07", text.replace("#wrong", " error"))


def with_statistics(text):
    """As with -I 1 -S 1."""
    text = text.replace("#wrong", "#wrong i_min i_max i_p99 i_cv%").replace("%\n", "% timestamp\n")
    return re.sub(r"       0\b(?!\.)", " 0 1 2 3 4", text).replace("4\n", "4 2025-01-31 12:00:00\n")


FORMS = {
    "plain": TEXT,
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "capitals": TEXT.upper(),
    "srun": prefixed(" 0: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "prterun": prefixed("[prterun-node1-77@1,0]<stdout>: "),
    "kubectl": prefixed("2025-01-31T12:00:00.5Z [0] "),
    "colour": prefixed("\x1b[32mnode1:\x1b[0m "),
    "older": older(TEXT),
    "statistics": with_statistics(TEXT),
    "unchecked": re.sub(r"       0\b(?!\.)", "     N/A", TEXT),
    "exponent": TEXT.replace("1200.00", "1.2e+03"),
    "zero size": TEXT.replace("        1024   ", fake_perf.row(0, 0.1) + "        1024   ", 1),
    "log in rows": prefixed("0: ", TEXT.replace("-1 ", f"-1{INFO}{INFO}NCCL version 2.30.7\n ")),
    "text after the header": TEXT.replace("#wrong\n", "#wrong srun: caf\xe9\n"),
    "numeric host": TEXT.replace("0\n", f"0{INFO}\n").replace("node1", "10-0-0-1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_parser__as_people_save_it(tmp_path, form):
    (run,) = read(tmp_path, FORMS[form])
    assert run.times_us == {size: [time, time] for size, time in TIMES.items()}
    assert (run.fault, run.shape) == (None, (4, 2))
    assert run.checked == (form not in ("older", "unchecked"))


def test_parser__several_runs_in_utf16(tmp_path):
    runs = read(tmp_path, TEXT + older(TEXT).replace("20.50", "40.50"), encoding="utf-16")
    assert [run.times_us[1024][0] for run in runs] == [20.5, 40.5]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (TEXT[: TEXT.index("1200.00") + 2], "did not finish"),
        (TEXT.replace("       0\n", "   1e+06\n"), "gave 3000000 wrong values, first at 1024"),
        (older(TEXT).replace(": 0 OK", ": 2 FAILED"), "out of bounds"),
        (TEXT + "node2: Test NCCL failure common.cu:9 '\x1b]0;x'", "common.cu:9 '?]0;x'"),
    ],
    ids=["cut", "wrong", "bounds", "failure"],
)
def test_parser__faults(tmp_path, text, fault):
    assert fault in read(tmp_path, text)[0].fault


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("31.25", "31,25", "line 15: time is '31,25'"),
        ("65536", "65,536", "line 15: this looks like a result"),
        ("    31.25", "", "line 16: the row for 65536 bytes has too few columns"),
        ("    time", " cputime", "line 12: there is no column `time`"),
        ("size ", "", "line 14: a result comes before the header"),
    ],
)
def test_parser__what_is_ambiguous_is_refused(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(tmp_path, TEXT.replace(old, new))


def test_variables__go_before_the_program_and_no_other_word():
    srun = ["srun", "-J", "my_perf", "--output=a_perf"]
    assert with_variables([*srun, "/x/all_reduce_perf_mpi", "-e", "1G"], {"A": "b c"}) == [
        *srun,
        *("env", "A=b c", "/x/all_reduce_perf_mpi", "-e", "1G"),
    ]
    assert with_variables(["./job.sh"], {"A": "b"}) == ["./job.sh"]


# ---- compare


def test_compare__speed_up_over_the_best_stock_setting(tmp_path, job):
    path = tmp_path / "results.json"
    done = bench("compare", "--rounds", 2, "-J", path, "--", *job(), cwd=tmp_path)
    assert result_lines(done)[-1] == [
        *("67108864", "3455.4", "2896.2", "3150.4", "2337.0", "1.24x", "1.24-1.24", "0")
    ]
    assert "uccl-py: NCCL's log shows the network UCCLpy, with GPUDirect" in done.stdout
    assert json.loads(path.read_text())["sizes"][-1]["best_stock"] == "nccl-4qp"
    order = re.findall(r"# (\S+)\.\d:", done.stderr)
    assert order[:5] == ["nccl-1qp", "nccl-4qp", "nccl-16qp", "uccl-py", "nccl-4qp"]
    assert len(list(tmp_path.glob("uccl-compare-*/*.txt"))) == 8


def test_compare__faults_give_no_times(tmp_path, job):
    command = job("4qp=crash UCCLpy=wrong")
    done = bench("compare", "--rounds", 1, "--qps", "1,4", "--", *command, cwd=tmp_path, status=1)
    assert result_lines(done)[-1] == ["67108864", "3455.4", "-", "-", "-", "-", "uccl-py:6"]
    assert "exited with status 3; NCCL said: Got completion with error 12" in done.stdout


@pytest.mark.parametrize(
    ("faults", "message"),
    [("network=Socket", "shows the network Socket, not IB"), ("nodes=1", "at least two nodes")],
)
def test_compare__requires_the_log_to_confirm_the_transport(tmp_path, job, faults, message):
    runner = Runner(job(faults), tmp_path / "runs", "", 60)
    with pytest.raises(BenchError, match=message):
        compare.run_rounds(runner, compare.make_variants("IB", [4]), 1)


def test_runner__a_hung_run_is_ended_and_stays_a_fault_when_saved(tmp_path, job):
    run = Runner(job("ring-simple=hang"), tmp_path / "runs", "", 0.3).run("default", {})
    assert run.fault.startswith("hung")
    assert parser.read(tmp_path / "runs/default.txt")[0].fault == run.fault


# ---- tune


def rules(text):
    return [line.partition("#")[0].split() for line in text.splitlines()[1:] if line[0] != "#"]


def test_tune__sweeps_and_learns_the_same_from_what_it_saved(tmp_path, job):
    options = ["--rounds", 2, "--channels", "auto", "--algorithms", "Ring,tree", "--save", "runs"]
    done = bench("tune", *options, "--", *job("tree-simple=crash"), cwd=tmp_path)
    # tree-ll wins at 1K and 16K, and ring-ll's 1% at the first is too little.
    assert rules(done.stdout) == [["allreduce", "1K-64K", "4", "2", "tree", "ll", "*"]]
    assert (tmp_path / "nccl.policy").read_text() == done.stdout
    assert "# FAULT: tree-simple: " in done.stdout
    assert "# NCCL rules out ring-ll128 for allreduce" in done.stdout
    repeated = {path.name for path in tmp_path.glob("runs/*.2.txt")}
    assert repeated == {
        f"{name}.2.txt" for name in ("default", "ring-ll", "ring-simple", "tree-ll")
    }
    again = bench("tune", "--saved", "runs", "-o", "again.policy", cwd=tmp_path)
    assert rules(again.stdout) == rules(done.stdout)


def learnt(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return learning.policy_text(learning.learn(trials.saved([folder]), 0.03))


def test_saved__choices_come_from_names_and_logs_and_one_fault_bars_a_choice(tmp_path):
    def faster(factor):
        return fake_perf.text({size: time / factor for size, time in TIMES.items()})

    forced = "node1:1:1 [0] NCCL INFO NCCL_ALGO set by environment to Tree\n"
    files = {
        "default.txt": TEXT + faster(1.01) + faster(0.99),
        "slurm-7_LL128_8ch.out": forced + faster(1.5),
        "ring-ll.1.txt": faster(3),
        "ring-ll.2\nreduce * * * * * *": TEXT[:-80],
    }
    expected = ["allreduce", "1K-1M", "4", "2", "tree", "ll128", "8"]
    assert rules(learnt(tmp_path, files)) == [expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"run7.txt": TEXT}, "does not say what was chosen"),
        ({"ring-vs-tree.txt": TEXT}, "NCCL_ALGO as ring and tree"),
        ({"default.txt": older(TEXT)}, "does not say which collective"),
        ({"default.txt": TEXT.replace("all_reduce", "alltoall")}, "no tuner choose for alltoall"),
        ({"default.txt": TEXT.replace("agg iters: 1", "agg iters: 8")}, "leave out -m"),
        ({"default.json": "{}"}, "is not what nccl-tests prints"),
        ({"ring.txt": TEXT * 2}, "no good run of allreduce on 4 ranks and 2 nodes"),
        ({"default.txt": TEXT, "all_reduce-ring.txt": older(TEXT)}, "the default at least twice"),
    ],
)
def test_saved__says_what_is_missing(tmp_path, files, message):
    with pytest.raises(BenchError, match=message):
        learnt(tmp_path, files)


@pytest.mark.parametrize(
    ("t", "degrees", "tail"),
    [(6.314, 1, 0.05), (6.965, 2, 0.01), (2.571, 5, 0.025), (3.385, 30, 0.001)],
)
def test_t_tail__matches_the_tables(t, degrees, tail):
    assert learning.t_tail(t, degrees) == pytest.approx(tail, rel=0.002)


def test_winner__noise_seldom_wins_and_a_real_gain_nearly_always():
    rng = random.Random(1)
    choices = [DEFAULT, *(Choice("ring", "ll", str(count)) for count in range(1, 12))]

    def chosen(speedup):
        times = {choice: [rng.lognormvariate(0, 0.05) for _ in range(3)] for choice in choices}
        times[choices[1]] = [time / speedup for time in times[choices[1]]]
        return (learning.best_choice(times, 0.03) or [None])[0]

    assert sum(chosen(1) is not None for _ in range(200)) <= 4
    assert sum(chosen(1.35) == choices[1] for _ in range(100)) >= 95
