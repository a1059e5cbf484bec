"""Prints a plan and what can be predicted of it."""

import time
from pathlib import Path

import uccl_scheduler
from uccl_bench import names, units
from uccl_bench.errors import UsageError
from uccl_bench.plan import drawing
from uccl_scheduler import Action, Call, Cluster, Plan, Step

# Beyond these, simulating every rank's plan would take more than some seconds.
_RANKS_MAX = 256
_STEPS_MAX = 100_000


def show(
    call: Call, cluster: Cluster, rank: int, stagger: bool, steps: int, picture: Path | None
) -> None:
    began = time.perf_counter()
    own = uccl_scheduler.plan(call, rank, cluster, stagger)
    planning = time.perf_counter() - began
    can_simulate = cluster.size <= _RANKS_MAX and cluster.size * len(own.steps) <= _STEPS_MAX
    limit = f"at most {_RANKS_MAX} ranks and {_STEPS_MAX} steps in all"
    if picture and not can_simulate:
        raise UsageError(f"--timeline draws {limit}; lower --ranks or --size")
    size = units.format_bytes(max(call.sizes(call.root, cluster.size)) * call.itemsize)
    title = f"{names.shown(call.collective)} of {size}, {own.call.algorithm}"
    title += "" if stagger else ", not staggered"
    print(
        f"{title}\nRanks {cluster.size}, hosts {len(cluster.host_groups)}, racks "
        f"{len(cluster.nest)}, {units.format_rate(cluster.rate)}, latency "
        f"{units.format_seconds(cluster.latency)}\n\nBy the cost model:"
    )
    for name in uccl_scheduler.ALGORITHMS[call.collective]:
        seconds = uccl_scheduler.estimate(call._replace(algorithm=name), cluster)
        mark = "*" if name == own.call.algorithm else " "
        print(f" {mark} {name:14}{units.format_seconds(seconds):>10}")
    print(
        f"\nRank {rank} has {len(own.steps)} steps and "
        f"{units.format_bytes(own.scratch * call.itemsize)} of scratch memory, planned in "
        f"{units.format_seconds(planning)}:"
    )
    for index, step in enumerate(own.steps[:steps]):
        print(f"{index:5}  {_describe_step(step)}")
    if len(own.steps) > steps:
        print(f"       and {len(own.steps) - steps} more; see --steps")
    if can_simulate:
        plans = [uccl_scheduler.plan(call, each, cluster, stagger) for each in range(cluster.size)]
        _simulate(plans, cluster, title, picture)
    else:
        print(f"\nNot verified or played: that is done for {limit}.")


def _describe_step(step: Step) -> str:
    origin = step.start if step.origin is None else step.origin
    source = f"{step.source.name.lower()}[{origin}:{origin + step.stop - step.start}]"
    target = f"{step.target.name.lower()}[{step.start}:{step.stop}]"
    if step.action == Action.SEND:
        text = f"send {source} to rank {step.peer}"
    elif step.action == Action.RECEIVE:
        text = f"receive {target} from rank {step.peer}"
    elif step.action < Action.COPY:
        text = f"reduce {source} with rank {step.peer}'s into {target}"
    else:
        text = f"{step.action.name.lower().removesuffix('_last')} {source} into {target}"
    text += f", channel {step.channel}, priority {step.priority}"
    return text + (f", after {' and '.join(map(str, step.after))}" if step.after else "")


def _simulate(plans: list[Plan], cluster: Cluster, title: str, picture: Path | None) -> None:
    uccl_scheduler.verify(plans)
    timeline = uccl_scheduler.timeline(plans, cluster)
    racks = cluster.racks
    crossing = sum(m.size for m in timeline.messages if racks[m.sender] != racks[m.receiver])
    print(
        "\nVerified: no deadlock, no race, and every contribution arrives exactly once.\n"
        f"Predicted time {units.format_seconds(timeline.seconds)}, peak fan-in {timeline.fan_in}, "
        f"{units.format_bytes(crossing)} between racks.\n"
    )
    if timeline.seconds:
        print(*drawing.as_text(timeline, cluster.size), sep="\n")
    if picture:
        drawing.write(timeline, cluster.size, title, picture)
