"""The subcommands and their options. Nothing heavier than Typer is imported until one runs."""
