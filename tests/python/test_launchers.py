import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, children, reserved_port
from uccl_bench.launch import is_rank
from uccl_py._bootstrap.launchers import detect_job, expand_node_list

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is absent")

SLURM = {
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
PLAIN = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "head"}

SCRIPT = """
import os, sys
import numpy as np
import uccl_py

if "store" in sys.argv:
    import torch.distributed
    torch.distributed.init_process_group("gloo")
for turn in range(2):
    with uccl_py.Communicator.from_env(timeout=120) as comm:
        total = comm.all_reduce(np.array([comm.rank + 1]))
        comm.barrier()
        if "crash" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
os.write(1, f"{comm.rank}/{comm.world_size}={total[0]}\\n".encode())
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "rank.py").write_text(SCRIPT)
    return tmp_path / "rank.py"


@contextmanager
def started(command):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def launch(*commands):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in commands]
        output = "".join(process.communicate(timeout=3 * TIMEOUT)[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * len(commands)
    return sorted(word for word in output.split() if "=" in word)


def torchrun(port, *arguments):
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *address, *arguments]


@needs_torch
def test_torchrun__one_host_with_a_restart(script):
    with reserved_port() as port:
        command = torchrun(port, "--nproc-per-node=3", "--max-restarts=1", script, "crash")
        assert launch(command) == ["0/3=6", "1/3=6", "2/3=6"]


@needs_torch
def test_torchrun__two_agents_meet_through_the_store(script):
    with reserved_port() as port:
        commands = [torchrun(port, "--nnodes=2", f"--node-rank={n}", script) for n in range(2)]
        assert launch(*commands) == ["0/2=3", "1/2=3"]


@needs_torch
def test_plain_variables__beside_a_torch_process_group(script):
    with reserved_port() as port:
        shared = ["WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"]
        shared += ["GLOO_SOCKET_IFNAME=lo", sys.executable, script, "store"]
        assert launch(*(["env", f"RANK={n}", *shared] for n in range(2))) == ["0/2=3", "1/2=3"]


@pytest.mark.skipif(not shutil.which("orterun"), reason="Open MPI 4 is absent")
def test_mpirun__one_host_with_nothing_set(script):
    command = ["orterun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 3]
    command += ["--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"]
    assert launch([*command, sys.executable, script]) == ["0/3=6", "1/3=6", "2/3=6"]


@pytest.mark.parametrize(
    "variables",
    [
        "RANK={rank} WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={port}",
        "PMI_RANK={rank} PMI_SIZE=3 MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=3 MASTER_PORT={port}",
        "SLURM_PROCID={rank} SLURM_NTASKS=3 SLURM_STEP_NODELIST=127.0.0.[1-3] MASTER_PORT={port}",
        "SLURM_PROCID={rank} SLURM_NTASKS=3 SLURM_STEP_NODELIST=n1 SLURM_STEP_NUM_NODES=1 "
        "SLURM_JOB_ID={port}",
    ],
    ids=["plain", "mpich", "srun", "srun-one-node"],
)
def test_from_env__by_variables(variables):
    def main(rank):
        os.environ.update(v.split("=") for v in variables.format(rank=rank, port=port).split())
        with uccl_py.Communicator.from_env(timeout=TIMEOUT) as comm:
            return comm.rank, comm.world_size, comm.all_reduce(np.array([rank])).item()

    with reserved_port() as port, children(main, range(3)) as ranks:
        assert [rank.result() for rank in ranks] == [(0, 3, 3), (1, 3, 3), (2, 3, 3)]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SLURM, (5, 8, 1, "gpu07")),
        ({**SLURM, "PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1, "gpu07")),
        ({**SLURM, **OPEN_MPI, "MASTER_ADDR": "head"}, (1, 4, None, "head")),
        ({**SLURM, **OPEN_MPI, **PLAIN, "LOCAL_RANK": " 0\r"}, (2, 3, 0, "head")),
        ({"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": ""}, (0, 1, None, None)),
    ],
)
def test_detect__innermost_launcher_wins(environment, expected):
    job = detect_job(environment)
    assert (job.rank, job.world_size, job.local_rank, job.address) == expected


def test_detect__slurm_steps_get_different_ports():
    assert detect_job(SLURM).port != detect_job({**SLURM, "SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize(
    ("environment", "text"),
    [
        ({}, "start it with torchrun, mpirun or srun, or set RANK"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "not started as a rank"),
        ({"RANK": "0"}, "RANK and WORLD_SIZE must both be set"),
        ({**PLAIN, "RANK": "3"}, "RANK='3' must be an integer from 0 to 2"),
        ({**PLAIN, "WORLD_SIZE": "two"}, "WORLD_SIZE='two' must be an integer"),
        ({**PLAIN, "MASTER_PORT": "70000"}, "MASTER_PORT='70000' must be"),
        ({**PLAIN, "MASTER_ADDR": ""}, "MASTER_ADDR must name the host of rank 0"),
        ({**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "-x MASTER_ADDR="),
        ({**SLURM, "SLURM_STEP_NODELIST": "gpu[07"}, "is no node list"),
    ],
)
def test_detect__says_what_to_set(environment, text):
    with pytest.raises(uccl_py.SettingError, match=text):
        detect_job(environment)


@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [
        ("node1", "node1"),
        ("a,b[9-10]", "a b9 b10"),
        ("node[001,009-010],login", "node001 node009 node010 login"),
        ("r[2-3]-n[08-09].example", "r2-n08.example r2-n09.example r3-n08.example r3-n09.example"),
    ],
)
def test_expand_node_list(nodes, hosts):
    assert expand_node_list(nodes) == hosts.split()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("gpu08\ngpu07\n", "gpu08"),
        ("\ufeff# gpu07 is slow\r\n\r\ngpu08*4,gpu07*4\r\n", "gpu08"),
        ("gpu[08,07]", "gpu08"),
        ("a-node-of-another-step\ngpu08", "gpu07"),
        (None, "gpu07"),
    ],
)
def test_detect__slurms_host_file_says_where_to_look_first(text, first, tmp_path):
    if text:
        (tmp_path / "hosts").write_text(text)
    job = detect_job({**SLURM, "SLURM_HOSTFILE": str(tmp_path / "hosts")})
    assert job.address == first
    assert sorted([job.address, *job.other_hosts]) == ["gpu07", "gpu08"]


def test_srun__rank_0_is_found_past_another_jobs_and_more_nodes_than_one_batch():
    def main(role):
        job, rank, variables = role
        os.environ.update(SLURM_JOB_ID=job, SLURM_STEP_ID="0", SLURM_PROCID=rank, **variables)
        os.environ.update(SLURM_NTASKS="2", SLURM_STEP_NODELIST="127.0.0.[1-12]")
        os.environ.update(SLURM_DISTRIBUTION="arbitrary", MASTER_PORT=str(port))
        with uccl_py.Communicator.from_env(timeout=TIMEOUT) as comm:
            return comm.all_reduce(np.array([int(job)])).item()

    # Hosts are played by loopback addresses, to which MASTER_ADDR ties each rank 0.
    roles = [("5", "0", {"MASTER_ADDR": "127.0.0.1"}), ("7", "0", {"MASTER_ADDR": "127.0.0.12"})]
    with reserved_port() as port, children(main, [*roles, ("7", "1", {})]) as (other, *ours):
        assert [rank.result() for rank in ours] == [14, 14]
        with Child(main, ("5", "1", {})) as last:
            assert [other.result(), last.result()] == [10, 10]


@pytest.mark.parametrize(
    ("variables", "np", "expected"),
    [
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=45000", None, False),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=45000 PMI_RANK=0 PMI_SIZE=1", None, False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=4294967290", None, False),
        ("SLURM_STEP_NUM_TASKS=1", 2, False),
        ("SLURM_STEP_NUM_TASKS=1", None, True),
        ("SLURM_STEP_NUM_TASKS=4", 2, True),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=45000", 2, False),  # under setsid, in such a shell
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=45000", None, True),  # srun, from such a shell
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=45000 RANK=0 WORLD_SIZE=2", 2, True),
    ],
)
def test_is_rank__under_slurm(variables, np, expected):
    def main():
        os.setsid()
        os.environ.update(SLURM_PROCID="0", SLURM_STEP_NODELIST="n1")
        os.environ.update(each.split("=") for each in variables.split())
        return is_rank(np)

    with Child(main) as child:
        assert child.result() is expected


def test_is_rank__a_task_on_a_terminal_is_one_but_its_shells_jobs_are_not():
    def shell_job():
        os.setpgid(0, 0)
        return is_rank()

    def task():
        os.setsid()
        os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
        os.environ.update(SLURM, SLURM_STEP_NUM_TASKS="8", SLURM_PTY_PORT="45000")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with Child(shell_job) as job:
            return is_rank(), job.result()

    with Child(task) as child:
        assert child.result() == (True, False)
