"""Prints a scenario's results, and writes them as JSON and as reports."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from uccl_bench import output
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.results.model import Results
from uccl_bench.results.terminal import print_table

_REPORTS = (".html", ".htm", ".svg", ".png")


def check_destinations(json: Path | None, reports: Sequence[Path]) -> None:
    for path in (json, *reports):
        output.check_writable(path)
    for path in reports:
        if path.suffix.lower() not in _REPORTS:
            raise UsageError(f"--report {path}: the name must end in .html, .svg or .png")
        if importlib.util.find_spec("matplotlib") is None:
            raise BenchError("--report draws with Matplotlib; run `pip install matplotlib`")


def publish(results: Results, json: Path | None, reports: Sequence[Path]) -> None:
    # The JSON comes first, so that a closed standard output does not lose the results.
    if json is not None:
        output.write_json(json, results.evidence, results.to_json())
    print_table(results)
    for path in reports:
        from uccl_bench.results import report

        report.write(results, path)
