"""The model that the pattern `weights` moves. Every trainer holds a slice of every tensor."""

from itertools import accumulate, pairwise

from uccl_bench.scenario.model import Scenario

# As in a transformer, where norms and biases lie between matrices, every third tensor is small.
_RELATIVE_SIZES = (100, 100, 1)


class Model:
    """Tensors of bytes, which lie end to end. Spans are offsets into all of them."""

    def __init__(self, scenario: Scenario) -> None:
        self.trainers, self.size = scenario.trainers, scenario.workload.size
        self.workers = range(self.trainers, scenario.topology.hosts)
        shares = (_RELATIVE_SIZES[n % 3] for n in range(scenario.workload.tensors))
        ends = list(accumulate(shares, initial=0))
        spans = pairwise(self.size * end // ends[-1] for end in ends)
        self.tensors = {f"layers.{n}.weight": range(*span) for n, span in enumerate(spans)}

    def shards(self, trainer: int) -> dict[str, range]:
        """The span of each tensor that a trainer holds."""
        count = self.trainers
        return {
            name: span[len(span) * trainer // count : len(span) * (trainer + 1) // count]
            for name, span in self.tensors.items()
        }

    def bytes_of(self, trainer: int) -> int:
        return sum(map(len, self.shards(trainer).values()))
