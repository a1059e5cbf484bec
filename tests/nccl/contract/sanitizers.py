"""Builds the plugin, the emulator and the binding with a sanitizer, from the C of `make build`."""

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
    "ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1",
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
    return _locked(sanitizer, _plugin_and_emulator)


def build_binding(sanitizer):
    """Returns that prefix, and `uccl_py._native`."""
    return _locked(sanitizer, _binding)


def _locked(sanitizer, link_all):
    if not (RELEASE / "compile_commands.json").exists():
        pytest.skip("needs the sources that `make build` generates")
    folder = RELEASE.with_name(f"sanitize-{sanitizer.replace(',', '-')}")
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:  # pytest's workers share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _build(sanitizer, folder, link_all)


def _build(sanitizer, folder, link_all):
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

    link = [compiler, *flags, "-flto-partition=one", "-shared", "-pthread", "-Wl,--gc-sections"]
    checks = _compile(compiler, ["-fPIC"], CHECKS, folder / "checks.o")
    libraries = link_all(folder, link, objects, [*objects("cext/libengine.a.p/"), checks])
    runtime = subprocess.check_output(
        [compiler, f"-print-file-name={RUNTIMES[sanitizer.partition(',')[0]]}"], text=True
    ).strip()
    # Older sanitizers cannot place their shadow memory under a new kernel's address randomisation.
    prefix = ["setarch", platform.machine(), "-R", "env", *OPTIONS, f"LD_PRELOAD={runtime}"]
    return prefix, *libraries


def _plugin_and_emulator(folder, link, objects, engine):
    faults = HERE / "injected_faults.c"
    wrapped = [line.split(",")[1].strip() for line in faults.open() if line.startswith("WRAP(")]
    exports = folder / "exports.map"
    exports.write_text("{ global: ncclNetPlugin_*; injected_*; local: *; };")
    plugin = _link(
        [*link, f"-Wl,--version-script={exports},-z,nodelete"]
        + [f"-Wl,--wrap={name}" for name in [*wrapped, "free"]],
        [
            *engine,
            *objects("cext/nccl/net/libnccl-net-ucclpy.so.p/"),
            _compile(link[0], ["-fPIC", "-D_GNU_SOURCE"], faults, folder / "faults.o"),
        ],
        folder / "plugin.so",
    )
    return plugin, _link(link, objects("cext/nccl/proxy_emulator/"), folder / "emulator.so")


def _binding(folder, link, objects, engine):
    exports = f"-Wl,--version-script={HERE.parents[2] / 'cext/python/exports.map'}"
    own = objects("cext/collective/", "cext/gpu/", "cext/python/")
    return [_link([*link, exports], [*engine, *own], folder / "binding.so")]
