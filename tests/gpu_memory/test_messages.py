"""GPU arrays in an Endpoint."""

import asyncio
import contextlib
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import uccl_py
from gpu_memory.machine import IN_PLACE, over
from support.fake_arrays import Described, OnDefaultStream, Streamless, Tensor
from support.ranks import eventually

MEGABYTES = (3 << 20) + 8


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng([size, seed]).bytes(size), np.uint8)


def seen(array):
    return array if isinstance(array, np.ndarray) else array.peek()


def carry(out, into, source, target, values):
    receive, send = into.irecv(target), out.isend(source)
    assert receive.wait() == values.nbytes
    assert np.array_equal(seen(target)[: values.size], values)
    assert send.wait() == values.nbytes


@over()
def test_message__between_gpu_and_host(machine, mode):
    out, into = machine.flow(mode)
    cuda = machine.cuda
    for size in (8, 0, MEGABYTES):
        values, room = noise(size), np.full(size + 5, 7, np.uint8)
        for source, target in [
            (Tensor(cuda, values), Tensor(cuda, room, gpu=1)),
            (Tensor(cuda, values), room.copy()),
            (values, Tensor(cuda, room)),
        ]:
            carry(out, into, source, target, values)
            assert seen(target)[size:].tolist() == [7] * 5
    assert (cuda.calls["cuMemcpyAsync"] == 0) == (mode in IN_PLACE)
    assert (machine.nic.reads > 0) == (mode in IN_PLACE)
    assert machine.log().count("without GPUDirect RDMA") == (mode == "staged")

    machine.endpoint.close()
    assert cuda.calls["cuMemHostAlloc"] == cuda.calls["cuMemFreeHost"]
    assert machine.nic.regions == 0


@over("udp", "peermem")
def test_streams__earlier_work_comes_first(machine, mode):
    out, into = machine.flow(mode)
    for seed, kind in enumerate([Tensor, Described, OnDefaultStream, Streamless]):
        values = noise(5000, seed)
        source, target = kind(machine.cuda, values), kind(machine.cuda, values * 0)
        carry(out, into, source, target, values)
        assert np.array_equal(target.synchronize().peek(), values)


@over("udp", "peermem")
def test_streams__a_long_kernel_holds_up_only_its_array(machine, mode):
    out, into = machine.flow(mode)
    values, ended = noise(8), threading.Event()
    slow = Tensor(machine.cuda, values * 0)
    slow.queue(ended.is_set)
    slow.fill(values)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    machine.cuda.interrupting.value = True
    with pytest.raises(KeyboardInterrupt):
        out.isend(slow, 1)
    machine.cuda.interrupting.value = False

    sender = threading.Thread(target=out.send, args=(slow, 1))
    sender.start()
    eventually(lambda: machine.cuda.calls["cuStreamQuery"] > 3)
    carry(out, into, Tensor(machine.cuda, values), Tensor(machine.cuda, values * 0), values)
    ended.set()
    assert into.recv(received := bytearray(8), 1) == 8
    assert received == values.tobytes()
    sender.join()


def test_streams__an_array_that_was_dropped_holds_up_no_other(machine):
    out, into = machine.flow("udp")
    cuda, values = machine.cuda, noise(8)
    slow = Tensor(cuda, values)
    slow.queue(lambda: False)
    machine.endpoint.register(slow).close()
    carry(out, into, Tensor(cuda, values), np.zeros(8, np.uint8), values)


def test_torch__a_tensor_that_is_not_on_its_current_device(machine):
    out, into = machine.flow("udp")
    current = [0]

    class TorchTensor(Tensor):
        """PyTorch's current device is a record of its own, whatever the driver's context."""

        is_nested = False
        is_neg = is_conj = storage_offset = numel = element_size = untyped_storage = lambda _: 0

        def detach(self):
            return self

        def current_gpu(self):
            return current[-1]

    @contextlib.contextmanager
    def device(ordinal):
        assert not machine.cuda.contexts, "PyTorch would replace the context that was pushed"
        current.append(ordinal)
        yield
        current.pop()

    cuda = SimpleNamespace(device=device, is_current_stream_capturing=lambda: False)
    sys.modules["torch"] = SimpleNamespace(Tensor=TorchTensor, cuda=cuda)
    source, target = (TorchTensor(machine.cuda, noise(8, seed), gpu=1) for seed in range(2))
    carry(out, into, source, target, noise(8))


def test_staging__large_messages_reuse_their_pinned_memory(machine):
    out, into = machine.flow("udp")
    cuda, values = machine.cuda, noise(8)

    def pass_through(mib):
        target = Tensor(cuda, values, address=cuda.allocate(mib << 20))
        target.shape, target.nbytes = (mib << 20,), mib << 20
        receive = into.irecv(target)
        assert out.send(values) == receive.wait()
        assert cuda.read(target.address, 8) == values.tobytes()

    cuda.running = 1
    for mib in (300, 400, 280, 1, 300, 400):
        pass_through(mib)
    assert cuda.calls["cuMemHostAlloc"] == 2
    cuda.running = 0
    machine.endpoint.empty_cache()
    assert cuda.calls["cuMemFreeHost"] == 2
    for mib in (600, 700, 800):
        pass_through(mib)
    assert cuda.calls["cuMemHostAlloc"] - cuda.calls["cuMemFreeHost"] == 1


