# Checks from one host's packets alone that it sends nothing beyond its credit: in each session, its
# distinct chunks never cost more than the highest grant that reached it. The audit works out the
# costs for itself, from the sizes in the two hellos.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.api cimport Config, Packet
from cext.core.packet cimport SEQUENCE_SPAN
from cext.sim.violation cimport Violations

cdef struct Account:
    ListNode node
    uint64_t session        # the receiver's id for the audited host
    uint32_t copy_bytes     # the largest payload with plain memory at either end
    uint32_t credit_bytes   # what one credit pays for
    uint32_t granted        # credits, from zero
    uint32_t spent
    uint64_t seen[SEQUENCE_SPAN]    # the latest sequence number in each residue class, plus one
    uint32_t costs[SEQUENCE_SPAN]   # what those chunks cost

cdef struct CreditAudit:
    Violations* violations
    const Config* config    # the audited host's
    List accounts           # most recently used last

# Notes the grant, or the sizes, in a packet that has reached the host.
cdef extern void audit_arrival(CreditAudit* audit, const char* packet, size_t length) noexcept nogil
# Counts a chunk that the host sends.
cdef extern void audit_chunk(CreditAudit* audit, const Packet* packet) noexcept nogil
cdef extern void audit_destroy(CreditAudit* audit) noexcept nogil
