"""A virtual-time network of real protocol cores, for tests. Times are nanoseconds from zero.

Any call that lets a core act raises ViolationError once a rule is broken or an assertion fails.
"""

from collections.abc import Callable, Iterable
from typing import Any, final

STRUCT_BYTES: dict[str, int]

class ViolationError(AssertionError):
    """Its text starts with the name of the rule; cext/sim/violation.pxd lists them."""

class CoreError(Exception):
    code: int
    detail: int
    def __init__(self, code: int, detail: int, text: str) -> None: ...

def default_tuning() -> dict[str, dict[str, float]]:
    """The core's tuning constants, by the group and name that cext/core/tuning.pxd gives them."""

@final
class Network:
    now_ns: int
    def __init__(
        self,
        seed: int,
        *,
        bits_per_second: float,
        delay_ns: int,
        buffer_bytes: int,
        spines: int = 4,
    ) -> None:
        """Rate, delay and buffer are those of each port; a packet crosses three."""
    def step(self, until_ns: int) -> None:
        """Run to that time, or until a request is done or a flow opens or ends."""
    def check_finished_buffers(self) -> None:
        """Look for writes to plain buffers since their receives were done."""
    def fail_assertion(self) -> None:
        """Negative control: fail an assertion of the kind that the core makes."""
    def waive(self, *rules: str) -> None:
        """Stop checking these rules, for a script that breaks them on purpose."""
    def add_host(self) -> int:
        """Add a host with no core, which a script plays with set_tap and inject."""
    def set_faults(
        self,
        *,
        drop: float = 0.0,
        duplicate: float = 0.0,
        mark: float = 0.0,
        delay: float = 0.0,
        delay_ns: int = 0,
        dead_spines: Iterable[int] = (),
        largest_bytes: int = 0,
    ) -> None:
        """Replace all the fabric-wide faults; with no arguments, heal them."""
    def sever(self, number: int, paths: Iterable[int]) -> None:
        """Lose what the host sends on these paths, and restore its others."""
    def plug(self, number: int, plugged: bool) -> None: ...
    def set_rail(self, number: int, rail: int) -> None:
        """A port reaches only those on its own rail. All start on rail 0."""
    def hold(self, number: int, hold_ns: int) -> None:
        """Delay by so much whatever the port sends from now on."""
    def set_link(self, number: int, *, bits_per_second: float) -> None: ...
    def set_spine(self, spine: int, *, bits_per_second: float, delay_ns: int) -> None:
        """Change a spine's ports towards every host added so far."""
    def ports(self, number: int) -> dict[str, Any]:
        """The host's `uplink`, and the `spines` and `downlink` that lead to it."""
    def set_tap(self, function: Callable[[int, int, bytes], object] | None) -> None:
        """See each packet's source, destination and bytes; a true result drops it."""
    def inject(self, source: int, destination: int, content: bytes, after_ns: int = 0) -> None:
        """Deliver a packet, past every port, tap and fault."""

