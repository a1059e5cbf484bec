"""The transports that the simulator can run, by name."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from uccl_bench import config, units
from uccl_bench.errors import UsageError
from uccl_bench.transports import NO_RACKS, NO_STAGGER, OURS, PLUGIN, REPLAYS

if TYPE_CHECKING:
    from uccl_bench.scenario.model import Scenario
    from uccl_bench.sim._cluster import Cluster
    from uccl_bench.sim.tuning import Tuning

BASELINES = ("nccl-1qp", "nccl-4qp", "nccl-16qp", "nccl-4qp-split", "nccl-16qp-split")
QUEUE_PAIRS_MAX = 128
SETTINGS = (
    "paths",
    "credit",
    "window",
    "stagger",
    "link_rate",
)  # that a config may give the engine


@dataclass(frozen=True)
class Engine:
    paths: int = 0  # 0 takes the wire's own number
    credit: bool = True
    window: bool = True
    posting_order: bool = False
    stagger: bool = True
    racks: bool = True  # its plans know the racks, where a scenario offers that
    tree: bool = False
    channels: int = 0  # only the plugin has any
    link_rate: str = ""  # the setting, such as 400G; without it, the wire's own estimate
    slots: int = 0  # of the SRQ; 0 takes the wire's own number
    poll_ns = 0  # its ranks wait for their requests, and do not poll

    def has_queue_pairs(self, scenario: "Scenario") -> bool:
        return scenario.topology.wire == "direct"

    def queue_pairs_ahead(self, scenario: "Scenario", sliced: bool) -> int:
        """The QPs that a connection needs before any message starts. The core makes its own."""
        return 0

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
            link_rate=units.parse_rate(self.link_rate) if self.link_rate else None,
            slots=self.slots,
            striped=scenario.topology.striped_nics,
        )


@dataclass(frozen=True)
class Plugin(Engine):
    """The engine as the NCCL plugin, carrying NCCL's own messages."""

    channels: int = 2
    poll_ns = 1000  # an assumed time for one round of NCCL's proxy thread


@dataclass(frozen=True)
class Baseline:
    """NCCL with its defaults, but for NCCL_IB_QPS_PER_CONNECTION and NCCL_IB_SPLIT_DATA_ON_QPS."""

    queue_pairs: int
    split: bool
    tree: bool = False
    channels: int = 0  # with any, it sends NCCL's own messages; with none, it follows our plans
    stagger = racks = False

    def has_queue_pairs(self, scenario: "Scenario") -> bool:
        return True

    def queue_pairs_ahead(self, scenario: "Scenario", sliced: bool) -> int:
        return self._per_channel(scenario) * (1 if sliced else _connections(scenario)[0])

    def per_peer(self, scenario: "Scenario") -> int:
        if self.channels and scenario.workload.pattern in ("allreduce", "broadcast"):
            return self._per_channel(scenario) * self.channels
        return self._per_channel(scenario) * _connections(scenario, self.channels or 2)[0]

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
            ports=scenario.topology.striped_nics,
        )

    def _per_channel(self, scenario: "Scenario") -> int:
        return self.queue_pairs * scenario.topology.striped_nics


def _connections(scenario: "Scenario", per_nic: int = 2) -> tuple[int, int, int]:
    """NCCL's channels to each peer, their slices' bytes, and the slices in flight on each."""
    if scenario.workload.pattern == "allreduce":
        return per_nic, 2**20, 4
    return send_channels(scenario, per_nic)[1], 2**17, 8


def send_channels(scenario: "Scenario", per_nic: int) -> tuple[int, int]:
    """The channels that ncclSend starts with for one peer, and the most that it takes."""
    workload, topology = scenario.workload, scenario.topology
    # NCCL's sends take a channel for each 14 GB/s. They take fewer if the channels of a node of 8
    # NICs, each of which serves 8 peers at a time, could not then serve all peers at once.
    in_all = 8 * per_nic
    peers = scenario.group_size if workload.pattern in ("alltoall", "incast") else 1
    channels = 1
    while channels * 14e9 < topology.host_rate / 8 and 2 * channels * -(-peers // 8) <= in_all:
        channels *= 2
    fewest = channels
    while fewest > 1 and fewest * peers > in_all:
        fewest //= 2
    return fewest, channels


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
    channels = r"-([1-9]|[1-5]\d|6[0-4])ch"
    found = re.fullmatch(rf"{PLUGIN}(-tree)?(?:{channels})?(-stagger)?", name)
    if found is not None:
        given["posting_order"] = bool((given.pop("stagger", False) or found[3]) and found[1])
        return Plugin(**given, tree=bool(found[1]), channels=int(found[2] or 2))
    found = re.fullmatch(rf"nccl-([1-9]\d{{0,2}})qp(-split)?(?:(-tree)?{channels})?", name)
    if found is None or int(found[1]) > QUEUE_PAIRS_MAX:
        raise UsageError(
            f"the simulator has no transport called {name}; try {', '.join(NAMES)}"
            f", or any other number of QPs up to {QUEUE_PAIRS_MAX}; nccl-1qp-2ch and the like send "
            "NCCL's own messages, on up to 64 channels"
        )
    return Baseline(int(found[1]), bool(found[2]), bool(found[3]), int(found[4] or 0))
