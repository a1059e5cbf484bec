"""Runs the README's blocks as a reader would. docs/testing.md says how to mark one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from docs.manual import ROOT, blocks
from support.ranks import reserved_port
from uccl_bench import launch

NOT_RUN = {"cluster", "install"}
SECONDS = 240


def start(block, folder):
    """Each process's exit status and output."""
    tools = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", "-e", "-o", "pipefail", "-c", block.text]
    ranks = [{}]
    with reserved_port() as port, launch.ProcessGroup() as group:
        if block.language == "python":
            command = [sys.executable, "-c", block.text]
            if "from_env" in block.text or "init_process_group" in block.text:
                job = launch.job_environment("127.0.0.1", port, "lo")
                ranks = [job | launch.rank_environment(rank, [0, 0]) for rank in range(2)]
        logs = [folder / f".output{index}" for index in range(len(ranks))]
        processes = []
        for log, variables in zip(logs, ranks, strict=True):
            with log.open("w") as file:
                options = {"cwd": folder, "stdout": file, "stderr": subprocess.STDOUT}
                processes.append(group.start(command, variables | {"PATH": tools}, **options))
        return [(p.wait(SECONDS), log.read_text()) for p, log in zip(processes, logs, strict=True)]


def follow(markdown, folder):
    """The languages of the blocks that it ran."""
    ran = []
    for block in blocks(markdown):
        titles = [mark for mark in block.marks if mark.startswith("title=")]
        assert set(block.marks) <= {*NOT_RUN, *titles}
        assert block.language not in ("bash", "shell", "console", "py"), "write sh or python"
        for title in titles:
            (folder / title.removeprefix("title=")).write_text(block.text)
        if block.language in ("sh", "python") and NOT_RUN.isdisjoint(block.marks):
            for status, output in start(block, folder):
                assert status == 0, f"{block.text}\n{output}"
            ran.append(block.language)
    return ran


@pytest.mark.timeout(600)
def test_readme__commands_and_examples_run(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert set(follow((ROOT / "README.md").read_text(), tmp_path)) == {"sh", "python"}


@pytest.mark.parametrize(
    "block",
    ["sh\nfalse | cat\ntrue", "python\nimport os # from_env\nexit(int(os.getenv('RANK')))"],
)
def test_follow__notices_a_failure_on_any_line_or_rank(tmp_path, block):
    with pytest.raises(AssertionError, match="assert 1 == 0"):
        follow(f"```{block}\n```\n", tmp_path)


def test_follow__saves_titled_blocks_and_leaves_marked_ones(tmp_path):
    text = "```yaml title=a.yaml\na: 1\n```\n```sh cluster\nfalse\n```\n```sh\ntest -s a.yaml\n```"
    assert follow(text, tmp_path) == ["sh"]
