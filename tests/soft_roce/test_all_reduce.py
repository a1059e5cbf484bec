"""`uccl-bench all_reduce` on the ud wire."""

import re

import pytest

from soft_roce.rig import shell

pytestmark = [pytest.mark.soft_roce, pytest.mark.slow]


@pytest.mark.parametrize("ranks", [2, 3])
def test_all_reduce__no_wrong_values(ranks):
    # 0, 200,003 and 400,006 floats, none of which but the first divides by three.
    output = shell(f"uccl-bench all_reduce --wire ud --np {ranks} -b 0 -e 1600024 -i 800012 -n 2")
    rows = [line.split() for line in output.splitlines() if line.strip() and line[0] != "#"]
    assert [row[1] for row in rows] == ["0", "200003", "400006"]
    assert all(row[8] == row[12] == "0" for row in rows)
    assert re.search(r"Out of bounds values *: 0 OK", output)
    assert re.search(r"\bud\b", output)
