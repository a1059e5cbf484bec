"""The subcommands: their options, and no more than Typer imported until one runs."""
