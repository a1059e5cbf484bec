"""`uccl-bench compare`: stock NCCL and the plugin take turns at a user's nccl-tests command."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from uccl_bench.errors import BenchError
from uccl_bench.nccl import env
from uccl_bench.nccl.perf import checks
from uccl_bench.nccl.perf.run import Run
from uccl_bench.nccl.perf.runner import Runner
from uccl_bench.transports import OURS


@dataclass
class Variant:
    """One column of the comparison: a transport, and the variables that select it."""

    name: str
    variables: dict[str, str]
    runs: list[Run] = field(default_factory=list)  # one for each round

    def times_us(self, size: int) -> dict[int, float]:
        """The time of this size in each round. A run with a fault gives none."""
        return {
            number: run.time_us(size)
            for number, run in enumerate(self.runs)
            if not run.fault and size in run.times_us
        }

    def describe(self) -> dict[str, Any]:
        """The network, and the use of GPUDirect, that NCCL's log shows for its good runs."""
        good = [run for run in self.runs if not run.fault]
        connections = [line for run in good for line in run.logged(r"(.* via NET/.*)")]
        share = sum("/GDRDMA" in line for line in connections) / max(1, len(connections))
        network = self.variables["NCCL_NET"] if good else None
        return {"network": network, "gpu_direct": share > 0, "gpu_direct_share": share}


def make_variants(stock: str, queue_pairs: Sequence[int]) -> list[Variant]:
    """Stock NCCL on IB with each number of QPs, or on Socket; and last the plugin."""
    ours = env.job_variables()
    plain = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": stock}
    if "NCCL_TUNER_PLUGIN" in ours:
        plain["NCCL_TUNER_PLUGIN"] = "none"
    baselines = [
        Variant(f"nccl-{count}qp", plain | {checks.QPS: str(count)}) for count in queue_pairs
    ]
    return [*(baselines if stock == "IB" else [Variant("nccl-socket", plain)]), Variant(OURS, ours)]


def _require_network(run: Run) -> None:
    if not run.logged(r"(Using network)"):
        problem = "has no line `Using network`; let NCCL_DEBUG=INFO and its output through"
    elif not run.logged(r".* (via NET/)"):
        problem = "shows no connection over the network; run the command on at least two nodes"
    else:
        return
    raise BenchError(f"NCCL's log in {run.source} {problem}")


def run_rounds(runner: Runner, variants: Sequence[Variant], rounds: int) -> None:
    """Runs each variant once in a round, and stops early if all of them fail in one."""
    good = []
    for number in range(rounds):
        # The order rotates, so that no variant always finds the cluster cold, or always warm.
        first = number % len(variants)
        for variant in [*variants[first:], *variants[:first]]:
            run = runner.run(f"{variant.name}.{number + 1}", variant.variables)
            if not run.fault:
                _require_network(run)
                good.append(run)
                checks.require_alike([good[0], run], ignoring="network")
            variant.runs.append(run)
        if all(variant.runs[-1].fault for variant in variants):
            return


def _row(size: int, variants: Sequence[Variant]) -> dict[str, Any]:
    times = {variant.name: variant.times_us(size) for variant in variants}
    medians = {name: statistics.median(each.values()) for name, each in times.items() if each}
    row: dict[str, Any] = {
        "size": size,
        "median_us": medians,
        "times_us": {name: list(each.values()) for name, each in times.items()},
        "wrong": {each.name: sum(run.wrong[size] for run in each.runs) for each in variants},
    }
    baselines = [name for name in medians if name != OURS]
    if baselines and OURS in medians:
        best = min(baselines, key=medians.__getitem__)
        theirs, ours = times[best].values(), times[OURS].values()
        row |= {
            "best_stock": best,
            "speedup": medians[best] / medians[OURS],
            "spread": [min(theirs) / max(ours), max(theirs) / min(ours)],
        }
    return row


def summarise(variants: Sequence[Variant]) -> dict[str, Any]:
    runs = [run for variant in variants for run in variant.runs]
    return {
        "transports": {each.name: each.describe() for each in variants},
        "checked": {run.checked for run in runs if not run.fault} == {True},
        "sizes": [
            _row(size, variants) for size in sorted({s for run in runs for s in run.times_us})
        ],
        "faults": [{"output": run.source, "fault": run.fault} for run in runs if run.fault],
    }


def _gpu_direct(share: float) -> str:
    if 0 < share < 1:
        return "with GPUDirect on only some connections"
    return f"{'with' if share else 'without'} GPUDirect"


def render(summary: dict[str, Any]) -> str:
    names = list(summary["transports"])
    lines = [
        f"# {name}: NCCL's log shows the network {about['network']}, "
        + _gpu_direct(about["gpu_direct_share"])
        for name, about in summary["transports"].items()
        if about["network"]
    ]
    lines += [
        "# Median times in us. The speed-up is over the best stock column; its spread runs from",
        "# the least to the most favourable pair of runs.",
        f"#{'size':>11}{''.join(f'{name:>13}' for name in names)}  speed-up     spread  #wrong",
    ]
    for row in summary["sizes"]:
        medians = (row["median_us"].get(name) for name in names)
        line = f"{row['size']:12}" + "".join(f"{t:13.1f}" if t else f"{'-':>13}" for t in medians)
        repeated = "speedup" in row and all(
            len(row["times_us"][name]) > 1 for name in (OURS, row["best_stock"])
        )
        speedup = f"{row['speedup']:.2f}x" if "speedup" in row else "-"
        spread = "{:.2f}-{:.2f}".format(*row["spread"]) if repeated else "-"
        wrong = ",".join(f"{name}:{count}" for name, count in row["wrong"].items() if count)
        clean = "0" if summary["checked"] and len(row["median_us"]) == len(names) else "N/A"
        lines.append(f"{line}{speedup:>10}{spread:>11}  {wrong or clean:>6}")
    speedups = [row["speedup"] for row in summary["sizes"] if "speedup" in row]
    if speedups and not summary["faults"]:  # a mean of only the good runs would be biased
        mean = statistics.geometric_mean(speedups)
        lines.append(f"# Geometric mean of the speed-ups: {mean:.2f}x")
    lines += [f"# FAULT: {each['output']} {each['fault']}" for each in summary["faults"]]
    return "\n".join(lines)
