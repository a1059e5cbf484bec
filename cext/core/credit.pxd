# Credit: how a receiver shares its budget among senders.
#
# A sender declares its demand, and may send chunks up to its grant; both count from the start of
# the session. The latest grant holds even if it is lower, so credit can be taken back from a silent
# peer without waiting for it.
#
# Invariants: credit for declared demand is granted only while core.outstanding is below the budget.
# Speculative credit totals at most half the budget, and eager allowances a quarter.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.core.packet cimport Header
from cext.core.state cimport Core, Peer

# Takes the demand from a packet that is newer than any before it.
cdef extern void credit_on_demand(Core* core, Peer* peer, const Header* header) noexcept nogil
# Counts a chunk's first arrival.
cdef extern void credit_on_chunk(Core* core, Peer* peer) noexcept nogil
# Grants whatever the budget has free.
cdef extern void credit_distribute(Core* core) noexcept nogil
# Grants ahead of demand for the peer's posted buffers, if nobody is waiting.
cdef extern void credit_speculate(Core* core, Peer* peer) noexcept nogil
cdef extern uint32_t credit_eager_allowance(const Core* core) noexcept nogil
# When the peer's unused credit is to be reclaimed, or NEVER.
cdef extern int64_t credit_deadline(const Core* core, const Peer* peer) noexcept nogil
cdef extern void credit_reclaim(Core* core, Peer* peer) noexcept nogil
cdef extern void credit_forget(Core* core, Peer* peer) noexcept nogil


cdef inline uint32_t eager_cost(uint64_t length) noexcept nogil:
    # Even an empty message takes room.
    return length + 64
