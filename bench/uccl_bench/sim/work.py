"""What the ranks of a simulated cluster do."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from uccl_bench.scenario import traffic
from uccl_bench.sim._cluster import QP_STEPS_NS, Cluster

PRIORITY_DEFAULT = 4


class Step(NamedTuple):
    end: int  # connection c has the sending end 2c, and the receiving end 2c + 1
    size: int
    priority: int
    delay_ns: int
    after: Sequence[int]


class Script:
    """Messages on one-way connections. The k-th send on one fills its k-th receive.

    Each end starts its steps in the order added, each `delay` seconds after those in `after` are
    done. Receives that wait for nothing are posted before the clock starts. With `sliced`, a
    connection and its messages are already NCCL's own, so the baseline does not cut them again.
    A send from a rank to itself stands for local work, and is done as soon as it starts.
    """

    def __init__(self, *, sliced: bool = False) -> None:
        self.sliced = sliced
        self.ends: list[tuple[int, int]] = []  # rank, and messages in flight at most
        self.steps: list[Step] = []
        self.overhead: Counter[tuple[int, int]] = Counter()  # bytes sent besides `transfers`

    def connect(self, sender: int, receiver: int, depth: int = 8) -> int:
        self.ends += [(sender, depth), (receiver, depth)]
        return len(self.ends) // 2 - 1

    def send(
        self,
        connection: int,
        size: int,
        after: Sequence[int] = (),
        priority: int = PRIORITY_DEFAULT,
        delay: float = 0.0,
    ) -> int:
        self.steps.append(Step(2 * connection, size, priority, round(delay * 1e9), after))
        return len(self.steps) - 1

    def receive(
        self,
        connection: int,
        size: int,
        after: Sequence[int] = (),
        priority: int = PRIORITY_DEFAULT,
        delay: float = 0.0,
    ) -> int:
        self.steps.append(Step(2 * connection + 1, size, priority, round(delay * 1e9), after))
        return len(self.steps) - 1

    def add_calls(self, cluster: Cluster) -> None:
        """Gives the cluster any work that is not in `steps`."""

    def collectives_finished_ns(self, cluster: Cluster) -> list[int]:
        return []

    def queue_pairs_ready_ns(self, count: int) -> int:
        """When the last rank is done, if all make `count` QPs for each connection, from time 0.

        As in NCCL's proxy, a rank's one thread takes a step at a time. It creates its sending QPs,
        accepts its peers' once those exist, and connects its own once they are accepted.
        """
        ranks = [rank for rank, _ in self.ends]
        pairs = [(a, b) for a, b in zip(ranks[::2], ranks[1::2], strict=True) if a != b]
        # Each rank takes its peers by their distance, so that no rank is everyone's first.
        size = max(ranks) + 1
        pairs.sort(key=lambda pair: (pair[1] - pair[0]) % size)
        busy_ns, done_ns = dict.fromkeys(ranks, 0), [0] * len(pairs)
        for side, step_ns in zip((0, 1, 0), QP_STEPS_NS, strict=True):
            for index in sorted(range(len(pairs)), key=done_ns.__getitem__):
                rank = pairs[index][side]
                done_ns[index] = busy_ns[rank] = (
                    max(busy_ns[rank], done_ns[index]) + count * step_ns
                )
        return max(busy_ns.values())

    def transfers(self) -> list[traffic.Transfer]:
        """The bytes that each rank sends to each other."""
        totals: dict[tuple[int, int], int] = {}
        for step in self.steps:
            ranks = self.ends[step.end][0], self.ends[step.end ^ 1][0]
            if step.end % 2 == 0 and ranks[0] != ranks[1]:
                totals[ranks] = totals.get(ranks, 0) + step.size
        return [traffic.Transfer(*ranks, size) for ranks, size in totals.items() if size]


def all_at_once(transfers: Iterable[traffic.Transfer]) -> Script:
    script = Script()
    for sender, receiver, size in transfers:
        connection = script.connect(sender, receiver)
        script.send(connection, size)
        script.receive(connection, size)
    return script
