"""What `tune` and `compare` make of outputs that are old, cut, mixed or not what they seem."""

import re

import pytest

from bench.command import bench, result_lines
from bench.perf_layouts import PROGRAMS, RELEASES, SIZES, output
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl.perf import compare, learning, parser, trials
from uccl_bench.nccl.perf.runner import Runner, with_variables

WHOLE = output()
TWICE = {size: [time, time] for size, time in SIZES.items()}
NETWORK = ["Using network IB", "NCCL_IB_HCA set by environment to mlx5"]
POLICY = "TUNER/UCCLpy: policy 1f from {}: 1 of 1 rules are for 16 ranks on 2 nodes"


def read(folder, text):
    (folder / "out.txt").write_text(text)
    return parser.read(folder / "out.txt")


def without(pattern, text=WHOLE):
    return re.sub(rf"(?m)^.*(?:{pattern}).*\n", "", text)


def faster(factor, **options):
    return output(times={size: time / factor for size, time in SIZES.items()}, **options)


def learnt(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return learning.policy_text(learning.learn(trials.saved([folder]), 0.03))


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_read__every_program_of_every_release(tmp_path, release):
    for program in PROGRAMS:
        for host in (None, "gpu0", "unlisted"):
            info = f"{host}:7000:7000 [0] NCCL INFO Connected all rings\n" if host else ""
            text = output(release, program, interruption=info, every_column=bool(host))
            (run,) = read(tmp_path, text)
            assert (run.times_us, run.fault, run.shape) == (TWICE, None, (16, 2)), text
            assert run.program == (program.replace("_", "") if release >= (2, 16, 7) else None)


def test_read__a_time_of_seconds_and_repeated_cycles(tmp_path):
    (run,) = read(tmp_path, output(times={8: 9.5, 1 << 34: 1.2e7}, cycles=2))
    assert run.times_us == {8: [9.5] * 4, 1 << 34: [1.2e7] * 4}


@pytest.mark.parametrize("release", [RELEASES[0], RELEASES[-1]], ids=str)
def test_read__a_run_cut_anywhere_is_a_fault_and_spoils_no_other(tmp_path, release):
    first, second = output(release, ranks=9), faster(2, release=release, ranks=4)
    (alone,) = read(tmp_path, second)
    for end in range(first.index("\n"), first.index("# Out of bounds"), 7):
        cut, run = read(tmp_path, first[:end] + second)
        assert cut.fault, end
        assert (run.times_us, run.shape, run.fault) == (alone.times_us, (4, 1), None), end


INIT = "comm 0x1 rank 0 nRanks {} nNodes {} localRanks 8 localRank 0 MNNVL 0"
OLD_INIT = "comm 0x1 rank 0 nranks 16 cudaDev 0 busId 1b000 - Init COMPLETE"
LAST_HOST = r"Rank +(8|9|1\d) "


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (without("Rank  0 "), None),
        (without("Rank  [0-7] "), None),
        (without("Rank  5 "), None),
        (without("Rank 15 "), None),
        (without(LAST_HOST, output(program="all_gather")), None),
        (without("Rank 511 ", output(program="reduce_scatter", ranks=512)), None),
        (output(program="reduce_scatter", ranks=512), (512, 64)),
        (without(LAST_HOST, output(program="reduce", log=[OLD_INIT])), None),
        (output(log=[INIT.format(1, 1)]), None),
        (without("Rank  [0-7] ", output(log=[INIT.format(16, 2)])), (16, 2)),
        (output(ranks=32, groups=range(8)), (4, 4)),
        (output(groups=(7, 15)), (8, 2)),
    ],
    ids=[
        *("first", "first host", "middle", "last", "last host", "last of many", "all of many"),
        *("old log", "another job's log"),
        *("the log has it", "split", "no group 0"),
    ],
)
def test_shape__is_right_or_unknown(tmp_path, text, shape):
    assert read(tmp_path, text)[0].shape == shape


def test_saved__missing_ranks_are_refused_when_only_a_name_gives_the_collective(tmp_path):
    folder = tmp_path / "runs-all-gather"
    folder.mkdir()
    text = output(RELEASES[2], "all_gather")
    files = {
        "default.txt": text * 2,
        "ring.txt": faster(2, release=RELEASES[2], program="all_gather"),
    }
    assert re.search(r"allgather +4K-1G +16 +2 +ring", learnt(folder, files))
    with pytest.raises(UsageError, match="how many ranks and nodes"):
        learnt(folder, {"ring.txt": without(LAST_HOST, text)})


