"""The command reads as one program. These tests cover every subcommand, also a new one."""

import re
from importlib import metadata

import pytest
import typer

from bench.command import bench
from docs.manual import ROOT
from uccl_bench import cli, config, program
from uccl_bench.plan import request
from uccl_bench.scenario import load

SPELLINGS = {
    "all_reduce": ("allreduce", "All-Reduce"),
    "alltoall": ("all_to_all", "AllToAll"),
}
OTHER_SPELLING = re.compile(r"\b(allreduce|allgather|reducescatter|all_to_all)\b")


def walk(command, context):
    yield command, context
    for name, below in getattr(command, "commands", {}).items():
        if not below.hidden:
            yield from walk(below, below.context_class(below, context, name))


@pytest.fixture(scope="module")
def commands():
    config.add_option(cli.app)
    root = typer.main.get_command(cli.app)
    return [*walk(root, root.context_class(root, info_name="uccl-bench"))]


def test_help__lists_each_command_under_a_heading(commands):
    root, context = commands[0]
    sections = root.get_help(context).split("\n\n")[3:]
    assert [section.partition(":\n")[0] for section in sections] == [*program.Program.headings]
    listed = re.findall(r"^  (\w+) ", "\n".join(sections), re.MULTILINE)
    assert sorted(listed) == sorted(name for name, each in root.commands.items() if not each.hidden)


def test_help__is_in_plain_words(commands):
    assert len(commands) > 30
    for command, context in commands:
        text = command.get_help(context)
        python = r"<[^ ]+>|\b(None|True|False|TEXT|INTEGER|FLOAT)\b|x[<>]=|\{[A-Z-]|\[\[|\w\.\.\.\n"
        assert not re.search(python, text.partition("\n")[2]), text
        assert not re.search(r"[{<]|\[\[|\.\.\.\]?\.\.\.", text.partition("\n")[0]), text
        assert not OTHER_SPELLING.search(text), text
        assert [each.name for each in command.params if not each.help] == [], text


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_collective__has_one_name_and_takes_any_spelling(commands, name):
    root, context = commands[0]
    for typed in (name, *SPELLINGS[name]):
        assert root.resolve_command(context, [typed])[0] == name
        assert request.call(typed, "1M", "auto", 0, 2) == request.call(name, "1M", "auto", 0, 2)
        for folder in (load.BUILTIN, load.SIMULATED):
            scenario = load.load(load.find(typed, folder), {"workload": {"pattern": typed}})
            assert (scenario.name, scenario.describe().split()[0]) == (name, name)
    assert bench("plan", SPELLINGS[name][0]).stdout.startswith(f"{name} of ")


def test_scenarios__spell_collectives_as_the_commands_do():
    for path in (*load.BUILTIN.iterdir(), *load.SIMULATED.iterdir()):
        assert not OTHER_SPELLING.search(f"{path.stem} {path.read_text()}"), path


def test_install_page__lists_every_extra():
    listed = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(metadata.metadata("uccl-py").get_all("Provides-Extra"))
