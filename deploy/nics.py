"""What several NICs must achieve in the lab, each figure beside its limit.

Run it with `make bench-nics`, on an idle machine. The exit status is 1 if any figure misses.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

# The lab forks, so NumPy must start no threads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from uccl_bench.errors import BenchError
from uccl_bench.lab import session
from uccl_bench.results.model import Results, Run
from uccl_bench.scenario import load
from uccl_bench.scenario.model import Fault, Scenario
from uccl_bench.transports import OURS, PLUGIN

STALL_SECONDS = 10  # after which a run has failed
ENDS = {"the sender": (0,), "the receiver": (1,), "both ends": (0, 1)}  # of the ring's first hop
FEW_FLAPS, FLAPS = 10, 100
FLAP_SECONDS = 0.9  # time enough to leave the NIC and to come back to it
# Pools grow to their busiest moment, so two runs differ a little even if nothing leaks.
HEAP_SLACK_BYTES = 16_384


class Figure(NamedTuple):
    label: str
    value: float | None  # None if it could not be measured
    least: float = -math.inf
    most: float = math.inf

    @property
    def passed(self) -> bool:
        return self.value is not None and self.least <= self.value <= self.most

    @property
    def has_limit(self) -> bool:
        return math.isfinite(self.least) or math.isfinite(self.most)

    def line(self) -> str:
        value = "none" if self.value is None else f"{self.value:.5g}"
        limit = f">= {self.least:g}" if self.most == math.inf else f"<= {self.most:g}"
        return f"{self.label:72} {value:>8}  {limit if self.has_limit else ''}"


def built_in(name: str, workload: dict[str, object] | None = None, **topology: object) -> Scenario:
    return load.load(load.find(name), {"topology": topology, "workload": workload or {}})


def with_cut(scenario: Scenario, **fields: object) -> Scenario:
    return scenario.model_copy(
        update={"faults": (Fault.model_validate({"kind": "cut", **fields}),)}
    )


def run(scenario: Scenario, transport: str, seed: int) -> Run:
    """Raises unless the run finished with every byte right."""
    results = Results("lab", scenario)
    session.run_all(results, [transport], [seed], STALL_SECONDS)
    (done,) = results.runs
    if done.error or done.wrong:
        why = done.error or f"{done.wrong} bytes were wrong"
        raise BenchError(f"{transport} failed: {why}; in {scenario.describe()}")
    return done


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(1e3 * seconds)


# ---- The rows


def striping(seed: int) -> Iterator[Figure]:
    def speed(transport: str, **topology: object) -> float:
        return 1 / max(run(built_in("two-nics", None, **topology), transport, seed).rank_seconds)

    rates = [f"{rate} bit/s" for rate in built_in("unequal-nics").topology.nic_rates]
    for name in OURS, PLUGIN:
        one, apart = speed(name, nics=1), sum(speed(name, nics=[rate]) for rate in rates)
        for rails in "routed", "isolated":
            two, unequal = speed(name, rails=rails), speed(name, nics=rates, rails=rails)
            yield Figure(f"{name}, {rails}: two NICs over one", two / one, least=1.8)
            yield Figure(f"{name}, {rails}: unequal over their sum", unequal / apart, least=0.9)


def cuts(seed: int) -> Iterator[Figure]:
    # The spare is slower, so that the old rate shows that traffic has moved back.
    # The size lets a run show a recovery that comes just within its limit.
    size: dict[str, object] = {"size": "64 MiB"}
    uses = {
        "spare": built_in("dead-nic", size, rate="200M", nics="200M,150M", stripe=False),
        "striped": built_in("dead-nic", size, nics=2, stripe=True),
    }
    for transport, (use, scenario) in product((OURS, PLUGIN), uses.items()):
        name = f"{transport}, {use}"
        for end, hosts in ENDS.items():
            done = run(with_cut(scenario, hosts=hosts, at=0.8, until=1.6), transport, seed)
            pause, back = map(milliseconds, (done.longest_stall_seconds, done.recovery_seconds))
            yield Figure(f"{name}, at {end}: longest pause, ms", pause, most=250)
            yield Figure(f"{name}, at {end}: until the old rate, ms", back, most=2000)


def flapping(seed: int) -> Iterator[Figure]:
    def flap(transport: str, times: int) -> Run:
        rate = 20_000_000
        size = round(rate / 8 * FLAP_SECONDS * (times + 1))
        workload = {"pattern": "permutation", "size": size}
        scenario = built_in("dead-nic", workload, hosts=2, nics=2, rate=f"{rate} bit/s", mtu=1500)
        cut = with_cut(scenario, hosts=[0], at=0.2, until=0.45, every=FLAP_SECONDS, times=times)
        return run(cut, transport, seed)

    for name in OURS, PLUGIN:
        few, many = flap(name, FEW_FLAPS), flap(name, FLAPS)
        label, counters = f"{name}, {FLAPS} flaps", many.counters
        if "failbacks" in counters:
            yield Figure(f"{label}: moves back, by each rank", counters["failbacks"] / 2, FLAPS)
        # Had traffic never come back to the first NIC, nothing could have leaked.
        yield Figure(f"{label}: share sent by the first NIC", many.first_nic_share, least=0.25)
        yield Figure(f"{label}: more open files", counters["open_files"], most=0)
        # The engine's records are on the heap too.
        heap = counters.get("heap_bytes")
        more = None if heap is None else heap - few.counters["heap_bytes"]
        yield Figure(
            f"{label}: more heap than after {FEW_FLAPS}, bytes", more, most=HEAP_SLACK_BYTES
        )


ROWS: dict[str, Callable[[int], Iterator[Figure]]] = {
    "striping": striping,
    "cuts": cuts,
    "flapping": flapping,
}


def main(
    rows: Mapping[str, Callable[[int], Iterator[Figure]]], description: str | None, note: str = ""
) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}; or all")
    parser.add_argument("--seed", type=int, default=1, help="of the switches' hashes")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"there is no row {unknown[0]}; the rows are {', '.join(rows)}")
    os.environ.setdefault("UCCL_PY_LOG", "none")  # Each move would be logged.
    verdicts = []
    for name in options.rows or rows:
        try:
            for figure in rows[name](options.seed):
                verdict = ""
                if figure.has_limit:
                    verdicts.append(figure.passed)
                    verdict = "PASS" if figure.passed else "MISS"
                print(f"{verdict:4}  {name:9} {figure.line()}", flush=True)
        except BenchError as error:
            verdicts.append(False)
            print(f"MISS  {name:9} {error}", flush=True)
    print(f"# {sum(verdicts)} of {len(verdicts)} pass{note}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(ROWS, __doc__, " (lab); a wrong byte would be a miss"))
