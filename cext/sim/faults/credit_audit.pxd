# Checks from one host's packets alone that it sends nothing beyond its credit: in each session, the
# distinct sequence numbers of its chunks never outnumber the highest grant that reached it.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.packet cimport SEQUENCE_SPAN
from cext.sim.violation cimport Violations

cdef struct Account:
    ListNode node
    uint64_t session        # the receiver's id for the audited host
    uint32_t granted        # chunks, from zero
    uint32_t spent
    uint64_t seen[SEQUENCE_SPAN]  # the latest sequence number in each residue class, plus one

cdef struct CreditAudit:
    Violations* violations
    uint32_t origin         # the first value of the host's counters
    List accounts           # most recently used last

# Notes the grant in a packet that has reached the host.
cdef extern void audit_arrival(CreditAudit* audit, const char* packet, size_t length) noexcept nogil
# Counts a chunk that the host sends.
cdef extern void audit_chunk(CreditAudit* audit, const char* packet) noexcept nogil
cdef extern void audit_destroy(CreditAudit* audit) noexcept nogil
