"""Reads a `Job` from the variables that launchers and cluster schedulers set."""

import os
import re
import socket
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from uccl_parsing import hostlists
from uccl_py import _native
from uccl_py._bootstrap.job import DEFAULT_PORT, SCHEDULER_VARIABLES, WORLD_SIZE_MAX, Job
from uccl_py._errors import SettingError

Environment = Mapping[str, str]


class Launcher(NamedTuple):
    """The names of the variables in which a launcher tells a process which rank it is."""

    rank: str
    world_size: str
    local_rank: str


# The table is in cext/settings/launchers.pxd, because the NCCL plugin reads it without Python.
# TORCHRUN's variables are also those that a user sets by hand.
TORCHRUN, MPIRUN, MPIEXEC, SRUN = (
    Launcher(*_native.launchers()[name]) for name in ("torchrun", "mpirun", "mpiexec", "srun")
)
# Flux only gives a job its name. No rank is read from its variables.
_FLUX = Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")

# What each launcher calls one launch, from the innermost launcher outwards. "mpiexec" and
# "Slurm step" are not variables: `_naming_variables` works them out.
_LAUNCH_NAMES = {
    TORCHRUN: ("TORCHELASTIC_RUN_ID",),
    MPIRUN: ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
    MPIEXEC: ("PMI_JOBID", "I_MPI_HYDRA_UUID", "PALS_APID", "mpiexec"),
    _FLUX: ("FLUX_JOB_ID",),
    SRUN: ("Slurm step",),
}
# Slurm steps that share a node need different ports. These lie below the kernel's ephemeral ones.
_STEP_PORTS = range(20000, 29000)
# One entry of a Slurm node list, such as "rack[1-2]n[001,007-015]".
_NODES = re.compile(r"(?:[\w.:-]|\[\d{1,7}(?:-\d{1,7})?(?:,\d{1,7}(?:-\d{1,7})?)*\])+")


def detect_job(environment: Environment = os.environ) -> Job:
    """Reads the innermost launcher's variables, since Slurm often starts torchrun or mpirun."""
    env = _stripped(environment)
    if TORCHRUN.rank in env:
        job = _torchrun_job(env)
    elif MPIRUN.rank in env:
        job = _mpirun_job(env)
    elif started_by_mpiexec(env):
        job = _mpiexec_job(env)
    elif "SLURM_STEP_NODELIST" in env:
        job = _srun_job(env)
    else:
        raise SettingError(
            "this process was not started as a rank: start it with torchrun, mpirun or srun, or "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )
    return with_names(replace(job, port_is_default="MASTER_PORT" not in env), env)


def started_by_mpiexec(env: Environment) -> bool:
    """Whether MPICH's or Intel MPI's mpiexec set PMI's variables, and not srun, which also does."""
    return MPIEXEC.rank in env and (MPIEXEC.local_rank in env or "SLURM_STEP_NODELIST" not in env)


def detect_local_rank(world_size: int) -> int | None:
    """This process's number on its host, for a framework that has given it only its rank."""
    text = os.environ.get(TORCHRUN.local_rank, "")
    # Slurm's number counts only if each rank is a task. Ranks that one task started all inherit it.
    if not text and os.environ.get(SRUN.world_size) == str(world_size):
        text = os.environ.get(SRUN.local_rank, "")
    return int(text) if text.isdecimal() else None


def with_names(job: Job, environment: Environment = os.environ) -> Job:
    """Fills in `job.names`, from the scheduler and from the launcher that started all the ranks.

    A launcher that started only some of the ranks, such as one srun of several, adds no name.
    """
    env = _stripped(environment)
    known = _naming_variables(env)
    names = {name: known[name] for name in SCHEDULER_VARIABLES if name in known}
    own = str(job.rank), str(job.world_size)
    for launcher, variables in _LAUNCH_NAMES.items():
        started_all = (env.get(launcher.rank), env.get(launcher.world_size)) == own
        # Ranks that meet in torchrun's own store are a subset of those that it started.
        is_subset = launcher is TORCHRUN and env.get("MASTER_PORT") == str(job.port)
        launch = {name: known[name] for name in variables if name in known}
        if launch and (started_all or is_subset):
            return replace(job, names=launch | names)
    return replace(job, names=names)


def _naming_variables(env: Environment) -> dict[str, str]:
    """The environment, without values that identify no job, and with the derived names added."""
    known = dict(env)
    if env.get("TORCHELASTIC_RUN_ID") == "none":  # torchrun's default
        del known["TORCHELASTIC_RUN_ID"]
    if "SGE_TASK_ID" not in env:  # Outside Grid Engine, JOB_ID could be anything.
        known.pop("JOB_ID", None)
    if job := env.get("SLURM_JOB_ID", env.get("SLURM_JOBID")):
        # Each component of a heterogeneous job has an id of its own, so all use the first one's.
        components = [env[name] for name in env if name.startswith("SLURM_JOB_ID_HET_GROUP_")]
        leader = env.get("SLURM_JOB_ID_HET_GROUP_0", job) if job in components else job
        known["SLURM_JOB_ID"] = leader
        if "SLURM_STEP_ID" in env:
            restarts = env.get("SLURM_RESTART_COUNT", "0")
            known["Slurm step"] = f"{leader}.{env['SLURM_STEP_ID']}, restart {restarts}"
    if "RAY_JOB_ID" in env or "RAY_RAYLET_PID" in env:
        # The nodes of one Ray cluster may have been started by different jobs of a scheduler.
        for name in {*SCHEDULER_VARIABLES, "Slurm step"} - {"RAY_JOB_ID"}:
            known.pop(name, None)
    if env.get("RAY_JOB_ID") == "ffffffff":  # Ray started this worker before it had a job for it.
        del known["RAY_JOB_ID"]
    if "PMI_FD" in env and (mpiexec := _mpiexec_address(env["PMI_FD"])):
        known["mpiexec"] = mpiexec
    return known


