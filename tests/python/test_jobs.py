"""Ranks of different jobs, or releases, never join; ranks of one job do, however they started."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, children, eventually, reserved_port
from support.stores import FolderStore, TorchLikeStore
from uccl_py import RendezvousError
from uccl_py._bootstrap import rendezvous, socket_rendezvous
from uccl_py._bootstrap.job import Identity, Job
from uccl_py._bootstrap.launchers import detect_job, with_names

PLAIN = "RANK={r} WORLD_SIZE=2 MASTER_ADDR=head "
STEP = "SLURM_PROCID={r} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[1-2] SLURM_JOB_ID=7 "
HALF_STEP = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7 "
MPIRUN = "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=head "
HYDRA = "PMI_RANK={r} PMI_SIZE=2 MASTER_ADDR=head "
TORCHRUN = PLAIN + "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID="
COMPONENTS = "SLURM_JOB_ID_HET_GROUP_0=1 SLURM_JOB_ID_HET_GROUP_1=2 "


def variables(text, rank=0):
    return dict(each.split("=") for each in text.format(r=rank).split())


def difference(root, member):
    jobs = detect_job(variables(root, 0)), detect_job(variables(member, 1))
    first, second = (Identity("1", "", job.key, job.names) for job in jobs)
    return first.difference(second)


@pytest.mark.parametrize(
    "launch",
    [
        PLAIN + "SLURM_JOB_ID=",
        PLAIN + "SLURM_JOBID=",
        PLAIN + "SLURM_ARRAY_JOB_ID=1 SLURM_JOB_ID=",
        PLAIN + "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=",
        PLAIN + COMPONENTS + "SLURM_JOB_ID=3",  # submitted from within a heterogeneous job
        PLAIN + "PBS_JOBID=",
        PLAIN + "LSB_JOBID=",
        PLAIN + "LSB_JOBID=7 LSB_JOBINDEX=",
        PLAIN + "SGE_TASK_ID=undefined JOB_ID=",
        PLAIN + "RAY_JOB_ID=",
        PLAIN + "TORCHELASTIC_RUN_ID=",
        PLAIN + STEP + "SLURM_STEP_ID=",
        PLAIN + MPIRUN + "SLURM_JOB_ID=7 PMIX_NAMESPACE=",
        TORCHRUN,
        TORCHRUN + "none SLURM_JOB_ID=",
        STEP + "SLURM_STEP_ID=",
        STEP + "SLURM_STEP_ID=0 SLURM_RESTART_COUNT=",
        MPIRUN + "PMIX_NAMESPACE=",
        MPIRUN + "PMIX_NAMESPACE=7 OMPI_MCA_orte_precondition_transports=",
        HYDRA + "I_MPI_HYDRA_UUID=",
        HYDRA + "PBS_JOBID=",
    ],
)
def test_names__tell_two_jobs_apart(launch):
    assert difference(launch + "1", launch + "1") is None
    assert difference(launch + "1", launch + "2") is not None


@pytest.mark.parametrize(
    ("root", "member"),
    [
        (PLAIN + "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", PLAIN),
        (PLAIN + "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", PLAIN + "SLURM_JOB_ID=7"),
        (PLAIN + HALF_STEP + "SLURM_STEP_ID=0", PLAIN + HALF_STEP + "SLURM_STEP_ID=1"),
        (PLAIN + COMPONENTS + "SLURM_JOB_ID=1", PLAIN + COMPONENTS + "SLURM_JOB_ID=2"),
        (TORCHRUN + "run SLURM_JOB_ID=1", TORCHRUN + "run SLURM_JOB_ID=2"),
        (PLAIN + "TORCHELASTIC_RUN_ID=none", PLAIN + "TORCHELASTIC_RUN_ID=run"),
        (PLAIN + "RAY_JOB_ID=1 SLURM_JOB_ID=1", PLAIN + "RAY_RAYLET_PID=9 SLURM_JOB_ID=2"),
        (PLAIN + "RAY_JOB_ID=01000000", PLAIN + "RAY_JOB_ID=ffffffff"),
        (MPIRUN + "PMIX_NAMESPACE=1 LSB_JOBID=1", MPIRUN + "PMIX_NAMESPACE=1 LSB_JOBID=2"),
        (PLAIN + "JOB_ID=1", PLAIN + "JOB_ID=2"),
    ],
    ids=[
        *("ssh", "adopted", "steps", "components", "elastic", "no-run-id", "ray", "ray-prestarted"),
        *("mpi", "other"),
    ],
)
def test_names__do_not_split_one_job(root, member):
    assert difference(root, member) is None


def test_names__tell_two_schedulers_apart():
    found = difference(PLAIN + "SLURM_JOB_ID=1", PLAIN + "PBS_JOBID=1")
    assert found == ("SLURM_JOB_ID '1'", "no value for SLURM_JOB_ID")
    assert difference(PLAIN + "SLURM_JOB_ID=1", PLAIN + "RAY_JOB_ID=1") is None


def test_names__apply_where_the_program_chose_a_host_and_a_port():
    job = with_names(Job(0, 2, None, "head", 23456), {"PBS_JOBID": "1"})
    assert job.names == {"PBS_JOBID": "1"}


def test_names__hydras_is_read_from_its_proxy():
    proxy = """
