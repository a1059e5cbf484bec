"""Runs the suites for messages, collectives and failures on a binding built with a sanitizer.

    make test-sanitizers

The binding is compiled from the C of `make build`, with the core's assertions on.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import uccl_py
from nccl.contract import sanitizers

ROOT = Path(__file__).parents[2]
MESSAGES = ("endpoint", "cancel", "asyncio", "communicator", "deaths", "shared_memory")
SUITES = ["tests/collective", *(f"tests/python/test_{name}.py" for name in MESSAGES)]


def main():
    sanitizer = "address,undefined"
    prefix, binding = sanitizers.build_binding(sanitizer)
    package = binding.parent / "site" / "uccl_py"
    shutil.copytree(Path(uccl_py.__file__).parent, package, dirs_exist_ok=True)
    shutil.copy(binding, package / Path(uccl_py._native.__file__).name)
    command = [*prefix, sys.executable, "-m", "pytest", *SUITES, "-m", "not soft_roce"]
    environment = os.environ | {"PYTHONPATH": str(package.parent), "PYTHONMALLOC": "malloc"}
    return subprocess.run([*command, *sys.argv[1:]], env=environment, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
