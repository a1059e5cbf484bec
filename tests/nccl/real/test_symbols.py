"""Reading NCCL's private symbols, from good files and bad."""

import shutil
import subprocess

import pytest

from nccl.real.job import build_fake_gpu, needs_x86
from uccl_bench.nccl.library import NcclLibrary, NcclLibraryError, find_library, read_symbols

pytestmark = needs_x86


def test_read_symbols__finds_private_tables():
    symbols = read_symbols(find_library())
    assert (symbols["ncclNetSocket"].size, symbols["ncclNetSocket"].is_function) == (176, False)
    assert symbols["cudaGetDevice"].is_function


@pytest.mark.parametrize("kept", [0, 3, 40, 4096, -100])
def test_read_symbols__truncated(tmp_path, kept):
    path = tmp_path / "libnccl.so.2"
    path.write_bytes(build_fake_gpu().read_bytes()[:kept])
    with pytest.raises(NcclLibraryError, match="not a whole 64-bit ELF library"):
        read_symbols(path)


def test_read_symbols__stripped(tmp_path):
    path = shutil.copy(build_fake_gpu(), tmp_path / "libnccl.so.2")
    subprocess.run(["strip", path], check=True)
    with pytest.raises(NcclLibraryError, match="no symbol table"):
        read_symbols(path)


def test_read_symbols__missing(tmp_path):
    with pytest.raises(NcclLibraryError, match="No such file"):
        read_symbols(tmp_path / "libnccl.so.2")


def test_library__not_nccl():
    with pytest.raises(NcclLibraryError, match="is not NCCL"):
        NcclLibrary(build_fake_gpu())
