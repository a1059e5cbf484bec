"""Reads a job from the variables that its launcher sets."""

import os
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from uccl_py._bootstrap.identity import Environment, job_names
from uccl_py._bootstrap.job import DEFAULT_PORT, WORLD_SIZE_MAX, Job
from uccl_py._errors import SettingError

_NODES = re.compile(r"(?:[\w.:-]|\[\d{1,7}(?:-\d{1,7})?(?:,\d{1,7}(?:-\d{1,7})?)*\])+")


def detect(environment: Environment = os.environ) -> Job:
    """The innermost launcher wins: torchrun and mpirun are often started by Slurm."""
    env = _stripped(environment)
    if "RANK" in env:
        job = _torchrun_or_plain(env)
    elif "OMPI_COMM_WORLD_RANK" in env:
        job = _open_mpi(env)
    elif started_by_mpiexec(env):
        job = _mpich(env)
    elif "SLURM_STEP_NODELIST" in env:
        job = _srun(env)
    else:
        raise SettingError(
            "this process was not started as a rank: start it with torchrun, mpirun or srun, or "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )
    return with_names(replace(job, port_is_default="MASTER_PORT" not in env), env)


def started_by_mpiexec(env: Environment) -> bool:
    """srun's own PMI sets PMI_RANK too."""
    return "PMI_RANK" in env and ("MPI_LOCALRANKID" in env or "SLURM_STEP_NODELIST" not in env)


def with_names(job: Job, environment: Environment = os.environ) -> Job:
    """Adds what launchers and schedulers call this process's job."""
    names = job_names(_stripped(environment), job.rank, job.world_size, job.port)
    return replace(job, names=names)


def hosts_in(node_list: str) -> list[str]:
    """The names in a compressed Slurm list, such as "rack[1-2]n[001,007-015],login"; or none."""
    if _NODES.sub("", node_list).strip(","):
        return []
    hosts: list[str] = []
    for pattern in _NODES.findall(node_list):
        parts = re.split(r"[][]", pattern)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    ends = [each.split("-") for each in ranges.split(",")]
    return [
        str(number).zfill(len(each[0]))
        for each in ends
        for number in range(int(each[0]), int(each[-1]) + 1)
    ]


def _stripped(environment: Environment) -> Environment:
    return {name: value.strip() for name, value in environment.items() if value.strip()}


def _torchrun_or_plain(env: Environment) -> Job:
    identity = _identity(env, "RANK", "WORLD_SIZE", "LOCAL_RANK")
    size, port = identity[1], _port(env)
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        key = f"torchrun {env.get('TORCHELASTIC_RUN_ID')} {port}"
        if env.get("LOCAL_WORLD_SIZE") == str(size):
            return Job(*identity, None, port, f"{key} {env.get('TORCHELASTIC_RESTART_COUNT')}")
        return Job(*identity, _address(env, size), port, key, port_has_store=True)
    return Job(*identity, _address(env, size), port)


def _open_mpi(env: Environment) -> Job:
    prefix = "OMPI_COMM_WORLD_"
    identity = _identity(env, f"{prefix}RANK", f"{prefix}SIZE", f"{prefix}LOCAL_RANK")
    size = identity[1]
    key = f"mpirun {env.get('PMIX_NAMESPACE') or env.get('OMPI_MCA_ess_base_jobid')}"
    if "MASTER_ADDR" not in env and env.get(f"{prefix}LOCAL_SIZE") == str(size):
        return Job(*identity, None, key=key)
    advice = "add `-x MASTER_ADDR=<that host>` to mpirun"
    return Job(*identity, _address(env, size, advice), _port(env), key)


def _mpich(env: Environment) -> Job:
    identity = _identity(env, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    size = identity[1]
    if "MASTER_ADDR" not in env and env.get("MPI_LOCALNRANKS") == str(size):
        return Job(*identity, "127.0.0.1", _port(env))
    advice = "add `-genv MASTER_ADDR <that host>` to mpiexec"
    return Job(*identity, _address(env, size, advice), _port(env))


def _srun(env: Environment) -> Job:
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    identity = _identity(env, "SLURM_PROCID", tasks, "SLURM_LOCALID")
    key = f"srun {env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    if "MASTER_ADDR" not in env and env.get("SLURM_STEP_NUM_NODES") == "1":
        return Job(*identity, None, key=key)
    # Steps that share a node need different ports, below those the kernel hands out.
    port = _port(env, 20000 + zlib.crc32(key.encode()) % 9000)
    first, *others = [env["MASTER_ADDR"]] if "MASTER_ADDR" in env else _hosts_of_task_0(env)
    return Job(*identity, first, port, key, other_hosts=tuple(others))


def _hosts_of_task_0(env: Environment) -> list[str]:
    """Where it may be, the likeliest first. Slurm does not tell the other tasks."""
    node_list = env["SLURM_STEP_NODELIST"]
    if not (hosts := hosts_in(node_list)):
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
        named = hosts_in(entry[0])[:1] if entry else []
        hosts.sort(key=lambda host: host not in named)
    return hosts


def _identity(
    env: Environment, rank: str, size: str, local_rank: str
) -> tuple[int, int, int | None]:
    if size not in env or rank not in env:
        raise SettingError(f"{rank} and {size} must both be set: to this rank, and to how many")
    world_size = _integer(env, size, 1, WORLD_SIZE_MAX)
    local = _integer(env, local_rank, 0, WORLD_SIZE_MAX) if local_rank in env else None
    return _integer(env, rank, 0, world_size - 1), world_size, local


def _address(env: Environment, size: int, advice: str = "set it on every rank") -> str | None:
    if size > 1 and "MASTER_ADDR" not in env:
        raise SettingError(f"MASTER_ADDR must name the host of rank 0: {advice}")
    return env.get("MASTER_ADDR")


def _port(env: Environment, default: int = DEFAULT_PORT) -> int:
    return _integer(env, "MASTER_PORT", 1, 65535) if "MASTER_PORT" in env else default


def _integer(env: Environment, name: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", env[name]) or not least <= int(env[name]) <= most:
        raise SettingError(f"{name}={env[name]!r} must be an integer from {least} to {most}")
    return int(env[name])
