"""GPU arrays, and registered ones, in a Communicator. Each rank has a stand-in of its own."""

import os
import threading

import ml_dtypes
import numpy as np
import pytest

import uccl_py
from gpu_memory.machine import IN_PLACE, over
from gpu_memory.test_messages import MEGABYTES, noise, seen
from support.fake_arrays import Described, Tensor
from support.ranks import TIMEOUT, eventually, fork, run_job
from support.reductions import OPS, exact_values, reference
from uccl_scheduler import ALGORITHMS, Action

FLOAT = np.dtype(np.float32)


def run(machine, mode, body, size=2):
    cuda = machine.cuda

    def rank(comm):
        result = body(comm)
        comm.close()
        assert not cuda.complaints
        assert not cuda.contexts
        assert cuda.calls["cuMemHostAlloc"] == cuda.calls["cuMemFreeHost"]
        assert cuda.calls["cuMemAlloc_v2"] == cuda.calls["cuMemFree_v2"]
        return result

    machine.equip(mode)
    results = run_job(rank, size)
    assert (machine.nic.regions, machine.nic.access_errors) == (0, 0)
    return results


def same(array, expected):
    return seen(array).tobytes() == np.asarray(expected).tobytes()


def held_up(cuda, values):
    """An array whose values come from a kernel that runs until the event is set."""
    array, ended = Tensor(cuda, values * 0), threading.Event()
    array.queue(ended.is_set)
    array.fill(values)
    return array, ended


@pytest.mark.parametrize("visible", ["0", ""])
def test_small_sends__go_ahead_of_their_cts_only_if_no_rank_has_a_gpu(machine, visible):
    sent = fork.Event()

    def body(comm):
        def eager():
            return sum(peer["eager_sent"] for peer in comm.stats()["peers"])

        if comm.rank == 0:
            before, work = eager(), comm.isend(np.arange(9.0), 1)
            grown = eager() - before
            sent.set()
            work.wait()
            return grown
        assert sent.wait(TIMEOUT)
        array = Tensor(machine.cuda, np.zeros(9))  # as after hiding a GPU that is in use
        comm.recv(array, 0)
        return same(array, np.arange(9.0))

    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert run(machine, "dmabuf", body) == [0 if visible else 1, True]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_leaving__right_after_a_send_that_perhaps_only_the_nic_has_seen(machine, on_gpu):
    def body(comm):
        array = np.zeros(1 << 20)  # large enough to be registered
        if comm.rank == 0:
            return comm.send(np.arange(9.0), 1)
        array = Tensor(machine.cuda, array) if on_gpu else array
        return comm.recv(array, 0), seen(array)[:9].tolist()

    machine.equip("dmabuf")
    for _ in range(10):
        assert run_job(body, 2)[1] == (72, [*range(9)])


@over("udp", "dmabuf")
@pytest.mark.parametrize("call", sorted(ALGORITHMS.keys() - {"barrier"}))
def test_calls__every_algorithm_with_a_rank_on_the_host(machine, mode, call):
    inputs = [exact_values(rank, 3 * 1001, FLOAT) for rank in range(3)]
    total, root = reference(inputs, "avg"), 1

    def body(comm):
        rank = comm.rank
        expected, options = {
            "all_reduce": (total, {"op": "avg"}),
            "reduce": (total if rank == root else None, {"op": "avg", "root": root}),
            "reduce_scatter": (np.split(total, 3)[rank], {"op": "avg"}),
            "broadcast": (inputs[root], {"root": root}),
            "all_gather": (inputs, {}),
            "gather": (inputs if rank == root else None, {"root": root}),
            "scatter": (np.split(inputs[root], 3)[rank], {"root": root}),
            "all_to_all": ([np.split(each, 3)[rank] for each in inputs], {}),
        }[call]

        def array(values):
            return values.copy() if rank == 2 else [Tensor, Described][rank](machine.cuda, values)

        for algorithm in ALGORITHMS[call]:
            if call == "scatter":
                options["out"] = array(expected * 0)
            result = getattr(comm, call)(array(inputs[rank]), algorithm=algorithm, **options)
            assert result is None if expected is None else same(result, expected), algorithm
        if mode in IN_PLACE:
            assert machine.cuda.calls["cuMemHostAlloc"] == 0

    run(machine, mode, body, 3)


