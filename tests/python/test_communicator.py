import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, children, fork, reserved_port, run_job


def test_stats__are_plain_data_with_ranks():
    def body(comm):
        comm.all_reduce(np.ones(3 << 17), algorithm="ring")  # too large to go both ways
        stats = json.dumps(comm.stats())
        comm.barrier()
        return stats

    for rank, stats in enumerate(map(json.loads, run_job(body, 3, wire="udp"))):
        identity = [stats[key] for key in ("rank", "world_size", "wire", "device")]
        assert identity == [rank, 3, "udp", "lo"]
        following = {peer["rank"]: peer for peer in stats["peers"]}[(rank + 1) % 3]
        # Beside the data go two signatures: the opening barrier's, and one with an element type.
        assert following["bytes_sent"] == 8 * (4 << 17) + 40 + 104
        assert sum(path["chunks"] for path in following["paths"]) >= following["chunks_sent"] > 0


def test_communicators__in_sequence_and_side_by_side_on_one_port():
    def main(rank):
        first = uccl_py.Communicator(rank, 3, port=port)
        for turn in range(5):
            with uccl_py.Communicator(rank, 3, port=port) as comm:
                assert comm.all_reduce(np.array([turn])) == 3 * turn
                assert first.all_reduce(np.array([rank])) == 3
        first.close()

    with reserved_port() as port, children(main, range(3)) as ranks:
        assert [rank.result() for rank in ranks] == [None] * 3


def test_communicator__can_be_made_again_after_a_failure():
    joined = fork.Barrier(2)

    def main(rank):
        with uccl_py.Communicator(rank, 2, port=port) as broken:
            joined.wait(TIMEOUT)
            with pytest.raises(uccl_py.MismatchError):
                broken.all_reduce(np.ones(rank + 1))
            with uccl_py.Communicator(rank, 2, port=port) as comm:
                return comm.all_reduce(np.ones(1)).item()

    with reserved_port() as port, children(main, range(2)) as ranks:
        assert [rank.result() for rank in ranks] == [2, 2]


def test_ranks__may_be_threads_of_one_process():
    def main(rank):
        with uccl_py.Communicator(rank, 3, port=port, timeout=TIMEOUT) as comm:
            return set(comm.all_reduce(np.full(100_000, rank + 1)))

    with reserved_port() as port, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(main, range(3))) == [{6}] * 3


def test_second_thread__may_close():
    finished = fork.Event()

    def body(comm):
        if comm.rank == 1:
            assert finished.wait(TIMEOUT)
            return
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(comm.barrier) for _ in range(2)]
            time.sleep(0.1)
            comm.close()
            kinds = {type(call.exception(TIMEOUT)) for call in calls}
        finished.set()
        assert kinds == {uccl_py.ClosedError}
        with pytest.raises(uccl_py.ClosedError, match="communicator is closed"):
            comm.all_reduce(np.ones(1))

    run_job(body, 2)


def test_fork__as_a_data_loader_does_leaves_the_job_running():
    def worker(comm, work):
        for call in (comm.barrier, work.wait):
            with pytest.raises(uccl_py.UsageError, match="forked"):
                call()
        comm.close()
        with pytest.raises(uccl_py.ClosedError):
            work.wait()

    def body(comm):
        with Child(worker, comm, comm.ibarrier()) as child:
            child.result()
        return comm.all_reduce(np.ones(1)).item()

    assert run_job(body, 2) == [2, 2]