import os, socket
from uccl_py._bootstrap.launchers import detect_job
ends = socket.socketpair()
print(detect_job({"PMI_RANK": "0", "PMI_SIZE": "1", "PMI_FD": str(ends[0].fileno())}).names)
"""
    output = subprocess.check_output([sys.executable, "-c", proxy, "--control-port", "head:4100"])
    assert b"head:4100" in output


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture(params=["constructor", "from_env", "store", "store-without-prefix"])
def join(request, port, tmp_path):
    """Runs one rank, in a process of its own, by each kind of rendezvous."""

    def main(rank, environment, size, value, release):
        os.environ.update(variables(environment), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        rendezvous.__version__ = release or uccl_py.__version__
        socket_rendezvous._LINGER_SECONDS = 0
        if request.param == "constructor":
            comm = uccl_py.Communicator(rank, size, port=port, timeout=TIMEOUT)
        elif request.param == "from_env":
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            comm = uccl_py.Communicator.from_env(timeout=TIMEOUT)
        else:
            prefix = "first" if request.param == "store" else None
            store = TorchLikeStore(tmp_path)
            comm = uccl_py.Communicator.from_store(
                store, rank, size, prefix=prefix, timeout=TIMEOUT
            )
        with comm:
            return comm.all_reduce(np.array([value])).item()

    with ExitStack() as stack:

        def start(rank, environment="", size=2, value=1, release=None):
            return stack.enter_context(Child(main, rank, environment, size, value, release))

        start.by_store = request.param in ("store", "store-without-prefix")
        yield start


def refusal(rank):
    error = rank.outcome()
    assert isinstance(error, RendezvousError), error
    return str(error)


def test_other_jobs_ranks__are_told_why_and_do_the_job_no_harm(join):
    root = join(0, "SLURM_JOB_ID=1")
    text = refusal(join(1, "SLURM_JOB_ID=2", value=100))
    assert "rank 1 has SLURM_JOB_ID '2', but rank 0 has SLURM_JOB_ID '1'" in text
    assert "rank 1 has world size 3, but rank 0 has 2" in refusal(join(1, size=3))
    assert "runs uccl-py 99" in refusal(join(1, "SLURM_JOB_ID=2", release="99"))
    assert [join(1, "SLURM_JOB_ID=1").result(), root.result()] == [2, 2]


def test_job_id__joins_jobs_on_purpose_and_keeps_others_out(join):
    root = join(0, "SLURM_JOB_ID=1 UCCL_PY_JOB_ID=ours")
    outsider = join(1, "SLURM_JOB_ID=1 UCCL_PY_JOB_ID=theirs", value=100)
    if join.by_store:  # A store has room for both jobs.
        other_root = join(0, "UCCL_PY_JOB_ID=theirs", value=100)
        assert [outsider.result(), other_root.result()] == [200, 200]
    else:
        assert "rank 1 has UCCL_PY_JOB_ID 'theirs'" in refusal(outsider)
        assert "rank 1 has no value for UCCL_PY_JOB_ID" in refusal(join(1, "SLURM_JOB_ID=1"))
    assert [join(1, "SLURM_JOB_ID=2 UCCL_PY_JOB_ID=ours").result(), root.result()] == [2, 2]


def test_releases__differ_within_a_job(join):
    ranks = [join(0, "UCCL_PY_JOB_ID=ours"), join(1, "UCCL_PY_JOB_ID=ours", release="99")]
    for rank in ranks:
        assert f"rank 1 runs uccl-py 99, but rank 0 runs uccl-py {uccl_py.__version__}" in refusal(
            rank
        )


def through(store, rank, job):
    os.environ["SLURM_JOB_ID"] = str(job)
    with uccl_py.Communicator.from_store(store, rank, 2) as comm:
        return comm.all_reduce(np.array([job])).item()


def test_store__another_jobs_rank_0_does_not_disturb_the_first(tmp_path):
    store = TorchLikeStore(tmp_path)
    with Child(through, store, 0, 1) as root:
        store.get("uccl_py/1/1/0")
        with Child(through, store, 0, 100) as outsider:
            assert "this rank 0 has SLURM_JOB_ID '100'" in refusal(outsider)
        with Child(through, store, 1, 1) as member:
            assert [root.result(), member.result()] == [2, 2]


def test_store__another_jobs_rank_0_collects_nothing_even_without_check(tmp_path):
    store = FolderStore(tmp_path)
    with children(lambda rank: through(store, rank, 1), range(2)) as ranks:
        assert [rank.result() for rank in ranks] == [2, 2]
    with Child(through, FolderStore(tmp_path, limit=0.1), 0, 100) as outsider:
        assert "turned away: another job is meeting there" in refusal(outsider)


def hello(port, **fields):
    """Connects as rank 1 of 3."""
    connection = socket.socket()
    eventually(lambda: connection.connect_ex(("127.0.0.1", port)) == 0)
    connection.settimeout(TIMEOUT)
    usual = {"key": "", "rank": 1, "world_size": 3, "local_rank": None, "host": "h", "seconds": 300}
    connection.sendall(json.dumps({**fields, **usual, "address": None}).encode() + b"\n")
    return connection


def test_duplicate_rank__the_one_that_is_known_to_be_ours_stays(port):
    def main(rank):
        os.environ["PBS_JOBID"] = "1"
        with uccl_py.Communicator(rank, 3, port=port, timeout=TIMEOUT) as comm:
            return comm.all_reduce(np.ones(1)).item()

    unnamed = {"uccl-py": 2, "release": uccl_py.__version__, "offered": []}
    with Child(main, 0) as root, hello(port, **unnamed) as early, Child(main, 1) as ours:
        assert b"two processes are rank 1" in early.recv(1000)
        with hello(port, **unnamed) as late:
            assert b"two processes are rank 1" in late.recv(1000)
        with children(main, [2]) as last:
            assert [rank.result() for rank in (root, ours, *last)] == [3, 3, 3]


def test_first_release__is_named_over_tcp_from_either_side(port):
    with Child(uccl_py.Communicator, 0, 3, "127.0.0.1", port), hello(port, **{"uccl-py": 1}) as old:
        assert "rank 1 runs the first release" in json.loads(old.recv(1000))["error"]
    with (
        socket.create_server(("127.0.0.1", port)) as server,
        Child(uccl_py.Communicator, 1, 3, "127.0.0.1", port) as member,
        server.accept()[0] as old,
    ):
        assert json.loads(old.recv(1 << 16))["uccl-py"] != 1
        old.sendall(b'{"uccl-py": 1, "error": "rank 0 meets by version 1"}\n')
        assert "rank 0 runs the first release" in refusal(member)


@pytest.mark.parametrize("old", [0, 1])
def test_first_release__is_named_through_a_store_on_both_sides(old, tmp_path):
    store = TorchLikeStore(tmp_path)
    store.set(f"uccl_py/1/1/{old}", b'{"value": "00"}')
    with pytest.raises(RendezvousError, match=f"rank {old} runs the first release"):
        uccl_py.Communicator.from_store(store, 1 - old, 2)
    assert "the first release" in json.loads(store.get(f"uccl_py/1/1/{1 - old}"))["error"]


def test_version__is_that_of_the_package_and_the_build():
    for name in ("pyproject.toml", "meson.build"):
        text = (Path(__file__).parents[2] / name).read_text()
        assert re.search(r"\bversion\W+([\w.]+)", text)[1] == uccl_py.__version__
