"""Builds probe.pyx against the library that `make build` made, and drives pairs of probes."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest

from nccl.contract.connections import until

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("probe.pyx"), ROOT / "tests" / "support" / "check_abort.c"
LIBRARY = ROOT / "build" / "release" / "cext" / "libengine.a"
MODULE = ROOT / "build" / "wire-probe" / "probe.so"

needs_build = pytest.mark.skipif(not LIBRARY.exists(), reason="needs what `make build` generates")


def _build():
    generated, exports = MODULE.with_suffix(".c"), MODULE.with_suffix(".map")
    exports.write_text("{ global: PyInit_probe; local: *; };")
    translate = [sys.executable, "-m", "cython", "-3", "-f", "-I", ROOT, "--module-name", "probe"]
    subprocess.run([*translate, SOURCES[0], "-o", generated], check=True)
    flags = ["-w", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-flto", f"-I{ROOT}"]
    flags += [f"-I{sysconfig.get_path('include')}", f"-Wl,--gc-sections,--version-script={exports}"]
    files = [generated, SOURCES[1], LIBRARY, "-ldl", "-o", MODULE]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *files], check=True)


@cache
def _module():
    MODULE.parent.mkdir(exist_ok=True)
    with MODULE.with_name("lock").open("w") as lock:  # pytest's workers share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        newest = max(path.stat().st_mtime for path in (*SOURCES, LIBRARY))
        if not MODULE.exists() or MODULE.stat().st_mtime < newest:
            _build()
    spec = importlib.util.spec_from_file_location("probe", MODULE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def probe(nic, **settings):
    return _module().Probe(hca=f"=fake{nic}", **settings)


def of_kind(end, kind):
    return [event for event in end.events if event.kind == kind]


def wait_for(end, kind, count=1):
    """Polls until there are `count` events of a kind. Returns them, and forgets all events."""
    until(lambda: end.poll() or len(of_kind(end, kind)) >= count)
    found = of_kind(end, kind)
    end.events.clear()
    return found


def open_pair(pipes=0, **settings):
    """A sender on fake0 and a receiver on fake1, with empty CQs, and pipes numbered from 1."""
    sender, receiver = probe(0, **settings), probe(1, **settings)
    sender.send(receiver, 0)
    until(lambda: sender.poll() or receiver.poll() or receiver.events)
    for kind in ("create", "accept", "connect"):
        end, peer = (receiver, sender) if kind == "accept" else (sender, receiver)
        for pipe in range(1, pipes + 1):
            end.command(kind, pipe, peer)
        wait_for(end, "done", pipes)
    return sender, receiver
