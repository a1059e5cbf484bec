"""What makes the subcommands one program: how they are found, listed and explained.

All of it applies to any command under the root, so a new one needs only its heading in `cli.py`.
"""

import re
from typing import Any

from typer.core import TyperGroup

from uccl_bench import names

PREPARE = "Before a job"
WATCH = "While it runs"
SWEEP = "Time and check a collective, with the flags of nccl-tests"
MEASURE = "Other benchmarks"
FABRIC = "Fabrics on this machine"

_RANGES = {
    r"(-?[\d.]+)<=x<=(-?[\d.]+)": r"\1 to \2",
    r"\bx>=(-?[\d.]+)": r"at least \1",
    r"\bx<=(-?[\d.]+)": r"at most \1",
}


class Group(TyperGroup):
    """Finds a command by any spelling of its name, and lists commands under their headings."""

    headings: tuple[str, ...] = ()  # in the order in which they are listed

    def spelled(self, typed: str) -> str | None:
        return typed if typed in self.commands else names.find(typed, self.commands)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        return super().resolve_command(ctx, [self.spelled(args[0]) or args[0], *args[1:]])

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in self.headings}
        width = max(len(name) for name, command in self.commands.items() if not command.hidden)
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None)
            if not command.hidden:
                rows = sections.setdefault(heading if isinstance(heading, str) else "Commands", [])
                summary = " ".join((command.help or "").partition("\n\n")[0].split())
                rows.append((name.ljust(width), summary))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class Program(Group):
    """The root, which also puts the help of every command below it in plain words."""

    headings = (PREPARE, WATCH, SWEEP, MEASURE, FABRIC)

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        _explain_plainly(self)


def _explain_plainly(command: Any) -> None:
    for parameter in command.params:
        _reword(parameter)
    for below in getattr(command, "commands", {}).values():
        _explain_plainly(below)


def _reword(parameter: Any) -> None:
    """Typer would show `FILE <list[Path]>`, `{FILE}...` and `x>=1`."""
    typers_record = parameter.get_help_record
    is_argument = parameter.param_type_name == "argument"

    def usage() -> str:
        name = str(parameter.metavar or parameter.name.upper()).removesuffix("...").strip("[]")
        more = "" if parameter.nargs == 1 else "..."
        return f"{name}{more}" if parameter.required else f"[{name}]{more}"

    def record(ctx: Any) -> tuple[str, str] | None:
        if (found := typers_record(ctx)) is None:
            return None
        term, text = found
        for pattern, words in _RANGES.items():
            text = re.sub(pattern, words, text)
        text = re.sub(r"\s+(?=\[default: )", " ", re.sub(r"\]  \[", "; ", text))
        return usage() if is_argument else re.sub(r"<.*>", parameter.name.upper(), term), text

    parameter.get_help_record = record
    if is_argument:
        parameter.get_usage_pieces = lambda ctx: [usage()]
