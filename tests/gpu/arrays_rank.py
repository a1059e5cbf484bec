"""One rank of a job on GPU arrays: `python -m gpu.arrays_rank LIBRARY CHECK`."""

import importlib
import sys

import numpy as np

import uccl_py
from support.reductions import DTYPES, OPS, exact_values, reference
from uccl_scheduler import ALGORITHMS

COUNTS = [0, 2, 1001, (1 << 23) + 1]
FLOAT = np.dtype(np.float32)
_SPIN_CYCLES = 500_000_000


class CuPy:
    types = tuple(dtype for dtype in DTYPES if dtype.name != "bfloat16")

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        source = f"""extern "C" __global__ void spin() {{
            for (long long start = clock64(); clock64() - start < {_SPIN_CYCLES};) {{}} }}"""
        self._spin = self.cupy.RawKernel(source, "spin")

    def upload(self, values):
        return self.cupy.asarray(values)

    def download(self, array):
        return array.get().tobytes()

    def side_stream(self):
        self.cupy.cuda.Device().synchronize()
        return self.stream

    def spin(self):
        self._spin((1,), (1,), ())

    def free_cache(self):
        self.cupy.get_default_memory_pool().free_all_blocks()


class Torch:
    types = tuple(dtype for dtype in DTYPES if dtype.kind != "u" or dtype.itemsize == 1)

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def upload(self, values):
        array = self.torch.empty(values.size, dtype=getattr(self.torch, values.dtype.name))
        if values.size:
            array.view(self.torch.uint8).numpy()[:] = values.view(np.uint8)
        return array.cuda()

    def download(self, array):
        flat = array.cpu().reshape(-1)
        return flat.view(self.torch.uint8).numpy().tobytes() if flat.numel() else b""

    def side_stream(self):
        self.torch.cuda.synchronize()
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def spin(self):
        self.torch.cuda._sleep(_SPIN_CYCLES)

    def free_cache(self):
        self.torch.cuda.empty_cache()


class Described:
    """Hides DLPack, so that __cuda_array_interface__ is used."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def expect(library, array, values):
    assert library.download(array) == np.asarray(values).tobytes()


def inputs_of(comm, count, dtype=FLOAT):
    return [exact_values(rank, count, dtype) for rank in range(comm.world_size)]


def messages(library, comm):
    """Freed memory comes back at the same address, which a stale registration would miss."""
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


def streams(library, comm):
    """The input is written after a long kernel on one stream, and the result read on another."""
    inputs = inputs_of(comm, 1 << 20)
    for share in (lambda array: array, Described):
        values, array = library.upload(inputs[comm.rank]), library.upload(inputs[0] * 0)
        with library.side_stream():
            library.spin()
            array[:] = values
            work = comm.iall_reduce(share(array))
        work.wait()
        expect(library, array, reference(inputs, "sum"))


CHECKS = {check.__name__: check for check in (messages, collectives, reductions, streams)}

if __name__ == "__main__":
    with uccl_py.Communicator.from_env() as communicator:
        CHECKS[sys.argv[2]]({"cupy": CuPy, "torch": Torch}[sys.argv[1]](), communicator)
        communicator.barrier()
