# The GPU's side of a replay: it fills the slots of sends, and consumes those of receives.

from cext.nccl.proxy_emulator.replay cimport Replay

# Fills the slots with canaries, or with the payloads that no GPU thread is going to write.
cdef extern void gpu_prepare(Replay* replay) noexcept nogil
# Fills and consumes whatever is ready, and returns whether there was anything.
cdef extern bint gpu_pass(Replay* replay) noexcept nogil
# Makes passes until every round is over, or `stopping` is set.
cdef extern void gpu_run(Replay* replay) noexcept nogil
# Checks what the receive slots hold, once every round is over.
cdef extern void gpu_final_check(Replay* replay) noexcept nogil
