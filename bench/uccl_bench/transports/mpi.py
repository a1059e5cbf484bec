"""Open MPI, through mpi4py. Only a process that mpirun started may import this."""

from functools import partial

from mpi4py import MPI

from uccl_bench.payload import Array
from uccl_bench.transports.base import Buffers, Call, Transport, World

_WORLD = MPI.COMM_WORLD


class Mpi(Transport):
    def exchange(self, sends: Buffers, receives: Buffers) -> Call:
        calls = [partial(_WORLD.Irecv, data, peer) for peer, data in receives.items()]
        calls += [partial(_WORLD.Isend, data, peer) for peer, data in sends.items()]
        return lambda: MPI.Request.Waitall([call() for call in calls])

    def all_to_all(self, source: Array, target: Array) -> Call:
        return partial(_WORLD.Alltoall, source, target)

    def all_gather(self, source: Array, target: Array) -> Call:
        return partial(_WORLD.Allgather, source, target)

    def all_reduce(self, array: Array) -> Call:
        return partial(_WORLD.Allreduce, MPI.IN_PLACE, array)

    def broadcast(self, array: Array) -> Call:
        return partial(_WORLD.Bcast, array)


def connect(world: World) -> Transport:
    return Mpi(world)
