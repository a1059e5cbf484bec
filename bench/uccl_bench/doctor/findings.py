"""What the checks find, and the report that lists it."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from uccl_bench import output
from uccl_bench.errors import FAILED

FORMAT = 1
LEVELS = ("ok", "warning", "error")
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """An error stops a job; a warning slows one, or stops only some kinds."""

    level: str
    check: str
    message: str
    fix: str | None = None
    ranks: Sequence[int] = ()


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding("warning", check, message, fix)


def error(check: str, message: str, fix: str) -> Finding:
    return Finding("error", check, message, fix)


def from_reason(level: str, check: str, reason: str, default_fix: str) -> Finding:
    """Splits one of the engine's messages, which give their remedy after a semicolon."""
    message, _, fix = reason.partition("; ")
    return Finding(level, check, message, fix or default_fix)


def merge(by_rank: Iterable[Iterable[Finding]]) -> list[Finding]:
    """Lists each distinct finding once, with the ranks that made it."""
    ranks: dict[Finding, dict[int, None]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            ranks.setdefault(replace(finding, ranks=()), {})[rank] = None
    return [replace(finding, ranks=tuple(found)) for finding, found in ranks.items()]


def some_of(names: Iterable[str]) -> str:
    """Lists the first few distinct names, and counts the rest."""
    unique = list(dict.fromkeys(names))
    rest = len(unique) - _NAMES_SHOWN
    return ", ".join(unique[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


@dataclass
class Report:
    hosts: list[dict[str, Any]]  # one for each rank
    findings: list[Finding]
    links: list[dict[str, Any]] = field(default_factory=list)
    is_printed: bool = True  # by this rank

    @property
    def status(self) -> str:
        return max((finding.level for finding in self.findings), key=LEVELS.index)

    def exit_status(self, strict: bool) -> int:
        return FAILED if self.status == "error" or (strict and self.status == "warning") else 0

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            **output.provenance(),
            "status": self.status,
            "findings": [asdict(finding) for finding in self.findings],
            "hosts": self.hosts,
            "links": self.links,
        }
        return json.dumps(document, indent=1, allow_nan=False)

    def to_text(self) -> str:
        names = [host["name"] for host in self.hosts]
        lines = [f"# uccl-bench doctor on {some_of(names)}"]
        for finding in sorted(self.findings, key=lambda finding: LEVELS.index(finding.level)):
            # Only rank 0's passed checks are shown, so that a large job's faults are not buried.
            if finding.level == "ok" and finding.ranks and 0 not in finding.ranks:
                continue
            lines.append(f"{finding.level:8}{finding.check:13}{finding.message}")
            if finding.level != "ok" and len(names) > 1 and finding.ranks:
                lines.append(f"{'on: ':>21}{some_of(names[rank] for rank in finding.ranks)}")
            if finding.fix:
                lines.append(f"{'fix: ':>21}{finding.fix}")
        counts = Counter(finding.level for finding in self.findings)
        lines.append(
            f"# Errors: {counts['error']}, warnings: {counts['warning']}, passed: {counts['ok']}"
        )
        if len(names) == 1:
            lines.append("# To check the network too, start one rank on each of several hosts.")
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
