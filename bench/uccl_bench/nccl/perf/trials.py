"""The runs that `uccl-bench tune` learns from: a sweep of its own, or saved outputs."""

import itertools
import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl import env
from uccl_bench.nccl.perf import checks, parser
from uccl_bench.nccl.perf.learning import ANY, DEFAULT, Choice, Job, Trial, ruled_out
from uccl_bench.nccl.perf.run import Run
from uccl_bench.nccl.perf.runner import Runner

# The algorithms that NCCL has for each collective. CollNet is tried only when asked for.
ALGORITHMS = {
    "allreduce": ("ring", "tree", "nvls", "nvlstree", "collnetdirect", "collnetchain"),
    "allgather": ("ring", "pat", "nvls", "collnetdirect"),
    "reducescatter": ("ring", "pat", "nvls", "collnetdirect"),
    "broadcast": ("ring",),
    "reduce": ("ring",),
}
ALL_ALGORITHMS = tuple(dict.fromkeys(itertools.chain(*ALGORITHMS.values())))
PROTOCOLS = ("ll", "ll128", "simple")
CHANNELS = tuple(str(count) for count in range(1, 65))
# Two runs that agree in this many different times are copies of one, as chance would not do that.
_COPY_TIMES_MIN = 8


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _in_name(path: Path, names: Sequence[str]) -> list[str]:
    """The names that are words of a file's name. all_reduce is allreduce, and not also reduce."""
    longest_first = sorted(names, key=len, reverse=True)
    spellings = "|".join("[-_]?".join(name) for name in longest_first)
    found = re.findall(rf"(?<![a-z])(?:{spellings})(?![a-z])", path.name.lower())
    return list(dict.fromkeys(map(_normalised, found)))


def job_of(run: Run) -> Job:
    path = Path(run.source)
    named = _in_name(path, list(ALGORITHMS)) or _in_name(path.absolute().parent, list(ALGORITHMS))
    collective = run.program or (named[0] if len(named) == 1 else None)
    if not collective:
        raise UsageError(
            f"{run.source} does not say which collective ran; put that in its name, as in "
            "all_reduce-ring-simple.txt"
        )
    if collective not in ALGORITHMS:
        raise UsageError(
            f"NCCL lets no tuner choose for {collective}; use one of {', '.join(ALGORITHMS)}"
        )
    if run.grouped != 1:
        raise UsageError(f"{run.source} groups operations, which hides their size; leave out -m")
    run.program = collective  # run.shape and choice_of depend on it
    if (shape := run.shape) is None:
        raise UsageError(
            f"{run.source} does not show how many ranks and nodes ran: some of its lines "
            "`# Rank ... on HOST` are missing, or belong to another job; keep the whole output"
        )
    return Job(collective, *shape)


def _require_tuner_asked(run: Run, choice: Choice) -> None:
    if (
        choice != DEFAULT
        and run.logged(r"TUNER/UCCLpy: .* (rules are for)")
        and not run.rule_outcomes
    ):
        raise UsageError(
            f"{run.source} was to run {choice}, but its log shows no rule of the tuner in use; "
            "NCCL asks no tuner on one rank, or about the kernels of -R 2 and -D"
        )


def _forced(value: str, collective: str | None) -> str:
    """The part of a value such as `ring;allreduce:tree` that is for this collective."""
    entries = dict(f":{entry}".split(":")[-2:] for entry in value.lower().split(";"))
    return entries.get(collective or "", entries.get("", ""))


def choice_of(run: Run) -> Choice:
    """Works out what a run chose, from NCCL's log and a file name like ring-ll128-8ch.2.txt."""
    path = Path(run.source)
    counts = re.findall(r"(?<![a-z0-9])(\d{1,2})[-_]?ch(?:annels?)?(?![a-z])", path.name.lower())
    tuned = run.tuned or run.logged(r"TUNER/Plugin: Using (?!internal)(.)")
    # If a complete log shows any variable, it shows every one that NCCL read.
    whole = not run.fault and run.networks and run.logged(r"(\w+) set by environment")
    parts = []
    for variable, named, known in (
        ("ALGO", _in_name(path, ALL_ALGORITHMS), ALL_ALGORITHMS),
        ("PROTO", _in_name(path, PROTOCOLS), PROTOCOLS),
        ("MAX_NCHANNELS", counts, CHANNELS),
    ):
        logged = run.logged(rf"NCCL_{variable} set by environment to (\S*\w)")
        values = [_forced(value, run.program) for value in logged if not tuned]
        # A list, or an exclusion such as ^LL128, leaves the choice to NCCL.
        forced = [value for value in values if value.isalnum()]
        # The channels are exempt, because other variables can set them too.
        if named and whole and not (tuned or forced or variable == "MAX_NCHANNELS"):
            raise UsageError(
                f"{path} is named {named[0]}, but its log does not show NCCL_{variable} set to "
                "that; let the variable through the launcher, or rename the file"
            )
        found = sorted({*forced, *(name.lstrip("0") for name in named)})
        if len(found) > 1 or not set(found) <= set(known):
            raise UsageError(
                f"{path}: its name and its log give NCCL_{variable} as {' and '.join(found)}, "
                "which is not one valid choice; rename it"
            )
        parts.append(found[0] if found else ANY)
    choice = Choice(*parts)
    called_default = _in_name(path, ["default", "baseline"])
    if called_default and (choice != DEFAULT or "applies" in run.rule_outcomes):
        ran = "a tuner's rule" if choice == DEFAULT else choice
        raise UsageError(f"{path} is named as NCCL's default, but ran with {ran}; rename it")
    if not run.fault:
        _require_tuner_asked(run, choice)
    if choice == DEFAULT and not called_default and (tuned or not run.networks):
        raise UsageError(
            f"{path} does not say what was chosen; name it like default.1.txt or "
            "ring-ll128-8ch.1.txt, or run with NCCL_DEBUG=INFO"
        )
    return choice


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        found = sorted(path.iterdir()) if path.is_dir() else [path]
        for each in found:
            if each == path or (
                each.is_file() and each.suffix != ".policy" and each.name[0] != "."
            ):
                yield each


