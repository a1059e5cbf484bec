"""The messages that docs/troubleshooting.md quotes are those of the source."""

import re

from docs.manual import ROOT

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text()
SOURCES = (
    "cext/**/*.pyx",
    "cext/**/*.pxi",
    "uccl_py/**/*.py",
    "scheduler/**/*.py",
    "parsing/**/*.py",
)


def source_text():
    """With adjacent string literals joined, so that each message is on one line."""
    text = "\n".join(path.read_text() for pattern in SOURCES for path in ROOT.glob(pattern))
    return re.sub(r'"\s*\n\s*f?"', "", text).replace('\\"', '"')


def quoted_messages():
    """The first cell of each table headed "Message". An ellipsis stands for what varies."""
    tables = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    assert all("`" in cell for cell in cells)
    return [message for cell in cells for message in re.findall(r"`([^`]+)`", cell)]


def test_messages__are_in_the_source():
    text, messages = source_text(), quoted_messages()
    assert len(messages) > 20
    patterns = {message: ".*".join(map(re.escape, message.split("…"))) for message in messages}
    assert [message for message in messages if not re.search(patterns[message], text)] == []
