"""A simulation that cannot fit in memory is refused before anything is built."""

import pickle
import subprocess
import sys

import pytest

from bench.command import bench
from sim.simulated import built_in, scenario
from uccl_bench import machine
from uccl_bench.errors import UsageError
from uccl_bench.sim import memory

WIDE = {"hosts": 16384, "leaves": 128, "spines": 8}


@pytest.mark.parametrize(
    ("workload", "topology", "transport"),
    [
        ({"pattern": "alltoall", "size": "1M"}, WIDE, "nccl-1qp"),
        ({"pattern": "allreduce", "size": "1M"}, WIDE, "uccl-py"),
        ({"pattern": "allreduce", "size": 2**44}, {}, "uccl-py-plugin"),
        ({"pattern": "allreduce", "size": 2**44}, {}, "uccl-py"),
        ({"pattern": "broadcast", "size": 2**44}, {}, "nccl-4qp"),
        ({"pattern": "incast", "size": "1G", "receivers": 10_000}, WIDE, "uccl-py"),
    ],
)
def test_too_many_pairs_or_steps(monkeypatch, workload, topology, transport):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 64 << 30)
    with pytest.raises(UsageError, match=r"GiB of memory, but 64\.0 is available; lower --hosts"):
        memory.runs_at_once(scenario(workload, **topology), [transport], None, 1)


def test_runs_share_what_there_is(monkeypatch):
    small = built_in("permutation")
    monkeypatch.setattr(machine, "memory_bytes", lambda: memory.needed(small, "uccl-py") + 1)
    assert memory.runs_at_once(small, ["uccl-py", "nccl-1qp"], None, 10) == 1
    assert memory.runs_at_once(small, ["uccl-py"], 4, 1) == 4
    with pytest.raises(UsageError, match="lower --jobs to 1"):
        memory.runs_at_once(small, ["uccl-py"], 2, 10)


def test_the_command_heeds_ulimit():
    limited = ("sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh")
    done = bench("sim", "alltoall", "--hosts", 1024, status=2, prefix=limited)
    assert "GiB of memory" in done.stderr


def test_the_estimate_is_near_what_a_run_takes():
    wide = scenario({"pattern": "alltoall", "size": "96K"}, hosts=96, leaves=8)
    script = (
        "import pickle, sys; from uccl_bench.sim.run import simulate; "
        "simulate(pickle.load(sys.stdin.buffer), 'uccl-py', 1); "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    kib = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(wide))
    assert memory.needed(wide, "uccl-py") == pytest.approx(int(kib) << 10, rel=0.3)
