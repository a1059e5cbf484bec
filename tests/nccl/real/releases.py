"""Other NCCL releases initialise through the plugin. `make test-nccl-releases` runs this."""

from pathlib import Path

import pytest

from nccl.real.job import plugin_environment, run_job
from uccl_bench.nccl.library import newest_table_version

FOLDER = Path(__file__).parents[3] / "build" / "nccl-releases"


@pytest.mark.parametrize("bootstrap", ["0", "1"], ids=["sockets", "plugin"])
@pytest.mark.parametrize("wheel", sorted(FOLDER.iterdir()), ids=lambda wheel: wheel.name)
def test_release__creates_communicators(wheel, bootstrap):
    library = wheel / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    environment = plugin_environment("udp") | {"NCCL_OOB_NET_ENABLE": bootstrap}
    for outcome in run_job(2, environment, "--library", library, "--communicators", 2):
        assert (outcome.status, outcome.report["communicators"]) == (0, 2)
        major, minor, _ = map(int, outcome.report["release"].split("."))
        table = newest_table_version(major * 10000 + minor * 100)
        assert minor < 22 or f"UCCLpy (v{table})" in outcome.log  # older ones do not say
        assert "via NET/UCCLpy/0" in outcome.log
        assert "WARN NET/UCCLpy" not in outcome.log
