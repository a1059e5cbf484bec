"""Slurm's topology.conf gives the racks that the same topology has in YAML."""

import pytest

from uccl_parsing import hostlists
from uccl_scheduler import read_topology

YAML = """version: 1
racks:
  - {name: s0, hosts: [n08, n09, n10]}
  - {name: s1, hosts: [n11, login]}
"""
S0, S1, TOP = (
    "SwitchName=s0 Nodes=n[08-10]\n",
    "SwitchName=s1 Nodes=n11,login\n",
    "SwitchName=top Switches=s[0-1]\n",
)
TREE = S0 + S1 + TOP
FORMS = {
    "tree": TREE,
    "root first": TOP + S0 + S1,
    "no root": S0 + S1,
    "several spines": TREE + "SwitchName=top2 Switches=s0,s1 LinkSpeed=1800",
    "link speeds": "SwitchName=s0 LinkSpeed=900 Nodes=n[08-10]\n" + S1,
    "case": "switchname=s0 NODES=N[08-10]\nSWITCHNAME=s1 nodes=n11,LOGIN",
    "spaces": "\n  SwitchName =\xa0s0\tNodes =n[08-10]  \n\n" + S1,
    "comments": f"# version: 1\n{S0[:-1]}#,n12\n  # {TOP}{S1}",
    "continued": "SwitchName=s0 \\ # rack 0\n  Nodes=n08,\\\nn[09-\\  \n10]\n" + S1[:-1] + " \\",
    "a comment continues nothing": "# note \\\n" + TREE,
    "quotes": 'SwitchName="s0" Nodes="n08, n09 n10"\n' + S1,
    "lists in ranges": "SwitchName=s0 Nodes=n0[8,9],n[10],n10,\n" + S1,
    "an empty leaf": TREE + "SwitchName=spare",
    "a leaf for each rail": TREE + "SwitchName=r Nodes=n10,n[08-09]\nSwitchName=t Switches=r,s1",
    "blocks": TREE.replace(TOP, "BlockSizes=2,4").replace("Switch", "Block"),
    "rings": (S0 + S1).replace("Switch", "Ring"),
    "scontrol": "SwitchName=s0 Level=0 LinkSpeed=1 Nodes=n[08-10]\n"
    + S1
    + "SwitchName=top Level=1 LinkSpeed=1 Nodes=login,n[08-11] Switches=s[0-1]",
    "scontrol's blocks": "BlockName=s0 BlockIndex=0 Nodes=n[08-10] BlockSize=2\n"
    "BlockName=s1 BlockIndex=1 Nodes=n11,login BlockSize=2\n"
    "AggregatedBlock=s[0-1] BlockIndex=2 Nodes=login,n[08-11] BlockSize=4",
    "windows": ("\ufeff" + TREE.replace("\n", "\r\n").replace(" ", " \\\r\n ")).encode(),
    "utf-16": TREE.encode("utf-16"),
    "latin-1 comment": ("# b\xe2timent\n" + TREE).encode("latin-1"),
}


def read(folder, content, name="topology.conf"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_topology(path)


@pytest.mark.parametrize("form", FORMS)
def test_read__equals_the_yaml(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == read(tmp_path, YAML, "topology.yaml")


def test_read__goes_by_the_content_and_not_the_name(tmp_path):
    assert read(tmp_path, TREE, "racks.yaml") == read(tmp_path, YAML, "topology.conf")


def test_read__includes_are_relative_to_the_top_file(tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a").write_text(f"{S0}INCLUDE rows/b  # the annex\n")
    (tmp_path / "rows/b").write_text(S1)
    assert read(tmp_path, f"include rows/a\n{TOP}") == read(tmp_path, YAML)
    (tmp_path / "rows/b").write_text("\nSwitchName=s1 Nodes=n[")
    with pytest.raises(ValueError, match="rows/b: line 2"):
        read(tmp_path, f"Include {tmp_path}/rows/a")


def test_read__a_third_tier_makes_pods(tmp_path):
    leaves = "".join(f"SwitchName=l{n} Nodes=n{n}\n" for n in range(5))
    spines = "SwitchName=a Switches=l[0,2]\nSwitchName=b Switches=l[2,4]\n"
    topology = read(
        tmp_path, f"{leaves}{spines}SwitchName=c Switches=l[1,3]\nSwitchName=d Switches=a,b,c"
    )
    racks = ", ".join(f"{{name: l{n}, hosts: n{n}}}" for n in range(5))
    assert topology == read(
        tmp_path, f"version: 1\nracks: [{racks}]\npods: [[l0, l2, l4], [l1, l3]]"
    )
    with pytest.raises(ValueError, match=r"line 3: pods: .* each rack once"):
        read(tmp_path, f"version: 1\nracks: [{racks}]\npods: [[l0, l2], [l1, l3]]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=s1 Node=a", "did you mean Nodes"),
        ("SwitchNme=s1 Nodes=a", "did you mean SwitchName"),
        ("Nodes=a SwitchName=s1", "Nodes does not belong here"),
        ("SwitchName=s1 Nodes=a, b", "expected Key=Value, not 'b'"),
        ('SwitchName=s1 Nodes="a', "expected Key=Value"),
        ("SwitchName=s1 Nodes=", "expected Key=Value"),
        ("SwitchName=s1 Nodes= LinkSpeed=1", "has no value"),
        ("SwitchName=s1 Nodes=a Nodes=b", "given twice"),
        ("SwitchName=s1 Nodes=a Switches=s0", "both Nodes and Switches"),
        ("SwitchName=s1 \\\n Nodes=a[3-1]", "not a range"),
        ("SwitchName=s1 Nodes=a[1\N{EN DASH}3]", "not a range"),
        ("SwitchName=s1 Nodes=a[0-999]b[0-999]", "more than 65536"),
        ("SwitchName=s1 Nodes=a\x1b", "the character"),
        ("SwitchName=s0 Nodes=a", "already defined, at .*line 1"),
        ("SwitchName=s1 Nodes=n[10-12]", "n10 is also in s0, at .*line 1"),
        ("SwitchName=top Switches=s[0-1]", "no line has SwitchName=s1"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=s0,a", "below itself"),
        ("BlockName=b Nodes=a", "keep one kind"),
        ("Include absent.conf", "absent.conf: cannot read it"),
        ("Include topology.conf", "circle"),
        ("Include *.conf", r"no \* or %c"),
    ],
)
def test_read__names_the_line_of_a_mistake(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"topology\.conf: line 3: .*{message}"):
        read(tmp_path, f"{S0}# next\n{text}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("BlockSizes=4", "no line has Nodes="),
        ("# nothing yet", "expected one topology"),
        ("- topology: a\n  flat: true", "scontrol show topology"),
    ],
)
def test_read__refuses_a_file_without_racks(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_hostlists__keep_their_order_and_their_zeros():
    assert hostlists.expand("n[099-100,7] r[1-2]-n[1, 3]") == (
        ["n099", "n100", "n7", "r1-n1", "r1-n3", "r2-n1", "r2-n3"]
    )
    with pytest.raises(ValueError, match="not a range"):
        hostlists.expand("n[1 3]")
