"""Ranks that are late, disagree or die. Each function runs on three ranks."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import uccl_py
from frameworks.torch_calls import BITWISE
from frameworks.torch_job import GROUP_TIMEOUT, OURS

BRIEF = timedelta(seconds=0.2)


def group_with_brief_timeout():
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    group.set_timeout(BRIEF)
    return group


def late_and_disagreeing(store):
    rank = dist.get_rank()
    # A wait's own timeout leaves the call running.
    if rank == 0:
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"within 0\.2 s"):
            work.wait(BRIEF)
        assert not work.is_completed()
        store.set("waited", "")
        work.wait()
    else:
        store.wait(["waited"])
        dist.all_reduce(total := torch.ones(1))
    assert total == 3

    # The group's timeout fails it everywhere, whether a rank waits on the work or on a future.
    for call in [
        lambda group: dist.all_reduce(torch.ones(1), group=group),
        lambda group: (
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
        ),
        lambda group: dist.all_reduce(torch.ones(1).to_sparse(), group=group),
        lambda group: dist.recv(torch.ones(1), group=group),
    ]:
        group = group_with_brief_timeout()
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="did not finish within the timeout"):
                call(group)
        dist.barrier()
        group.set_timeout(GROUP_TIMEOUT)
        with pytest.raises(dist.DistBackendError, match=r"rank 0 .* did not finish"):
            dist.barrier(group)

    # A rank that leaves in good order does not fail a receive that another can still satisfy.
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    work = dist.irecv(total, group=group) if rank == 0 else None
    dist.barrier()
    if rank == 1:
        dist.destroy_process_group(group)
    dist.barrier()
    if rank == 2:
        dist.send(torch.zeros(1), 0, group)
    elif rank == 0:
        assert (work.get_future().wait(), work.source_rank()) == ([0], 2)

    group = dist.new_group(timeout=GROUP_TIMEOUT)
    with pytest.raises(dist.DistBackendError) as caught:
        dist.all_reduce(torch.ones(1 + rank), group=group)
    assert isinstance(caught.value.__cause__, uccl_py.MismatchError)
    return True


def leaving_once_received(store):
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    if dist.get_rank() == 0:
        isend = group.communicator.isend

        def then_lose_the_cpu(*arguments):
            work = isend(*arguments)
            store.wait(["1 has left"])
            return work

        group.communicator.isend = then_lose_the_cpu
        dist.send(torch.ones(1), 1, group)
    elif dist.get_rank() == 1:
        dist.recv(message := torch.zeros(1), 0, group)
        dist.destroy_process_group(group)
        store.set("1 has left", "")
        assert message == 1
    return True


def leaving_without_waiting(store):
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    total = torch.ones(1000)
    if dist.get_rank() == 0:
        store.wait(["1 is leaving", "2 is leaving"])
        time.sleep(BRIEF.total_seconds())
        dist.all_reduce(total, group=group)
    else:
        dist.all_reduce(total, group=group, async_op=True)
        store.set(f"{dist.get_rank()} is leaving", "")
    dist.destroy_process_group(group)
    assert (total == 3).all()

    # One that the others never call does not keep it for ever.
    group = group_with_brief_timeout()
    if dist.get_rank() == 0:
        work = dist.all_reduce(total, group=group, async_op=True)
        dist.destroy_process_group(group)
        assert "closed" in str(work.exception())
    return True


def killed_among_groups(store):
    rank, descriptors = dist.get_rank(), len(os.listdir("/proc/self/fd"))
    dist.destroy_process_group(dist.new_group())
    survivors, doomed = dist.new_group([0, 1]), dist.new_group([1, 2])
    assert len(os.listdir("/proc/self/fd")) == descriptors, "the groups share their lifelines"
    dist.barrier()
    if rank == 2:
        store.wait(["0 is ready", "1 is ready"])
        os.kill(os.getpid(), signal.SIGKILL)
    store.set(f"{rank} is ready", "")
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 failed.*was killed"):
            dist.barrier(doomed)
    dist.all_reduce(total := torch.ones(1), group=survivors)
    dist.destroy_process_group()
    return total.item() == 2


def killed_in_training(store):
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
    dist.barrier()
    if rank == 2:
        store.wait(["0 is ready", "1 is ready"])
        os.kill(os.getpid(), signal.SIGKILL)
    store.set(f"{rank} is ready", "")
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="rank 2"):
        model(torch.ones(8)).sum().backward()
    waited = time.monotonic() - start

    # The same store, with the keys of each earlier group still in it, and of failed attempts.
    for early in range(2):
        dist.destroy_process_group()
        if rank == early:
            with pytest.raises(dist.DistBackendError, match=f"rank {1 - rank} did not join"):
                dist.init_process_group(OURS, store=store, rank=rank, world_size=2, timeout=BRIEF)
            dist.distributed_c10d._world.group_count = 0  # as in a process that was restarted
            store.set(f"{early} gave up", "")
        store.wait([f"{early} gave up"])
        dist.init_process_group(OURS, store=store, rank=rank, world_size=2, timeout=GROUP_TIMEOUT)
        dist.all_reduce(total := torch.tensor([1 + rank]))
        assert total == 3
    return waited


def differing_in_type(store):
    def calls(tensor, op, group):
        parts = list(tensor.repeat(3).chunk(3))
        return [
            lambda: dist.reduce(tensor, 0, op, group),
            lambda: dist.reduce_scatter(tensor, parts, op, group),
            lambda: group.allreduce([tensor], op).wait(),
            lambda: group.broadcast([tensor]).wait(),
            lambda: group.allgather([parts], [tensor]).wait(),
            lambda: group.alltoall(parts, parts).wait(),
        ]

    # The bytes of each pair are equally many.
    for usual, odd, op in [
        (torch.ones(4), torch.ones(4).int(), dist.ReduceOp.SUM),
        (torch.ones(4).byte(), torch.ones(4).bool(), dist.ReduceOp.MAX),
        (torch.ones(4).byte(), torch.ones(4).char(), dist.ReduceOp.BXOR),
        (torch.ones(4), torch.ones(2).cfloat(), dist.ReduceOp.SUM),
    ]:
        for index in range(len(calls(usual, op, None))):
            group = dist.new_group(timeout=GROUP_TIMEOUT)
            dist.barrier()  # A failure would also reach a rank that is still making the group.
            call = calls(odd if dist.get_rank() == 1 else usual, op, group)[index]
            with pytest.raises(dist.DistBackendError) as caught:
                call()
            assert isinstance(caught.value.__cause__, uccl_py.MismatchError)

    group, op = dist.new_group(timeout=GROUP_TIMEOUT), BITWISE[dist.get_rank()]
    with pytest.raises(dist.DistBackendError, match="int32 for B"):
        dist.all_reduce(torch.ones(1).int(), op, group)
    return True


def leaving_with_a_send_unfinished(store):
    """Rank 0 has heard of rank 1's message when that rank gives up on it."""
    rank, group, message = (
        dist.get_rank(),
        dist.new_group(timeout=GROUP_TIMEOUT),
        torch.zeros(1 << 18),
    )
    for turn in range(2):
        if rank == 0:
            work = dist.irecv(message, group=group)
        dist.barrier()
        if rank == 0:
            assert work.wait()
            assert work.source_rank() == 2
            assert (message == 1 + turn).all()
        elif rank == 2:
            dist.send(message + 1 + turn, 0, group)
        dist.barrier()
        if turn == 0:
            if rank == 1:
                dist.isend(message, 0, group)
            dist.barrier(group)
            if rank == 1:
                dist.destroy_process_group(group)
            dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="closed its communicator"):
            dist.recv(message, group=group)
    elif rank == 2:
        dist.destroy_process_group(group)
    return True


