"""Applies a scenario's faults to the fabric, each at its time."""

import subprocess
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from uccl_bench.lab.fabric import Fabric, host_address, inside, leaf_port, tool, tool_failure
from uccl_bench.scenario.model import Scenario

_LOSS_RESOLUTION = 1_000_000  # nft draws a random integer below this for each packet.


class _Change(NamedTuple):
    time: float
    name: str  # of the tool
    process: subprocess.Popen[str]
    script: str
    is_last: bool = True  # for this process


class Faults:
    """Starts a tc, nft or ip process for each change in advance, and feeds it its script when due.

    Starting the process only then would make the change late.
    """

    def __init__(self, scenario: Scenario, fabric: Fabric) -> None:
        self._fabric = fabric
        self._waiting: deque[_Change] = deque()
        self._applied: list[_Change] = []
        for index, spine in enumerate(fabric.spines):
            speed = passed = 1.0
            for time in scenario.changes:
                new_speed, new_passed = scenario.spine_state(index, time)
                if new_speed != speed:
                    self._prepare_speed(time, spine, new_speed)
                if new_passed != passed:
                    self._prepare(time, spine, "nft", "-f", _ruleset(1 - new_passed))
                speed, passed = new_speed, new_passed
        self._prepare_cuts(scenario)
        self._waiting = deque(sorted(self._waiting, key=lambda change: change.time))

    @property
    def next_time(self) -> float | None:
        return self._waiting[0].time if self._waiting else None

    def advance(self, time: float) -> None:
        """Starts every change that is due `time` seconds into the run."""
        while self._waiting and self._waiting[0].time <= time:
            change = self._waiting.popleft()
            stdin = change.process.stdin
            assert stdin is not None
            with suppress(BrokenPipeError):  # It has failed, and `confirm` will say why.
                stdin.write(change.script)
                (stdin.close if change.is_last else stdin.flush)()
            self._applied.append(change)

    def confirm(self) -> None:
        """Waits for the changes started so far. A run whose fault failed must not count."""
        for _, name, process, _, is_last in self._applied:
            assert process.stderr is not None
            if is_last or process.poll():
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

    def _prepare_cuts(self, scenario: Scenario) -> None:
        """One ip process makes all of a leaf's later changes, since a NIC may flap very often."""
        scripts: dict[str, dict[float, str]] = {}
        before: set[tuple[int, int]] = set()
        for time in scenario.changes:
            cut = scenario.cut_nics(time)
            for host, nic in sorted(cut ^ before):
                own = scripts.setdefault(self._fabric.leaves[scenario.topology.leaf_of(host)], {})
                own[time] = own.get(time, "") + _cut_rules(host, nic, (host, nic) in cut)
            before = cut
        for leaf, own in scripts.items():
            if 0.0 in own:
                self._prepare(0.0, leaf, "ip", "-batch", own.pop(0.0))
            if own:
                process, last = _start(leaf, "ip", "-batch"), max(own)
                self._waiting += (_Change(t, "ip", process, own[t], t == last) for t in own)

    def _prepare(self, time: float, node: str, name: str, flag: str, script: str) -> None:
        self._waiting.append(_Change(time, name, _start(node, name, flag), script))


def _start(node: str, name: str, flag: str) -> subprocess.Popen[str]:
    with inside(node):
        return subprocess.Popen(
            [tool(name), flag, "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )


def _cut_rules(host: int, nic: int, cut: bool) -> str:
    """The ip script with which a leaf silently drops a NIC's packets, or carries them again."""
    matches = f"iif {leaf_port(host, nic)}", f"to {host_address(host, nic)}"
    return "".join(f"rule {'add' if cut else 'del'} {match} blackhole\n" for match in matches)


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
