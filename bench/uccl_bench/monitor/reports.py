"""Reads live reports and dumps. Any user may have left a file in the folder, so none is trusted."""

import errno
import fcntl
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from uccl_bench.errors import UsageError

FORMAT = 1
_SLOW_NS = 2 * 10**9  # a wait that has lasted for two of the engine's samples is worth showing
_HUNG_NS = 10 * 10**9  # an active engine reports every second, and ten misses are no accident
_RECENT_NS = 600 * 10**9  # peers that ended longer ago say nothing about the present
_BYTES_MAX = 64 * 2**20  # more than a report on 65,536 peers
_ATTEMPTS = 3  # at reading a report that its engine is replacing just then

# An engine has a Condition, and each of its peers has a State, of which the worst come first.
Condition = Literal["running", "idle", "stopped", "hung", "dead", "dump"]
State = Literal["failed", "silent", "stalled", "slow", "moving", "idle", "closed"]
Key = tuple[str, str]  # an engine's name and id


def _printable(text: str) -> str:
    """The text, with escapes for whatever a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


Text = Annotated[str, Field(max_length=1024), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=0, lt=2**64)]


class Named(BaseModel):
    id: Text
    name: Text
    address: Text

    @property
    def key(self) -> Key:
        return self.name, self.id


class Port(BaseModel):
    """One of an engine's NIC ports."""

    device: Text
    number: Count
    address: Text
    spare: bool
    error: Text
    packets_sent: Count
    bytes_sent: Count
    bytes_received: Count

    @property
    def name(self) -> str:
        return self.device if self.number == 1 else f"{self.device}:{self.number}"


class Route(BaseModel):
    """A pair of ports: the engine's own, by its place in `Report.ports`, and the peer's."""

    port: Count
    address: Text


class Waits(BaseModel):
    """Time spent waiting, by cause."""

    program_ns: Count = 0
    credit_ns: Count = 0
    network_ns: Count = 0
    early_ns: Count = 0  # with receives that NCCL posted ahead of its GPU

    @property
    def held_up_ns(self) -> int:
        return self.program_ns + self.credit_ns + self.network_ns


class Group(BaseModel):
    """A rank in a communicator, and perhaps a call of it. NCCL tells a plugin only the name."""

    name: Text
    size: Count
    rank: Count | None = None
    call: Text = ""
    number: Count | None = None  # of a collective
    tag: Count | None = None  # of a message

    @property
    def call_title(self) -> str:
        """In the words of the engine's stall lines."""
        if not self.call:
            return f'group "{self.name}"'
        place = f"tag {self.tag} in" if self.number is None else f"collective {self.number} of"
        return f'{self.call} ({place} group "{self.name}")'


class Peer(Named):
    """What one engine knows of another."""

    bytes_sent: Count
    bytes_received: Count
    chunks_sent: Count
    chunks_resent: Count
    duplicates: Count
    credit_waits: Count
    pipes_opened: Count
    pipes_fenced: Count
    paths: Count
    losses: Count
    slowest_path: Count
    slowest_delay_ns: Count
    quarantined: list[Count]
    send_rate: Count
    receive_rate: Count
    pending: Count
    silent: bool
    silence_ns: Count
    rtt_ns: Count
    delay_ns: Count
    window_chunks: Count
    pipes: Count
    shared_memory: bool = False
    routes: list[Route] = []
    failed_routes: list[Route] = []
    waiting_for: Text = ""
    waited_ns: Count = 0
    early: bool = False  # that wait is of a receive that NCCL posted ahead of its GPU
    waiting_in: Group | None = None  # with the engine's own rank
    group: Group | None = None  # with the peer's rank
    waits: Waits = Waits()
    recent_waits: Waits = Waits()
    slow_paths: list[Count] = []
    slow_paths_delay_ns: Count = 0
    other_paths_delay_ns: Count = 0
    ended: Text = ""
    ended_ago_ns: Count = 0

    @property
    def title(self) -> str:
        """For a peer that has no report of its own."""
        place = f"{self.name} at {self.address}"
        if self.group is None:
            return place
        return f'rank {self.group.rank} of group "{self.group.name}" ({place})'

    @property
    def state(self) -> State:
        if self.ended:
            return "closed" if self.ended == "closed" else "failed"
        if self.silent:
            return "silent"
        if self.waited_ns >= _SLOW_NS:
            return "slow" if self.waiting_for in ("message", "buffer") else "stalled"
        return "moving" if self.send_rate or self.receive_rate or self.pending else "idle"


