"""`--config`, which every command that uses settings takes."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from uccl_bench.errors import UsageError

_INHERITED = "UCCL_BENCH_CONFIG_APPLIED"  # tells child processes which config has been applied
_WITHOUT_SETTINGS = ("list_scenarios", "show", "cost")  # no setting bears on these commands
_OPTION = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Settings in YAML, which override variables."),
]

# The variables that the command line's config has set. Ranks inherit them.
applied: dict[str, str] = {}


def apply(path: Path) -> None:
    """Puts a config's settings into the environment."""
    from uccl_py import SettingError, read_config

    try:
        settings = read_config(path)
    except SettingError as error:
        raise UsageError(str(error)) from None
    use(settings)


def use(settings: Mapping[str, str]) -> None:
    """Puts these settings into the environment, as if a config had given them."""
    applied.update({f"UCCL_PY_{name.upper()}": value for name, value in settings.items()})
    os.environ.update(applied)


def values() -> dict[str, Any]:
    """The settings that the config gave, by name, as an engine reads them."""
    if not applied:
        return {}
    from uccl_bench import internals

    settings = internals.settings([])
    return {name: settings[name] for name in settings if f"UCCL_PY_{name.upper()}" in applied}


def refuse(names: Collection[str], reason: str) -> None:
    """Fails if `names` lists any settings, which the config gave but a command cannot honour."""
    if names:
        raise UsageError(f"--config sets {', '.join(names)}, but {reason}; leave that out")


def _with_config(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(config: Path | None, **options: Any) -> Any:
        # A process that this command starts with the same arguments inherits the variables, with
        # whatever the command has changed since, such as the interface of local ranks.
        if config is not None and os.environ.get(_INHERITED) != str(config):
            apply(config)
            os.environ[_INHERITED] = str(config)
        return command(**options)

    signature = inspect.signature(command, eval_str=True)
    option = inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_OPTION
    )
    run.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*signature.parameters.values(), option]
    )
    run.__annotations__ = {**command.__annotations__, "config": _OPTION}
    return run


def add_option(app: typer.Typer) -> None:
    """Gives the option to each command that `app` has so far."""
    for command in app.registered_commands:
        assert command.callback is not None
        has_it = "config" in command.callback.__annotations__
        if not has_it and command.callback.__name__ not in _WITHOUT_SETTINGS:
            command.callback = _with_config(command.callback)
    for group in app.registered_groups:
        assert group.typer_instance is not None
        add_option(group.typer_instance)
