"""The direction of imports, and the ownership of the core's structs."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest
from Cython.Compiler import ExprNodes, Nodes
from Cython.Compiler.TreeFragment import parse_from_strings

ROOT = Path(__file__).parents[2]
# Each folder imports only from itself and from those before it.
FOLDERS = ["base", "core", "wire", "settings", "engine", "monitor", "collective", "gpu"]
FOLDERS += ["nccl", "python", "parsing", "sim"]
CORE_LAYERS = ["packet", "tuning", "context", "conn", "message", "cc", "path", "loss", "pipe"]
CORE_LAYERS += ["local"]
CORE_INTERFACE = {
    f"core/{name}" for name in ("api", "pipe_api", "mailbox_api", "stats", "packet", "tuning")
}
FIELDS_MAX = 40


def read(pattern):
    """The code of each file under cext, without comments and strings."""
    return {
        str(path.relative_to(ROOT / "cext")): re.sub(
            r'(?s:""".*?""")|c\'\\?.\'|"(\\.|[^"\\\n])*"|#.*',
            lambda found: "" if found[0].startswith("#") else '""',
            path.read_text(),
        )
        for path in sorted((ROOT / "cext").glob(pattern))
    }


def module_of(file):
    """A .pxd and its .pyx are one module, and a .pxi is part of the binding."""
    return "python/_native" if file.endswith(".pxi") and "python/" in file else file[:-4]


def imports(sources):
    found = defaultdict(set)
    for file, code in sources.items():
        for module, names in re.findall(r"^from cext\.([\w.]+) cimport (\([^)]*|.*)", code, re.M):
            module = module.replace(".", "/")
            if (ROOT / "cext" / module).is_dir():
                found[module_of(file)] |= {
                    f"{module}/{name}" for name in re.findall(r"(?:^|[,(])\s*(\w+)", names)
                }
            else:
                found[module_of(file)].add(module)
    return found


def dependencies(sources):
    """Imports, and also calls to functions that one module declares and another defines."""
    homes = defaultdict(set)
    for file, code in sources.items():
        for name in re.findall(r"^cdef public [^(\n]*?(\w+)\(", code, re.M):
            homes[name].add(module_of(file))
    found = imports(sources)
    for file, code in sources.items():
        body = re.sub(r"^cdef extern [^(\n]*\(", "", code, flags=re.M)
        own = re.findall(r"^cdef (?!extern)[^(\n]*?(\w+)\(", code, re.M)
        for name in set(re.findall(r"(\w+)\(", body)) - set(own):
            if len(homes.get(name, ())) == 1:  # of several, the linker chooses one
                found[module_of(file)] |= homes[name]
    return {module: needed - {module} for module, needed in found.items()}


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def height(module):
    """The modules at the top of core/, which join its mechanisms, are above all its layers."""
    folder, part, *_ = module.split("/")
    if folder == "core" and part in CORE_LAYERS:
        return FOLDERS.index(folder), CORE_LAYERS.index(part)
    if module in ("engine/registry", "engine/mr_cache"):  # the registry starts the monitor
        folder = "monitor"
    return FOLDERS.index(folder), len(CORE_LAYERS)


SOURCES = read("**/*.p[xy][dxi]")
GRAPH = dependencies(SOURCES)


def test_modules__have_no_cycle():
    assert "core/cc/budget" in GRAPH["core/cc/credit"]
    assert cycle_in(GRAPH) is None


def test_modules__a_cycle_through_a_shared_header_is_recognised():
    sources = {
        "core/a.pyx": "from cext.core.api cimport g\ncdef public void f():\n    g()\n",
        "core/b.pyx": "from cext.core.api cimport f\ncdef public void g():\n    f()\n",
    }
    assert set(cycle_in(dependencies(sources))) == {"core/a", "core/b"}


def test_modules__use_nothing_above_them():
    assert [(a, b) for a in GRAPH for b in GRAPH[a] if height(b) > height(a)] == []


def test_core__is_used_only_through_its_interface():
    used = {b for a, needed in imports(SOURCES).items() if "core/" not in a for b in needed}
    assert {module for module in used if module.startswith("core/")} == CORE_INTERFACE


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("cext/**/*.p[xy][dxi]", "uccl_(py|scheduler|bench|parsing)"),
        ("parsing/**/*.py", "uccl_(py|scheduler|bench)"),
        ("scheduler/**/*.py", "uccl_(py|bench)"),
        ("uccl_py/**/*.py", "uccl_bench"),
    ],
)
def test_packages__import_one_way(files, forbidden):
    paths = list(ROOT.glob(files))
    importing = re.compile(rf"^\s*(from|import) {forbidden}\b|import_module\(.{forbidden}", re.M)
    assert paths
    assert [path.name for path in paths if importing.search(path.read_text())] == []


def nodes(node, kinds):
    if isinstance(node, kinds):
        yield node
    for attribute in node.child_attrs:
        children = getattr(node, attribute, None)
        for child in children if isinstance(children, list) else [children]:
            if child is not None:
                yield from nodes(child, kinds)


def name_of(node):
    """The name in a declarator or a type, under its pointers, arrays and qualifiers."""
    return getattr(node, "name", None) or name_of(getattr(node, "base", None) or node.base_type)


def declared(node):
    """The type of each variable, parameter or field that is declared under `node`."""
    types = {}
    for found in nodes(node, (Nodes.CVarDefNode, Nodes.CArgDeclNode)):
        for declarator in getattr(found, "declarators", None) or [found.declarator]:
            if not isinstance(found, Nodes.CArgDeclNode) or hasattr(node, "body"):
                types[name_of(declarator)] = name_of(found.base_type)
    return types


class Core:
    """The core's structs, and which module writes to which."""

    CHANGERS = re.compile("list_(append|insert|remove|pop)|index_(add|remove)|pool_(take|give)")

    def __init__(self, sources):
        self.trees = {file: parse_from_strings("module", code) for file, code in sources.items()}
        self.fields, self.owners, self.results = {}, {}, {}
        for file, tree in self.trees.items():
            for struct in nodes(tree, Nodes.CStructOrUnionDefNode):
                self.fields[struct.name] = declared(struct)
                self.owners[struct.name] = module_of(file)
            for function in nodes(tree, Nodes.CFuncDefNode):
                self.results[name_of(function.declarator)] = name_of(function.base_type)

    def type_of(self, node, variables):
        if isinstance(node, ExprNodes.NameNode):
            return variables[node.name]
        if isinstance(node, ExprNodes.AttributeNode):
            return self.fields[self.type_of(node.obj, variables)][node.attribute]
        if isinstance(node, ExprNodes.IndexNode):
            return self.type_of(node.base, variables)
        if isinstance(node, ExprNodes.TypecastNode):
            return name_of(node.base_type)
        return self.results[node.function.name]

    def targets(self, function):
        for node in nodes(function, (Nodes.AssignmentNode, ExprNodes.SimpleCallNode)):
            if isinstance(node, Nodes.AssignmentNode):
                yield from getattr(node, "lhs_list", None) or [node.lhs]
            elif self.CHANGERS.fullmatch(getattr(node.function, "name", "")):
                yield getattr(node.args[0], "operand", None)

    def writes(self):
        """Each module with each struct that it assigns to, or whose lists and pools it changes."""
        for file, tree in self.trees.items():
            for function in nodes(tree, Nodes.CFuncDefNode):
                variables = declared(function)
                for target in self.targets(function):
                    while isinstance(target, ExprNodes.IndexNode):
                        target = target.base
                    if isinstance(target, ExprNodes.AttributeNode):
                        yield module_of(file), self.type_of(target.obj, variables)

    def trespasses(self):
        return {
            (module, struct)
            for module, struct in self.writes()
            if module.startswith("core/") and not may_write(module, struct, self.owners[struct])
        }


