"""Builds and runs the libFuzzer targets, under AddressSanitizer and UndefinedBehaviorSanitizer.

They link the C that `make build` generated. `make fuzz` runs this module; see docs/testing.md.
"""

import argparse
import json
import os
import platform
import random
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASE = ROOT / "build" / "release"
CHECKS = ROOT / "tests" / "support" / "check_abort.c"
FOLDER = ROOT / "build" / "fuzz"
SANITIZE = ["-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"]
# Nothing calls a module's set-up code, so once it is static the compiler drops it, and Python too.
COMPILE = [*SANITIZE, "-O1", "-gline-tables-only", "-w", "-DPyMODINIT_FUNC=static PyObject*"]


class Target(NamedTuple):
    modules: tuple[str, ...]  # of this folder, beside the one named after the target
    product: tuple[str, ...]  # patterns under cext
    length: int  # of the longest input
    samples: tuple[bytes, ...] = ()  # to start from; if there are none, random bytes


def _settings_samples():
    values = ["1", "0x10", "2.5s", "on", "^=mlx5_1:1,eth", "10.1.0.0/16", "fd00::/64", "64k"]
    names = re.findall(r"`([A-Z][A-Z_]+)`", (ROOT / "docs" / "settings.md").read_text())
    for index, name in enumerate(sorted(set(names))):
        full = name if name.startswith(("NCCL_", "UCCL_")) else f"UCCL_PY_{name}"
        for value in values:
            yield bytes([index % 3]) + f"{name if index % 3 == 2 else full}={value}\n".encode()
    yield b"\0\xef\xbb\xbf# comment\r\nexport UCCL_PY_WIRE = 'udp' # why\r\n"


_POLICY = b"""# Rules
version 1
allreduce  0-64KiB  16    2   ring  simple  4
allgather  1M-      8-32  2-  tree  ll128   *
*          2G       *     *   *     *       2
"""

_BASE = ("base/fault.pyx", "base/index.pyx", "base/pool.pyx")
_CORE = ("core/**/*.pyx", *_BASE)

TARGETS = {
    "packets": Target(("network", "forgery"), _CORE, 1024),
    "handles": Target(("network",), _CORE, 256),
    "settings": Target(
        (),
        ("base/[flqt]*.pyx", "wire/interface.pyx", "settings/*.pyx"),
        2048,
        tuple(_settings_samples()),
    ),
    "policies": Target(
        (),
        ("base/fault.pyx", "base/quantity.pyx", "nccl/tuner/policy.pyx"),
        2048,
        (_POLICY, b"\xef\xbb\xbf" + _POLICY.upper().replace(b"\n", b"\r\n")),
    ),
}


def _is_stale(target, sources):
    return not target.exists() or any(target.stat().st_mtime < s.stat().st_mtime for s in sources)


def _generate():
    sources = sorted(HERE.glob("*.pyx"))
    contracts = [*HERE.glob("*.pxd"), *(ROOT / "cext").rglob("*.pxd")]
    stale = [s for s in sources if _is_stale(FOLDER / f"{s.stem}.c", [s, *contracts])]
    if stale:
        directives = "language_level=3,cdivision=True,boundscheck=False,wraparound=False"
        command = [sys.executable, "-m", "cython", "-f", "-X", directives, "-I", ROOT, "-o", FOLDER]
        done = subprocess.run([*command, *stale], capture_output=True, text=True, cwd=HERE)
        assert done.returncode == 0, re.sub(r".*previously declared.*\n", "", done.stderr)