def _mpiexec_address(descriptor: str) -> str | None:
    """Finds mpiexec's host and port in the command line of the proxy at the other end of PMI_FD.

    They stand in for a name, because MPICH's launcher, Hydra, puts none in the environment.
    """
    with suppress(OSError, ValueError, IndexError):
        with socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            proxy = struct.unpack("i", pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
        words = os.fsdecode(Path(f"/proc/{proxy}/cmdline").read_bytes()).split("\0")
        return words[words.index("--control-port") + 1]
    return None


def _torchrun_job(env: Environment) -> Job:
    rank, size, local_rank = _read_rank(env, TORCHRUN)
    port = _master_port(env)
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return Job(rank, size, local_rank, _master_address(env, size), port)
    key = f"torchrun {env.get('TORCHELASTIC_RUN_ID')} {port}"
    if env.get("LOCAL_WORLD_SIZE") == str(size):
        key += f" {env.get('TORCHELASTIC_RESTART_COUNT')}"
        return Job(rank, size, local_rank, None, port, key)
    return Job(rank, size, local_rank, _master_address(env, size), port, key, port_has_store=True)


def _mpirun_job(env: Environment) -> Job:
    rank, size, local_rank = _read_rank(env, MPIRUN)
    key = f"mpirun {env.get('PMIX_NAMESPACE') or env.get('OMPI_MCA_ess_base_jobid')}"
    if "MASTER_ADDR" not in env and env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):
        return Job(rank, size, local_rank, None, key=key)
    address = _master_address(env, size, "add `-x MASTER_ADDR=<that host>` to mpirun")
    return Job(rank, size, local_rank, address, _master_port(env), key)


def _mpiexec_job(env: Environment) -> Job:
    rank, size, local_rank = _read_rank(env, MPIEXEC)
    if "MASTER_ADDR" not in env and env.get("MPI_LOCALNRANKS") == str(size):
        return Job(rank, size, local_rank, "127.0.0.1", _master_port(env))
    address = _master_address(env, size, "add `-genv MASTER_ADDR <that host>` to mpiexec")
    return Job(rank, size, local_rank, address, _master_port(env))


def _srun_job(env: Environment) -> Job:
    srun = SRUN if SRUN.world_size in env else SRUN._replace(world_size="SLURM_NTASKS")
    rank, size, local_rank = _read_rank(env, srun)
    key = f"srun {env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    if "MASTER_ADDR" not in env and env.get("SLURM_STEP_NUM_NODES") == "1":
        return Job(rank, size, local_rank, None, key=key)
    port = _master_port(env, _STEP_PORTS[zlib.crc32(key.encode()) % len(_STEP_PORTS)])
    first, *others = [env["MASTER_ADDR"]] if "MASTER_ADDR" in env else _hosts_of_task_0(env)
    return Job(rank, size, local_rank, first, port, key, other_hosts=tuple(others))


def _hosts_of_task_0(env: Environment) -> list[str]:
    """The hosts where task 0 may be, the likeliest first. Slurm does not tell the other tasks."""
    node_list = env["SLURM_STEP_NODELIST"]
    if not (hosts := expand_node_list(node_list)):
        raise SettingError(
            f"SLURM_STEP_NODELIST={node_list!r} is no node list; set MASTER_ADDR to rank 0's host"
        )
    arbitrary = "arbitrary" in env.get("SLURM_DISTRIBUTION", "") or "SLURM_HOSTFILE" in env
    if not arbitrary and "SLURM_HET_SIZE" not in env:
        return hosts[:1]
    # The file is only a hint: --nodelist overrides it, and it may have changed, or be elsewhere.
    with suppress(KeyError, OSError):
        text = Path(env["SLURM_HOSTFILE"]).read_text("utf-8-sig", "replace")
        entry = _NODES.search(re.sub(r"#.*", "", text))
        named = expand_node_list(entry[0])[:1] if entry else []
        hosts.sort(key=lambda host: host not in named)
    return hosts


def expand_node_list(node_list: str) -> list[str]:
    """The hosts in a Slurm list such as "rack[1-2]n[001,007-015],login"; [] if it is malformed."""
    try:
        return [] if _NODES.sub("", node_list).strip(",") else hostlists.expand(node_list)
    except ValueError:
        return []


def _stripped(environment: Environment) -> Environment:
    return {name: value.strip() for name, value in environment.items() if value.strip()}


def _read_rank(env: Environment, launcher: Launcher) -> tuple[int, int, int | None]:
    """Returns the rank, the world size, and the local rank if that is set."""
    rank, size, local_rank = launcher
    if size not in env or rank not in env:
        raise SettingError(f"{rank} and {size} must both be set: to this rank, and to how many")
    world_size = _integer(env, size, 1, WORLD_SIZE_MAX)
    local = _integer(env, local_rank, 0, WORLD_SIZE_MAX) if local_rank in env else None
    return _integer(env, rank, 0, world_size - 1), world_size, local


def _master_address(env: Environment, size: int, fix: str = "set it on every rank") -> str | None:
    if size > 1 and "MASTER_ADDR" not in env:
        raise SettingError(f"MASTER_ADDR must name the host of rank 0: {fix}")
    return env.get("MASTER_ADDR")


def _master_port(env: Environment, default: int = DEFAULT_PORT) -> int:
    return _integer(env, "MASTER_PORT", 1, 65535) if "MASTER_PORT" in env else default


def _integer(env: Environment, name: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", env[name]) or not least <= int(env[name]) <= most:
        raise SettingError(f"{name}={env[name]!r} must be an integer from {least} to {most}")
    return int(env[name])
