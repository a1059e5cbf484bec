"""The manual's pages, and their fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    marks: list[str]  # the words after the language
    text: str


def blocks(markdown):
    for heading, text in FENCE.findall(markdown):
        language, *marks = heading.split() or [""]
        yield Block(language, marks, text)


def prose(markdown):
    return FENCE.sub("", markdown)