class Report(Named):
    """One engine at one moment."""

    time_ns: Count
    program: Text
    pid: Count
    pid_namespace: Count
    boot: Text = ""  # tells the kernels of hosts apart
    rank: Count | None = None
    wire: Text
    active: bool
    error: Text
    device_error: Text
    flows: Count
    queue_pairs: Count
    budget_chunks: Count
    packets_sent: Count
    packets_received: Count
    packets_malformed: Count
    packets_unknown: Count
    peers_failed: Count
    send_errors: Count
    failovers: Count = 0
    failbacks: Count = 0
    waits: Waits = Waits()
    recent_waits: Waits = Waits()
    recent_ns: Count = 0  # the time of which recent waits are a share
    recent_glances: Count = 0
    groups: list[Group] = []
    ports: list[Port] = []
    peers: list[Peer]
    condition: Condition = "dump"  # is not in the file; the reader works it out

    @model_validator(mode="after")
    def _check(self) -> "Report":
        routes = [route for peer in self.peers for route in peer.routes + peer.failed_routes]
        if any(route.port >= len(self.ports) for route in routes):
            raise ValueError("a route names a port that the engine lacks")
        if self.rank is None and self.groups:  # No launcher has given it one.
            self.rank = max(self.groups, key=lambda group: group.size).rank
        return self

    @property
    def age_ns(self) -> int:
        return max(0, time.time_ns() - self.time_ns)

    @property
    def is_resting(self) -> bool:
        """Whether it has been idle for so long that what it last saw is out of date."""
        return self.condition == "idle" and self.age_ns > _HUNG_NS

    def share(self, recent_ns: int) -> float:
        """A recent wait as a share of the time. An idle engine has not waited since its report."""
        rested_ns = self.age_ns if self.condition == "idle" else 0
        return min(1.0, recent_ns / max(1, self.recent_ns + rested_ns))

    def ports_of(self, routes: Iterable[Route]) -> list[Port]:
        return [self.ports[port] for port in sorted({route.port for route in routes})]

    @property
    def failed_ports(self) -> list[Port]:
        """Those that have an error, or that traffic has left and no peer is reached by."""
        peers = [peer for peer in self.peers if not peer.ended]
        left = self.ports_of(route for peer in peers for route in peer.failed_routes)
        used = self.ports_of(route for peer in peers for route in peer.routes)
        return [port for port in self.ports if port.error or (port in left and port not in used)]

    @property
    def title(self) -> str:
        process = f"{self.name}, pid {self.pid}"
        return process if self.rank is None else f"rank {self.rank} ({process})"

    @property
    def is_frozen(self) -> bool:
        """Whether the engine no longer runs, so that its figures are out of date."""
        return self.condition in ("stopped", "hung", "dead")


@dataclass
class Survey:
    """The reports that were found, and a note on each file that could not be read."""

    reports: list[Report] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def survey(places: Sequence[Path]) -> Survey:
    """The newest report of each engine in these folders and files."""
    found = Survey()
    newest: dict[Key, Report] = {}
    forbidden = 0
    for path in _files(places):
        try:
            report = _read(path, follow=path in places)
        except FileNotFoundError:  # its engine has just closed
            continue
        except PermissionError:
            forbidden += 1
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            found.skipped.append(_printable(f"{path}: {why}"))
        else:
            if report.key not in newest or report.time_ns > newest[report.key].time_ns:
                newest[report.key] = report
    if forbidden:
        found.skipped.append(
            f"{forbidden} of other users' reports; a job shares its own with UCCL_PY_WATCH_GROUP"
        )
    found.reports = sorted(newest.values(), key=lambda r: (r.rank or 0, r.name, r.pid))
    return found


def _files(places: Sequence[Path]) -> Iterator[Path]:
    for place in places:
        if place.is_dir():
            for name in sorted(os.listdir(place)):
                if name.startswith("uccl-py.") and name.endswith((".live", ".json")):
                    yield place / name
        elif place.exists():
            yield place
        else:
            raise UsageError(
                f"{_printable(str(place))} does not exist; name the job's UCCL_PY_DUMP_DIR or "
                "UCCL_PY_WATCH_DIR"
            )


def _read(path: Path, follow: bool) -> Report:
    for attempts_left in reversed(range(_ATTEMPTS)):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW))
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > _BYTES_MAX:
                raise ValueError("not a report, which is a plain file of under 64 MiB")
            content = os.read(descriptor, status.st_size)
            locked = path.suffix == ".live" and _is_locked(descriptor)
            # A file that has just been replaced has lost its lock and its name. Its engine is not
            # dead, so read the new file.
            if locked or os.fstat(descriptor).st_nlink:
                break
        except OSError as error:
            if error.errno != errno.ESTALE or not attempts_left:  # NFS says so of a replaced file.
                raise
        finally:
            os.close(descriptor)
    report = _parse(content)
    report.condition = "dump" if path.suffix != ".live" else _condition(report, locked)
    latest = {peer.key: peer for peer in report.peers if peer.ended_ago_ns < _RECENT_NS}
    report.peers = list(latest.values())
    return report


def _is_locked(descriptor: int) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return None
    return False


def _parse(content: bytes) -> Report:
    try:
        document = json.loads(content.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        raise ValueError("not JSON, or cut short; copy it again") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise ValueError("not a report of uccl-py")
    if document["format"] != FORMAT:
        raise ValueError(
            f"it has format {document['format']}, and this release reads {FORMAT}; use "
            "the uccl-bench that belongs to the job's release"
        )
    try:
        return Report.model_validate(document)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) or "a route"
        raise ValueError(f"not a report of uccl-py: {place} is missing or wrong") from None


@cache
def _own_boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return "00000000"


def _condition(report: Report, locked: bool | None) -> Condition:
    is_local = report.boot in ("", _own_boot())
    if is_local and locked is False:
        return "dead"
    with suppress(OSError):
        # The report's pid means something only in the engine's own namespace.
        if is_local and os.stat("/proc/self/ns/pid").st_ino == report.pid_namespace:
            status = Path(f"/proc/{report.pid}/stat").read_bytes()
            if status.rpartition(b")")[2].split()[0] in (b"T", b"t"):
                return "stopped"
    if not report.active:
        return "idle"
    if report.age_ns <= _HUNG_NS:
        return "running"
    # Another host's lock may not show here, so its lack counts only once the reports stop too.
    return "hung" if locked else "dead"
