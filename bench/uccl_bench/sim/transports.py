"""The transports that the simulator can run, by name."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from uccl_bench import config
from uccl_bench.errors import UsageError
from uccl_bench.transports import NO_RACKS, NO_STAGGER, OURS, PLUGIN, REPLAYS

if TYPE_CHECKING:
    from uccl_bench.scenario.model import Scenario
    from uccl_bench.sim._cluster import Cluster
    from uccl_bench.sim.tuning import Tuning

BASELINES = ("nccl-1qp", "nccl-4qp", "nccl-16qp", "nccl-4qp-split", "nccl-16qp-split")
QUEUE_PAIRS_MAX = 128
SETTINGS = ("paths", "credit", "window", "stagger")  # that a config may give the engine


@dataclass(frozen=True)
class Engine:
    paths: int = 0  # 0 takes the wire's own number
    credit: bool = True
    window: bool = True
    posting_order: bool = False
    stagger: bool = True
    racks: bool = True  # its plans know the racks, where a scenario offers that
    poll_ns = 0  # its ranks wait for their requests, and do not poll

    def has_queue_pairs(self, scenario: "Scenario") -> bool:
        return scenario.topology.wire == "direct"

    def install(
        self, cluster: "Cluster", scenario: "Scenario", sliced: bool, tuning: "Tuning"
    ) -> None:
        groups: dict[str, dict[str, float]] = {}
        for name, value in tuning.items():
            group, field = name.split(".")
            groups.setdefault(group, {})[field] = value
        cluster.use_engines(
            scenario.topology.wire,
            udp_bytes=scenario.topology.payload_bytes,
            paths=self.paths,
            credit=self.credit,
            window=self.window,
            control_class=scenario.topology.control_class,
            posting_order=self.posting_order,
            poll_ns=self.poll_ns,
            tuning=groups,
        )


@dataclass(frozen=True)
class Plugin(Engine):
    """The engine as the NCCL plugin, carrying NCCL's own AllReduce."""

    tree: bool = False
    channels: int = 2
    poll_ns = 1000  # an assumed time for one round of NCCL's proxy thread


@dataclass(frozen=True)
class Baseline:
    """NCCL with its defaults, but for NCCL_IB_QPS_PER_CONNECTION and NCCL_IB_SPLIT_DATA_ON_QPS."""

    queue_pairs: int
    split: bool
    stagger = racks = False

    def has_queue_pairs(self, scenario: "Scenario") -> bool:
        return True

    def per_peer(self, scenario: "Scenario") -> int:
        return self.queue_pairs * _connections(scenario)[0]

    def install(
        self, cluster: "Cluster", scenario: "Scenario", sliced: bool, tuning: "Tuning"
    ) -> None:
        # Sliced work is already cut as NCCL would, so each message stays whole on one channel.
        channels, slice_bytes, slots = (1, 2**30, 8) if sliced else _connections(scenario)
        cluster.use_baseline(
            channels=channels,
            queue_pairs=self.queue_pairs,
            split=self.split,
            slice_bytes=slice_bytes,
            slots=slots,
            control_class=scenario.topology.control_class,
        )


def _connections(scenario: "Scenario") -> tuple[int, int, int]:
    """NCCL's channels to each peer, their slices' bytes, and the slices in flight on each."""
    workload, topology = scenario.workload, scenario.topology
    if workload.pattern == "allreduce":
        return 2, 2**20, 4
    # NCCL's sends take a channel for each 14 GB/s. They take fewer if its 16 channels, each of
    # which serves 8 peers at a time, could not then serve all peers at once.
    peers = topology.hosts // workload.groups if workload.pattern in ("alltoall", "incast") else 1
    channels = 1
    while channels * 14e9 < topology.rate / 8 and 2 * channels * -(-peers // 8) <= 16:
        channels *= 2
    return channels, 2**17, 8


ENGINES = {
    OURS: Engine(),
    f"{OURS}-no-spraying": Engine(paths=1),
    f"{OURS}-no-credit": Engine(credit=False),
    f"{OURS}-no-window": Engine(window=False),
    NO_STAGGER: Engine(stagger=False),
    NO_RACKS: Engine(racks=False),
}
NAMES = (*ENGINES, *REPLAYS, *BASELINES)


def named(name: str) -> Engine | Baseline:
    """The transport of this name. What it says, such as no-credit, overrides the config."""
    given = {key: value for key, value in config.values().items() if key in SETTINGS}
    if name in ENGINES:
        usual = vars(ENGINES[OURS])
        own = {key: value for key, value in vars(ENGINES[name]).items() if value != usual[key]}
        return Engine(**given | own)
    found = re.fullmatch(rf"{PLUGIN}(-tree)?(?:-([1-9]|[1-5]\d|6[0-4])ch)?(-stagger)?", name)
    if found is not None:
        given["posting_order"] = given.pop("stagger", False) or bool(found[3])
        return Plugin(**given, tree=bool(found[1]), channels=int(found[2] or 2))
    found = re.fullmatch(r"nccl-([1-9]\d{0,2})qp(-split)?", name)
    if found is None or int(found[1]) > QUEUE_PAIRS_MAX:
        raise UsageError(
            f"the simulator has no transport called {name}; try {', '.join(NAMES)}"
            f", or any other number of QPs up to {QUEUE_PAIRS_MAX}"
        )
    return Baseline(int(found[1]), bool(found[2]))
