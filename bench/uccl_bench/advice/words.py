"""The advice in sentences, as a table and as JSON."""

import math
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from uccl_bench import config, units
from uccl_bench.advice.question import RATE, Job
from uccl_bench.advice.timing import (
    LL128_TREE,
    OURS,
    SHORT_RINGS,
    STOCK,
    TREE,
    TUNED,
    Setting,
    Timed,
)
from uccl_bench.advice.verdict import MARGIN, Advice, Row, Time, Verdict
from uccl_bench.scenario import racks

HEADER = ("collective", "size", "plugin", "stock", "tuned", "vs-stock", "vs-tuned", "fastest")
LEGEND = (
    "stock is NCCL's default of 1 QP, and tuned its best setting for that row. "
    "vs- is the plugin's speed over theirs, so above 1 it is faster."
)
_WINNERS = {
    "plugin": "plugin",
    "plugin_or_tuned": "plugin, tuned",
    "tuned": "tuned",
    "stock": "stock",
    "tie": "-",
    "unknown": "failed",
}
_HEADLINES = {
    "plugin": "Use the plugin.",
    "plugin_or_tuned": "Use the plugin. Tuning NCCL would gain about as much.",
    "tuned": "Do not use the plugin here: tune NCCL instead.",
    "stock": "Do not use the plugin here: keep stock NCCL.",
    "unknown": "There is no advice, because a simulated run failed.",
}
_PERCENT = f"{MARGIN - 1:.0%}"


def title(job: Job) -> str:
    nics = f"{job.nics} NIC{'s' * (job.nics > 1)}"
    return f"{job.hosts} hosts of {job.path}, each with {nics} at {units.format_rate(job.rate)}"


def placement_title(job: Job, placement: str) -> str:
    if job.is_under_one_switch(placement):
        return "Ranks in one rack" if job.rail_optimized else "Ranks under one switch"
    return "Ranks in random order across racks" if placement == "random" else "Ranks in rack order"


def headline(verdict: Verdict) -> str:
    return _HEADLINES[verdict.recommendation]


def reasons(verdict: Verdict) -> Iterator[str]:
    if rows := verdict.won_by("plugin"):
        yield (
            f"The plugin wins {_cases(verdict, rows)}: {_times([r.over_stock for r in rows])} as "
            f"fast as stock NCCL, and {_times([r.over_best for r in rows])} its best setting."
        )
    if rows := verdict.won_by("plugin_or_tuned"):
        yield (
            f"The plugin is {_times([r.over_stock for r in rows])} as fast as stock NCCL in "
            f"{_cases(verdict, rows)}, but tuned NCCL is about as fast there."
        )
    if rows := verdict.won_by("tuned"):
        yield (
            f"Tuned NCCL wins {_cases(verdict, rows)}, where it is "
            f"{_times([1 / r.over_best for r in rows])} as fast as the plugin."
        )
    if rows := verdict.losses:
        yield (
            f"Stock NCCL is {_times([1 / r.over_stock for r in rows])} as fast as the plugin in "
            f"{_cases(verdict, rows)}."
        )
    if ties := verdict.won_by("tie"):
        where = "At every size" if len(ties) == len(verdict.rows) else "Elsewhere"
        yield f"{where} the plugin is within {_PERCENT} of stock NCCL."
    variables = " ".join(map("=".join, verdict.tuning.variables.items()))
    if variables and verdict.recommendation not in ("stock", "unknown"):
        yield f"NCCL's best single setting is {variables}."
        for row in verdict.won_by("tuned"):
            if row.best.algorithm != row.stock.algorithm:
                yield (
                    f"For {_cases(verdict, [row])}, tuned NCCL must also be held to the algorithm "
                    f"{row.best.algorithm}, by NCCL_ALGO and NCCL_PROTO or by `uccl-bench tune`."
                )


def _times(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios)))) + "x"


