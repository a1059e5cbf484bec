# The size of a receiver's budget: one bandwidth-delay product, plus a short queue.
#
# Neither is configured. After each round, a budget's worth of arrivals, the senders' reported delay
# divided by the time between arrivals tells how many of this engine's chunks stood in queues.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from cext.core.state cimport Core, Peer

cdef extern void budget_init(Core* core) noexcept nogil
# For when the idle round trip to a peer has been measured, on a link of known rate.
cdef extern void budget_meet(Core* core, const Peer* peer) noexcept nogil
# For a chunk's first arrival, before it is counted against its sender's credit.
cdef extern void budget_on_chunk(
    Core* core, const Peer* peer, uint8_t flags, uint32_t delay_ns, int64_t arrived_ns,
) noexcept nogil


cdef inline void budget_idle(Core* core) noexcept nogil:
    # Nothing is expected, so the time until the next chunk says nothing about the link.
    core.budget.last_arrival_ns = 0
