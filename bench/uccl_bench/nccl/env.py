"""`uccl-bench env`: the variables that make NCCL use the plugin."""

import ctypes
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from uccl_bench import config
from uccl_bench.errors import BenchError, UsageError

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


def policy_digest(policy: Path) -> int:
    """Has the tuner read a policy, and returns the digest that ranks compare."""
    from uccl_py import tuner_path

    read = ctypes.CDLL(tuner_path()).ucclpyPolicyDigest_v1
    read.restype = ctypes.c_uint64
    problem = ctypes.create_string_buffer(512)
    digest: int = read(os.fsencode(policy), problem, ctypes.c_size_t(len(problem)))
    if not digest:
        raise UsageError(problem.value.decode(errors="replace"))
    return digest


def write_policy(path: Path, text: str) -> None:
    """Writes a policy if the tuner accepts it, and atomically, since a job may be starting."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # such as /dev/null
        target.write_text(text, "utf-8")
        return
    temporary = target.with_name(f"{target.name}.{os.getpid()}.new")
    try:
        temporary.write_text(text, "utf-8")
        policy_digest(temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def tuner_variables(policy: Path, by_name: bool) -> dict[str, str]:
    """What to export for the tuner. `by_name` says that its folder is in LD_LIBRARY_PATH."""
    from uccl_py import tuner_path

    policy_digest(policy)
    return {
        "NCCL_TUNER_PLUGIN": "ucclpy" if by_name else tuner_path(),
        "UCCL_PY_TUNER_POLICY": os.path.abspath(policy),
        # Otherwise NCCL connects at the first collective, where ranks whose policies differ may
        # hang before the net plugin can compare them.
        "NCCL_RUNTIME_CONNECT": "0",
    }


def job_variables(policy: Path | None = None, by_name: bool = False) -> dict[str, str]:
    """What to export for the plugin, for --config, and for the tuner if there is a policy."""
    from uccl_py import plugin_path

    chosen = variables(plugin_path(), os.environ.get("LD_LIBRARY_PATH", ""), by_name)
    chosen |= config.applied
    if named := policy or os.environ.get("UCCL_PY_TUNER_POLICY"):
        chosen |= tuner_variables(Path(named), "LD_LIBRARY_PATH" in chosen)
    return chosen


def env(
    by_name: Annotated[
        bool,
        typer.Option(
            "--by-name", help="Find the plugin through LD_LIBRARY_PATH, as NCCL 2.20 requires."
        ),
    ] = False,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Turn on the tuner, with this policy.")
    ] = None,
) -> None:
    """Print what makes NCCL use uccl-py: eval "$(uccl-bench env)"."""
    for name, value in job_variables(policy, by_name).items():
        print(f"export {name}={shlex.quote(value)}")
