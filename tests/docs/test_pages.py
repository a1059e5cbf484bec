"""What the manual names exists: pages, headings, commands, flags, make targets and variables."""

import ast
import re
import subprocess
import textwrap

import pytest
import typer

from docs.manual import PAGES, ROOT, blocks, prose
from uccl_bench import cli, config
from uccl_bench.commands.scenarios import RunByDefault
from uccl_py import _native

SOURCE_FOLDERS = ("bench", "cext", "deploy", "examples", "parsing", "scheduler", "tests", "uccl_py")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """Lines of shell blocks, and inline code."""
    text = page.read_text()
    scripts = [block.text.replace("\\\n", " ") for block in blocks(text) if block.language == "sh"]
    lines = [line.partition(" #")[0] for script in scripts for line in script.splitlines()]
    return lines + [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(text))]


@pytest.fixture(scope="module")
def root_command():
    config.add_option(cli.app)
    return typer.main.get_command(cli.app)


def unknown_words(command, words):
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if words[0] in command.commands:
            command, words = command.commands[words[0]], words[1:]
        elif isinstance(command, RunByDefault):
            command = command.commands["run"]
        else:
            return [words[0]] if words[0].islower() else []  # or it is a placeholder
    flags = {flag for p in command.params for flag in p.opts + p.secondary_opts} | {"--help", "-h"}
    words = words[: words.index("--")] if "--" in words else words
    given = [word.partition("=")[0] for word in words if re.match("--?[a-zA-Z]", word)]
    return [flag for flag in given if flag not in flags]


def leads_somewhere(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links__lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page.read_text()))
    assert [link for link in links if not leads_somewhere(link, page.parent, page)] == []


def test_pages__named_in_source_files_exist():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    files += [path for path in ROOT.iterdir() if path not in PAGES]
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert len(named) > 5
    assert sorted(pair for pair in named if not leads_somewhere(pair[1], ROOT)) == []


def test_readme__links_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert set(PAGES) - {ROOT / name for name in linked} == {ROOT / "README.md"}


@each_page
def test_blocks__are_well_formed(page):
    for block in blocks(page.read_text()):
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        elif block.language == "python" and not block.text.startswith(">>>"):
            ast.parse(textwrap.dedent(block.text))


@each_page
def test_commands__exist_with_their_flags(page, root_command):
    makefile = (ROOT / "Makefile").read_text()
    for line in commands(page):
        for arguments in re.findall(r"\buccl-bench ((?:(?!uccl-bench)[^;|)&>])*)", line):
            assert unknown_words(root_command, arguments.split()) == [], line
        for targets in re.findall(r"^make((?: [a-z][a-z-]*)+)", line):
            for target in targets.split():
                assert f"\n{target}:" in makefile, line


def test_commands__a_wrong_flag_would_be_noticed(root_command):
    assert unknown_words(root_command, ["top", "--once", "--twice", "--", "-x"]) == ["--twice"]
    assert unknown_words(root_command, ["bottom", "--once"]) == ["bottom"]


@each_page
def test_variables__are_settings(page):
    named = re.findall(r"\bUCCL_PY_([A-Z][A-Z_]*)", page.read_text())
    assert {name.lower() for name in named} <= set(_native.setting_names())


def test_architecture__the_traced_send_names_real_functions():
    page = (ROOT / "docs" / "architecture.md").read_text()
    trace = page.partition("## One send")[2].partition("\n## ")[0]
    source = "".join(path.read_text() for path in (ROOT / "cext").rglob("*.p[xy][dx]"))
    names = set(re.findall(r"`(\w+_\w+)`", trace))
    assert len(names) > 10
    assert names <= set(re.findall(r"^cdef [^(\n]*?(\w+)\(", source, re.MULTILINE))