def rows_of(text):
    return "".join(re.findall(r"(?m)^ +\d.*\n", text))


ROWS, FOOTER = rows_of(WHOLE).splitlines(keepends=True), "# Out of bounds values : 0 OK\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("".join(2 * line for line in WHOLE.splitlines(keepends=True)), "second footer"),
        (WHOLE + ROWS[2] + FOOTER, "comes after the footer"),
        (WHOLE.replace(ROWS[1], ROWS[2] + ROWS[1]), "out of order"),
        (WHOLE.replace(ROWS[0], ROWS[0].rstrip()), "too many columns"),
    ],
    ids=["two jobs in step", "a tail", "another job's row", "two rows in a line"],
)
def test_read__mixed_outputs_are_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=f"{message}.* several jobs"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (output(RELEASES[0]).replace("2e-07", " -nan", 1), "an error of -nan at 4096 bytes"),
        (WHOLE + " .. gpu1 pid 7009: Test failure common.cu:1\n", "failed: Test failure"),
    ],
    ids=["NaN", "another rank"],
)
def test_read__faults_that_the_footer_misses(tmp_path, text, fault):
    assert fault in read(tmp_path, text)[0].fault


def test_read__a_log_that_comes_late_is_no_other_run(tmp_path):
    late = (
        "gpu1:1:1 [0] NCCL INFO cudaDriverVersion 1\ngpu1:1:2 [0] NCCL INFO Using network Socket\n"
    )
    (run,) = read(tmp_path, output(log=NETWORK) + late)
    assert run.networks == ["IB", "Socket"]


# ---- tune --saved

DEFAULTS = {"default.txt": WHOLE + faster(1.01)}
BLOCKING = "# Blocking Enabled: wait for completion and barrier after each collective\n# Using"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tree", faster(2, datatype="half"), "differ in -d: float against half"),
        ("tree", WHOLE.replace(" sum ", " max "), "differ in -o"),
        ("tree", WHOLE.replace("graph: 0", "graph: 20"), "differ in -G"),
        ("tree", WHOLE.replace("# Using", BLOCKING), "differ in -z"),
        ("tree", WHOLE.replace("library=22809", "library=23007"), "2.28.9 against 2.30.7"),
        ("tree", output(log=NETWORK), "does not show NCCL_ALGO"),
        ("tree", output(log=[POLICY.format("a")]), "no rule of the tuner in use"),
        ("tree", output(log=["NCCL_ALGO set by environment to allreduce:ring"]), "ring and tree"),
        ("baseline", output(log=["TUNER/UCCLpy: line 2 applies"]), "ran with a tuner's rule"),
        ("tree", "# uccl-bench all_reduce nRanks 16\n" + WHOLE, "not what nccl-tests prints"),
    ],
    ids=lambda value: value[:20],
)
def test_saved__a_gain_that_may_have_another_cause_makes_no_rule(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        learnt(tmp_path, DEFAULTS | {f"{name}.txt": text})


def test_saved__a_choice_for_one_collective(tmp_path):
    log = [*NETWORK, "NCCL_ALGO set by environment to Ring;AllReduce:Tree;broadcast:ring"]
    assert re.search(r" 16 +2 +tree ", learnt(tmp_path, DEFAULTS | {"7.out": faster(2, log=log)}))


def test_saved__a_copy_is_no_repeat(tmp_path):
    def run(start):
        return output(times={1024 << power: start + power for power in range(8)})

    files = {"default.txt": run(50), "default (copy).txt": run(50), "tree.txt": run(45)}
    with pytest.raises(BenchError, match=r"noise .* is unknown"):
        learnt(tmp_path, files)


def test_saved__says_whether_any_choice_was_measured(tmp_path):
    text = learnt(tmp_path, DEFAULTS | {"tree.txt": WHOLE[:-200]})
    assert "no choice has a good run" in text
    assert "No choice beat" not in text
    assert "No choice beat" in learnt(tmp_path, {"ring.txt": faster(1.02)})


# ---- running


def test_variables__reach_every_program_of_the_command():
    command = ["mpirun", "-n", "1", "/a_perf", "-J", "b_perf", ":", "/c_perf", "-g", "2"]
    assert " ".join(with_variables(command, {"A": "1"})) == (
        "mpirun -n 1 env A=1 /a_perf -J b_perf : env A=1 /c_perf -g 2"
    )
    with pytest.raises(UsageError, match="name the program in every part"):
        with_variables(["mpirun", "./rank.sh", ":", "/c_perf"], {"A": "1"})


def printing(folder, text, name="all_reduce_perf"):
    """A command that prints this, with the shell's variables in it expanded."""
    (folder / name).write_text(f"#!/bin/sh\ncat <<END\n{text}END\n")
    (folder / name).chmod(0o755)
    return [str(folder / name)]


CONNECTED = ["Using network $NCCL_NET", "Channel 00/0 : 7[7] -> 8[0] [send] via NET/$NCCL_NET/0"]
OUR_POLICY = POLICY.format("$UCCL_PY_TUNER_POLICY")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (["Using network Socket", OUR_POLICY], "shows the network Socket, not UCCLpy"),
        (CONNECTED, "does not show the tuner"),
        ([POLICY.format("/etc/site.policy")], "shows the policy /etc/site.policy"),
        ([OUR_POLICY, OUR_POLICY.replace("1f", "2e")], "shows several policies"),
        ([OUR_POLICY], "no rule of the tuner in use"),
    ],
    ids=["no plugin", "no tuner", "another policy", "two policies", "never asked"],
)
def test_tune__stops_when_a_run_is_not_the_one_it_asked_for(tmp_path, log, message):
    runner = Runner(printing(tmp_path, output(log=log)), tmp_path / "runs", "", 60)
    with pytest.raises(BenchError, match=message):
        trials.sweep(runner, 2, ["ring"], ["ll"], ["*"], stock=False)


