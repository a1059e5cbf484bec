import re

import pytest

from bench.command import bench

TOPOLOGY = """\
version: 1
rate: 100G
uplink: 100G
racks:
  - hosts: gpu[01-04]
  - hosts: gpu[05-08]
"""


@pytest.fixture
def topology(tmp_path):
    path = tmp_path / "topology.yaml"
    path.write_text(TOPOLOGY)
    return path


def test_plan__follows_a_topology_and_draws(tmp_path, topology):
    picture = tmp_path / "timeline.svg"
    options = "--algo", "ring", "--topology", topology, "--timeline", picture
    text = bench("plan", "all_reduce", "--size", "8M", *options).stdout
    assert "Ranks 8, hosts 8, racks 2" in text
    assert "send input[0:65536] to rank 1" in text
    assert "peak fan-in 1, 28 MiB between racks" in text
    assert float(re.search(r"Predicted time (\S+) ms", text)[1]) == pytest.approx(1.17, rel=0.05)
    assert len(re.findall(r"^ +\d  [.1]{72}$", text, re.MULTILINE)) == 8
    assert "<svg" in picture.read_text()


def test_plan__shows_the_fan_in_without_staggering():
    assert "peak fan-in 7," in bench("plan", "alltoall", "--no-stagger").stdout


def test_plan__of_4096_ranks_is_printed_but_not_played():
    text = bench("plan", "--ranks", 4096, "--rank", 4095, "--size", "1G").stdout
    assert "Rank 4095 has" in text
    assert "Not verified" in text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["allreduced"], "there is no collective allreduced"),
        (["--ranks", 9], "has 8 hosts, too few for 9 ranks"),
        (["--rank", 8], "the ranks are 0 to 7"),
        (["--latency", "soon"], "--latency"),
    ],
)
def test_plan__refuses_a_bad_request(topology, arguments, complaint):
    assert complaint in bench("plan", *arguments, "--topology", topology, status=2).stderr
