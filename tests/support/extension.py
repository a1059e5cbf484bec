"""Builds a test's Cython module against the library that `make build` made."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECKS = Path(__file__).with_name("check_abort.c")
LIBRARY = ROOT / "build" / "release" / "cext" / "libengine.a"
FOLDER = ROOT / "build" / "test-extensions"

needs_build = pytest.mark.skipif(not LIBRARY.exists(), reason="needs what `make build` generates")


def _build(source, target):
    generated, exports = target.with_suffix(".c"), target.with_suffix(".map")
    exports.write_text(f"{{ global: PyInit_{source.stem}; local: *; }};")
    translate = [sys.executable, "-m", "cython", "-3", "-f", "-I", ROOT]
    subprocess.run([*translate, "--module-name", source.stem, source, "-o", generated], check=True)
    flags = ["-w", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-flto", f"-I{ROOT}"]
    flags += [f"-I{sysconfig.get_path('include')}", f"-Wl,--gc-sections,--version-script={exports}"]
    files = [generated, CHECKS, LIBRARY, "-ldl", "-o", target]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *files], check=True)


@cache
def load(source):
    FOLDER.mkdir(exist_ok=True)
    target = FOLDER / f"{source.stem}.so"
    with target.with_suffix(".lock").open("w") as lock:  # pytest's workers share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        newest = max(path.stat().st_mtime for path in (source, CHECKS, LIBRARY))
        if not target.exists() or target.stat().st_mtime < newest:
            _build(source, target)
    spec = importlib.util.spec_from_file_location(source.stem, target)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
