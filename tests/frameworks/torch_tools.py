"""PyTorch's profiler, flight recorder and timeouts. Each function runs on three ranks."""

import gc
import os
import pickle
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.profiler import profile

import uccl_py.torch
from frameworks.torch_failures import BRIEF
from frameworks.torch_job import GROUP_TIMEOUT, OURS
from support.ranks import eventually
from uccl_py.torch import _profiling
from uccl_py.torch._recorder import recorder


def call_each_collective(group=None):
    """Returns their names, in order."""
    rank, one, parts = dist.get_rank(), torch.ones(2, 5), list(torch.ones(3, 2, 5))
    uneven = [torch.ones(1 + each) for each in range(3)]
    dist.all_reduce(one, group=group)
    dist.broadcast(one, 1, group)
    dist.reduce(one, 1, group=group)
    dist.all_gather(parts, one, group)
    dist.all_gather(uneven, torch.ones(1 + rank), group)
    (group or dist.group.WORLD)._allgather_base(torch.ones(6, 5), one).wait()
    dist.reduce_scatter(one, parts, group=group)
    dist.reduce_scatter(torch.ones(1 + rank), uneven, group=group)
    dist.gather(one, parts if rank == 1 else None, 1, group)
    dist.scatter(one, parts if rank == 1 else None, 1, group)
    dist.all_to_all(uneven, list(torch.ones(3, 1 + rank)), group)
    dist.all_to_all_single(torch.ones(6), torch.ones(6), group=group)
    dist.barrier(group)
    return [
        *["all_reduce", "broadcast", "reduce", *["all_gather"] * 3, *["reduce_scatter"] * 2],
        *["gather", "scatter", "all_to_all", "all_to_all", "barrier"],
    ]


def our_events(profiler):
    events = [event for event in profiler.events() if event.name.startswith(f"{OURS}:")]
    return sorted(events, key=lambda event: event.time_range.start)


def profiled(store):
    rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with profile(record_shapes=True) as profiler:
        names = call_each_collective()
        with pytest.raises(ValueError, match="BAND"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
        model(torch.ones(4)).sum().backward()
        if rank == 0:
            dist.recv(torch.ones(7), 1)
            dist.recv(torch.ones(7))
        else:
            dist.send(torch.ones(7), 0)
    names += ["all_reduce", "all_reduce", *(["send"] if rank else ["recv", "recvAnySource"])]
    events = our_events(profiler)
    assert [event.name for event in events] == [f"{OURS}:{name}" for name in names]
    assert all(event.is_async for event in events)
    assert (events[0].input_shapes, events[-1].input_shapes) == ([[2, 5]], [[7]])

    # An event lasts until the data has arrived, whenever the caller waits.
    with profile() as profiler:
        if rank:
            store.wait(["0 has called"])
        work = dist.all_reduce(torch.ones(1), async_op=True)
        torch.ones(1).sin()
        if rank == 0:
            store.set("0 has called", "")
        eventually(lambda: not _profiling._open)
        torch.ones(1).cos()
        work.wait()
    times = {event.name: event.time_range for event in profiler.events()}
    assert times[f"{OURS}:all_reduce"].end <= times["aten::cos"].start
    assert rank or times["aten::sin"].end <= times[f"{OURS}:all_reduce"].end
    return True


def outlasting_the_profiler(store):
    """More calls than the backend has threads begin under one profiler, and end under the next."""
    count = 300
    if dist.get_rank() == 0:
        with profile() as first:
            works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(count)]
        assert not _profiling._open, "ending these later would write to freed memory"
        assert len(our_events(first)) == count
        with profile() as second:
            store.set("the first has stopped", "")
            assert all(work.wait() for work in works)
        assert not our_events(second)
    else:
        store.wait(["the first has stopped"])
        with profile() as only:
            works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(count)]
            works[-1].wait()
        assert len(our_events(only)) == count
    return True


def profiled_from_a_schedule(store):
    """Only the active steps have events, and a call may outlast its step."""
    counts, steps = [], torch.profiler.schedule(wait=1, warmup=1, active=2)
    work = dist.barrier(async_op=True)
    with profile(
        schedule=steps, on_trace_ready=lambda done: counts.append(len(our_events(done)))
    ) as profiler:
        for _ in range(8):
            work.wait()
            work = dist.all_reduce(torch.ones(1), async_op=True)
            profiler.step()
    work.wait()
    return counts == [2, 2]


def numbered(store):
    world, pair = dist.group.WORLD, dist.new_group([0, 1])
    world._set_sequence_number_for_group()
    assert world._get_sequence_number_for_group() == 0
    count = len(call_each_collective())
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    if (rank := dist.get_rank()) < 2:
        message = (dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank)
        message.wait()
        with pytest.raises(ValueError, match="no sequence number"):
            message._get_sequence_number()
        dist.barrier(pair)
        assert pair._get_sequence_number_for_group() == 1
    work = world.allreduce_coalesced([torch.ones(1), torch.ones(2)])
    assert work._get_sequence_number() == world._get_sequence_number_for_group() == count + 1
    return work.wait()


