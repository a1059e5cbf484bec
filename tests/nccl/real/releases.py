"""Other NCCL releases initialise through the plugin. `make test-nccl-releases` runs this."""

import re
from pathlib import Path

import pytest

from nccl.real.job import plugin_environment, run_job
from nccl.real.test_ports import on_one_card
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


@pytest.mark.parametrize("fuses", ["1", "0"], ids=["fused", "refused"])
@pytest.mark.parametrize("wheel", sorted(FOLDER.iterdir()), ids=lambda wheel: wheel.name)
def test_release__is_given_both_ports_of_a_card(wheel, fuses, tmp_path):
    library = wheel / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    environment = on_one_card(tmp_path) | {"NCCL_IB_MERGE_NICS": fuses}
    environment["NCCL_DEBUG_SUBSYS"] = "INIT,NET,GRAPH"
    for outcome in run_job(2, environment, "--library", library, "--communicators", 2):
        assert (outcome.status, outcome.report["communicators"]) == (0, 2)
        # NCCL 2.24 to 2.26 fuse a card's ports, but then leave the result out of their topology.
        fused = fuses == "1" and int(outcome.report["release"].split(".")[1]) >= 27
        assert ("striped with fake1" in outcome.log) == fused
        assert fused or set(re.findall(r"- NET/.*/(\d)/50\.0+\)", outcome.log)) == {"1", "2"}
