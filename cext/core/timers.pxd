# One timer for each peer, in a binary heap. A timer is only ever moved earlier: one that fires too
# soon is set again, which is cheaper than moving it with every packet.

from libc.stdint cimport int64_t

from cext.core.state cimport Core, Peer

cdef extern void timer_set(Core* core, Peer* peer, int64_t when_ns) noexcept nogil
cdef extern void timer_clear(Core* core, Peer* peer) noexcept nogil
