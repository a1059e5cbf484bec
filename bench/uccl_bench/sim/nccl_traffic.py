"""The messages that NCCL gives its transport, as a script. Scenarios use its protocol Simple."""

from collections.abc import Callable
from itertools import zip_longest

from uccl_bench.errors import UsageError
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.traffic import groups
from uccl_bench.scenario.traffic import transfers as transfers_of
from uccl_bench.sim.transports import Baseline, Engine, send_channels
from uccl_bench.sim.work import Script


def script_of(scenario: Scenario, seed: int, kind: Engine | Baseline) -> Script:
    """The scenario's workload as NCCL would send it, whatever algorithm the scenario names."""
    pattern = scenario.workload.pattern
    if scenario.workload.urgent:
        raise UsageError("NCCL's own messages have no priorities, so remove workload.urgent")
    if kind.tree and pattern != "allreduce":
        raise UsageError(f"NCCL's tree is only for an all_reduce; remove -tree to run {pattern}")
    if pattern == "allreduce":
        return all_reduce(scenario, seed, kind.tree, kind.channels)
    if pattern == "broadcast":
        return _collective(scenario, seed, _broadcast, kind.channels)
    return _sends(scenario, seed, kind.channels)


def all_reduce(
    scenario: Scenario,
    seed: int,
    tree: bool,
    channels: int,
    protocol: traffic.Protocol = traffic.Protocol.SIMPLE,
) -> Script:
    """The AllReduce that the proxy emulator replays in the lab."""
    make = traffic.tree if tree else traffic.ring
    return _collective(scenario, seed, make, channels, protocol)


def short_ring(scenario: Scenario, seed: int, channels: int, hops: int) -> Script:
    """Only this even number of a ring AllReduce's hops, each with the messages of a real one."""

    def make(
        rank: int, ranks: int, size: int, protocol: traffic.Protocol, channels: int
    ) -> list[traffic.Transfer]:
        fewer = hops // 2 + 1  # A ring of so many ranks has that many hops.
        own = traffic.ring(0, fewer, size * fewer // ranks, protocol, channels)
        for receive, send in zip(own[::2], own[1::2], strict=True):
            receive.peer, send.peer = (rank - 1) % ranks, (rank + 1) % ranks
            send.sizes = receive.sizes
        return own

    return _collective(scenario, seed, make, channels)


def _slices(size: int, channels: int, most: int) -> list[list[int]]:
    """The sizes of the messages on each channel that has any."""
    parts = traffic.channel_parts(size, channels)
    return [[min(most, part - done) for done in range(0, part, most)] for _, part in parts]


def _sends(scenario: Scenario, seed: int, per_nic: int) -> Script:
    """One ncclSend and one ncclRecv for each transfer, cut as by addP2pToPlan in NCCL 2.30."""
    script, block = Script(sliced=True), traffic.POOL_BLOCK_BYTES
    fewest, most = send_channels(scenario, per_nic)
    # NCCL takes an all-to-all's peers by their distance, so that no rank is everyone's first.
    ranks = {host: rank for group in groups(scenario, seed) for rank, host in enumerate(group)}
    ordered = transfers_of(scenario, seed)
    if scenario.workload.pattern == "alltoall":
        ordered.sort(key=lambda t: (ranks[t.receiver] - ranks[t.sender]) % scenario.group_size)
    for sender, receiver, size in ordered:
        channels = min(fewest, -(-size // (block // 2)))
        while size > channels * block and 2 * channels <= most:
            channels *= 2
        divisor = 4 if size < block else 2 if size < traffic.STEPS * block else 1
        for sizes in _slices(size, channels, block // divisor):
            # Peers that share a channel may get fewer slots than this, which NCCL is spared here.
            connection = script.connect(sender, receiver, traffic.STEPS)
            for each in sizes:
                script.send(connection, each)
                script.receive(connection, each)
    return script


def _broadcast(
    rank: int, ranks: int, size: int, protocol: traffic.Protocol, channels: int
) -> list[traffic.Transfer]:
    """NCCL's broadcast from rank 0, which passes along its ring one step at a time."""
    own: list[traffic.Transfer] = []
    for channel, sizes in enumerate(_slices(size, channels, traffic.STEP_BYTES[protocol])):
        after = [len(own)] if rank else []
        if rank:
            own.append(traffic.Transfer(False, rank - 1, channel, sizes=sizes))
        if rank + 1 < ranks:
            own.append(traffic.Transfer(True, rank + 1, channel, sizes=sizes, after=after))
    return own


def _collective(
    scenario: Scenario,
    seed: int,
    make: Callable[[int, int, int, traffic.Protocol, int], list[traffic.Transfer]],
    channels: int,
    protocol: traffic.Protocol = traffic.Protocol.SIMPLE,
) -> Script:
    size = scenario.workload.size
    script = Script(sliced=True)
    for group in groups(scenario, seed):
        connections: dict[tuple[int, int, int], int] = {}
        for rank in range(len(group)):
            own = make(rank, len(group), size, protocol, channels)
            ends = []
            for each in own:
                sender, receiver = (rank, each.peer) if each.sending else (each.peer, rank)
                key = sender, receiver, each.channel
                if key not in connections:
                    depth = traffic.STEPS * traffic.STEP_BYTES[protocol] // each.slot_bytes
                    connections[key] = script.connect(group[sender], group[receiver], depth)
                ends.append(connections[key])
            _add_rank(script, own, ends)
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
                own.append(script.send(connection, size, after))
            else:
                own.append(script.receive(connection, size))
