"""`uccl-bench compare`: stock NCCL and the plugin take turns at a user's nccl-tests command."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from uccl_bench.errors import BenchError
from uccl_bench.nccl import env
from uccl_bench.nccl.perf.printout import Printout
from uccl_bench.nccl.perf.runner import Runner
from uccl_bench.transports import OURS

_QPS = "NCCL_IB_QPS_PER_CONNECTION"


@dataclass
class Entrant:
    name: str
    variables: dict[str, str]
    runs: list[Printout] = field(default_factory=list)  # one for each round

    def times_us(self, size: int) -> dict[int, float]:
        """By round. A run with a fault gives no time at all."""
        return {
            number: run.time_us(size)
            for number, run in enumerate(self.runs)
            if not run.fault and size in run.times_us
        }

    @property
    def gpu_direct(self) -> bool:
        return any(run.logged(r".* via NET/\S*(/GDRDMA)") for run in self.runs)


def line_up(stock: str, queue_pairs: Sequence[int]) -> list[Entrant]:
    """NCCL's built-in transports, and last the plugin."""
    ours = env.job_variables()
    plain = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": stock}
    if "NCCL_TUNER_PLUGIN" in ours:
        plain["NCCL_TUNER_PLUGIN"] = "none"
    rivals = [Entrant(f"nccl-{count}qp", plain | {_QPS: str(count)}) for count in queue_pairs]
    return [*(rivals if stock == "IB" else [Entrant("nccl-socket", plain)]), Entrant(OURS, ours)]


def confirm(run: Printout, variables: dict[str, str]) -> None:
    """Requires NCCL's log to show that the run used the transport that it was meant to."""
    wanted = variables["NCCL_NET"]
    chosen = run.logged(r"Using network (\S+)")
    used = run.logged(r".* via NET/([^/\s]+)/")
    pairs = run.logged(rf"{_QPS} set by environment to (\d+)")
    if not chosen:
        problem = "has no line `Using network`; let NCCL_DEBUG=INFO and its output through"
    elif others := sorted({*chosen, *used} - {wanted}):
        problem = f"shows the network {', '.join(others)}, not {wanted}; let NCCL_NET through"
    elif not used:
        problem = "shows no connection over the network; run the command on at least two nodes"
    elif _QPS in variables and (pairs or ["1"]) != [variables[_QPS]]:
        problem = f"does not show {_QPS}={variables[_QPS]}; let that variable through"
    elif "UCCL_PY_TUNER_POLICY" in variables and not run.logged(r"TUNER/UCCLpy: (policy)"):
        problem = "does not show the tuner; install uccl-py at the same path on every node"
    else:
        return
    raise BenchError(f"NCCL's log in {run.source} {problem}")


def hold(runner: Runner, entrants: Sequence[Entrant], rounds: int) -> None:
    for number in range(rounds):
        # Each round starts with another, so that nobody always meets a cold or a warm cluster.
        first = number % len(entrants)
        for entrant in [*entrants[first:], *entrants[:first]]:
            run = runner.run(f"{entrant.name}.{number + 1}", entrant.variables)
            if not run.fault:
                confirm(run, entrant.variables)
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
        "transports": {
            each.name: {"network": each.variables["NCCL_NET"], "gpu_direct": each.gpu_direct}
            for each in entrants
        },
        "checked": all(run.checked for run in runs if not run.fault),
        "sizes": [
            _row(size, entrants) for size in sorted({s for run in runs for s in run.times_us})
        ],
        "faults": [{"output": run.source, "fault": run.fault} for run in runs if run.fault],
    }


def render(summary: dict[str, Any]) -> str:
    names = list(summary["transports"])
    lines = [
        f"# {name}: NCCL's log shows the network {about['network']}, "
        f"{'with' if about['gpu_direct'] else 'without'} GPUDirect"
        for name, about in summary["transports"].items()
        if any(name in row["median_us"] for row in summary["sizes"])
    ]
    lines += [
        "# Median times in us. The speed-up is over the best stock column; its spread runs from",
        "# the least to the most favourable pair of runs.",
        f"#{'size':>11}{''.join(f'{name:>13}' for name in names)}  speed-up     spread  #wrong",
    ]
    for row in summary["sizes"]:
        medians = (row["median_us"].get(name) for name in names)
        line = f"{row['size']:12}" + "".join(f"{t:13.1f}" if t else f"{'-':>13}" for t in medians)
        repeated = "speedup" in row and len(row["times_us"][OURS]) > 1
        speedup = f"{row['speedup']:.2f}x" if "speedup" in row else "-"
        spread = "{:.2f}-{:.2f}".format(*row["spread"]) if repeated else "-"
        wrong = ",".join(f"{name}:{count}" for name, count in row["wrong"].items() if count)
        lines.append(
            f"{line}{speedup:>10}{spread:>11}  {wrong or ('0' if summary['checked'] else 'N/A'):>6}"
        )
    if speedups := [row["speedup"] for row in summary["sizes"] if "speedup" in row]:
        mean = statistics.geometric_mean(speedups)
        lines.append(f"# Geometric mean of the speed-ups: {mean:.2f}x")
    lines += [f"# FAULT: {each['output']} {each['fault']}" for each in summary["faults"]]
    return "\n".join(lines)
