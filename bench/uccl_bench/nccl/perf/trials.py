"""The runs that `uccl-bench tune` learns from: a sweep of its own, or saved outputs."""

import itertools
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl import env
from uccl_bench.nccl.perf import printout
from uccl_bench.nccl.perf.learning import ANY, DEFAULT, Choice, Job, Trial, ruled_out
from uccl_bench.nccl.perf.printout import Printout
from uccl_bench.nccl.perf.runner import Runner

# What NCCL has for each collective. CollNet is tried only when asked for.
ALGORITHMS = {
    "allreduce": ("ring", "tree", "nvls", "nvlstree", "collnetdirect", "collnetchain"),
    "allgather": ("ring", "pat", "nvls", "collnetdirect"),
    "reducescatter": ("ring", "pat", "nvls", "collnetdirect"),
    "broadcast": ("ring",),
    "reduce": ("ring",),
}
ALL_ALGORITHMS = tuple(dict.fromkeys(itertools.chain(*ALGORITHMS.values())))
PROTOCOLS = ("ll", "ll128", "simple")
CHANNELS_MAX = 64


def _squashed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _named(path: Path, names: Sequence[str]) -> list[str]:
    """Those in a file's name, as whole words; all_reduce is allreduce, and not also reduce."""
    longest_first = sorted(names, key=len, reverse=True)
    spellings = "|".join("[-_]?".join(name) for name in longest_first)
    found = re.findall(rf"(?<![a-z])(?:{spellings})(?![a-z])", path.name.lower())
    return list(dict.fromkeys(map(_squashed, found)))


def job_of(run: Printout) -> Job:
    named = _named(Path(run.source), list(ALGORITHMS))
    collective = _squashed(run.program or (named[0] if len(named) == 1 else ""))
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
    if run.shape is None:
        raise UsageError(
            f"{run.source} lacks the lines `# Rank ... on HOST`; keep the whole output"
        )
    return Job(collective, *run.shape)


def choice_of(run: Printout) -> Choice:
    """From the variables in NCCL's log, and from a name such as ring-ll128-8ch.2.txt."""
    path = Path(run.source)
    counts = re.findall(r"(?<![a-z0-9])(\d{1,2})[-_]?ch(?:annels?)?(?![a-z])", path.name.lower())
    tuned = run.logged(r"TUNER/UCCLpy: (policy)")
    parts = []
    for variable, named, known in (
        ("ALGO", _named(path, ALL_ALGORITHMS), ALL_ALGORITHMS),
        ("PROTO", _named(path, PROTOCOLS), PROTOCOLS),
        ("MAX_NCHANNELS", counts, [str(count + 1) for count in range(CHANNELS_MAX)]),
    ):
        logged = run.logged(rf"NCCL_{variable} set by environment to (\S*\w)")
        # A list, or an exclusion such as ^LL128, leaves the choice to NCCL.
        forced = [_squashed(value) for value in logged if value.isalnum() and not tuned]
        found = sorted({*forced, *(name.lstrip("0") for name in named)})
        if len(found) > 1 or not set(found) <= set(known):
            raise UsageError(
                f"{path}: its name and its log give NCCL_{variable} as {' and '.join(found)}, "
                "which is not one valid choice; rename it"
            )
        parts.append(found[0] if found else ANY)
    choice = Choice(*parts)
    called_default = _named(path, ["default", "baseline"])
    if called_default and choice != DEFAULT:
        raise UsageError(f"{path} is named as NCCL's default, but ran with {choice}; rename it")
    if choice == DEFAULT and not called_default and (tuned or not run.logged(r"(Using network)")):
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
    # By real path, since a file that is named twice is no repeat.
    files = {os.path.realpath(path): path for path in _files(paths)}.values()
    runs = [run for path in files for run in printout.read(path)]
    for run in runs:
        if not (run.times_us or run.hosts or run.failure or run.log):
            raise UsageError(f"{run.source} is not what nccl-tests prints; save that, not its -J")
    jobs = {id(run): job_of(run) for run in runs if not run.fault}
    if not jobs:
        reasons = [f"{run.source} {run.fault}" for run in runs] or ["there are no files"]
        raise UsageError("\n  ".join(["no run can be used:", *reasons]))
    networks = sorted({name for run in runs for name in run.logged(r"Using network (\S+)")})
    if len(networks) > 1:
        raise UsageError(f"these runs used the networks {' and '.join(networks)}; tune for one")
    # A run may fail before it says what it is, so its choice is barred from every job.
    return [
        Trial(job, choice_of(run), run)
        for run in runs
        for job in (set(jobs.values()) if run.fault else [jobs[id(run)]])
    ]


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
    """Each choice is made by a policy, as it will be later; NCCL_PROTO can force unsafe ones."""
    os.environ.pop("UCCL_PY_TUNER_POLICY", None)
    network = {} if stock else env.job_variables()

    def attempt(choice: Choice, number: int) -> Printout:
        policy = runner.folder / f"{choice}.policy"
        rule = "" if choice == DEFAULT else f"* * * * {' '.join(choice)}\n"
        policy.write_text(f"version 1\n{rule}")
        tuner = env.tuner_variables(policy, "LD_LIBRARY_PATH" in network)
        run = runner.run(f"{choice}.{number}", network | tuner)
        if not run.fault and not run.logged(r"TUNER/UCCLpy: (policy)"):
            raise BenchError(
                f"NCCL's log in {run.source} does not show the tuner; it needs NCCL 2.21 or later, "
                "and uccl-py at the same path on every node"
            )
        return run

    first = attempt(DEFAULT, 1)
    if first.fault:
        raise BenchError(f"with NCCL's default, the command {first.fault}; see {first.source}")
    job = job_of(first)
    trials = [Trial(job, DEFAULT, first)]
    choices = _candidates(job.collective, algorithms, protocols, channels)
    for number in range(1, rounds + 1):
        # In a new order each time, so that a drift in the cluster favours no choice.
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
