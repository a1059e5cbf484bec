"""uccl-bench takes private names from uccl_py only through `uccl_bench.internals`."""

import ast
from pathlib import Path

BENCH = Path(__file__).parents[2] / "bench" / "uccl_bench"


def private_imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    # The extension `_sim` exists only for the command and the tests.
    allowed = ("uccl_py.__version__", "uccl_py._sim")
    return [n for n in names if n.startswith("uccl_py.") and "._" in n and n not in allowed]


def test_private_names__are_imported_in_one_module():
    importers = [path for path in BENCH.rglob("*.py") if private_imports(path)]
    assert importers == [BENCH / "internals.py"]
