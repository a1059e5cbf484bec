"""The table and the JSON of `uccl-bench plugin`. Lines that are not results start with #."""

import os
from collections.abc import Sequence
from typing import Any

from uccl_bench.nccl.proxy_emulator.benchmark import Measurement
from uccl_bench.nccl.proxy_emulator.traffic import Protocol

_PROTOCOLS = {Protocol.LL: "LL", Protocol.LL128: "LL128", Protocol.SIMPLE: "Simple"}
_ROW = "{:<10}{:>11} {:<7}{:<10}{:>11}{:>8}{:>8}{:>8}{:>7}{:>9}"


class Report:
    def __init__(self, transports: list[dict[str, Any]], printing: bool) -> None:
        self._transports = transports
        self._printing = printing
        self._runs: list[dict[str, Any]] = []
        self._line("# uccl-bench plugin")
        for one in transports:
            self._line(f"# {one['name']} v{one['table']} ({one['evidence']}) from {one['library']}")
            for index, rank in enumerate(one["ranks"]):
                self._line(f"#  Rank {index:2} on {rank['host']} device {rank['device']}")
        self._line("#")
        speedup = "speedup" if len(transports) > 1 else ""
        titles = ("size", "proto", "transport", "time", "spread", "algbw", "busbw", "#wrong")
        self._line(_ROW.format("# pattern", *titles, speedup))
        self._line(_ROW.format("#", "(B)", "", "", "(us)", "(%)", "(GB/s)", "(GB/s)", "", ""))

    @property
    def wrong(self) -> int:
        return sum(run["wrong"] for run in self._runs)

    def _line(self, line: str) -> None:
        if self._printing:
            print(line.rstrip(), flush=True)

    def add(self, results: Sequence[Measurement]) -> None:
        """Prints and records one case's results. If there are two, the last is the baseline."""
        for index, result in enumerate(results):
            case, trials = result.case, result.trial_seconds
            speedup = results[-1].seconds / result.seconds if len(results) > 1 else None
            bytes_per_second = case.size / result.seconds
            run = {
                "pattern": case.pattern,
                "size": case.size,
                "protocol": _PROTOCOLS[case.protocol],
                "transport": result.communicator.net.name,
                "baseline": index > 0,
                "rounds": result.rounds,
                "seconds": result.seconds,
                "trial_seconds": trials,
                "algbw": bytes_per_second / 1e9,
                "busbw": bytes_per_second * case.bus_factor / 1e9,
                "speedup": speedup,
                "wrong": result.wrong,
            }
            self._runs.append(run)
            self._line(
                _ROW.format(
                    case.pattern,
                    case.size,
                    run["protocol"],
                    "_".join(result.communicator.net.name.split()),
                    f"{result.seconds * 1e6:.2f}",
                    f"{100 * (max(trials) - min(trials)) / result.seconds:.0f}",
                    f"{run['algbw']:.3f}",
                    f"{run['busbw']:.3f}",
                    result.wrong,
                    "" if speedup is None else f"{speedup:.2f}",
                )
            )

    def finish(self) -> None:
        self._line(f"# Wrong bytes: {self.wrong} {'FAILED' if self.wrong else 'OK'}")

    def to_json(self) -> dict[str, Any]:
        settings = {name: text for name, text in os.environ.items() if name.startswith("NCCL_")}
        return {"nccl_settings": settings, "transports": self._transports, "runs": self._runs}
