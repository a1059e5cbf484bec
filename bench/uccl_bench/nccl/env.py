"""`uccl-bench env`: the variables that make NCCL use the plugin."""

import os
import shlex
from typing import Annotated

import typer

from uccl_bench.errors import BenchError

_PATH_BYTES_MAX = 254  # NCCL ignores a longer name, and splits the variable at commas


def variables(plugin: str, search_path: str, by_name: bool) -> dict[str, str]:
    """What to export for the plugin at this path, given the present LD_LIBRARY_PATH."""
    chosen = {
        "NCCL_NET_PLUGIN": plugin,
        # Without this NCCL falls back to another network, in silence, when the plugin fails.
        "NCCL_NET": "UCCLpy",
        # NCCL 2.28 and 2.29 forget the plugin's name when they unload it.
        "NCCL_NET_PLUGIN_REF_COUNT": "1",
    }
    if by_name or "," in plugin or len(os.fsencode(plugin)) > _PATH_BYTES_MAX:
        folder = os.path.dirname(plugin)
        if ":" in folder or ";" in folder:
            raise BenchError(
                f"LD_LIBRARY_PATH cannot hold {folder}; install uccl-py under a plainer path"
            )
        others = [entry for entry in search_path.split(":") if search_path and entry != folder]
        chosen |= {"NCCL_NET_PLUGIN": "ucclpy", "LD_LIBRARY_PATH": ":".join([folder, *others])}
    return chosen


def env(
    by_name: Annotated[
        bool,
        typer.Option(
            "--by-name", help="Find the plugin through LD_LIBRARY_PATH, as NCCL 2.20 requires."
        ),
    ] = False,
) -> None:
    """Print what makes NCCL use uccl-py: eval "$(uccl-bench env)"."""
    from uccl_py import plugin_path

    search_path = os.environ.get("LD_LIBRARY_PATH", "")
    for name, value in variables(plugin_path(), search_path, by_name).items():
        print(f"export {name}={shlex.quote(value)}")
