"""Rules for the Cython sources that the compiler does not enforce."""

import re
from pathlib import Path

import pytest
from Cython.Compiler import ExprNodes, Nodes
from Cython.Compiler.TreeFragment import parse_from_strings

CEXT = Path(__file__).parents[2] / "cext"
DECLARATIONS = (
    Nodes.CFuncDefNode,
    Nodes.CImportStatNode,
    Nodes.FromCImportStatNode,
    Nodes.CDefExternNode,
    Nodes.CEnumDefNode,
    Nodes.CStructOrUnionDefNode,
    Nodes.CTypeDefNode,
    Nodes.FusedTypeNode,
)
# A binding is imported by Python, so its set-up code does run.
PYTHON_FREE = [
    path
    for path in sorted(CEXT.rglob("*.pyx"))
    if path.parent.name != "python" and not path.name.startswith("_")
]


def statements(node):
    if isinstance(node, Nodes.StatListNode):
        for child in node.stats:
            yield from statements(child)
    else:
        yield node


def top_level(source):
    return statements(parse_from_strings("module", source).body)


def needs_set_up(node):
    if isinstance(node, Nodes.CVarDefNode):
        return any(has_initialiser(declarator) for declarator in node.declarators)
    if isinstance(node, Nodes.ExprStatNode):
        return not isinstance(node.expr, ExprNodes.UnicodeNode)
    return not isinstance(node, (*DECLARATIONS, Nodes.PassStatNode))


def has_initialiser(declarator):
    while declarator is not None:
        if getattr(declarator, "default", None) is not None:
            return True
        declarator = getattr(declarator, "base", None)
    return False


def set_up_lines(source):
    return [node.pos[1] for node in top_level(source) if needs_set_up(node)]


def python_uses(source):
    code = re.sub(r'#.*|"[^"\n]*"', "", source)
    found = re.findall(r"with gil|cpython|\bcp?def class\b|^\s*(?:cp)?def .*", code, re.MULTILINE)
    for signature in re.findall(r"^cdef (?!extern from)[^:=]*?\([^:]*:$", code, re.MULTILINE):
        if not signature.endswith("noexcept nogil:"):
            found.append(signature)
    return found


def test_sources__no_module_needs_set_up():
    """Module set-up never runs, so `cdef int WINDOW = 64` would silently read 0."""
    assert len(PYTHON_FREE) > 10
    assert not {str(p): lines for p in PYTHON_FREE if (lines := set_up_lines(p.read_text()))}


@pytest.mark.parametrize(
    "source",
    [
        "cdef int WINDOW = 64",
        'cdef const char* NAME = "x"',
        "cdef int a, b = 1",
        "cdef int[2] TABLE = [1, 2]",
        "cdef:\n    int WINDOW = 64",
        "cdef int WINDOW\nWINDOW = 64",
        "import os",
    ],
)
def test_sources__set_up_is_recognised(source):
    assert set_up_lines(source + "\n")


def test_core__uses_no_python():
    """Cython itself refuses Python objects in a nogil function, so every function must be one."""
    sources = sorted((CEXT / "core").rglob("*.p[xy][dx]"))
    assert len(sources) > 10
    assert not {path.name: uses for path in sources if (uses := python_uses(path.read_text()))}


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    pass",
        "cdef int f(\n    int a\n):\n    return 1",
        "cdef int f() nogil:\n    return 1",
        "cdef void f() noexcept nogil:\n    with gil:\n        pass",
    ],
)
def test_core__python_is_recognised(source):
    assert python_uses(source)


def test_core__has_no_clock_sockets_or_threads():
    imports = {
        module
        for path in (CEXT / "core").rglob("*.p[xy][dx]")
        for module in re.findall(r"^(?:from|cimport) ([\w.]+)", path.read_text(), re.MULTILINE)
    }
    allowed = {f"libc.{name}" for name in ("stdint", "stdio", "stdlib", "string")}
    bases = ("atomic", "bits", "check", "fault", "index", "list", "pool", "rare", "rng")
    allowed |= {f"cext.base.{name}" for name in bases}
    assert {module for module in imports if not module.startswith("cext.core")} <= allowed
