"""The plugin's devices in NCCL's topology, beside those that NCCL lists itself for GIN."""

import subprocess
from pathlib import Path
from xml.etree import ElementTree

from nccl.real.job import needs_x86, plugin_environment, run_job
from support.fake_verbs import FakeVerbs

pytestmark = needs_x86


def build_listed_nic(folder):
    library, script = folder / "listed_nic.so", folder / "versions.map"
    script.write_text("IBVERBS_1.1 {};")
    flags = ["-shared", "-fPIC", "-w", f"-Wl,--version-script={script}"]
    source = Path(__file__).with_name("listed_nic.c")
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


def test_ud__on_a_node_with_gpudirect_keeps_its_own_properties(tmp_path):
    verbs, listed = FakeVerbs(tmp_path).environment(), build_listed_nic(tmp_path)
    environment = plugin_environment("ud") | verbs
    environment |= {
        "LD_PRELOAD": f"{verbs['LD_PRELOAD']} {listed}",
        "NCCL_IBVERBS_LIB": str(listed),
        "NCCL_IB_HCA": "=fake0::3:1",
        "NCCL_NET_GDR_LEVEL": "SYS",  # as if the NIC were next to the GPU
        "NCCL_TOPO_DUMP_FILE": str(tmp_path / "topology.xml"),
        "FAKE_GPU_DIRECT": "1",
        "UCCL_PY_LINK_RATE": "50 GB/s",
    }
    for outcome in run_job(2, environment, "--sizes", 1, 100_000):
        assert (outcome.status, outcome.report.get("error")) == (0, None)
        assert outcome.report["wrong"] == [0, 0]
    nets = ElementTree.parse(tmp_path / "topology.xml").iter("net")
    keys = ("net", "gin", "gdr", "speed", "rail", "plane")
    assert {net.get("name"): [net.get(key) for key in keys] for net in nets} == {
        "fake0": ["0", "1", "1", "100000", "3", "1"],
        "ucclpy-fake0": ["1", None, "0", "400000", "3", "1"],
    }