@over()
def test_sizes__from_nothing_to_megabytes(machine, mode):
    cuda = machine.cuda

    def body(comm):
        for size in (0, 8, MEGABYTES):
            inputs = [noise(size, rank).view(np.int64) for rank in range(2)]
            source, out = Tensor(cuda, inputs[comm.rank], 1), Tensor(cuda, inputs[0] * 0, 1)
            assert same(comm.all_reduce(source, out=out), inputs[0] + inputs[1])
            assert same(comm.all_gather(source), inputs)
            receive = comm.irecv(out, 1 - comm.rank)
            assert comm.send(source, 1 - comm.rank) == receive.wait() == size
            assert same(out, inputs[1 - comm.rank])
        assert (cuda.calls["cuMemHostAlloc"] == 0) == (mode in IN_PLACE)

    run(machine, mode, body)
    assert (machine.nic.reads > 0) == (mode in IN_PLACE)


@pytest.mark.parametrize("size", [1, 2])
def test_reductions__the_kernels_are_loaded_once(machine, size):
    def body(comm):
        for dtype in map(np.dtype, (np.int8, np.uint64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)):
            inputs = [exact_values(rank, 700, dtype) for rank in range(size)]
            for op in [*OPS, "sum"]:
                source, out = (Tensor(machine.cuda, x) for x in (inputs[comm.rank], inputs[0] * 0))
                assert same(comm.all_reduce(source, op, out), reference(inputs, op))
        assert machine.cuda.calls["cuModuleLoadData"] == 1

    run(machine, "udp", body, size)


@over("udp", "peermem")
def test_streams__a_long_kernel_blocks_no_caller_and_reorders_no_message(machine, mode):
    cuda = machine.cuda

    def body(comm):
        peer = 1 - comm.rank
        (array, ended), (first, written) = held_up(cuda, noise(9)), held_up(cuda, noise(9, 1))
        work, called = comm.iall_reduce(array, "max", priority="low"), threading.Event()
        sends = [comm.isend(x, peer) for x in (first, noise(9, 2), Tensor(cuda, noise(9, 3)))]
        targets = [Tensor(cuda, noise(9)), noise(9).copy(), Tensor(cuda, noise(9))]
        receives = [comm.irecv(target, peer) for target in targets]
        other = comm.isend(Tensor(cuda, noise(9)), peer, tag=1)
        assert comm.recv(bytearray(9), peer, tag=1) == other.wait() == 9
        assert same(comm.all_reduce(Tensor(cuda, noise(9)), "min"), noise(9))
        assert not any(each.test() for each in (work, *sends, *receives))
        comm.barrier()

        work.add_done_callback(lambda _: called.set())
        ended.set()
        written.set()
        eventually(called.is_set)
        assert same(array, noise(9))
        assert [each.wait() for each in sends + receives] == [9] * 6
        assert all(same(target, noise(9, seed)) for seed, target in enumerate(targets, 1))

    run(machine, mode, body)


@over("udp", "peermem")
def test_messages__short_too_long_and_to_a_rank_that_left(machine, mode):
    cuda = machine.cuda

    def body(comm):
        if comm.rank == 0:
            comm.send(Tensor(cuda, noise(5)), 1)
            with pytest.raises(uccl_py.TruncationError):
                comm.send(Tensor(cuda, noise(MEGABYTES)), 1)
            return
        target = Tensor(cuda, noise(8, 1))
        assert comm.recv(target, 0) == 5
        with pytest.raises(uccl_py.TruncationError):
            comm.recv(target, 0)
        for call in (comm.recv, comm.recv, comm.send):
            with pytest.raises(uccl_py.PeerError, match="rank 0 closed"):
                call(target, 0)
        assert same(target, [*noise(5), *noise(8, 1)[5:]])

    run(machine, mode, body)


@pytest.mark.parametrize(
    ("mode", "failing"),
    [("udp", "cuMemcpyAsync"), ("udp", "cuStreamQuery"), ("peermem", "cuLaunchKernel")],
)
def test_failures__of_cuda_reach_every_rank(machine, mode, failing):
    def body(comm):
        if comm.rank == 1:
            machine.cuda.failures[failing] = 700
        error = uccl_py.DeviceError if comm.rank == 1 else uccl_py.PeerError
        with pytest.raises(error, match=r"rank 1.*error 700"):
            comm.all_reduce(Tensor(machine.cuda, noise(1 << 18)), algorithm="ring")

    run(machine, mode, body)


