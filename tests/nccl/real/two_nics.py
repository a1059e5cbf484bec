"""AllReduces between two hosts with two NICs each, whose first NICs are cut and restored."""

import operator
import re
import time
from dataclasses import dataclass

from nccl.real.job import RING, TIMEOUT_SECONDS, run_job

# NCCL fuses the two NICs if they are on one card. If they are not, a single channel uses the first,
# and so leaves the second as its spare.
APART = RING | {"NCCL_MAX_NCHANNELS": "1"}
SENDER, RECEIVER, BOTH = (0,), (1,), (0, 1)  # of the chunks that rank 0 has just made


@dataclass
class Job:
    """The test's side of a job that repeats an AllReduce of `size` bytes.

    `network.sent()` gives the bytes that each host's two NICs have sent. While `network.cut(hosts)`
    is entered, the switch drops everything to and from those hosts' first NICs, and tells nobody.
    """

    folder: object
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
        """The NICs of each host that carry a good part of the next AllReduce."""
        before = self.network.sent()
        finished = max(self.said("finished an AllReduce"))
        self.until(lambda: min(self.said("finished an AllReduce")) >= finished + 2)
        return [
            [nic for nic in (0, 1) if now[nic] - then[nic] > self.size // 4]
            for now, then in zip(self.network.sent(), before, strict=True)
        ]

    def cut_and_restore(self, hosts, usual):
        moves, returns = self.said("has moved from"), self.said("has moved back")
        (self.folder / "hold").touch()
        self.until((self.folder / "held").exists)
        with self.network.cut(hosts):
            (self.folder / "held").unlink()
            self.until_both_say("has moved from", moves)
            carriers = self.carriers()
            assert all(1 in carriers[host] for host in hosts)
        self.until_both_say("has moved back", returns)
        self.until(lambda: self.carriers() == usual)


def check_all_reduces(network, environments, fused, size, cuts, *arguments, **hooks):
    """Requires that the right NICs carry the data after each cut, and that every byte is right."""
    usual = [[0, 1] if fused else [0]] * 2

    def meanwhile(folder, processes):
        job = Job(folder, processes, network, size)
        job.until(lambda: job.carriers() == usual)
        for hosts in cuts:
            job.cut_and_restore(hosts, usual)
        (folder / "stop").touch()

    environments = [each | (RING if fused else APART) for each in environments]
    arguments += "--all-reduce", size
    for outcome in run_job(2, environments, *arguments, meanwhile=meanwhile, **hooks):
        assert (outcome.status, outcome.report["result"]) == (0, 0)
        assert set(outcome.report["wrong"]) == {0}
        assert set(re.findall(r"via NET/UCCLpy/(\d+)", outcome.log)) == {"2" if fused else "0"}
        warnings = re.findall(r"WARN NET/UCCLpy: (.*)", outcome.log)
        assert [text for text in warnings if " has moved " not in text] == []