def timeout_set_later(store):
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    with pytest.raises(ValueError, match="timedelta"):
        _set_pg_timeout(5, group)
    _set_pg_timeout(BRIEF, group)
    assert (group.timeout, dist.group.WORLD.timeout) == (BRIEF, GROUP_TIMEOUT)
    assert group._get_backend(torch.device("cpu")) is group
    dist.barrier()
    if dist.get_rank() == 1:
        text = r"rank 1 .*all_reduce with sequence number 1 in group '1' .* timeout of 0\.2 s"
        with pytest.raises(dist.DistBackendError, match=text):
            dist.all_reduce(torch.ones(1), group=group)
    return True


def monitored(store):
    rank, group = dist.get_rank(), dist.new_group(timeout=GROUP_TIMEOUT)
    if rank == 2:
        time.sleep(BRIEF.total_seconds())
        store.set("2 has come", "")
    group.monitored_barrier(GROUP_TIMEOUT)
    assert store.check(["2 has come"])

    if rank == 0:
        store.wait(["1 has come"])
        with pytest.raises(dist.DistBackendError, match="Rank 2 failed to pass monitoredBarrier"):
            group.monitored_barrier(timedelta(seconds=2))
    elif rank == 1:
        irecv = group.communicator.irecv

        def having_reported(*arguments):
            store.set("1 has come", "")
            return irecv(*arguments)

        group.communicator.irecv = having_reported
        with pytest.raises(dist.DistBackendError, match=r"Rank 1 successfully .* Rank 2 failed"):
            group.monitored_barrier(BRIEF)
    dist.barrier()

    group = dist.new_group(timeout=GROUP_TIMEOUT)
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="Ranks 1, 2 failed to pass"):
            group.monitored_barrier(BRIEF, wait_all_ranks=True)
    return True


def recorded_entries():
    return pickle.loads(uccl_py.torch.dump_fr_trace())["entries"]


def recorded(store):
    """With room for four entries."""
    for size in range(1, 7):
        dist.all_reduce(tensor := torch.ones(size, dtype=torch.int16))
    held = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert held() is None
    entries = recorded_entries()
    assert [entry["collective_seq_id"] for entry in entries] == [3, 4, 5, 6]
    assert (entries[0]["input_sizes"], entries[0]["output_dtypes"]) == ([[3]], ["int16"])
    assert "recorded" in [frame["name"] for frame in entries[0]["frames"]]

    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
        assert recorded_entries()[-1]["state"] == "started"
        store.set("0 has looked", "")
    else:
        store.wait(["0 has looked"])
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert {entry["state"] for entry in recorded_entries()} == {"completed"}

    # A new default group takes the old one's name, so the record starts afresh.
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ["TORCH_FR_BUFFER_SIZE"] = "many"
    with pytest.raises(ValueError, match="TORCH_FR_BUFFER_SIZE must be a number"):
        dist.init_process_group(OURS, store=store, rank=rank, world_size=3)
    os.environ["TORCH_FR_BUFFER_SIZE"] = "4"
    dist.distributed_c10d._world.group_count = 0
    dist.init_process_group(OURS, store=store, rank=rank, world_size=3, timeout=GROUP_TIMEOUT)
    dist.barrier()
    assert [(each["record_id"], each["collective_seq_id"]) for each in recorded_entries()] == [
        (0, 1)
    ]
    return True


def failing_without_a_place_to_dump(store):
    group = dist.new_group(timeout=GROUP_TIMEOUT)
    recorder.file_prefix = "/dev/null/rank_"
    dist.barrier()
    with (
        pytest.warns(match="could not write its flight record"),
        pytest.raises(dist.DistBackendError),
    ):
        dist.all_reduce(torch.ones(1 + dist.get_rank()), group=group)
    return True


def skipping_a_collective(store):
    """Rank 2 makes no call when the others do. Returns how many calls went well before that."""
    rank, group = dist.get_rank(), dist.new_group(timeout=GROUP_TIMEOUT)
    dump = Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}")
    count = len(call_each_collective(group))
    leaving = dist.new_group()
    time.sleep(rank * BRIEF.total_seconds())
    dist.destroy_process_group(leaving)
    assert not dump.exists(), "a group that ends in good order has not failed"
    if rank < 2:
        store.wait(["2 is idle"])
        work = dist.all_reduce(torch.ones(9), group=group, async_op=True)
        store.set(f"{rank} has called", "")
        if rank == 0:
            store.wait(["1 has called"])
            group.communicator.abort("it has waited long enough")
        with pytest.raises(dist.DistBackendError):
            work.wait()
    else:
        store.set("2 is idle", "")
    if rank == 2:
        eventually(dump.exists)
    assert dump.exists()
    return count