@cache
def build():
    """The program for each target."""
    FOLDER.mkdir(exist_ok=True)
    entries = json.loads((RELEASE / "compile_commands.json").read_text())
    generated = {Path(e["file"]).name: RELEASE / e["output"] for e in entries}
    command = next(e["command"] for e in entries if e["file"].endswith("transmit.pyx.c"))
    flags = [f"-I{ROOT}", *COMPILE] + [
        word
        for word in shlex.split(command)
        if word.startswith(("-I/", "-D", "-std", "-f")) and not word.startswith("-flto")
    ]

    def compile_one(source):
        target = FOLDER / f"{source.name}.o"
        own = ["-Dmemset=clear_poisoned"] if source.name == "pool.pyx.c" else []
        if _is_stale(target, [source]):
            subprocess.run(["clang", *flags, *own, "-c", source, "-o", target], check=True)
        return target

    def link(name):
        program = FOLDER / name
        objects = [compiled[source] for source in product[name] + harness[name]]
        if _is_stale(program, objects):
            linker = "-Wl,--gc-sections,--wrap=pool_give,--wrap=pool_take_unzeroed"
            options = ["-fsanitize=fuzzer", linker]
            subprocess.run(["clang", *SANITIZE, *options, *objects, "-o", program], check=True)
        return program

    product, harness = {}, {}
    for name, target in TARGETS.items():
        paths = [path for pattern in target.product for path in (ROOT / "cext").glob(pattern)]
        product[name] = [generated[path.name] for path in sorted(paths)]
        harness[name] = [FOLDER / f"{module}.c" for module in (name, *target.modules)]
        harness[name].append(CHECKS)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        generating = pool.submit(_generate)
        compiled = {}
        for group in (product, harness):
            sources = {source for sources in group.values() for source in sources}
            compiled |= zip(sources, pool.map(compile_one, sources), strict=True)
            generating.result()
        return dict(zip(TARGETS, pool.map(link, TARGETS), strict=True))


class Outcome(NamedTuple):
    status: int
    log: str

    @property
    def executions(self):
        return int(re.search(r"number_of_executed_units: (\d+)", self.log)[1])

    def edges(self):
        """For each of the product's functions, the edges that were reached and that exist.

        Most of the rest lead to a sanitizer's report.
        """
        lines = re.findall(r"COVERED_FUNC: hits: \d+ edges: (\d+)/(\d+) (\S+) (\S+)", self.log)
        return {
            re.sub(r"^__pyx_f_(\d+[a-z_]+?_(?=\d))*(\d+[a-z]+_)?", "", function): (int(a), int(b))
            for a, b, function, place in lines
            if ".pyx.c" in place
        }


def run(name, corpus, *options):
    """Fuzzes, adding to the folder `corpus`. A failing input is left in build/fuzz."""
    target = TARGETS[name]
    corpus.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    samples = target.samples or [rng.randbytes(target.length // 2) for _ in range(200)]
    for index, sample in enumerate(samples):
        (corpus / f"sample-{index}").write_bytes(sample)
    # Older sanitizers cannot place their shadow memory under a new kernel's address randomisation.
    command = ["setarch", platform.machine(), "-R", build()[name], corpus, *options]
    command += [f"-max_len={target.length}", f"-artifact_prefix={FOLDER}/{name}-", "-timeout=60"]
    command += ["-print_final_stats=1", "-print_coverage=1", "-verbosity=0", "-print_funcs=0"]
    # A program inherits its parent's peak memory, which libFuzzer would take for its own. So its
    # parent is a small one, which sets no time limit.
    command = ["timeout", "--foreground", "0", *command]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    return Outcome(done.returncode, done.stderr)


def _cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def main():
    parser = argparse.ArgumentParser(description="Fuzz each target, one at a time.")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    status = 0
    build()
    for name in arguments.targets or TARGETS:
        before = _cpu_seconds()
        outcome = run(name, FOLDER / f"{name}-corpus", f"-max_total_time={arguments.seconds}")
        log = FOLDER / f"{name}.log"
        log.write_text(outcome.log)
        if outcome.status != 0:
            status = 1
            print(f"{name}: FAILED; {log} has the report, and names the input", flush=True)
            continue
        reached = [count for count, _ in outcome.edges().values()]
        print(
            f"{name}: no finding in {outcome.executions} executions and "
            f"{_cpu_seconds() - before:.0f} s of CPU, which reached {sum(reached)} edges, in "
            f"{sum(map(bool, reached))} of {len(reached)} functions",
            flush=True,
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
