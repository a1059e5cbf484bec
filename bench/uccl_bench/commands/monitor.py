"""`uccl-bench top` and `uccl-bench metrics`."""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from uccl_bench import flags, output
from uccl_bench.errors import UsageError

Places = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FOLDER]...",
        help="Folders or files of dumps or live reports. [default: this host's live reports]",
        show_default=False,
    ),
]


def _setting(name: str) -> str:
    from uccl_bench import internals

    return str(internals.settings([])[name])


def _or_live_folder(places: list[Path] | None) -> list[Path]:
    if places:
        return places
    folder = Path(_setting("watch_dir") or "/dev/shm")
    return [folder] if folder.exists() else []  # the first job makes the folder


def top(
    context: typer.Context,
    places: Places = None,
    once: Annotated[bool, typer.Option("--once", help="Print once, as for a pipe.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print everything once, as JSON.")
    ] = False,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="The most in each table.")] = 32,
    interval: Annotated[
        float, flags.seconds(least=0.1, most=3600, help="Time between refreshes.")
    ] = 1,
) -> None:
    """Watch running jobs, or merge their dumps, and name the culprit. Press q to quit."""
    from uccl_bench.monitor import reports, screen

    found = reports.survey(_or_live_folder(places))
    only_dumps = places and all(report.condition == "dump" for report in found.reports)
    if as_json:
        flags.refuse(
            context, ["rows", "interval"], "does not apply to --json, which prints all, once"
        )
        print(json.dumps(screen.document(found), indent=1))
    elif once or not sys.stdout.isatty() or (only_dumps and found.reports):
        reason = "does not apply with --once, a pipe or only dumps, where top prints once"
        flags.refuse(context, ["interval"], reason)
        print(*screen.lines(found, rows, shutil.get_terminal_size().columns), sep="\n")
    else:
        from rich.live import Live
        from rich.text import Text

        from uccl_bench.monitor.keyboard import quit_key

        with quit_key() as quits_within, Live(screen=True, auto_refresh=False) as live:
            while True:
                shown = screen.lines(found, rows, live.console.width)
                live.update(Text("\n".join(shown)), refresh=True)
                if quits_within(interval):
                    return
                found = reports.survey(_or_live_folder(places))


def metrics(
    places: Places = None,
    output_file: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Replace this file, such as x.prom."),
    ] = None,
    interval: Annotated[
        float | None,
        flags.seconds(least=0.1, most=86400, help="Rewrite the file this often."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Who else may read it. [default: UCCL_PY_WATCH_GROUP]"),
    ] = None,
) -> None:
    """Give running jobs' counters to Prometheus."""
    from uccl_bench.monitor import metrics, reports

    if output_file is None:
        if interval is not None or group is not None:
            raise UsageError("--interval and --group apply to a file; name one with --output")
        sys.stdout.write(metrics.exposition(reports.survey(_or_live_folder(places))))
        return
    output.check_writable(output_file)
    if output_file.exists() and not output_file.is_file():
        raise UsageError(
            f"{output_file} is not a plain file; without --output, metrics are printed"
        )
    group = group or _setting("watch_group")
    readers = metrics.group_id(group) if group else None
    while True:
        text = metrics.exposition(reports.survey(_or_live_folder(places)))
        metrics.replace_file(output_file, text, readers)
        if interval is None:
            return
        time.sleep(interval)