def test_runner__what_it_knows_is_saved_with_the_output(tmp_path):
    command = printing(tmp_path, output(RELEASES[0], log=["Using network Socket"]))
    with pytest.raises(BenchError):
        Runner(command, tmp_path / "runs", "", 60).run("default", {"NCCL_NET": "IB"})
    (run,) = parser.read(tmp_path / "runs/default.txt")
    assert run.program == "allreduce"
    assert "shows the network Socket" in run.fault


def compared(folder, command, rounds=1):
    variants = compare.make_variants("Socket", [])
    compare.run_rounds(Runner(command, folder / "runs", "", 60), variants, rounds)
    return compare.summarise(variants)


def test_compare__a_script_must_pass_the_variables_to_every_host(tmp_path):
    with pytest.raises(BenchError, match="has nothing from gpu1"):
        compared(tmp_path, printing(tmp_path, output(log=CONNECTED), "job.sh"))


def test_compare__runs_must_be_of_one_job(tmp_path):
    text = output(log=[*CONNECTED, INIT.format(16, "${#NCCL_NET_PLUGIN}")])
    with pytest.raises(BenchError, match="differ in job: 16 ranks on 4 nodes against"):
        compared(tmp_path, printing(tmp_path, text))


def test_compare__claims_only_what_good_runs_show(tmp_path):
    errors = "$([ $NCCL_NET = Socket ] && echo 0 OK || echo 2 FAILED)"
    text = output(log=[*CONNECTED, f"{CONNECTED[1]}/GDRDMA"]).replace(": 0 OK", f": {errors}")
    path = tmp_path / "results.json"
    arguments = "--sockets", "--rounds", 1, "-T", "1min", "-J", path
    done = bench("compare", *arguments, "--", *printing(tmp_path, text), cwd=tmp_path, status=1)
    assert result_lines(done)[1] == ["1048576", "412.5", "-", "-", "-", "N/A"]
    assert "Socket, with GPUDirect on only some connections" in done.stdout
    assert "UCCLpy" not in done.stdout + path.read_text()


def test_compare__gives_no_overall_speed_up_after_a_fault(tmp_path):
    once = f"$(mkdir {tmp_path}/failed 2>/dev/null && echo 2 FAILED || echo 0 OK)"
    command = printing(tmp_path, output(log=CONNECTED).replace(": 0 OK", f": {once}"))
    summary = compared(tmp_path, command, rounds=2)
    assert "1.00x          -" in compare.render(summary)
    assert "mean" not in compare.render(summary)
    assert "mean of the speed-ups: 1.00x" in compare.render(summary | {"faults": []})


@pytest.mark.parametrize(
    "arguments", [["compare", "--sockets", "--qps", "1,4,16"], ["tune", "--saved", "--rounds", 5]]
)
def test_flags__that_would_do_nothing_are_refused(tmp_path, arguments):
    done = bench(*arguments, "--", "true", cwd=tmp_path, status=2)
    assert done.stderr.startswith(f"uccl-bench: {arguments[2]} is for ")
