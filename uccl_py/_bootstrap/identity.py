"""Tells the ranks of one job from those of another, by what launchers and schedulers call it."""

import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Environment = Mapping[str, str]

_BATCH_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
# All the schedulers' variables. The tasks of an array are jobs of their own.
_SCHEDULERS = (
    *_BATCH_JOB_IDS,
    *("SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "LSB_JOBINDEX", "SGE_TASK_ID", "RAY_JOB_ID"),
)
# Each launcher's rank, world size and names for one launch, from the innermost launcher outwards.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID",)),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
    ),
    ("PMI_RANK", "PMI_SIZE", ("PMI_JOBID", "I_MPI_HYDRA_UUID", "PALS_APID", "mpiexec")),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID",)),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("Slurm step",)),
)


class Identity(NamedTuple):
    """What a rank says of its job: uccl-py's version, UCCL_PY_JOB_ID, and two fields of `Job`."""

    release: str | None
    job_id: str
    key: str
    names: Mapping[str, str]

    @classmethod
    def read(cls, message: Mapping[str, Any]) -> "Identity":
        """From a greeting of any release. The first one did not say which it was."""
        names = message.get("names")
        return cls(
            message.get("release"),
            str(message.get("job_id", "")),
            str(message.get("key", "")),
            names if isinstance(names, dict) else {},
        )

    def difference(self, other: "Identity") -> tuple[str, str] | None:
        """What shows that they are of different jobs, as this one has it and as the other does."""
        if self.job_id or other.job_id:
            values = [("UCCL_PY_JOB_ID", self.job_id, other.job_id)]
        else:
            # Only names that both have count, since ssh and containers drop variables. A launcher
            # that started both ranks may have done so in several of a scheduler's jobs.
            shared = [name for name in self.names if name in other.names]
            deciding = [name for name in shared if name not in _SCHEDULERS] or shared
            if not shared and any(name in other.names for name in _BATCH_JOB_IDS):
                # If both are in batch jobs, those belong to different schedulers.
                deciding = [name for name in _BATCH_JOB_IDS if name in self.names]
            values = [(name, self.names[name], other.names.get(name, "")) for name in deciding]
            values.append(("the launch", self.key, other.key))
        for name, own, others in values:
            if own != others:
                return _describe(name, own), _describe(name, others)
        return None

    def vouches_for(self, other: "Identity") -> bool:
        """Whether something shows that they are of one job, beyond there being no difference."""
        named = self.job_id or self.key or self.names.keys() & other.names.keys()
        return bool(named) and self.difference(other) is None


def _describe(name: str, value: str) -> str:
    return f"{name} {value!r}" if value else f"no value for {name}"


def other_release(rank: object, release: str | None, root_release: str | None) -> str:
    def describe(release: str | None) -> str:
        return "the first release of uccl-py, 0.1.0" if release is None else f"uccl-py {release}"

    who = "this rank" if rank is None else f"rank {rank}"
    return (
        f"{who} runs {describe(release)}, but rank 0 runs {describe(root_release)}; install "
        "the same uccl-py everywhere"
    )


def objection(rank: object, member: Identity, root: Identity) -> str | None:
    """Why rank 0 cannot admit this rank, if it cannot."""
    if member.release != root.release:
        return other_release(rank, member.release, root.release)
    if difference := member.difference(root):
        return (
            f"another job is meeting there: rank {rank} has {difference[0]}, but rank 0 has "
            f"{difference[1]}. Give each job a port of its own, such as with MASTER_PORT; or, to "
            "join them on purpose, give all their ranks the same UCCL_PY_JOB_ID"
        )
    return None


def job_names(env: Environment, rank: int, world_size: int, port: int) -> dict[str, str]:
    """The scheduler's names for this process's job, and those of the launcher of the whole world.

    A launcher that started only some of the ranks, such as one srun of several, names nothing.
    """
    known = _known_names(env)
    names = {name: known[name] for name in _SCHEDULERS if name in known}
    for rank_name, size_name, variables in _LAUNCHERS:
        whole = (env.get(rank_name), env.get(size_name)) == (str(rank), str(world_size))
        # A group that meets in torchrun's own store is a part of its world.
        part = rank_name == "RANK" and env.get("MASTER_PORT") == str(port)
        if (whole or part) and (launch := {v: known[v] for v in variables if v in known}):
            return launch | names
    return names


def _known_names(env: Environment) -> dict[str, str]:
    """The environment, less what names nothing, and with the names that take some working out."""
    known = dict(env)
    if env.get("TORCHELASTIC_RUN_ID") == "none":  # torchrun's default
        del known["TORCHELASTIC_RUN_ID"]
    if "SGE_TASK_ID" not in env:  # outside Grid Engine, JOB_ID could be anything
        known.pop("JOB_ID", None)
    if job := env.get("SLURM_JOB_ID", env.get("SLURM_JOBID")):
        # Each component of a heterogeneous job has an id of its own.
        components = [env[name] for name in env if name.startswith("SLURM_JOB_ID_HET_GROUP_")]
        leader = env.get("SLURM_JOB_ID_HET_GROUP_0", job) if job in components else job
        known["SLURM_JOB_ID"] = leader
        if "SLURM_STEP_ID" in env:
            run = env.get("SLURM_RESTART_COUNT", "0")
            known["Slurm step"] = f"{leader}.{env['SLURM_STEP_ID']}, restart {run}"
    if "RAY_JOB_ID" in env or "RAY_RAYLET_PID" in env:
        # A scheduler started only this node of the Ray cluster, whose other nodes may differ.
        known = {k: v for k, v in known.items() if k not in _SCHEDULERS or k == "RAY_JOB_ID"}
        known.pop("Slurm step", None)
    if env.get("RAY_JOB_ID") == "ffffffff":  # a worker that Ray started before it had a job for it
        del known["RAY_JOB_ID"]
    if "PMI_FD" in env and (mpiexec := _hydra_address(env["PMI_FD"])):
        known["mpiexec"] = mpiexec
    return known


def _hydra_address(descriptor: str) -> str | None:
    """Hydra puts no name in the environment, but its proxy's command line says where mpiexec is."""
    with suppress(OSError, ValueError, IndexError):
        with socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            proxy = struct.unpack("i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
        words = os.fsdecode(Path(f"/proc/{proxy}/cmdline").read_bytes()).split("\0")
        return words[words.index("--control-port") + 1]
    return None
