"""Calls the tuner's tables as NCCL does. As a script, prints its choices for a sweep of sizes."""

import ctypes
import json
import sys
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p

COLLECTIVES = ["broadcast", "reduce", "allgather", "reducescatter", "allreduce"]
ALGORITHMS = ["tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"]
PROTOCOLS = ["ll", "ll128", "simple"]
CELLS = [(algorithm, protocol) for algorithm in ALGORITHMS for protocol in PROTOCOLS]
COSTS = [100.0 + index for index in range(len(CELLS))]
# The tuner passes one string after the format.
LOGGER = ctypes.CFUNCTYPE(
    None, c_int, ctypes.c_ulong, ctypes.c_char_p, c_int, ctypes.c_char_p, ctypes.c_char_p
)


class Tuner:
    def __init__(self, library, version=6, ranks=16, nodes=2):
        self.version, self.log, self.context = version, [], c_void_p()
        table = (c_void_p * 4).in_dll(ctypes.CDLL(library), f"ncclTunerPlugin_v{version}")
        self.name = ctypes.string_at(table[0])
        init, self._getCollInfo, self._finalize = (ctypes.CFUNCTYPE(c_int)(at) for at in table[1:])
        self._logger = LOGGER(lambda *given: self.log.append((given[4] % given[5]).decode()))
        common = c_size_t(ranks), c_size_t(nodes), self._logger
        if version >= 5:
            self.result = init(byref(self.context), c_uint64(7), *common, None, None)
        else:
            self.result = init(*common, byref(self.context))

    def ask(self, collective, size, costs=COSTS, registered=0):
        """Calls getCollInfo, and returns the costs that it leaves and its channel count."""
        table, channels = (c_float * len(costs))(*costs), c_int()
        first = self.context, COLLECTIVES.index(collective), c_size_t(size)
        if self.version == 2:
            algorithm, protocol = c_int(-1), c_int(-1)
            result = self._getCollInfo(
                *first, 0, 0, 1, *map(byref, (algorithm, protocol, channels))
            )
            assert (algorithm.value < 0) == (protocol.value < 0)
            if algorithm.value >= 0:
                table[algorithm.value * 3 + protocol.value] = 0
        else:
            last = [registered] * (self.version >= 4) + [byref(channels)]
            result = self._getCollInfo(*first, 1, table, len(costs) // 3, 3, *last)
        assert result == 0
        return list(table), channels.value

    def choose(self, collective, size, costs=COSTS, registered=0):
        """What NCCL would then run: algorithm, protocol and channels."""
        left, channels = self.ask(collective, size, costs, registered)
        return *CELLS[left.index(min(cost for cost in left if cost >= 0))], channels

    def close(self):
        assert self._finalize(self.context) == 0


if __name__ == "__main__":
    library, registered = sys.argv[1], int(sys.argv[2])
    sizes = [2**power + step for power in range(1, 34) for step in (-1, 0, 1)]
    tuner = Tuner(library)
    print(json.dumps([tuner.choose(c, s, COSTS, registered) for c in COLLECTIVES for s in sizes]))
