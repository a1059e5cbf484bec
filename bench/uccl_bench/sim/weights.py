"""The messages of one update of weights, as the library's own planner and chains decide them."""

import random

from uccl_bench import internals
from uccl_bench.scenario.model import Scenario
from uccl_bench.scenario.weights import Model
from uccl_bench.sim.work import Script

_NOTE_BYTES = 300
# Dialling opens a flow each way and passes two messages. A publisher then answers `open` and
# `route`. Its layout is not sent, because workers keep that from the last update.
_DIAL_ROUND_TRIPS = 4
_PUBLISHER_ROUND_TRIPS = 2


def script_of(scenario: Scenario, seed: int) -> Script:
    """All workers start at once, and reach each trainer in an order of its own."""
    model, script, rng = Model(scenario), Script(), random.Random(seed)
    layouts = [_layout(model, model.shards(trainer)) for trainer in range(model.trainers)]
    stripes = internals.plan_pull(layouts, _layout(model, model.tensors))
    channels = {(w, t): _Channel(script, w, t) for w in model.workers for t in range(len(layouts))}
    opened: dict[int, list[int]] = {worker: [] for worker in model.workers}
    for (worker, _), channel in channels.items():
        opened[worker] += channel.converse(_DIAL_ROUND_TRIPS + _PUBLISHER_ROUND_TRIPS - 1, [])
    for trainer, stripe in stripes.items():
        chains = internals.Chains(stripe.width)
        arrivals: dict[int, list[int]] = {}  # the step at which each worker has each piece
        for worker in sorted(model.workers, key=lambda _: rng.random()):
            channel = channels[worker, trainer]
            ready = channel.converse(1, opened[worker])
            if (source := chains.join(worker)) is not None:
                channel = _Channel(script, worker, source)
                ready = channel.converse(_DIAL_ROUND_TRIPS, ready)
            asked = channel.ask(len(stripe.order) if source is None else _NOTE_BYTES, ready)
            flow = script.connect(trainer if source is None else source, worker, stripe.depth)
            arrivals[worker] = []
            for number, piece in enumerate(stripe.pieces):
                held = [] if source is None else [arrivals[source][number]]
                script.send(flow, piece.size, [asked, *held])
                arrivals[worker].append(script.receive(flow, piece.size, ready))
    return script


def _layout(model: Model, spans: dict[str, range]) -> dict[str, internals.Entry]:
    layout = {}
    for name, span in spans.items():
        whole = model.tensors[name]
        box = ((span.start - whole.start, span.stop - whole.start),)
        layout[name] = internals.Entry("uint8", 1, "numpy", (len(whole),), (box,) if span else ())
    return layout


class _Channel:
    """The notes between a worker and one of its sources."""

    def __init__(self, script: Script, worker: int, source: int) -> None:
        self._script = script
        self._out, self._back = script.connect(worker, source), script.connect(source, worker)

    def ask(self, size: int, after: list[int]) -> int:
        """Returns the step at which the source has the note."""
        self._script.send(self._out, size, after)
        return self._script.receive(self._out, size)

    def converse(self, round_trips: int, after: list[int]) -> list[int]:
        for _ in range(round_trips):
            self._script.send(self._back, _NOTE_BYTES, [self.ask(_NOTE_BYTES, after)])
            after = [self._script.receive(self._back, _NOTE_BYTES)]
        return after
