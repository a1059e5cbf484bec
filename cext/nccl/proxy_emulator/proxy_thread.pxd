# NCCL's proxy progress thread. A pass serves each sub in turn, and tests only its oldest request.

from cext.nccl.proxy_emulator.replay cimport Replay

# Makes passes until every round is over, a call has failed, or `stopping` is set.
cdef extern void proxy_run(Replay* replay) noexcept nogil