def _cases(verdict: Verdict, rows: Sequence[Row]) -> str:
    """Such as: all_reduce of 64 KiB and 4 MiB to 256 MiB, and alltoall of 32 MiB."""
    chosen = {row.case for row in rows}
    spans: dict[str, list[str]] = {}
    everything = (row.case for row in verdict.rows)
    for (name, wanted), run in groupby(everything, lambda c: (c.collective, c in chosen)):
        sizes = [units.format_bytes(case.size) for case in run]
        if wanted:
            spans.setdefault(name, []).append(" to ".join(dict.fromkeys((sizes[0], sizes[-1]))))
    return ", and ".join(f"{name} of {' and '.join(own)}" for name, own in spans.items())


def cells(row: Row) -> list[str]:
    times = [_seconds(time) for time in (row.plugin, row.stock, row.best)]
    ratios = [f"{r:.2f}" if row.is_whole else "" for r in (row.over_stock, row.over_best)]
    size = units.format_bytes(row.case.size)
    return [row.case.collective, size, *times, *ratios, _WINNERS[row.winner]]


def _seconds(time: Time) -> str:
    return units.format_seconds(time.seconds) if math.isfinite(time.seconds) else "failed"


def assumptions(advice: Advice) -> list[str]:
    return [*_of_fabric(advice), *_of_job(advice), *_of_method(advice)]


def _of_fabric(advice: Advice) -> Iterator[str]:
    job, file = advice.job, advice.job.file
    topology = job.scenario(advice.rows[0].case, advice.seeds[0]).topology
    sizes = sorted(len(rack.hosts) for rack in file.racks)
    hosts = " to ".join(map(str, dict.fromkeys((sizes[0], sizes[-1]))))
    pods = f", in {len(file.pods)} pods that a non-blocking tier joins" if file.pods else ""
    yield f"The file has {len(sizes)} rack{'s' * (len(sizes) > 1)} of {hosts} hosts{pods}."
    if file.rate is None:
        yield (
            f"Links run at {units.format_rate(RATE)}. Give --rate if not; Slurm's LinkSpeed has no "
            "unit, and is not used."
        )
    if len(sizes) > 1:
        ratio = sizes[-1] * job.rails / job.spines
        why = "Give --uplink if it is oversubscribed."
        if racks.slowest_uplink(file):
            why = "That is the slowest uplink, in whole links."
        yield (
            f"Each leaf has a link to each of {job.spines} spines, which is {ratio:.3g}:1, and "
            f"hashes flows onto them, with no adaptive routing. {why}"
        )
    marks = "and no ECN"
    if ecn := job.ecn:
        low, high = map(units.format_bytes, (ecn.min, ecn.max))
        marks = f"DCQCN, and ECN marks from {low} to {100 * ecn.probability:g}% at {high} (--ecn)"
    yield f"The fabric is RoCEv2 with PFC, {marks}. It has no faults, and no other job."
    delay, host = map(units.format_seconds, (topology.delay, topology.host_delay))
    yield f"A hop takes {delay} and a host {host}. GPUs, NVLink and PCIe take no time."


def _of_job(advice: Advice) -> Iterator[str]:
    job = advice.job
    total = sum(len(rack.hosts) for rack in job.file.racks)
    if job.named is None and job.hosts < total:
        yield (
            f"The job has {job.hosts} of the {total} hosts (--hosts): in random order from any "
            "racks, and in rack order from the fewest."
        )
    if job.nics == 1:
        yield "A host has one GPU and one NIC. Give --nics if it has more."
    else:
        leaves = (
            "have a leaf each" if job.rail_optimized else "share a leaf, unless --rail-optimized"
        )
        yield (
            f"A host's NICs {leaves}, and talk only to those of their own number. They divide an "
            "all_reduce among them. A size is one GPU's buffer."
        )
    if settings := {name: value for name, value in config.values().items() if name != "topology"}:
        yield f"The plugin has the config's {', '.join(settings)}."


