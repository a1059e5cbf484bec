"""Flags that take a quantity, written as it is in configs and scenarios."""

from typing import Any

import typer

from uccl_bench import units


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
