"""Writes the table of settings into the reference page: `python -m uccl_bench.reference PAGE`."""

import re
import sys
from pathlib import Path

from uccl_bench import internals

_HEADING = "| `UCCL_PY_` | NCCL's variable | Values | Default | Meaning |\n|---|---|---|---|---|\n"


def _values(accepts: str) -> str:
    """Shortens what an error says that a setting must be, to fit the Values column."""
    if accepts.startswith(("one of: ", "on or off")):
        return ", ".join(f"`{w}`" for w in re.split(", | or ", accepts.removeprefix("one of: ")))
    return re.sub(r"^an? (whole number from |size of )?|,? (such as|of under) .*", "", accepts)


def updated(page: str) -> str:
    """The page, with its table of settings as the engine now describes them."""
    table = _HEADING
    for row in internals.settings_table([]):
        nccl_name = f"`{row['nccl_name']}`" if row["nccl_name"] else ""
        cells = (f"`{row['name']}`", nccl_name, _values(row["accepts"]), row["default"])
        table += f"| {' | '.join(cells)} | {row['meaning']} |\n"
    before, after = re.split(r"^\| `UCCL_PY_` \|.*\n(?:\|.*\n)*", page, flags=re.MULTILINE)
    return before + table + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text("utf-8")), "utf-8")
