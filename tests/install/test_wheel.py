"""The wheel, in an environment of its own outside the checkout, for a user who is not root."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
NOBODY = 65534
# `make test-dist` names dist/. Otherwise it is the ordinary build, which saves compiling twice.
WHEELS = ROOT / os.environ.get("WHEEL_FOLDER", "build/wheel")

pytestmark = pytest.mark.xdist_group("wheel")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def interpreter():
    """This version of Python, somewhere that the user can reach, which root's home is not."""
    ours = Path(sys.executable).resolve()
    if os.geteuid() != 0 or all(folder.stat().st_mode & stat.S_IXOTH for folder in ours.parents):
        return ours
    found = shutil.which(f"python3.{sys.version_info.minor}", path="/usr/bin")
    return found or pytest.skip("only root can run this version of Python")


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def copy_requirements(requirements, site):
    """Stands in for an index: copies what is asked for, and no more, from this environment."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        if not list(metadata.distributions(name=requirement.name, path=[str(site)])):
            distribution = metadata.distribution(requirement.name)
            for file in distribution.files:
                if ".." not in file.parts and "tests" not in file.parts and file.locate().exists():
                    copy(file.locate(), site / file)
            copy_requirements(distribution.requires or [], site)


@pytest.fixture(scope="module")
def wheel():
    return next(WHEELS.glob("*.whl"), None) or pytest.skip("`make test-host` builds the wheel")


@pytest.fixture(scope="module")
def as_user(wheel):
    """Runs a program of the new environment."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        venv, home = folder / "venv", folder / "home"
        run(interpreter(), "-m", "venv", "--without-pip", venv)
        (info,) = (path for path in zipfile.Path(wheel).iterdir() if "dist-info" in path.name)
        copy_requirements(metadata.PathDistribution(info).requires, *venv.glob("lib/*/site-*"))
        run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-index", wheel)
        home.mkdir()
        user = {}
        if os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        env = {"PATH": f"{venv}/bin:/usr/bin:/bin", "HOME": str(home), "UCCL_PY_IFNAME": "lo"}
        yield lambda line: run("sh", "-c", line, cwd=home, env=env, **user)


def test_wheel__serves_a_user_who_is_not_root(as_user):
    assert as_user("id -u") != "0\n"
    assert f"={tempfile.gettempdir()}/" in as_user("uccl-bench env")
    assert "values : 0 OK" in as_user("uccl-bench all_reduce -b 1K -e 1M -f 32 -n 2")
    assert "UCCLpy" in as_user("uccl-bench plugin -p ring -b 64K -e 64K")
    for line in ("lab incast --hosts 3", "sim incast"):
        as_user(f"uccl-bench {line} --size 256K --seeds 1 -J runs.json")
        (only,) = json.loads(as_user("cat runs.json"))["runs"]
        assert (only["transport"], only["wrong"]) == ("uccl-py", 0)


def test_wheel__calls_nothing_that_came_after_glibc_2_28(wheel, tmp_path):
    # An ordinary build takes each function's newest version, so ask when it first appeared.
    def versions(library):
        found = re.findall(r"GLIBC_2\.(\d+)\S*\s+(\w+)", run("objdump", "-T", library))
        return [(name, int(minor)) for minor, name in found]

    first = {}
    for name in ("libc.so.6", "libm.so.6"):
        for function, minor in versions(run("cc", f"-print-file-name={name}").strip()):
            first[function] = min(minor, first.get(function, minor))
    with zipfile.ZipFile(wheel) as archive:
        libraries = [archive.extract(n, tmp_path) for n in archive.namelist() if n.endswith(".so")]
    called = {function for library in libraries for function, _ in versions(library)}
    assert "pthread_create" in called
    # Old headers spell these otherwise.
    renamed = re.compile(r"__isoc23_.*|[fl]?stat(at)?(64)?")
    assert [name for name in called if first[name] > 28 and not renamed.fullmatch(name)] == []
