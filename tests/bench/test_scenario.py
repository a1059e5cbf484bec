import re

import pytest

from uccl_bench.errors import UsageError
from uccl_bench.scenario import load, traffic

MINIMAL = "version: 1\nworkload: {pattern: permutation, size: 16M}\n"
LINK = 200e6 / 8 * 8972 / 9014
MIB = 2**20


def read(folder, text, encoding="utf-8"):
    path = folder / "mine.yaml"
    path.write_bytes(text.encode(encoding))
    return load.load(path)


def builtin(name, **topology):
    return load.load(load.find(name), {"topology": topology})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load__as_people_write_it(tmp_path, encoding):
    text = (
        "---\r\nversion: '1'\r\ndescription: Caf\u00e9\r\nfaults:\r\n"
        "topology: {hosts: 010, rate: 50Mbps, buffer: 64 KiB, mtu: '1500'}\r\n"
        "workload: {pattern: All-Reduce, size: 2 MB}\r\n"
    )
    scenario = read(tmp_path, text, encoding)
    assert (scenario.name, scenario.description, scenario.faults) == ("mine", "Caf\u00e9", ())
    assert scenario.describe() == (
        "all_reduce of 2 MB; 10 hosts, 2 leaves, 4 spines, 50 Mbit/s, MTU 1500, 64 KiB per port"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected one scenario"),
        ("workload: {pattern: incast, size: 1M}", "add the line `version: 1`"),
        (MINIMAL.replace("n: 1", "n: 2"), "version is 2, but"),
        ("version: 1", "workload: missing"),
        (MINIMAL + "topology: {spine: 2}", "topology.spine: unknown field; did you mean spines?"),
        (MINIMAL + "topology: {rate: 200}", "topology.rate: '200' is not a rate"),
        (MINIMAL + "topology: {hosts: yes}", "topology.hosts: expected a number"),
        (MINIMAL + "topology: {buffer: 4K}", "cannot hold one frame"),
        (MINIMAL + "topology:\n  hosts: 4\n  hosts: 8", "line 5: hosts is given twice"),
        (MINIMAL + "topology:\n\thosts: 4", "use spaces, not tabs"),
        (MINIMAL.replace(": 1", ":\N{NO-BREAK SPACE}1"), "no-break spaces"),
        (MINIMAL + "faults: {kind: loss}", "faults: should be a list"),
        (MINIMAL + "faults: [{kind: loss, share: 1}]", "faults[0]: share must lie between"),
        (MINIMAL + "faults: [{kind: slow, spine: 0}]", "takes speed"),
        (MINIMAL + "faults: [{kind: blackhole, spine: 4}]", "the spines are 0 to 3"),
        (MINIMAL + "faults: [{kind: blackhole, spine: 0, at: 2, until: 1}]", "later than at"),
        (MINIMAL + "topology: {spines: 1}\nfaults: [{kind: blackhole, spine: 0}]", "no spine is"),
        ("version: 1\nworkload: {pattern: pairs, size: 1M, pairs: [[0, 8]]}", "hosts are 0 to 7"),
        (MINIMAL + "topology: {nics: 9}", "topology.nics: expected 1 to 8 NICs"),
        (MINIMAL + "topology: {nics: []}", "topology.nics: expected 1 to 8 NICs"),
        (MINIMAL + "topology: {nics: [1G, fast]}", "'fast' is not a rate"),
        (MINIMAL + "topology: {stripe: false}", "set nics to 2 or more"),
        (MINIMAL + "faults: [{kind: cut, until: 1}]", "a cut takes hosts"),
        (MINIMAL + "faults: [{kind: cut, hosts: [8], until: 1}]", "hosts: the hosts are 0 to 7"),
        (MINIMAL + "faults: [{kind: cut, hosts: [0], nic: 1}]", "nic: the NICs are 0 to 0"),
        (MINIMAL + "faults: [{kind: cut, hosts: [0]}]", "no NICs join"),
        (MINIMAL + "faults: [{kind: cut, hosts: [0], until: 1, times: 2}]", "both every and"),
        (MINIMAL + "faults: [{kind: cut, hosts: [0], until: 2, every: 1, times: 2}]", "less than"),
        (MINIMAL + "faults: [{kind: blackhole, spine: 0, hosts: [0]}]", "only the kind cut"),
        (
            MINIMAL + "topology: {nics: 2, rails: isolated}\n"
            "faults: [{kind: cut, hosts: [0]}, {kind: cut, hosts: [1], nic: 1}]",
            "no NICs join",
        ),
    ],
)
def test_load__names_the_field_and_the_fix(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(tmp_path, text)


def test_load__a_bad_override_names_its_flag():
    with pytest.raises(UsageError, match="--rate: 'fast' is not a rate"):
        builtin("incast", rate="fast")


def test_find__ignores_hyphens_and_lists_the_choices():
    assert load.find("all_reduce") == load.find("allreduce")
    with pytest.raises(UsageError, match=r"neither a file nor .* collision, "):
        load.find("colision")


@pytest.mark.parametrize(
    ("name", "busiest"),
    [
        ("permutation", 64 * MIB),
        ("allreduce", 28 * MIB),
        ("alltoall", 14 * MIB),
        ("incast", 28 * MIB),
        ("incast-processes", 28 * MIB),
        ("collision", 16 * MIB),
        ("two-nics", 32 * MIB),
        ("unequal-nics", 8 * MIB * 200 / 35),
        ("dead-nic", 96 * MIB),
    ],
)
def test_ideal_seconds__is_the_busiest_link(name, busiest):
    assert traffic.ideal_seconds(builtin(name)) == pytest.approx(busiest / LINK)


@pytest.mark.parametrize(
    ("name", "topology", "capacity"),
    [
        ("permutation", {}, 1),
        ("permutation", {"spines": 2}, 0.5),
        ("alltoall", {"spines": 2}, 7 / 8),
        ("incast", {"spines": 1}, 1),
        ("slow-spine", {}, 3.25 / 4),
        ("slow-spine", {"spines": 8}, 1),
        ("loss", {}, 0.99),
    ],
)
def test_capacity__counts_spines_and_faults(name, topology, capacity):
    assert traffic.capacity(builtin(name, **topology)) == pytest.approx(capacity)


def test_capacity__follows_the_time_of_a_fault(tmp_path):
    ideal = 16 * MIB / LINK
    dead = builtin("dead-spine")
    assert traffic.capacity(dead) == pytest.approx(ideal / (0.2 + (ideal - 0.2) / 0.75))
    assert traffic.capacity(dead, 0.2) == pytest.approx(0.75)
    flap = read(tmp_path, MINIMAL + "faults: [{kind: blackhole, at: 100ms, until: 400ms}]")
    assert traffic.capacity(flap) == pytest.approx(ideal / (ideal + 0.3))


def test_capacity__counts_a_cut_nic_and_its_spare():
    ideal = 96 * MIB / LINK
    assert traffic.capacity(builtin("dead-nic")) == pytest.approx(ideal / (ideal + 0.5))
    assert traffic.capacity(builtin("dead-nic", nics=2)) == pytest.approx(1)
    assert traffic.capacity(builtin("two-nics", spines=1)) == pytest.approx(1 / 4)


def test_cut__repeats(tmp_path):
    fault = "faults: [{kind: cut, hosts: [2, 3], at: 1, until: 2, every: 4, times: 2}]"
    scenario = read(tmp_path, MINIMAL + fault)
    assert scenario.changes == [0, 1, 2, 5, 6]
    cut = {(2, 0), (3, 0)}
    assert list(map(scenario.cut_nics, scenario.changes)) == [set(), cut, set(), cut, set()]
    assert scenario.spine_state(0, 1) == (1, 1)


def test_load__keys_in_any_case_and_names_as_plain_text(tmp_path):
    text = MINIMAL + 'Name: "$a\\n<b>"\nTopology: {Hosts: 4, RATE: 400 Gbit/s, Buffer: 64k}'
    scenario = read(tmp_path, text)
    assert (scenario.name, scenario.topology.rate) == ("$a <b>", 400 * 10**9)
    assert load.load(tmp_path / "mine.yaml", {"topology": {"hosts": 6}}).topology.hosts == 6
    with pytest.raises(UsageError, match=r"line 3: topology.hosts: .* equal to 65536"):
        read(tmp_path, MINIMAL + "topology: {hosts: 1000000}")
    with pytest.raises(UsageError, match=r"line 3: name: .* cannot be printed"):
        read(tmp_path, MINIMAL + 'name: "a\\u202eb"')
