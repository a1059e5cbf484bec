"""AllReduces between two hosts with two NICs each, whose first NICs are cut and restored."""

import operator
import re
import time
from dataclasses import dataclass
from pathlib import Path

from nccl.real.job import RING, TIMEOUT_SECONDS, run_job

# NCCL fuses the two NICs if they are on one card. If they are on none, the plugin refuses. A single
# channel then uses the first, and so leaves the second as its spare.
APART = RING | {"NCCL_MAX_NCHANNELS": "1"}
ALL_NICS = {(host, nic) for host in (0, 1) for nic in (0, 1)}
SENDER, RECEIVER, BOTH = (0,), (1,), (0, 1)  # of the chunks that rank 0 has just made


@dataclass
class Job:
    """The test's side of a job that repeats an AllReduce of `size` bytes.

    `network.sent()` gives the bytes that each host's two NICs have sent. While `network.cut(hosts)`
    is entered, the switch drops everything to and from those hosts' first NICs, and tells nobody.
    """

    folder: Path
    processes: list
    network: object
    size: int

    def __post_init__(self):
        self.deadline = time.monotonic() + TIMEOUT_SECONDS

    def until(self, condition):
        while not condition():
            assert [process.poll() for process in self.processes] == [None, None]
            assert time.monotonic() < self.deadline, "gave up waiting"
            time.sleep(0.02)

    def said(self, words):
        return [(self.folder / f"log-{rank}").read_text().count(words) for rank in (0, 1)]

    def until_both_say(self, words, times_before):
        self.until(lambda: all(map(operator.gt, self.said(words), times_before)))

    def carriers(self):
        """The (host, NIC) pairs that carry a good part of the next AllReduce."""
        before = self.network.sent()
        finished = max(self.said("finished an AllReduce"))
        self.until(lambda: min(self.said("finished an AllReduce")) >= finished + 2)
        after = self.network.sent()
        return {(h, n) for h, n in ALL_NICS if after[h][n] - before[h][n] > self.size // 4}

    def until_carried_by(self, nics):
        """Where the CPU is slower than a link, one AllReduce may well fit in one NIC's window."""
        unseen = set(nics)

        def only_and_all_those():
            carriers = self.carriers()
            unseen.difference_update(carriers)
            return carriers <= nics and not unseen

        self.until(only_and_all_those)

    def cut_and_restore(self, hosts, usual):
        moves, returns = self.said("has moved from"), self.said("has moved back")
        (self.folder / "hold").touch()
        self.until((self.folder / "held").exists)
        with self.network.cut(hosts):
            (self.folder / "held").unlink()
            self.until_both_say("has moved from", moves)
            assert self.carriers() >= {(host, 1) for host in hosts}
        self.until_both_say("has moved back", returns)
        self.until_carried_by(usual)


def check_all_reduces(network, environments, fused, size, cuts, *arguments, **hooks):
    """Requires that the right NICs carry the data after each cut, and that every byte is right."""
    usual = ALL_NICS if fused else {(0, 0), (1, 0)}

    def meanwhile(folder, processes):
        job = Job(folder, processes, network, size)
        job.until_carried_by(usual)
        for hosts in cuts:
            job.cut_and_restore(hosts, usual)
        (folder / "stop").touch()

    environments = [each | (RING if fused else APART) for each in environments]
    arguments += "--all-reduce", size
    for outcome in run_job(2, environments, *arguments, meanwhile=meanwhile, **hooks):
        assert (outcome.status, outcome.report["result"]) == (0, 0)
        assert set(outcome.report["wrong"]) == {0}
        assert ("not fusing" in outcome.log) != fused
        assert set(re.findall(r"via NET/UCCLpy/(\d+)", outcome.log)) == {"2" if fused else "0"}
        warnings = re.findall(r"WARN NET/UCCLpy: (.*)", outcome.log)
        assert [text for text in warnings if " has moved " not in text] == []
