"""Applies a scenario's faults to the fabric, each at its time."""

import subprocess
from collections import deque

from uccl_bench.lab.fabric import Fabric, inside, tool, tool_failure
from uccl_bench.scenario.model import Scenario

_LOSS_RESOLUTION = 1_000_000  # nft draws a random integer below this for each packet.


class Faults:
    """Starts a tc or nft process for each change in advance, and feeds it its script when due.

    Starting the process only then would make the change late.
    """

    def __init__(self, scenario: Scenario, fabric: Fabric) -> None:
        self._fabric = fabric
        self._waiting: deque[tuple[float, str, subprocess.Popen[str], str]] = deque()
        self._applied: list[tuple[str, subprocess.Popen[str]]] = []
        for index, spine in enumerate(fabric.spines):
            speed = passed = 1.0
            for time in scenario.changes:
                new_speed, new_passed = scenario.spine_state(index, time)
                if new_speed != speed:
                    self._prepare_speed(time, spine, new_speed)
                if new_passed != passed:
                    self._prepare(time, spine, "nft", "-f", _ruleset(1 - new_passed))
                speed, passed = new_speed, new_passed
        self._waiting = deque(sorted(self._waiting, key=lambda change: change[0]))

    @property
    def next_time(self) -> float | None:
        return self._waiting[0][0] if self._waiting else None

    def advance(self, time: float) -> None:
        """Starts every change that is due `time` seconds into the run."""
        while self._waiting and self._waiting[0][0] <= time:
            _, name, process, script = self._waiting.popleft()
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(script)
            self._applied.append((name, process))

    def confirm(self) -> None:
        """Waits for the changes started so far. A run whose fault failed must not count."""
        for name, process in self._applied:
            assert process.stderr is not None
            output = process.stderr.read()
            if process.wait():
                raise tool_failure(name, output)
        self._applied.clear()

    def _prepare_speed(self, time: float, spine: str, speed: float) -> None:
        fabric = self._fabric
        down = "".join(fabric.shaping(spine, leaf, speed) + "\n" for leaf in fabric.leaves)
        self._prepare(time, spine, "tc", "-batch", down)
        for leaf in fabric.leaves:
            self._prepare(time, leaf, "tc", "-batch", fabric.shaping(leaf, spine, speed) + "\n")

    def _prepare(self, time: float, node: str, name: str, flag: str, script: str) -> None:
        with inside(node):
            process = subprocess.Popen(
                [tool(name), flag, "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
            )
        self._waiting.append((time, name, process, script))


def _ruleset(dropped: float) -> str:
    """The nft script that drops this share of the forwarded packets."""
    if not dropped:
        return "flush ruleset\n"
    threshold = round(dropped * _LOSS_RESOLUTION)
    match = "" if dropped == 1 else f"numgen random mod {_LOSS_RESOLUTION} < {threshold} "
    return (
        "flush ruleset\n"
        "add table ip lab\n"
        "add chain ip lab fault { type filter hook forward priority 0; }\n"
        f"add rule ip lab fault {match}drop\n"
    )
