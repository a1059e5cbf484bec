"""Parses flags that take a quantity, and refuses flags that would have no effect."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import typer

from uccl_bench import units
from uccl_bench.errors import UsageError

_Value = TypeVar("_Value")


def read(flag: str, parse: Callable[[str], _Value], text: str) -> _Value:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def seconds(*names: str, least: float, most: float, help: str) -> Any:
    """An option for a `float` of seconds, such as 30, 200ms or 2min."""

    def parse(text: str | float) -> float:
        try:
            value = units.parse_seconds(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if not least <= value <= most:
            raise typer.BadParameter(f"{text} is not in the range of {least:g} to {most:,.0f} s")
        return value

    return typer.Option(*names, parser=parse, metavar="TIME", help=help)


def refuse(context: typer.Context, names: Collection[str], reason: str) -> None:
    """Fails if the command line gave any of these parameters, which would have no effect."""
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source and source.name == "COMMANDLINE":
            raise UsageError(f"{parameter.opts[0]} {reason}; leave it out")
