"""NCCL's ring and tree AllReduce as a script: the messages that the proxy emulator replays."""

from itertools import zip_longest

from uccl_bench.errors import UsageError
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.traffic import groups
from uccl_bench.sim.work import Script

# From a receive's completion until the send that depends on it is posted. An assumed figure.
_GPU_SECONDS = 3e-6


def all_reduce(scenario: Scenario, seed: int, tree: bool, channels: int) -> Script:
    """The script of the scenario's AllReduce, with the protocol Simple, as in the lab."""
    if scenario.workload.pattern != "allreduce" or scenario.workload.urgent:
        raise UsageError("the simulator runs the plugin only on an allreduce, with no urgent one")
    make = traffic.tree if tree else traffic.ring
    protocol, size = traffic.Protocol.SIMPLE, scenario.workload.size
    script = Script(sliced=True)
    for group in groups(scenario, seed):
        connections: dict[tuple[int, int, int], int] = {}
        for rank in range(len(group)):
            transfers = make(rank, len(group), size, protocol, channels)
            ends = []
            for each in transfers:
                sender, receiver = (rank, each.peer) if each.sending else (each.peer, rank)
                key = sender, receiver, each.channel
                if key not in connections:
                    depth = traffic.STEPS * traffic.STEP_BYTES[protocol] // each.slot_bytes
                    connections[key] = script.connect(group[sender], group[receiver], depth)
                ends.append(connections[key])
            _add_rank(script, transfers, ends)
    return script


def _add_rank(script: Script, transfers: list[traffic.Transfer], connections: list[int]) -> None:
    # As NCCL's proxy does, this takes one message of each connection in turn.
    steps: list[list[int]] = [[] for _ in transfers]
    for number, sizes in enumerate(zip_longest(*(each.sizes for each in transfers))):
        for each, connection, size, own in zip(transfers, connections, sizes, steps, strict=True):
            if size is None:
                continue
            if each.sending:
                after = [steps[i][number - each.lag] for i in each.after if number >= each.lag]
                own.append(script.send(connection, size, after, delay=_GPU_SECONDS))
            else:
                own.append(script.receive(connection, size))
