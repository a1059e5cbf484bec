"""A rank's view of its job, and the identity that tells ranks of different jobs apart.

Two jobs can reach the same port or store by accident. Joining them would silently mix their data.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from uccl_py._errors import UsageError

DEFAULT_PORT = 29500  # PyTorch's default for MASTER_PORT
WORLD_SIZE_MAX = 1 << 20

_BATCH_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
# The variables by which cluster schedulers name a job. Each task of a job array counts as a job.
SCHEDULER_VARIABLES = (
    *_BATCH_JOB_IDS,
    *("SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "LSB_JOBINDEX", "SGE_TASK_ID", "RAY_JOB_ID"),
)


@dataclass(frozen=True)
class Job:
    """Which rank this process is, and where it finds rank 0.

    Attributes:
        address, port: where rank 0 listens. Without an address every rank is on this host, and
            rank 0 listens on a Unix socket named after `key`.
        key: the launcher's name for the job, if the launcher is sure to give it to every rank.
        port_has_store: a torch store holds the port, and rank 0 publishes its real port there.
        port_is_default: nobody chose the port, so it may be moved into UCCL_PY_PORT_RANGE.
        names: the variables that name the job, with their values. Some ranks may lack them.
        other_hosts: the hosts to search for rank 0 if it is not at `address`.
    """

    rank: int
    world_size: int
    local_rank: int | None
    address: str | None
    port: int = DEFAULT_PORT
    key: str = ""
    port_has_store: bool = False
    port_is_default: bool = False
    names: Mapping[str, str] = field(default_factory=dict)
    other_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._check("world_size", 1, WORLD_SIZE_MAX)
        self._check("rank", 0, self.world_size - 1)
        self._check("port", 1, 65535)
        if self.local_rank is not None:
            self._check("local_rank", 0, WORLD_SIZE_MAX)
        if self.address is not None and not (isinstance(self.address, str) and self.address):
            raise UsageError(f"address must be a host name or IP address, not {self.address!r}")

    def _check(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise UsageError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        object.__setattr__(self, name, int(value))


class Identity(NamedTuple):
    """The part of a rank's hello that says which job it belongs to."""

    release: str | None  # uccl-py's version; None for 0.1.0, which did not send it
    job_id: str  # UCCL_PY_JOB_ID
    key: str  # Job.key
    names: Mapping[str, str]  # Job.names

    @classmethod
    def from_hello(cls, hello: Mapping[str, Any]) -> "Identity":
        """Reads a hello of any release, so it requires no field."""
        names = hello.get("names")
        return cls(
            hello.get("release"),
            str(hello.get("job_id", "")),
            str(hello.get("key", "")),
            names if isinstance(names, dict) else {},
        )

    def difference(self, other: "Identity") -> tuple[str, str] | None:
        """Describes this rank's and the other's value of a name that shows two different jobs."""
        if self.job_id or other.job_id:
            values = [("UCCL_PY_JOB_ID", self.job_id, other.job_id)]
        else:
            # Only names that both ranks have count, because ssh and containers drop variables. A
            # launcher's names override a scheduler's, because one launch can span batch jobs.
            shared = [name for name in self.names if name in other.names]
            deciding = [name for name in shared if name not in SCHEDULER_VARIABLES] or shared
            if not shared and any(name in other.names for name in _BATCH_JOB_IDS):
                # If this rank is in a batch job too, then the two belong to different schedulers.
                deciding = [name for name in _BATCH_JOB_IDS if name in self.names]
            values = [(name, self.names[name], other.names.get(name, "")) for name in deciding]
            values.append(("the launch", self.key, other.key))
        for name, own, others in values:
            if own != others:
                return _describe(name, own), _describe(name, others)
        return None

    def confirms_same_job(self, other: "Identity") -> bool:
        """Whether the ranks share a name for their job, and differ in none."""
        named = self.job_id or self.key or self.names.keys() & other.names.keys()
        return bool(named) and self.difference(other) is None


def _describe(name: str, value: str) -> str:
    return f"{name} {value!r}" if value else f"no value for {name}"


def release_mismatch(rank: object, release: str | None, root_release: str | None) -> str:
    """The error for a rank whose release is not rank 0's."""

    def describe(release: str | None) -> str:
        return "the first release of uccl-py, 0.1.0" if release is None else f"uccl-py {release}"

    who = "this rank" if rank is None else f"rank {rank}"
    return (
        f"{who} runs {describe(release)}, but rank 0 runs {describe(root_release)}; install "
        "the same uccl-py everywhere"
    )


def identity_mismatch(rank: object, member: Identity, root: Identity) -> str | None:
    """The error for a rank of another release or job than rank 0; None if both match."""
    if member.release != root.release:
        return release_mismatch(rank, member.release, root.release)
    if difference := member.difference(root):
        return (
            f"another job is meeting there: rank {rank} has {difference[0]}, but rank 0 has "
            f"{difference[1]}. Give each job a port of its own, such as with MASTER_PORT; or, to "
            "join them on purpose, give all their ranks the same UCCL_PY_JOB_ID"
        )
    return None


def size_mismatch(rank: int, size: int, root_size: int) -> str | None:
    """The error for a rank whose world size is not rank 0's; None if they are equal."""
    if size == root_size:
        return None
    return f"rank {rank} has world size {size}, but rank 0 has {root_size}"
