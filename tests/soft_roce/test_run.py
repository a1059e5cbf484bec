"""deploy/soft-roce/run, from the host."""

import os
import subprocess

import pytest

from soft_roce.rig import TOOLS

RUN = TOOLS / "run"


@pytest.fixture(scope="module")
def _image():
    prepared = subprocess.run([RUN, "--prepare"], capture_output=True, text=True)
    if prepared.returncode and os.environ.get("CI", "false") == "false":
        pytest.skip(prepared.stderr)
    assert prepared.returncode == 0, prepared.stderr


@pytest.fixture
def folders(tmp_path):
    """A working folder with an awkward name, and an empty one for temporary files."""
    for name in ("work, 'quoted'", "temporary"):
        (tmp_path / name).mkdir()
    return tmp_path / "work, 'quoted'", tmp_path / "temporary"


def run(folders, *arguments, **environment):
    environment = {**os.environ, "TMPDIR": str(folders[1]), **environment}
    return subprocess.run(
        [RUN, *arguments], cwd=folders[0], env=environment, capture_output=True, text=True
    )


@pytest.mark.usefixtures("_image")
def test_run__passes_everything_through(folders):
    script = """
        pwd; echo "$GREETING" "$1$OPENBLAS_CORETYPE"; ls /sys/class/infiniband
        echo oops >/dev/stderr
        echo kept >inside; echo lost >../outside; sleep 1000 & exit 7
    """
    variables = {"GREETING": "it's\nme", "OPENBLAS_CORETYPE": "Haswell"}  # Only the first passes.
    done = run(folders, "--guest", "--", "sh", "-c", script, "sh", "$x y", **variables)
    assert (done.returncode, done.stdout) == (7, f"{folders[0]}\nit's\nme $x y\nrxe0\n")
    assert done.stderr.endswith("oops\n")
    assert (folders[0] / "inside").read_text() == "kept\n"
    assert not (folders[0].parent / "outside").exists()
    assert list(folders[1].iterdir()) == []


@pytest.mark.usefixtures("_image")
def test_run__timeout(folders):
    done = run(folders, "--guest", "--timeout", "1", "--", "sleep", "1000")
    assert done.returncode == 124
    assert "stopped the command after 1 s" in done.stderr
    assert list(folders[1].iterdir()) == []


@pytest.mark.soft_roce
def test_run__directly_where_a_device_exists(folders):
    done = run(folders, "--", "sh", "-c", "cat /proc/sys/kernel/random/boot_id; exit 3")
    with open("/proc/sys/kernel/random/boot_id") as ours:
        assert (done.returncode, done.stdout) == (3, ours.read())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [([], "give either a command"), (["--gids", "4", "true"], "--gids needs --fabric")],
)
def test_run__bad_arguments(folders, arguments, reason):
    done = run(folders, *arguments)
    assert done.returncode == 2
    assert reason in done.stderr


@pytest.mark.parametrize(("ci", "status", "outcome"), [("true", 1, "FAILED"), ("", 0, "SKIPPED")])
def test_suite__without_a_guest(tmp_path, ci, status, outcome):
    (tmp_path / "file").touch()
    environment = {**os.environ, "CI": ci, "XDG_CACHE_HOME": str(tmp_path / "file")}
    done = subprocess.run([TOOLS / "test", "true"], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert outcome in done.stdout + done.stderr
