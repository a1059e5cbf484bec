"""The plugin as a file, and the commands that point NCCL at it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import uccl_py
from uccl_bench.errors import BenchError
from uccl_bench.nccl.env import variables

PARTS_OF_LIBC = ("libc.", "libdl.", "libpthread.", "libm.", "ld-linux")


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_plugin_path__is_absolute_and_exists():
    path = Path(uccl_py.plugin_path())
    assert path.is_absolute()
    assert path.is_file()
    assert path.name == "libnccl-net-ucclpy.so"


def test_plugin_path__in_the_root_of_a_clone():
    script = "import uccl_py; print(uccl_py.plugin_path())"
    printed = output(sys.executable, "-c", script, cwd=Path(__file__).parents[2])
    assert printed.strip() == uccl_py.plugin_path()


def test_library__needs_only_libc():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output("readelf", "-d", uccl_py.plugin_path()))
    assert needed
    assert [name for name in needed if not name.startswith(PARTS_OF_LIBC)] == []
    assert "Py" not in output("nm", "-D", "--undefined-only", uccl_py.plugin_path())


def test_library__exports_only_the_tables():
    listing = output("nm", "-D", "--defined-only", uccl_py.plugin_path())
    names = {line.split()[-1] for line in listing.splitlines()}
    assert names == {f"ncclNetPlugin_v{version}" for version in range(8, 13)}


def evaluated(*options, search_path=""):
    """The environment of a shell after it has evaluated `uccl-bench env`."""
    command = shlex.join([sys.executable, "-m", "uccl_bench", "env", *options])
    environment = os.environ | {"LD_LIBRARY_PATH": search_path}
    listing = output("sh", "-c", f'eval "$({command})" && env -0', env=environment)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry)


def test_env__names_the_plugin_and_forbids_fallback():
    environment = evaluated()
    assert environment["NCCL_NET_PLUGIN"] == uccl_py.plugin_path()
    assert environment["NCCL_NET"] == "UCCLpy"
    assert environment["NCCL_NET_PLUGIN_REF_COUNT"] == "1"
    assert environment["LD_LIBRARY_PATH"] == ""


def test_env__by_name_keeps_an_awkward_search_path():
    folder = str(Path(uccl_py.plugin_path()).parent)
    awkward = "/it's a $dir"
    environment = evaluated("--by-name", search_path=f"{awkward}:{folder}")
    assert environment["NCCL_NET_PLUGIN"] == "ucclpy"
    assert environment["LD_LIBRARY_PATH"] == f"{folder}:{awkward}"


@pytest.mark.parametrize("folder", ["/a,b", "/" + "x" * 250], ids=["comma", "long"])
def test_variables__path_that_nccl_cannot_take(folder):
    chosen = variables(f"{folder}/libnccl-net-ucclpy.so", "", by_name=False)
    assert (chosen["NCCL_NET_PLUGIN"], chosen["LD_LIBRARY_PATH"]) == ("ucclpy", folder)


def test_variables__path_that_nothing_can_take():
    with pytest.raises(BenchError, match="plainer path"):
        variables("/a,b:c/libnccl-net-ucclpy.so", "", by_name=False)
