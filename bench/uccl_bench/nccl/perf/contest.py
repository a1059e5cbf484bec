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
class Entrant:
    name: str
    variables: dict[str, str]
    runs: list[Run] = field(default_factory=list)  # one for each round

    def times_us(self, size: int) -> dict[int, float]:
        """By round. A run with a fault gives no time at all."""
        return {
            number: run.time_us(size)
            for number, run in enumerate(self.runs)
            if not run.fault and size in run.times_us
        }

    def describe(self) -> dict[str, Any]:
        """What the logs of its good runs show."""
        good = [run for run in self.runs if not run.fault]
        links = [link for run in good for link in run.logged(r"(.* via NET/.*)")]
        share = sum("/GDRDMA" in link for link in links) / max(1, len(links))
        network = self.variables["NCCL_NET"] if good else None
        return {"network": network, "gpu_direct": share > 0, "gpu_direct_share": share}


def line_up(stock: str, queue_pairs: Sequence[int]) -> list[Entrant]:
    """NCCL's built-in transports, and last the plugin."""
    ours = env.job_variables()
    plain = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": stock}
    if "NCCL_TUNER_PLUGIN" in ours:
        plain["NCCL_TUNER_PLUGIN"] = "none"
    rivals = [Entrant(f"nccl-{count}qp", plain | {checks.QPS: str(count)}) for count in queue_pairs]
    return [*(rivals if stock == "IB" else [Entrant("nccl-socket", plain)]), Entrant(OURS, ours)]


def _require_network(run: Run) -> None:
    if not run.logged(r"(Using network)"):
        problem = "has no line `Using network`; let NCCL_DEBUG=INFO and its output through"
    elif not run.logged(r".* (via NET/)"):
        problem = "shows no connection over the network; run the command on at least two nodes"
    else:
        return
    raise BenchError(f"NCCL's log in {run.source} {problem}")


def hold(runner: Runner, entrants: Sequence[Entrant], rounds: int) -> None:
    good = []
    for number in range(rounds):
        # Each round starts with another, so that nobody always meets a cold or a warm cluster.
        first = number % len(entrants)
        for entrant in [*entrants[first:], *entrants[:first]]:
            run = runner.run(f"{entrant.name}.{number + 1}", entrant.variables)
            if not run.fault:
                _require_network(run)
                good.append(run)
                checks.require_alike([good[0], run], but_for="network")
            entrant.runs.append(run)
        if all(entrant.runs[-1].fault for entrant in entrants):
            return


def _row(size: int, entrants: Sequence[Entrant]) -> dict[str, Any]:
    times = {entrant.name: entrant.times_us(size) for entrant in entrants}
    medians = {name: statistics.median(each.values()) for name, each in times.items() if each}
    row: dict[str, Any] = {
        "size": size,
        "median_us": medians,
        "times_us": {name: list(each.values()) for name, each in times.items()},
        "wrong": {each.name: sum(run.wrong[size] for run in each.runs) for each in entrants},
    }
    rivals = [name for name in medians if name != OURS]
    if rivals and OURS in medians:
        best = min(rivals, key=medians.__getitem__)
        theirs, ours = times[best].values(), times[OURS].values()
        row |= {
            "best_stock": best,
            "speedup": medians[best] / medians[OURS],
            "spread": [min(theirs) / max(ours), max(theirs) / min(ours)],
        }
    return row


def summarise(entrants: Sequence[Entrant]) -> dict[str, Any]:
    runs = [run for entrant in entrants for run in entrant.runs]
    return {
        "transports": {each.name: each.describe() for each in entrants},
        "checked": {run.checked for run in runs if not run.fault} == {True},
        "sizes": [
            _row(size, entrants) for size in sorted({s for run in runs for s in run.times_us})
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
    if speedups and not summary["faults"]:  # a mean of the runs that survived would flatter
        mean = statistics.geometric_mean(speedups)
        lines.append(f"# Geometric mean of the speed-ups: {mean:.2f}x")
    lines += [f"# FAULT: {each['output']} {each['fault']}" for each in summary["faults"]]
    return "\n".join(lines)