@over("udp", "peermem")
def test_endings__close_with_calls_in_progress(machine, mode):
    def body(comm):
        array, _ = held_up(machine.cuda, noise(8))
        works = [comm.iall_reduce(array), comm.irecv(Tensor(machine.cuda, noise(MEGABYTES)), 0)]
        works.append(comm.isend(Tensor(machine.cuda, noise(MEGABYTES)), 0, tag=1))
        eventually(lambda: machine.cuda.calls["cuStreamQuery"] > 10)
        comm.barrier(priority="high")
        comm.close()
        for work in works:
            with pytest.raises(uccl_py.Error, match="closed"):
                work.wait()

    run(machine, mode, body)


@over("udp", "peermem")
def test_streams__nothing_is_loaded_or_freed_while_another_kernel_runs(machine, mode):
    cuda = machine.cuda

    def body(comm):
        cuda.running += 1
        for dtype, size in [(np.int8, 8), (np.float32, 1000)]:
            assert same(
                comm.all_reduce(Tensor(cuda, np.ones(size, dtype))), np.full(size, 2, dtype)
            )
        cuda.running -= 1
        cuda.contexts.pop()

    cuda.cuCtxPushCurrent_v2(0x1000)
    run(machine, mode, body)
    cuda.contexts.pop()


@over("udp", "peermem")
def test_capture__is_refused_and_another_is_not_spoilt(machine, mode):
    cuda = machine.cuda

    def body(comm):
        cuda.capturing = True
        for kind in (Tensor, Described):
            array = kind(cuda, noise(9))
            cuda.handles[array.stream].capturing = True
            with pytest.raises(uccl_py.UsageError, match="captured in a CUDA graph"):
                comm.all_reduce(array)
        assert same(comm.all_reduce(Tensor(cuda, noise(9)), "max"), noise(9))

    run(machine, mode, body)


def test_queued_calls__share_scratch_and_are_not_polled_before_their_turn(machine):
    cuda = machine.cuda

    def body(comm):
        query, queried = cuda.cuStreamQuery, set()
        cuda.cuStreamQuery = lambda stream: queried.add(stream) or query(stream)
        cuda.cuLaunchKernel = lambda *arguments: 0
        first, ended = held_up(cuda, noise(8))
        arrays = [Tensor(cuda, noise(1 << 20)) for _ in range(12)]
        works = [comm.iall_reduce(array, "avg") for array in (first, *arrays)]
        eventually(lambda: cuda.calls["cuStreamQuery"] > 50)
        assert len(queried) == 1
        ended.set()
        works[-1].wait()
        assert cuda.calls["cuMemAlloc_v2"] == 1

    run(machine, "peermem", body)


def test_launches__of_512_mib_among_8_ranks(machine):
    """Only the steps that do more than send or receive can launch a kernel."""

    def body(comm):
        plan = comm._planner("all_reduce", 128 << 20, 4, 0, "auto", None, None)
        return sum(step.action > Action.RECEIVE for step in plan.steps)

    assert max(run(machine, "peermem", body, 8)) <= 1792 // 8


def test_types__a_structured_array_matches_the_hosts(machine):
    values = np.array([(1, 2.5)], np.dtype("i1, f4", align=True))

    def body(comm):
        def broadcast(host):
            return comm.broadcast(Described(machine.cuda, values) if comm.rank == 0 else host)

        assert same(broadcast(np.zeros_like(values)), values)
        with pytest.raises(uccl_py.MismatchError):
            broadcast(np.zeros(1, "i4, i4"))

    run(machine, "udp", body)


def test_arguments__on_different_devices(machine):
    def body(comm):
        array, values = Tensor(machine.cuda, noise(8)), noise(8).copy()
        for pair in [(array, values), (values, array), (array, Tensor(machine.cuda, values, 1))]:
            with pytest.raises(uccl_py.UsageError, match="different devices"):
                comm.all_to_all(*pair)
            # PyTorch's coalesced calls check every tensor in this way before they start any.
            with pytest.raises(uccl_py.UsageError, match="different devices"):
                comm._comm.check("all_reduce", *pair, "sum", 0)
        assert same(comm.all_reduce(array, "max"), values)

    run(machine, "udp", body)


def test_host__registered_arrays_are_written_in_place(machine):
    def body(comm):
        inputs = [exact_values(rank, 1 << 18, FLOAT) for rank in range(2)]
        comm.endpoint.register(array := np.empty_like(inputs[0]))
        for _ in range(2):
            array[:] = inputs[comm.rank]
            assert same(comm.all_reduce(array, algorithm="ring"), inputs[0] + inputs[1])
        assert same(comm.all_gather(inputs[comm.rank]), inputs)

    run(machine, "staged", body)
    assert machine.nic.writes > 0
