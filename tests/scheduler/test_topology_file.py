import pytest

from uccl_scheduler import Cluster, read_topology


def read(folder, text):
    path = folder / "topology.yaml"
    path.write_text(text)
    return read_topology(path)


def test_place__by_name_short_name_or_address(tmp_path):
    topology = read(
        tmp_path,
        """
        version: 1
        rate: 400 Gbit/s
        uplink: 1600G
        racks:
          - hosts: GPU[08-10].example.org
          - {name: b, hosts: [gpu11, 10.0.0.7], uplink: 800G}
        """,
    )
    names = [["gpu09", "a"], ["gpu11.example.org", "b"], ["other", "10.0.0.7"], ["gpu10", "c"]]
    cluster = topology.place(names, Cluster.flat(4, latency=1e-6))
    assert (cluster.racks, cluster.order) == ([0, 1, 1, 0], [0, 3, 1, 2])
    assert (cluster.rate, cluster.uplink, cluster.latency) == (400e9, 800e9, 1e-6)
    with pytest.raises(ValueError, match=r"rank 0 is on gpu12 or 10\.0\.0\.8, which is in no rack"):
        topology.place([["gpu12", "10.0.0.8"]], Cluster.flat(1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("racks: [{hosts: a}, {hosts: A}]", "host a is listed twice"),
        ("racks:\n- hosts: n[9-1]", r"3.*not a range of hosts"),
        ("racks:\n- hosts: n[0-999999999]", "more than"),
        ("racks:\n- hosts: n[1-2", r"yaml: line 3.*not a range of hosts"),
        ("racks:\n- hosts: [a, n[1-2]]", "put quotes round"),
        pytest.param("racks:\n- hosts: n" + "[1]" * 3000, "more than 8 ranges", id="ranges"),
        pytest.param("racks:\n" + "- Hosts: n[1-60000]\n" * 999, "more than 65536", id="racks"),
        ("racks: []", "racks"),
        ("rate: 0G\nracks: [{hosts: a}]", "rate"),
        ("uplink: 100\nracks: [{hosts: a}]", "uplink"),
        ("rack: [{hosts: a}]", "rack"),
    ],
)
def test_read__refuses_a_bad_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, f"version: 1\n{text}\n")