def leaving_without_a_flow(store):
    """On six ranks, of which 0 and 3 have no flow between them."""
    rank, message = dist.get_rank(), torch.zeros(1)
    if rank == 3:
        dist.destroy_process_group()
        store.set("3 has left", "")
        os._exit(0)
    store.wait(["3 has left"])
    if rank == 0:
        assert {dist.recv(message) for _ in range(4)} == {1, 2, 4, 5}
        store.set("0 has all", "")
    else:
        dist.send(message, 0)
    store.wait(["0 has all"])
    dist.destroy_process_group()
    return True


def interrupted_in_a_message(store):
    """Rank 0 gets Ctrl-C just after it has posted a tensor."""
    rank = dist.get_rank()
    for call, name in (dist.isend, "isend"), (dist.irecv, "irecv"):
        group = dist.new_group(timeout=GROUP_TIMEOUT / 3)
        dist.barrier()
        if rank == 0:
            post = getattr(group.communicator, name)

            def interrupted(*arguments, post=post):
                post(*arguments)
                raise KeyboardInterrupt

            setattr(group.communicator, name, interrupted)
            with pytest.raises(KeyboardInterrupt):
                call(torch.ones(1), 1, group)
        elif rank == 1:
            with pytest.raises(dist.DistBackendError, match=r"rank 0 .* interrupted in a send"):
                dist.recv(torch.ones(1), group=group)
        dist.barrier()
    return True
