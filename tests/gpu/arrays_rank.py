"""One rank of a job on GPU arrays: `python -m gpu.arrays_rank LIBRARY CHECK`."""

import sys
import time

import ml_dtypes
import numpy as np
import pytest

import uccl_py
from gpu.libraries import LIBRARIES, SPIN_CYCLES, Described
from support.reductions import INTEGERS, OPS, exact_values, reference
from uccl_scheduler import ALGORITHMS

COUNTS = [0, 2, 1001, (1 << 22) + 1]
FLOAT = np.dtype(np.float32)


def expect(library, array, values):
    assert library.download(array) == np.asarray(values).tobytes()


def inputs_of(comm, count, dtype=FLOAT):
    return [exact_values(rank, count, dtype) for rank in range(comm.world_size)]


def messages(library, comm):
    with comm.endpoint.listen() as listener:
        out, into = comm.endpoint.connect(listener.handle), listener.accept()
    for seed, count in enumerate(COUNTS * 2):
        values = exact_values(seed, count, FLOAT)
        source, target, host = library.upload(values), library.upload(values * 0), values * 0
        receives = [into.irecv(target), into.irecv(host)]
        assert out.send(source) == out.send(Described(source)) == values.nbytes
        assert [receive.wait() for receive in receives] == [values.nbytes] * 2
        expect(library, target, values)
        assert np.array_equal(host, values)
        del source, target, receives
        library.free_cache()


def collectives(library, comm):
    rank, size = comm.rank, comm.world_size
    for count in COUNTS:
        inputs = inputs_of(comm, count * size)
        total, array = reference(inputs, "sum"), library.upload(inputs[rank])
        for algorithm in ALGORITHMS["all_reduce"]:
            out = library.upload(total * 0)
            expect(library, comm.all_reduce(array, out=out, algorithm=algorithm), total)
        expect(library, comm.all_gather(array), inputs)
        expect(library, comm.reduce_scatter(array), np.split(total, size)[rank])
        expect(library, comm.all_to_all(array), [np.split(each, size)[rank] for each in inputs])
        expect(library, comm.broadcast(array, 1), inputs[1])
        receive = comm.irecv(out, (rank - 1) % size)
        assert comm.send(array, (rank + 1) % size) == receive.wait()
        expect(library, out, inputs[1])


def reductions(library, comm):
    """Rank 0 stays on the host, and must get the same bits."""
    for dtype in library.types:
        inputs = inputs_of(comm, 5003, dtype)
        for op in OPS:
            if comm.rank == 0:
                result = comm.all_reduce(inputs[0].copy(), op)
                assert result.tobytes() == reference(inputs, op).tobytes()
            else:
                result = comm.all_reduce(library.upload(inputs[comm.rank]), op)
                expect(library, result, reference(inputs, op))


def averages(library, comm):
    """The sums would overflow, and a division beforehand would lose the small values."""
    for dtype in library.types:
        if dtype in INTEGERS:
            values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        else:
            info = ml_dtypes.finfo(dtype)
            values = np.array([-float(info.max), float(info.smallest_normal)]).astype(dtype)
        values = np.tile(values, 3000)
        for algorithm in ALGORITHMS["all_reduce"]:
            result = comm.all_reduce(library.upload(values), "avg", algorithm=algorithm)
            expect(library, result, values)


def streams(library, comm):
    """The input is written after a long kernel on one stream, and the result read on another."""
    inputs = inputs_of(comm, 1 << 20)
    # A first use of anything may load or allocate it, and so wait for the kernel by accident.
    for cycles in (1, SPIN_CYCLES):
        for share in (lambda array: array, Described):
            values, array = library.upload(inputs[comm.rank]), library.upload(inputs[0] * 0)
            with library.side_stream():
                library.spin(cycles)
                library.copy(array, values)
                assert library.is_busy() or cycles == 1
                work = comm.iall_reduce(share(array))
            work.wait()
            expect(library, array, reference(inputs, "sum"))


def beside_a_kernel(library, comm):
    """No call waits for an unrelated kernel, which could be one of NCCL's that waits for it."""
    sizes = [(5003, dtype) for dtype in library.types] + [(3 << 22, FLOAT)]
    inputs = [inputs_of(comm, *size) for size in sizes]
    arrays = [library.upload(each[comm.rank]) for each in inputs]
    outs = [library.upload(np.tile(each[0], comm.world_size)) for each in inputs]
    side = library.side_stream()
    comm.barrier()
    with side:
        library.spin(60 * SPIN_CYCLES * (comm.rank == 0))
    for array, out in zip(arrays, outs, strict=True):
        started = time.monotonic()
        comm.all_gather(array, out)
        comm.all_reduce(array, "max")
        print(f"{array.nbytes} bytes took {time.monotonic() - started:.2f} s")
    with side:
        assert comm.rank != 0 or library.is_busy()
    for array, each in zip(arrays, inputs, strict=True):
        expect(library, array, reference(each, "max"))


def capture(library, comm):
    """A call within a graph's capture is refused. One that is under way does not spoil it."""
    inputs = inputs_of(comm, 1 << 22)
    array, source, target = (library.upload(inputs[rank]) for rank in (comm.rank, 1, 2))
    receive = comm.irecv(array, (comm.rank - 1) % comm.world_size)
    with library.capture() as replay:
        library.copy(target, source)
        with pytest.raises(uccl_py.UsageError, match="captured in a CUDA graph"):
            comm.all_reduce(source)
        comm.barrier()
        comm.send(inputs[0], (comm.rank + 1) % comm.world_size)
        receive.wait()
    replay()
    expect(library, target, inputs[1])
    expect(library, comm.all_reduce(array), inputs[0] * comm.world_size)


def queued(library, comm):
    arrays = [library.upload(np.full(8, index, FLOAT)) for index in range(3000)]
    started = time.monotonic()
    for work in [comm.iall_reduce(array) for array in arrays]:
        work.wait()
    print(f"{len(arrays)} queued calls took {time.monotonic() - started:.1f} s")
    for index, array in enumerate(arrays):
        expect(library, array, np.full(8, index * comm.world_size, FLOAT))


CHECKS = {
    check.__name__: check
    for check in (
        messages, collectives, reductions, averages, streams, beside_a_kernel, capture, queued
    )
}  # fmt: skip

if __name__ == "__main__":
    chosen = LIBRARIES[sys.argv[1]]()
    # As programs do, it chooses its GPU before it makes a communicator.
    chosen.upload(np.zeros(1))
    with uccl_py.Communicator.from_env() as communicator:
        CHECKS[sys.argv[2]](chosen, communicator)
        communicator.barrier()
