"""A simulated cluster: a Clos fabric, its NICs, and jobs, each with its own transport.

For each job, call `add_job`, `load`, `use_engines` or `use_baseline`, and then any `add_call`. For
each round of the work, `run` until `idle`, `prepare`, `start`, and `run` until nothing is
`unfinished`. After the set-up, ranks are the first job's unless a method takes a job's number.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from uccl_scheduler import Plan

RECORD_BYTES: dict[str, int]
"""The size of each kind of record that an engine keeps."""

QP_STEPS_NS: tuple[int, int, int]
"""The assumed times to create a sending QP, to accept it at the receiver, and to connect it."""

def null_wire(chunks: int, **link: float) -> dict[str, int]:
    """Time a stream between two cores; cext/sim/null_wire.pxd names the arguments and results."""

def default_tuning() -> dict[str, dict[str, float]]:
    """The core's tuning constants, by the group and name that cext/core/tuning.pxd gives them."""

class TransportError(Exception):
    """A transport gave up, for this reason."""

class Cluster:
    def __init__(
        self,
        config: Mapping[str, object],
        *,
        host_leaves: list[int],
        seed: int,
        verbs_mtu: int,
        dcqcn: Mapping[str, float],
    ) -> None:
        """`config` is clos.pxd's ClosConfig, and `dcqcn` is dcqcn.pxd's DcqcnConfig."""

    def add_job(
        self, hosts: list[int], *, host_delay_ns: int, host_jitter_ns: int, timestamps: bool
    ) -> None:
        """Starts a process for each rank, on these hosts. `timestamps` are on completions."""

    def load(
        self, ends: Sequence[tuple[int, int]], steps: Sequence[tuple[int, int, int, int, Any]]
    ) -> None:
        """Takes a Script's ends and steps."""

    def use_engines(
        self,
        wire: str,
        *,
        udp_bytes: int,
        paths: int,
        credit: bool,
        window: bool,
        control_class: bool,
        posting_order: bool,
        poll_ns: int,
        tuning: dict[str, dict[str, float]],
        link_rate: float | None,
        slots: int,
        striped: int,
    ) -> None:
        """The wire chooses what is left: `paths` and the SRQ's `slots` if 0, `link_rate` if None.

        `link_rate` is the first estimate in bits per second, where 0 gives none. Each engine
        stripes over the first `striped` NICs of its host, and takes spares from the rest.
        """

    def use_baseline(
        self,
        *,
        channels: int,
        queue_pairs: int,
        split: bool,
        slice_bytes: int,
        slots: int,
        control_class: bool,
        ports: int,
    ) -> None:
        """Each channel has `queue_pairs` on each of its host's first `ports` NICs."""

    def add_call(
        self,
        rank: int,
        plan: Plan,
        outgoing: dict[int, int],
        incoming: dict[int, int],
        *,
        priority: int,
        delay_ns: int,
    ) -> None:
        """Gives a rank its call of a collective. The dictionaries give each peer's connection."""

    def impair(self, tier: int, index: int, speed: float, loss: float) -> None:
        """Sets a link's share of its normal speed, where 0 pauses it, and its share of losses."""

    def pause(self, rank: int, from_ns: int, length_ns: int, period_ns: int) -> None:
        """Replaces a rank's pauses. A period of 0 gives only one, and a length of 0 none."""

    def prepare(self) -> None:
        """Posts the receives that wait for nothing."""

    def start(self) -> None: ...
    def run(self, until_ns: int) -> None:
        """Returns at that time, or sooner if the work gets done."""

    @property
    def now_ns(self) -> int: ...
    @property
    def idle(self) -> bool: ...
    @property
    def unfinished(self) -> int: ...
    def finished_ns(self, number: int = 0) -> list[int]:
        """When each rank of this job last finished something."""

    def ends_finished_ns(self) -> list[int]: ...
    def calls_finished_ns(self) -> list[int]: ...
    def link_counters(self, tier: int) -> list[dict[str, int]]:
        """The counters of each link in a tier, since `clear_link_counters`."""

    def clear_link_counters(self) -> None: ...
    def spine_bytes(self) -> list[int]:
        """What each spine has sent down to its leaves."""

    def drops(self) -> int: ...
    def received(self, indexes: list[dict[int, int]], count: int) -> list[int]:
        """Bytes of payload so far, in a list of `count`, each at `indexes[receiver][sender]`."""

    def received_by_others(self) -> list[int]:
        """Bytes of payload so far, for each job but the first."""

    def counters(self) -> dict[str, int]:
        """The sums over all NICs, and over the first job's engines."""

    def records(self) -> list[dict[str, int]]:
        """How many records of each kind each rank's engine has in use."""

    def peers(self, rank: int) -> dict[int, dict[str, int]]:
        """The counters and the base round trip of each of a rank's peers."""