def saved(paths: Sequence[Path]) -> list[Trial]:
    """Reads saved outputs, given as files or folders."""
    # A file that is named twice counts once.
    files = {os.path.realpath(path): path for path in _files(paths)}.values()
    runs = [run for path in files for run in parser.read(path)]
    for run in runs:
        if not (run.times_us or run.ranks or run.failure or run.log):
            raise UsageError(f"{run.source} is not what nccl-tests prints; save that, not its -J")
    jobs = {id(run): job_of(run) for run in runs if not run.fault}
    if not jobs:
        reasons = [f"{run.source} {run.fault}" for run in runs] or ["there are no files"]
        raise UsageError("\n  ".join(["no run can be used:", *reasons]))
    networks = sorted({name for run in runs if not run.fault for name in run.networks})
    if len(networks) > 1:
        raise UsageError(f"these runs used the networks {' and '.join(networks)}; tune for one")
    by_job = defaultdict(list)
    trials: dict[object, Trial] = {}
    for run in runs:
        choice = choice_of(run)
        if run.fault:  # It may have failed before it said what it is, so it counts in every job.
            trials |= {(job, id(run)): Trial(job, choice, run) for job in jobs.values()}
            continue
        job, times = jobs[id(run)], tuple(itertools.chain(*run.times_us.values()))
        by_job[job].append(run)
        # A copy of a run counts once, or it would pass for a repeat without noise.
        key = (job, choice, times) if len(set(times)) >= _COPY_TIMES_MIN else id(run)
        trials[key] = Trial(job, choice, run)
    for each in by_job.values():
        checks.require_alike(each)
    return list(trials.values())


def _candidates(
    collective: str, algorithms: Sequence[str], protocols: Sequence[str], channels: Sequence[str]
) -> list[Choice]:
    possible = ALGORITHMS[collective]
    usual = [name for name in possible if not name.startswith("collnet")]
    choices = [
        Choice(algorithm, protocol, count)
        for algorithm, protocol, count in itertools.product(
            algorithms or usual, protocols, channels
        )
        if algorithm in possible and (protocol == "simple" or algorithm in ("ring", "tree"))
    ]
    if not choices:
        raise UsageError(f"NCCL has none of those algorithms and protocols for {collective}")
    return choices


def sweep(
    runner: Runner,
    rounds: int,
    algorithms: Sequence[str],
    protocols: Sequence[str],
    channels: Sequence[str],
    stock: bool,
) -> list[Trial]:
    """Runs the command with each choice, which a one-rule policy makes, as it will in use.

    NCCL_ALGO and NCCL_PROTO are not used for that, because they can force an unsafe choice.
    """
    os.environ.pop("UCCL_PY_TUNER_POLICY", None)
    network = {} if stock else env.job_variables()
    good: list[Run] = []

    def attempt(choice: Choice, number: int) -> Run:
        policy = runner.folder / f"{choice}.policy"
        rule = "" if choice == DEFAULT else f"* * * * {' '.join(choice)}\n"
        policy.write_text(f"version 1\n{rule}")
        tuner = env.tuner_variables(policy, "LD_LIBRARY_PATH" in network)
        run = runner.run(f"{choice}.{number}", network | tuner)
        if not run.fault:
            good.append(run)
            checks.require_alike([good[0], run])
            _require_tuner_asked(run, choice)
        return run

    first = attempt(DEFAULT, 1)
    if first.fault:
        raise BenchError(f"with NCCL's default, the command {first.fault}; see {first.source}")
    job = job_of(first)
    trials = [Trial(job, DEFAULT, first)]
    choices = _candidates(job.collective, algorithms, protocols, channels)
    tried = {part for choice in choices for part in choice}
    if untried := [name for name in algorithms if name not in tried]:
        print(
            f"# Not tried, as {job.collective} has no such choice: {', '.join(untried)}",
            file=sys.stderr,
        )
    for number in range(1, rounds + 1):
        # The order is new each round, so that a drift in the cluster favours no choice.
        order = choices + [DEFAULT] * (number > 1)
        random.Random(number).shuffle(order)
        for choice in order:
            if choice != DEFAULT and choice not in choices:
                continue
            run = attempt(choice, number)
            trials.append(Trial(job, choice, run))
            if run.fault:
                choices = [other for other in choices if other != choice]
            elif ruled_out(run):
                choices = [other for other in choices if other[:2] != choice[:2]]
    return trials
