"""Files that benchmarks write."""

import json
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uccl_bench.errors import UsageError

FORMAT = 1


def check_writable(path: Path | None) -> None:
    """Refuses a bad path before the run, so that its results are not lost after it."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{path} is a directory; name a file in it")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the directory {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def provenance() -> dict[str, Any]:
    """The command line, version and machine: what a reader needs to repeat the run."""
    from uccl_py import __version__

    return {
        "command": shlex.join(["uccl-bench", *sys.argv[1:]]),
        "version": __version__,
        "kernel": platform.release(),
        "cores": len(os.sched_getaffinity(0)),
        "settings": {k: v for k, v in sorted(os.environ.items()) if k.startswith("UCCL_PY_")},
    }


def json_text(evidence: str, content: Mapping[str, Any]) -> str:
    document = {"format": FORMAT, "evidence": evidence, **provenance(), **content}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, evidence: str, content: Mapping[str, Any]) -> None:
    path.write_text(json_text(evidence, content))