@final
class Host:
    network: Network
    number: int
    numbers: list[int]
    """Each port's number in the network. The first is the host's."""
    ports: list[dict[str, int]]
    stopped: bool
    gone: bool
    has_timer: bool
    counters: dict[str, int]
    records: dict[str, int]
    """How many are in use, in each of the core's pools."""
    pipes: dict[str, int]
    credit: dict[str, float]
    """What is `outstanding` and `speculative`, in credits, and the `budget`, in full chunks."""
    peers: dict[str, dict[str, Any]]
    """Counters by peer name, which is "host" and its number."""
    def __init__(
        self,
        network: Network,
        *,
        number: int | None = None,
        packet_bytes: int = 4096,
        paths: int = 32,
        capacity: int = 4096,
        burst_max: int = 1,
        reaction_ns: int = 0,
        refill_ns: int = 0,
        jitter_ns: int = 1000,
        peer_timeout_ns: int = 30_000_000_000,
        connect_timeout_ns: int = 30_000_000_000,
        use_credit: bool = True,
        use_window: bool = True,
        origin: int = 0,
        wire: int = 255,
        clock_offset_ns: int = 1,
        clock_drift: float = 0.0,
        pipes: int = 0,
        pipes_total: int = 1024,
        pipe_depth: int = 16,
        pipe_chunks: int = 256,
        stall_ns: int = 0,
        use_fence: bool = True,
        qp_command_ns: int = 0,
        retry_ns: int = 1_000_000_000,
        qp_failure_probability: float = 0.0,
        link_bits_per_second: float = 0.0,
        poll_ns: int = 0,
        copy_bytes: int = 0,
        pipe_capacity: int = 4096,
        lateness_ns: int = 0,
        timestamps: bool = True,
        keeps_order: bool = True,
        noise_ns: int = 0,
        tuning: dict[str, dict[str, float]] | None = None,
        ports: int = 1,
        spares: int = 0,
    ) -> None:
        """Giving an earlier host's `number` restarts the engine at that address.

        Most arguments are fields of the core's Config, or of SimHost (cext/sim/faults/hosts.pxd).
        `pipes` is for each peer. Where there are pipes, the NIC is described by `retry_ns`,
        `qp_command_ns` and `qp_failure_probability`.
        With `poll_ns` the host polls at that interval as NCCL's proxy does, so it sends control
        packets first and may hold an ACK for its next pass. Otherwise it is the progress thread.
        `tuning` replaces some of `default_tuning()`; only its names are checked.
        It stripes over `ports` ports, and has `spares` more.
        """
    def listen(self) -> Listener: ...
    def connect(self, handle: bytes) -> Flow: ...
    def deregister(self, region: int) -> None: ...
    def stop(self) -> None:
        """Make no passes until `resume`, as after SIGSTOP."""
    def resume(self) -> None: ...
    def fail_port(self, index: int) -> None:
        """Have the port's wire die for good, as when its NIC is removed."""
    def peer_died(self, other: Host) -> None: ...
    def take_newcomers(self) -> list[tuple[int, int, str]]: ...
    def shutdown(self) -> None:
        """End every flow, linger as the engine does, and leave."""
    def kill(self) -> None: ...

@final
class SharedMemory:
    """The two FIFOs of a mailbox. With one host at both ends, only side 0 is opened."""

    def __init__(
        self,
        first: Host,
        second: Host,
        size: int,
        *,
        can_pull: bool = True,
        refusals_percent: int = 0,
    ) -> None: ...
    def open(self, side: int, session: int) -> bool: ...
    def scribble(self, side: int, offset: int, content: bytes) -> None: ...

class Listener:
    host: Host
    handle: bytes
    def accept(self) -> Flow | None: ...
    def close(self) -> None: ...

@final
class Flow:
    host: Host
    label: int
    requests: list[Request]
    open: bool
    closed: bool
    error: CoreError | None
    def send(
        self,
        length: int,
        *,
        tag: int = 0,
        priority: int = 4,
        region: int = 0,
        memory: int = 0,
        unready_bytes: int = 0,
        to_host: bool = False,
    ) -> Request: ...
    def recv(
        self,
        *buffers: int | tuple[int, int],
        priority: int = 4,
        region: int = 0,
        memory: int = 0,
        note: int = 0,
        plain: bool = False,
    ) -> Request:
        """Each buffer is a capacity, or a capacity and a tag.

        The audit checks each write, unless `plain` has the core copy into real memory.
        """
    def abort(self, detail: int, text: str) -> None: ...
    def close(self, *, release: bool = False) -> None: ...

@final
class Request:
    flow: Flow
    sending: bool
    done: bool
    done_ns: int
    status: int | None
    """A fault code; None while it is pending, and if it was released first."""
    error: CoreError | None
    sizes: list[int] | None
    note: int
    """Once a send is done: that of the receive which it matched."""
    placed: int
    def release(self) -> None: ...
    def send_ready(self, unready_bytes: int) -> None:
        """Lower the number of bytes at the end of a send that are not ready yet."""
    def cancel(self) -> None:
        """Ask the sender to cancel this receive. The audit does not follow that."""
    def fake_failure(self) -> None:
        """Negative control: tell the audit, but not the core, that this has failed."""
    def place(self, offset: int, content: bytes) -> None:
        """Negative control: write to the first buffer as if the core had."""
