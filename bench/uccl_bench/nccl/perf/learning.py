"""From timed runs to a tuner policy, which departs from NCCL only where a gain is beyond doubt."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from uccl_bench.errors import BenchError
from uccl_bench.nccl.perf.run import Run

ANY = "*"
# The chance, at one size, that noise alone makes some choice look better than NCCL's.
SIGNIFICANCE = 0.01


class Choice(NamedTuple):
    algorithm: str = ANY
    protocol: str = ANY
    channels: str = ANY

    def __str__(self) -> str:
        channels = self.channels if self.channels == ANY else f"{self.channels}ch"
        return "-".join(part for part in (*self[:2], channels) if part != ANY) or "default"


DEFAULT = Choice()


class Job(NamedTuple):
    """What a rule applies to, besides a range of sizes."""

    collective: str
    ranks: int
    nodes: int


class Trial(NamedTuple):
    job: Job
    choice: Choice
    run: Run


@dataclass(frozen=True)
class Rule:
    job: Job
    least: int
    most: int
    choice: Choice
    speedups: tuple[float, ...]  # at each size measured


@dataclass
class Policy:
    rules: list[Rule] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def ruled_out(run: Run) -> bool:
    """Whether the tuner had to leave every size of this run to NCCL."""
    return run.rule_outcomes == ["is skipped"]


def t_tail(t: float, degrees: int) -> float:
    """The chance that Student's t, with these degrees of freedom, exceeds `t`."""
    # For whole degrees the distribution is a finite series in the cosine of this angle.
    angle = math.atan(t / math.sqrt(degrees))
    odd = degrees % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return (1 - (2 / math.pi * (angle + within) if odd else within)) / 2


def best_choice(
    times: Mapping[Choice, Sequence[float]], gain: float
) -> tuple[Choice, float] | None:
    """The fastest choice that beats the default by `gain` and by the noise, and its speed-up."""
    logs = {choice: [math.log(time) for time in each] for choice, each in times.items()}
    variances = {choice: statistics.variance(each) for choice, each in logs.items() if each[1:]}
    degrees = sum(len(each) - 1 for each in logs.values())
    if DEFAULT not in logs or not degrees:
        return None
    pooled = sum(v * (len(logs[choice]) - 1) for choice, v in variances.items()) / degrees
    for choice in sorted(logs, key=lambda choice: statistics.fmean(logs[choice])):
        log_gain = statistics.fmean(logs[DEFAULT]) - statistics.fmean(logs[choice])
        if choice == DEFAULT or log_gain <= math.log1p(gain):
            break
        # A few runs may agree by luck, so no variance is taken to be below the pooled one.
        error = math.sqrt(
            sum(max(pooled, variances.get(c, 0.0)) / len(logs[c]) for c in (DEFAULT, choice))
        )
        # Multiplying by the number of choices is the Bonferroni correction.
        if not error or t_tail(log_gain / error, degrees) * (len(logs) - 1) < SIGNIFICANCE:
            return choice, math.exp(log_gain)
    return None


def _rules(job: Job, runs: Mapping[Choice, list[Run]], gain: float) -> list[Rule]:
    sizes = sorted({size for run in runs[DEFAULT] for size in run.times_us})
    # A rule reaches halfway to the next size measured, on a log scale, and not past either end.
    edges = [sizes[0] - 1, *(math.isqrt(a * b) for a, b in pairwise(sizes)), sizes[-1]]
    rules: list[Rule] = []
    for size, (below, most) in zip(sizes, pairwise(edges), strict=True):
        times = {
            c: [r.time_us(size) for r in each if size in r.times_us] for c, each in runs.items()
        }
        found = best_choice({choice: each for choice, each in times.items() if each}, gain)
        if found is None:
            continue
        choice, speedup = found
        if rules and (rules[-1].most, rules[-1].choice) == (below, choice):
            rules[-1] = replace(rules[-1], most=most, speedups=(*rules[-1].speedups, speedup))
        else:
            rules.append(Rule(job, below + 1, most, choice, (speedup,)))
    return rules


def learn(trials: Iterable[Trial], gain: float) -> Policy:
    """Makes the rules for each job. A choice that failed even once is never used."""
    policy = Policy()
    jobs: defaultdict[Job, defaultdict[Choice, list[Run]]]
    jobs = defaultdict(lambda: defaultdict(list))
    failed = set()
    for job, choice, run in trials:
        if run.fault:
            policy.notes.append(f"FAULT: {choice}: {run.source} {run.fault}")
            failed.add((job, choice))
        elif ruled_out(run):
            policy.notes.append(
                f"NCCL rules out {choice._replace(channels=ANY)} for {job.collective}"
            )
        else:
            jobs[job][choice].append(run)
    if not jobs:
        raise BenchError("\n  ".join(["no run can be used:", *policy.notes]))
    for job, runs in sorted(jobs.items()):
        usable = {c: each for c, each in runs.items() if c == DEFAULT or (job, c) not in failed}
        about = "{} on {} ranks and {} nodes".format(*job)
        if DEFAULT not in usable:
            raise BenchError(f"there is no good run of {about} with NCCL's default to compare with")
        if all(len(each) == 1 for each in usable.values()):
            raise BenchError(f"the noise of {about} is unknown; run the default at least twice")
        rules = _rules(job, usable, gain)
        policy.rules += rules
        measured = {
            c: {size for run in each for size in run.times_us} for c, each in usable.items()
        }
        if not any(sizes & measured[DEFAULT] for c, sizes in measured.items() if c != DEFAULT):
            policy.notes.append(f"For {about}, no choice has a good run at the default's sizes.")
        elif not rules:
            policy.notes.append(
                f"No choice beat NCCL's own by more than the noise and {gain * 100:g}% for {about}."
            )
    return policy


def _size(count: int) -> str:
    power = next(p for p in (3, 2, 1, 0) if count % 1024**p == 0)
    return f"{count // 1024**power}{' KMG'[power].strip()}"


def policy_text(policy: Policy) -> str:
    rows = [["# collective", "bytes", "ranks", "nodes", "algorithm", "protocol", "channels", ""]]
    for rule in policy.rules:
        low, high = f"{min(rule.speedups):.2f}x", f"{max(rule.speedups):.2f}x"
        span = f"{_size(rule.least)}-{_size(rule.most)}"
        collective, ranks, nodes = map(str, rule.job)
        comment = f"# {low}" if low == high else f"# {low} to {high}"
        rows.append([collective, span, ranks, nodes, *rule.choice, comment])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["version 1", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    # A file name in a note may hold a newline, which would end the comment.
    notes = ("".join(c if c.isprintable() else "?" for c in note) for note in policy.notes)
    return "\n".join([*lines, *(f"# {note}" for note in dict.fromkeys(notes))]) + "\n"