def may_write(module, struct, owner):
    if owner in (module, "core/packet") or struct in ("Fault", "Callback"):  # these hold no state
        return True
    if struct == "Part":  # like a packet, but in shared memory
        return module == "core/local/mailbox"
    if struct in ("Request", "Buffer"):  # a request passes through both kinds of queue
        return module.startswith("core/message/")
    return module.count("/") == owner.count("/") == 1 and owner.startswith("core/")


CORE_SOURCES = read("core/**/*.p[xy][dx]") | read("base/*.pxd")


@pytest.fixture(scope="module")
def core():
    return Core(CORE_SOURCES)


def test_structs__are_small(core):
    assert "window" in core.fields["Route"]
    assert {name for name, fields in core.fields.items() if len(fields) > FIELDS_MAX} == set()


def test_structs__are_written_only_by_their_owners(core):
    assert core.trespasses() == set()


@pytest.mark.parametrize(
    ("statement", "struct"),
    [
        ("peer.lead.window.chunks += 1", "Window"),
        ("peer.lead.paths.each[0].losses = peer.duplicates = 0", "Path"),
        ("list_pop(&(<Route*>peer).recovery.chunks)", "Recovery"),
    ],
)
def test_structs__a_foreign_write_is_recognised(core, monkeypatch, statement, struct):
    tree = parse_from_strings("module", f"cdef void f(Peer* peer):\n    {statement}\n")
    monkeypatch.setattr(core, "trees", {"core/receive.pyx": tree})
    assert core.trespasses() == {("core/receive", struct)}