def _of_method(advice: Advice) -> Iterator[str]:
    yield "All carry NCCL's own messages, after one untimed round. Its protocol LL is left out."
    yield (
        "Stock NCCL has the better of 2 and 4 channels, and the others 4. Tuned NCCL is the best, "
        "row by row, of 1, 4 and 16 QPs, and 16 with split data; its QPs cost nothing."
    )
    if reductions := [row.case for row in advice.rows if row.case.collective == "all_reduce"]:
        text = (
            "For an all_reduce NCCL takes the fastest of its ring, its tree, and its tree with "
            "LL128, and the plugin gets stock NCCL's choice"
        )
        if rings := [case.size for case in reductions if not advice.job.is_affordable(case)]:
            text += f". From {units.format_bytes(min(rings))} only the ring is tried"
        if any(isinstance(run, Timed) and run.extended for run in advice.runs):
            text += ". A ring's time is extended from runs of {} and {} hops".format(*SHORT_RINGS)
        yield f"{text}."
    cases = [row.case for row in advice.rows]
    if any(advice.job.stand_in(case, cases) != case for case in cases):
        yield "An alltoall joins the same hosts in both orders, so it is simulated once."
    seeds = len(advice.seeds)
    drawn = f"the mean of {seeds} draws" if seeds > 1 else "for one draw"
    yield f"Times are {drawn} of the hashes (--seeds). A gap under {_PERCENT} counts as none."
    yield "The advice weighs alike all the rows that are not ties. Look at your job's own sizes."
    yield (
        "The simulator has never been checked against a real NIC or switch. Confirm a gain on the "
        "cluster with `uccl-bench compare`."
    )


def print_all(advice: Advice) -> None:
    width = min(100, max(60, shutil.get_terminal_size().columns))

    def say(text: str, first: str = "") -> None:
        wrapper = textwrap.TextWrapper(width, first, " " * len(first), break_on_hyphens=False)
        wrapper.break_long_words = False
        print(wrapper.fill(text))

    say(f"Simulated: {title(advice.job)}.")
    print("\nAssumed:")
    for line in assumptions(advice):
        say(line, "- ")
    print()
    say(LEGEND)
    widths = [
        max(map(len, column)) for column in zip(HEADER, *map(cells, advice.rows), strict=True)
    ]
    for verdict in advice.verdicts:
        print(f"\n{placement_title(advice.job, verdict.placement)} (simulated)")
        for name, *figures, winner in (HEADER, *map(cells, verdict.rows)):
            print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), "", winner)
    for verdict in advice.verdicts:
        print()
        say(f"{placement_title(advice.job, verdict.placement)}: {headline(verdict)}")
        for line in reasons(verdict):
            say(line, "- ")


def to_json(advice: Advice) -> dict[str, Any]:
    job = advice.job
    return {
        "topology": str(job.path),
        "hosts": job.hosts,
        "nics": job.nics,
        "rate": job.rate,
        "spines": job.spines,
        "ecn": job.ecn and job.ecn.model_dump(),
        "seeds": [*advice.seeds],
        "margin": MARGIN,
        "assumptions": assumptions(advice),
        "verdicts": [
            {
                "placement": verdict.placement,
                "recommendation": verdict.recommendation,
                "headline": headline(verdict),
                "reasons": [*reasons(verdict)],
                "nccl_settings": verdict.tuning.variables,
            }
            for verdict in advice.verdicts
        ],
        "results": [*map(_row_json, advice.rows)],
        "failures": advice.failures,
    }


def _row_json(row: Row) -> dict[str, Any]:
    def of(setting: Setting) -> dict[str, Any]:
        time = row.time(setting)
        return {
            "transport": setting.transport(time.algorithm in (TREE, LL128_TREE)),
            "algorithm": time.algorithm,
            "seconds": time.seconds if math.isfinite(time.seconds) else None,
            "seed_seconds": [run.seconds for run in row.runs[setting]],
        }

    return row.case._asdict() | {
        "winner": row.winner,
        "plugin": of(row.plugin.setting),
        "stock": of(row.stock.setting),
        "tuned": of(row.best.setting),
        "over_stock": row.over_stock if row.is_whole else None,
        "over_tuned": row.over_best if row.is_whole else None,
        "runs": [*map(of, (OURS, *STOCK, *TUNED))],
    }
