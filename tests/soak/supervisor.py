"""The soak: a job in the lab, under random faults and stops. See docs/testing.md."""

import argparse
import itertools
import json
import math
import os
import random
import signal
import sys
import time
from collections import Counter
from functools import partial
from statistics import median

from soak import processes
from soak.processes import RANKS
from uccl_bench.errors import BenchError, reported
from uccl_bench.lab import fabric, sandbox
from uccl_bench.lab.faults import Faults
from uccl_bench.monitor import reports, screen
from uccl_bench.scenario.model import Fault, Scenario, Topology, Workload

TOPOLOGY = Topology(hosts=RANKS + 1, rate="20Mbit", mtu=4200, buffer="32K")
KINDS = ("loss", "dead spine", "slow spine", "outage", "stopped rank", "rehash")
ROUNDS_LEAST = 8
HANG_SECONDS = 120
# How far each level may rise from the second quarter of the run to the last.
GROWTH_MAX = {
    "heap": 512 << 10,
    "resident": 4 << 20,
    "descriptors": 1,  # the lifeline of the client that is running
    "threads": 0,
    "peers": 32,
    "reports": 4,
}
_LIVE = sandbox.SCRATCH / "live"


class Supervisor:
    """Starts the ranks and applies the faults. It runs in a sandbox, which ends them all."""

    def __init__(self, seconds, seed):
        self.rng = random.Random(seed)
        self.longest = min(3, seconds / 20)
        self.network = fabric.Fabric(TOPOLOGY, seed)
        self.applied = Counter()
        os.environ.update(
            UCCL_PY_WIRE="udp", UCCL_PY_IFNAME=fabric.INTERFACE, UCCL_PY_WATCH_DIR=str(_LIVE)
        )
        for path in (processes.CLIENT_LOG, *map(processes.log_of, range(RANKS))):
            path.touch()
        self.progress, self.progress_time = None, time.monotonic()
        self.ranks = [sandbox.fork(partial(_be_rank, rank, seed)) for rank in range(RANKS)]
        self.wait_until(lambda: all(self.samples()))
        sandbox.fork(partial(processes.run_clients, seed))

    def samples(self):
        texts = (processes.log_of(rank).read_text() for rank in range(RANKS))
        return [[json.loads(line) for line in text.split("\n")[:-1]] for text in texts]

    def check(self):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            who = f"rank {self.ranks.index(pid)}" if pid in self.ranks else "a client"
            self.fail(f"{who} failed, with status {os.waitstatus_to_exitcode(status)}")
        progress = [processes.log_of(rank).stat().st_size for rank in range(RANKS)]
        if progress != self.progress:
            self.progress, self.progress_time = progress, time.monotonic()
        client_age = time.time() - processes.CLIENT_LOG.stat().st_mtime
        if max(time.monotonic() - self.progress_time, client_age) > HANG_SECONDS:
            self.fail(f"a round or a client has hung for {HANG_SECONDS} s")

    def fail(self, why):
        raise BenchError("\n".join([why, *screen.lines(reports.survey([_LIVE]), 40)]))

    def wait_until(self, condition):
        while not condition():
            self.check()
            time.sleep(0.1)

    def fault(self, kind):
        rng = self.rng
        spine = rng.randrange(TOPOLOGY.spines)
        if kind == "loss":
            share = rng.choice(["1%", "5%", "20%"])
            return Fault(kind="loss", spine=rng.choice([spine, None]), share=share, until=1)
        if kind == "slow spine":
            return Fault(kind="slow", spine=spine, speed=rng.choice(["5%", "25%"]), until=1)
        return Fault(kind="blackhole", spine=None if kind == "outage" else spine, until=1)

    def apply_faults(self, kinds):
        """Applies these faults together for a random time, and then lifts them."""
        chosen = [self.fault(kind) for kind in kinds if kind not in ("stopped rank", "rehash")]
        workload = Workload(pattern="allreduce", size=1024)  # required, and not run
        scenario = Scenario(name="soak", topology=TOPOLOGY, workload=workload, faults=chosen)
        faults, victim = Faults(scenario, self.network), self.rng.choice(self.ranks)
        faults.advance(0)
        faults.confirm()
        if "rehash" in kinds:
            self.network.rehash()
        if "stopped rank" in kinds:
            os.kill(victim, signal.SIGSTOP)
        time.sleep(self.rng.uniform(0, self.longest))
        os.kill(victim, signal.SIGCONT)
        faults.advance(math.inf)
        faults.confirm()
        self.applied.update(kinds)
        time.sleep(self.rng.uniform(0, self.longest / 2))

    def run(self, seconds):
        end = time.monotonic() + seconds
        for first in itertools.cycle(KINDS):
            if time.monotonic() > end and len(self.applied) == len(KINDS):
                break
            self.apply_faults(sorted({first, self.rng.choice(KINDS)}))
            self.check()
        self.wait_until(lambda: min(map(len, self.samples())) >= ROUNDS_LEAST)
        self.wait_until(lambda: "closes" in processes.CLIENT_LOG.read_text())
        processes.STOP.touch()
        self.wait_until(lambda: all("done" in rounds[-1] for rounds in self.samples()))
        return self.samples(), self.applied + Counter(
            f"client {ending}" for ending in processes.CLIENT_LOG.read_text().splitlines()
        )


def _be_rank(rank, seed):
    processes.Rank(rank, seed).run()


def trend(rounds, name):
    quarter = len(rounds) // 4
    parts = rounds[quarter : 2 * quarter], rounds[-quarter:]
    # Loss keeps a killed client's lifeline open for a while, but only a leak raises the minimum.
    level = min if name == "descriptors" else median
    return [level(sample[name] for sample in part) for part in parts]


def failures(samples):
    for rank, rounds in enumerate(samples):
        if rounds[-1]["wrong"]:
            yield f"rank {rank} received {rounds[-1]['wrong']} wrong bytes"
        for name, allowed in GROWTH_MAX.items():
            early, late = trend(rounds, name)
            # A report being replaced, or a thread just joined, can move a median by a half.
            if late - early >= allowed + 1:
                yield f"rank {rank}: {name} grew from {early:.0f} to {late:.0f}"


def soak(seconds, seed):
    """Each rank's samples, and how often each kind of fault was applied."""
    return sandbox.call(lambda: Supervisor(seconds, seed).run(seconds))


def main():
    parser = argparse.ArgumentParser(description="Run a job in the lab under random faults.")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    arguments = parser.parse_args()
    print(f"soak, in the lab: {TOPOLOGY.describe()}; seed {arguments.seed}", flush=True)
    with reported("soak"):
        samples, events = soak(arguments.seconds, arguments.seed)
    print(", ".join(f"{name}: {count}" for name, count in sorted(events.items())))
    for rank, rounds in enumerate(samples):
        totals = ", ".join(f"{name} {rounds[-1][name]}" for name in ("checked", "wrong", "resent"))
        trends = ", ".join("{} {:.0f} to {:.0f}".format(n, *trend(rounds, n)) for n in GROWTH_MAX)
        print(f"rank {rank}: {len(rounds) - 1} rounds, {totals}; {trends}")
    found = list(failures(samples))
    print(*found or ["No wrong byte, no hang and no growth."], sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
