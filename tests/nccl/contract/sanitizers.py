"""Builds the plugin and the proxy emulator with a sanitizer, from the C of `make build`."""

import fcntl
import json
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASE = HERE.parents[2] / "build" / "release"
CHECKS = HERE.parents[1] / "support" / "check_abort.c"
SUPPRESSIONS = HERE / "thread_sanitizer.supp"
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
OPTIONS = [
    # Python frees little at exit; injected_faults.c counts the plugin's allocations instead.
    "ASAN_OPTIONS=detect_leaks=0",
    f"TSAN_OPTIONS=halt_on_error=1:report_thread_leaks=0:suppressions='{SUPPRESSIONS}'",
]


def _compile(compiler, flags, source, target):
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        subprocess.run([compiler, *flags, "-w", "-c", source, "-o", target], check=True)
    return target


def _link(command, objects, target):
    if not target.exists() or target.stat().st_mtime < max(o.stat().st_mtime for o in objects):
        subprocess.run([*command, *objects, "-o", target], check=True)
    return target


@cache
def build(sanitizer):
    """Returns the command prefix that loads the sanitizer, the plugin, and the emulator."""
    if not (RELEASE / "compile_commands.json").exists():
        pytest.skip("needs the sources that `make build` generates")
    folder = RELEASE.with_name(f"sanitize-{sanitizer}")
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:  # pytest's workers share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _build(sanitizer, folder)


def _build(sanitizer, folder):
    entries = json.loads((RELEASE / "compile_commands.json").read_text())
    entries = [entry for entry in entries if entry["file"].endswith(".c")]
    entries = [entry for entry in entries if "check_off" not in entry["file"]]
    compiler = os.environ.get("CC", "cc")
    # Only link-time optimisation drops the modules' references to Python.
    flags = [f"-fsanitize={sanitizer}", "-O1", "-g1", "-flto", "-fPIC", "-fno-omit-frame-pointer"]

    def compile_entry(entry):
        own = [
            f"-I{RELEASE / word[2:]}" if word.startswith("-I") else word
            for word in shlex.split(entry["command"])
            if word.startswith(("-I", "-D", "-std", "-f")) and not word.startswith("-flto")
        ]
        target = folder / entry["output"].replace("/", "-")
        return _compile(compiler, own + flags, RELEASE / entry["file"], target)

    def objects(*prefixes):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            chosen = [entry for entry in entries if entry["output"].startswith(prefixes)]
            return list(pool.map(compile_entry, chosen))

    faults = HERE / "injected_faults.c"
    wrapped = [line.split(",")[1].strip() for line in faults.open() if line.startswith("WRAP(")]
    exports = folder / "exports.map"
    exports.write_text("{ global: ncclNetPlugin_*; injected_*; local: *; };")
    link = [compiler, *flags, "-flto-partition=one", "-shared", "-pthread", "-Wl,--gc-sections"]
    plugin = _link(
        [*link, f"-Wl,--version-script={exports},-z,nodelete"]
        + [f"-Wl,--wrap={name}" for name in [*wrapped, "free"]],
        [
            *objects("cext/libengine.a.p/", "cext/nccl/net/libnccl-net-ucclpy.so.p/"),
            _compile(compiler, ["-fPIC", "-D_GNU_SOURCE"], faults, folder / "faults.o"),
            _compile(compiler, ["-fPIC"], CHECKS, folder / "checks.o"),
        ],
        folder / "plugin.so",
    )
    emulator = _link(link, objects("cext/nccl/proxy_emulator/"), folder / "emulator.so")
    runtime = subprocess.check_output(
        [compiler, f"-print-file-name={RUNTIMES[sanitizer]}"], text=True
    ).strip()
    # Older sanitizers cannot place their shadow memory under a new kernel's address randomisation.
    prefix = ["setarch", platform.machine(), "-R", "env", *OPTIONS, f"LD_PRELOAD={runtime}"]
    return prefix, plugin, emulator