def test_staging__buffers_never_overlap_and_merge_again(machine):
    out, into = machine.flow("udp")
    random, posted = np.random.default_rng(1), {}
    for tag in range(150):
        values = noise(int(random.integers(1, 100_000)), tag)
        posted[tag] = out.isend(Tensor(machine.cuda, values), tag), values
        while posted and (tag == 149 or random.random() < 0.4):
            send, values = posted.pop(chosen := int(random.choice(list(posted))))
            assert into.recv(got := bytearray(values.size), chosen) == send.wait()
            assert got == values.tobytes()
    machine.endpoint.empty_cache()
    assert machine.cuda.calls["cuMemFreeHost"] == machine.cuda.calls["cuMemHostAlloc"] == 1


def test_staging__a_message_moves_while_it_is_being_copied(machine):
    out, into = machine.flow("udp")
    cuda, values = machine.cuda, noise(5 << 20)
    source, target = Tensor(cuda, values), Tensor(cuda, values * 0)
    receive, copy = into.irecv(target), cuda.cuMemcpyAsync

    def copy_the_tail_late(to, start, size, stream):
        if source.address + (4 << 20) <= start < source.address + source.nbytes:
            cuda.cuMemcpyAsync = copy
            eventually(lambda: receive.test() or cuda.calls["cuMemcpyAsync"] > 4)
            cuda.cuCtxSynchronize()
            assert np.array_equal(target.peek()[: 1 << 20], values[: 1 << 20])
        copy(to, start, size, stream)

    cuda.cuMemcpyAsync = copy_the_tail_late
    out.send(source)
    receive.wait()
    assert cuda.cuMemcpyAsync == copy
    assert np.array_equal(target.peek(), values)


@over("udp", "dmabuf")
def test_group__mixed_and_partly_too_small(machine, mode):
    out, into = machine.flow(mode)
    zeros = np.zeros(2000, np.uint8)
    targets = [Tensor(machine.cuda, zeros), zeros.copy(), Tensor(machine.cuda, zeros)]
    receive = into.irecv_group(targets)
    for size in (2001, 100, 2000):
        out.isend(Tensor(machine.cuda, noise(size)))
    with pytest.raises(uccl_py.TruncationError):
        receive.wait()
    assert not targets[0].peek().any()
    assert np.array_equal(targets[1][:100], noise(100))
    assert np.array_equal(targets[2].peek(), noise(2000))


@over("udp", "peermem")
def test_endings__close_and_cancel(machine, mode):
    out, into = machine.flow(mode)
    first, second = (Tensor(machine.cuda, np.zeros(8, np.uint8)) for _ in range(2))
    finished, cancelled = into.irecv(first), into.irecv(second)
    out.send(noise(8))
    assert cancelled.cancel()
    machine.endpoint.close()
    assert finished.wait() == 8
    assert np.array_equal(first.peek(), noise(8))
    assert machine.nic.regions == 0


def test_endings__a_task_cancelled_too_late_does_not_skip_a_message(machine):
    out, into = machine.flow("udp")

    async def main():
        task = asyncio.create_task(into.recv_async(Tensor(machine.cuda, np.zeros(8, np.uint8))))
        await asyncio.sleep(0)
        out.send(noise(8))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    with pytest.raises(uccl_py.PeerError, match="cancelled"):
        into.irecv(bytearray(8)).wait(0)


def test_failures__of_cuda(machine):
    out, into = machine.flow("udp")
    cuda = machine.cuda
    array = Tensor(cuda, noise(MEGABYTES))
    for call, error, kind, text in [
        ("cuInit", 100, uccl_py.DeviceError, "CUDA cannot start: as arranged"),
        ("cuStreamQuery", 700, uccl_py.DeviceError, "error 700"),
        ("cuMemHostAlloc", 2, MemoryError, "cannot pin memory"),
        ("cuMemcpyAsync", 700, uccl_py.DeviceError, "cannot copy a message"),
    ]:
        cuda.failures = {call: error}
        with pytest.raises(kind, match=text):
            out.isend(array)
    receive = into.irecv(array)
    out.send(b"8 bytes.")
    for _ in range(2):
        with pytest.raises(uccl_py.DeviceError, match="cannot copy a message"):
            receive.wait()

    # Half a message has gone, so the flow cannot go on.
    cuda.failures, copy = {}, cuda.cuMemcpyAsync
    cuda.cuMemcpyAsync = lambda to, start, size, stream: (
        copy(to, start, size, stream) if start == array.address else 700
    )
    with pytest.raises(uccl_py.DeviceError):
        out.isend(array)
    with pytest.raises(uccl_py.PeerError, match="could not be copied from its GPU"):
        into.recv(bytearray(MEGABYTES))


def test_failures__bad_interfaces(machine):
    into = machine.flow("udp")[1]
    good = Described(machine.cuda, np.ones((2, 3))).__cuda_array_interface__
    for change, text in [
        ({"strides": (8, 16)}, "not C-contiguous"),
        ({"data": (good["data"][0], True)}, "read-only"),
        ({"mask": good}, "masked"),
        ({"data": (4096, False)}, "cannot find the array's memory on any GPU"),
    ]:
        with pytest.raises(uccl_py.Error, match=text):
            into.irecv(type("Array", (), {"__cuda_array_interface__": good | change})())
