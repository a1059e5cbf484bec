"""The source distribution, built where the verbs headers are missing."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
USE = """
import sys, uccl_py, uccl_scheduler, uccl_bench.cli
assert uccl_py._native.__file__.startswith(sys.argv[1])
with uccl_py.Endpoint() as endpoint, endpoint.listen() as listener:
    request = endpoint.connect(listener.handle).isend(b"hello")
    print(endpoint.wire, listener.accept().recv(bytearray(8)), request.wait())
try:
    uccl_py.Endpoint("ud")
except uccl_py.DeviceError as error:
    print(error)
"""
# Cython takes most of a build's time, and the ordinary build has already run it on these sources.
CYTHON = """#!/bin/bash
output=$(printf '%s\\n' "$@" | grep -A1 -x -- -o | tail -n 1)
[[ $output == cext/*.c && -e "{built}/$output" ]] || exec "{cython}" "$@"
cp "{built}/${{output%.c}}".[ch] "$(dirname "$output")"
"""


def reuse_cython(sdist, script):
    """The variable that makes Meson copy generated C, if that is of the sdist's own sources."""
    built = ROOT / "build/release"
    with tarfile.open(sdist) as archive:
        shipped = {
            member.name.partition("/")[2]: archive.extractfile(member).read()
            for member in archive
            if member.name.endswith((".pyx", ".pxd", ".pxi"))
        }
    log = built / ".ninja_log"
    for path in ROOT.glob("cext/**/*.p[xy][xdi]"):
        same = shipped.get(str(path.relative_to(ROOT))) == path.read_bytes()
        if not (same and log.exists() and path.stat().st_mtime < log.stat().st_mtime):
            return {}
    script.write_text(CYTHON.format(built=built, cython=Path(sys.executable).with_name("cython")))
    script.chmod(0o755)
    return {"CYTHON": str(script)}


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="an sdist is made from a git commit")
def test_sdist__installs_and_works_without_verbs_headers(tmp_path):
    tools = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    make_sdist = "import mesonpy, sys; mesonpy.build_sdist(sys.argv[1])"
    python("-c", make_sdist, tmp_path, cwd=ROOT, PATH=tools)
    (sdist,) = tmp_path.glob("*.tar.gz")

    (tmp_path / "infiniband").mkdir()
    (tmp_path / "infiniband" / "verbs.h").write_text("#error this build must not need me\n")
    site = str(tmp_path / "site")
    python(
        *("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-cache-dir", sdist),
        *("--target", site, "-Csetup-args=-Dverbs=disabled", "-Csetup-args=-Doptimization=0"),
        "-Csetup-args=-Db_lto=false",
        cwd=tmp_path,
        PATH=tools,
        CPATH=str(tmp_path),
        **reuse_cython(sdist, tmp_path / "cython"),
    )

    assert {path.name for path in Path(site).iterdir() if path.suffix != ".dist-info"} == {
        *("bin", "uccl_bench", "uccl_parsing", "uccl_py", "uccl_scheduler"),
    }
    used, refused = python("-c", USE, site, cwd=tmp_path, PYTHONPATH=site).splitlines()
    assert used == "udp 5 5"
    assert "built without RDMA support" in refused
    assert "libibverbs-dev" in refused
